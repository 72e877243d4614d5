"""Absurd sizes are refused at once. Each case would otherwise run out of memory, or for hours."""

import io
import json
import pickle
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gputensor as gt
from gputensor import models, nn
from gputensor.nn import functional as F
from gputensor.tensors import pickling

SMALL = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


CASES = {
    "eye": gt.eye,
    "arange": gt.arange,
    "randperm": gt.randperm,
    "linspace": lambda n: gt.linspace(0, 1, n),
    "a range as data": lambda n: gt.tensor([range(n)]),
    "a repeated row": lambda n: gt.tensor([[0] * 2**20] * 2**20),
    "a range as a shape": lambda n: gt.zeros(range(n)),
    "a range as dims": lambda n: gt.ones(2).sum(range(n)),
    "a broadcast as a shape": lambda n: gt.zeros(gt.tensor([1]).broadcast_as((n,))),
    "split by a range": lambda n: gt.ones(2).split(range(n), 0),
    "chunk": lambda n: gt.phantom((n,)).chunk(n),
    "unbind": lambda n: gt.phantom((n,)).unbind(),
    "pad": lambda n: gt.ones(2).pad((0, n)),
    "pad by a range": lambda n: gt.ones(2).pad(range(n)),
    "repeat": lambda n: gt.ones(2).repeat_interleave(n, 0),
    "one_hot": lambda n: F.one_hot(gt.tensor([0]), n),
    "interpolate": lambda n: F.interpolate(gt.ones((1, 1, 2, 2)), (n, 1)),
    "pool": lambda n: F.adaptive_avg_pool1d(gt.ones((1, 1, 2)), n),
    "convolution": lambda n: nn.Conv1d(1, 1, 1, padding=n)(gt.ones((1, 1, 2))),
    "Linear": lambda n: nn.Linear(n, 2),
    "Llama": lambda n: models.LlamaConfig(num_hidden_layers=n),
    "GPT2": lambda n: models.GPT2Config(n_layer=n),
    "ResNet": lambda n: models.ResNetConfig(layers=(1, n, 1, 1)),
    "a number": lambda n: models.LlamaConfig(rope_theta=n**100),
}


@pytest.mark.parametrize("size", [2**40, 2**70])
@pytest.mark.parametrize("case", CASES)
def test_an_absurd_size_is_refused(case, size):
    with pytest.raises((gt.ShapeError, gt.OutOfMemoryError, gt.FormatError)):
        CASES[case](size)


def many(n, value=0):
    return gt.tensor(value).broadcast_as((n,))


PRODUCTS = {
    "pool": lambda n: F.adaptive_avg_pool2d(gt.ones((1, 1, 2, 2)), n),
    "interpolate": lambda n: F.interpolate(gt.ones((1, 1, 3, 3)), n),
    "one_hot": lambda n: F.one_hot(many(n), n),
    "embedding": lambda n: F.embedding(many(n), many(n, 1.0)[None]),
    "multinomial": lambda n: gt.multinomial(many(n, 1.0)[:, None], n, True),
    "a range as a shape": lambda n: gt.zeros(range(n // 8)),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_the_limits_come_before_any_intermediate(case):
    with pytest.raises(gt.ShapeError, match="limit"):
        PRODUCTS[case](2**29)


def test_a_huge_broadcast_array_is_not_searched():
    with pytest.raises(MemoryError):
        gt.tensor(np.broadcast_to(np.uint64(1), (2**40,)), dtype=gt.i32)


@pytest.mark.parametrize("data", [None, b""])
@pytest.mark.parametrize("shape", [(2**70,), (-1,), (1,) * 33])
def test_a_pickle_that_claims_an_absurd_shape(shape, data):
    class Claim:
        def __reduce__(self):
            restore, (version, fields) = pickling.reduce(gt.ones(1))
            return restore, (version, fields | {"shape": shape, "data": data})

    with pytest.raises(gt.ShapeError):
        pickle.loads(pickle.dumps(Claim()))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_npz_whose_directory_backs_an_absurd_shape(tmp_path, compression):
    fields = {"descr": "|u1", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    with zipfile.ZipFile(tmp_path / "m.npz", "w", compression) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(10**4))
        archive.getinfo("x.npy").file_size = header.tell() + 2**40
    with pytest.raises(gt.FormatError, match="claims more bytes"):
        gt.load(tmp_path / "m.npz")


def test_a_well_compressed_npz_still_loads(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", x=np.zeros(10**7, np.uint8))
    assert gt.load(tmp_path / "m.npz")["x"].shape == (10**7,)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("m.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}"),
        ("m.safetensors", (2**40).to_bytes(8, "little") + b"{}"),
        ("m.safetensors.index.json", b"[" * 10**5),
    ],
    ids=["npy", "safetensors", "index"],
)
def test_an_absurd_header(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(gt.FormatError):
        gt.load(tmp_path / name)


@pytest.mark.parametrize("value", [str(2**40), "9" * 5000, "[" * 10**5], ids=len)
@pytest.mark.parametrize("option", ["vocab_size", "num_hidden_layers"])
def test_an_absurd_config(tmp_path, option, value):
    models.Llama(models.LlamaConfig(**SMALL, intermediate_size=8)).save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {option: "?"}).replace('"?"', value))
    for load in (models.load, models.from_scratch):
        with pytest.raises(gt.Error):
            load(tmp_path)
