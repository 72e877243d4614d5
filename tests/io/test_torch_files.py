"""Files from `torch.save`."""

import argparse
import collections
import gc
import itertools
import json
import pickle
import sys
import tarfile
import traceback
import weakref
import zipfile
from functools import partial

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.core.dtypes import ALL_DTYPES
from gputensor.io.files import open_tensors
from gputensor.io.torch_files import TorchReader

LEGACY = {"_use_new_zipfile_serialization": False}


@pytest.fixture(params=[{}, LEGACY], ids=["zip", "legacy"])
def written(request, tmp_path):
    def write(state, name="m.pt", **options):
        torch.save(state, tmp_path / name, **request.param, **options)
        return tmp_path / name

    return write


def refusal(path):
    with pytest.raises(gt.FormatError) as caught:
        gt.load(path)
    message = str(caught.value)
    assert path.name in message and "\n" not in message
    shown = "".join(traceback.format_exception(caught.value, limit=0))
    assert "weights_only" not in shown and "safe_globals" not in shown
    return message


def assert_same(ours, theirs):
    assert isinstance(ours, gt.Tensor) and ours.dtype == str(theirs.dtype).removeprefix("torch.")
    assert (ours.shape, ours.tolist()) == (theirs.shape, theirs.tolist())


def test_every_dtype(tmp_path):
    values = torch.arange(6).reshape(2, 3) * 1.7
    state = {d.name: values.to(getattr(torch, d._long_name)).T for d in ALL_DTYPES}
    torch.save(state, tmp_path / "m.pth")
    loaded = gt.load(tmp_path / "m.pth")
    for name, tensor in state.items():
        assert_same(loaded[name], tensor)


def test_any_layout_loads_and_does_not_depend_on_the_file(written, device):
    x = torch.arange(12.0).reshape(3, 4)
    state = {
        "parameter": torch.nn.Parameter(x + 1),
        "transposed": x.T,
        "strided": x.bfloat16()[1:, ::2],
        "broadcast": x[0].expand(2, 4),
        "scalar": x[1, 2],
        "empty": x[:0],
        "negated": x._neg_view(),
    }
    loaded = gt.load(path := written(state))
    path.write_bytes(bytes(path.stat().st_size))
    assert list(loaded) == list(state)
    for name, tensor in state.items():
        assert_same(loaded[name], tensor)
        assert loaded[name].is_contiguous() and loaded[name].device == gt.zeros(1).device
    assert not loaded["parameter"].requires_grad


def test_a_bare_tensor_on_a_named_device(written):
    loaded = gt.load(path := written(x := torch.arange(3), "m.bin"), "emulated")
    assert_same(loaded.to("cpu"), x)
    assert loaded.device.type == "emulated" and gt.load_metadata(path) == {}


def test_a_training_checkpoint(written):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    theirs = optimizer.state_dict()
    state = gt.load(written({"model": model.state_dict(), "epoch": 3, "optimizer": theirs}))
    (ours := gt.nn.Linear(3, 2)).load_state_dict(state["model"])
    assert_same(ours.weight, model.weight)
    assert state["epoch"] == 3 and state["optimizer"]["param_groups"] == theirs["param_groups"]
    assert list(state["optimizer"]["state"]) == [0, 1]
    for key, tensor in theirs["state"][1].items():
        assert_same(state["optimizer"]["state"][1][key], tensor)


def test_other_values_and_keys(written):
    one, two = torch.tensor(1), torch.tensor(2)
    others = [torch.Size([2]), torch.bfloat16, torch.device("cuda:1"), collections.Counter("aa")]
    plain = {(1, 2): None, 0.5: b"x", "set": {1j}}
    state = gt.load(written({1: one, "1": two, "by": {one: (two,)}, "x": others, "y": plain}))
    assert (state[1].item(), state["1"].item(), state["y"]) == (1, 2, plain)
    assert state["by"][state[1]][0] is state["1"]
    assert state["x"] == [(2,), "bfloat16", "cuda:1", {"a": 2}]
    assert [type(x) for x in state["x"]] == [tuple, str, str, dict]


def test_containers_that_are_shared_or_hold_themselves(written):
    state = [torch.ones(1)]
    for _ in range(50):
        state = [state, state]
    loaded = gt.load(written(state))
    assert loaded[0] is loaded[1]
    state.append(state)
    assert "holds itself" in refusal(written(state))


def test_ties_are_kept_and_other_views_are_separate(written):
    x = torch.arange(4.0).reshape(2, 2)
    state = {"a": x, "T": x.T, "row": x[0], "next": x[1], "copy": x.clone(), "neg": x._neg_view()}
    state |= {"none": torch.ones(0), "nothing": torch.ones(0)}
    loaded = gt.load(written(state | {"inner": [x.detach()]}))
    assert loaded.pop("inner")[0] is loaded["a"]
    assert len(set(map(id, loaded.values()))) == len(state)
    loaded["a"].add_(1)
    for name in state.keys() - {"a"}:
        assert_same(loaded[name], state[name])


def test_a_file_saved_from_a_gpu(written, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        path = written(x := torch.arange(3.0))
    assert b"cuda:7" in path.read_bytes()
    assert_same(gt.load(path), x)


def test_shards(written, tmp_path):
    x, y = torch.ones(2), torch.arange(3)
    written({"a": x, "b": x}, "1.bin"), written({"c": y}, "2.bin")
    index = tmp_path / "m.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.bin", "b": "1.bin", "c": "2.bin"}}))
    loaded = gt.load(index)
    assert loaded["a"] is loaded["b"]
    assert_same(loaded["a"], x), assert_same(loaded["c"], y)
    for file, message in ("../1.bin", ".bin file in the same folder"), ("2.bin", "lacks it"):
        index.write_text(json.dumps({"weight_map": {"a": file}}))
        assert message in refusal(index)


def test_an_archive_that_was_compressed_or_has_no_checksums(tmp_path):
    torch.save(x := torch.arange(99.0), tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(gt.load(tmp_path / "small.pt"), x)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(x, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(gt.load(tmp_path / "m.pt"), x)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_archive_is_mapped_while_it_is_open(tmp_path):
    torch.save({"x": torch.ones(2)}, path := tmp_path / "m.pt")
    with open("/proc/self/maps") as before, open("/proc/self/maps") as after:
        with open_tensors(path):
            assert str(path) in before.read()
        assert str(path) not in after.read()


def test_each_tensor_is_freed_once_it_is_copied(written, monkeypatch):
    path, array, sources = written([torch.ones(2) for _ in range(3)]), TorchReader._array, []

    def watched(reader, name):
        assert not any(source() is not None for source in sources)
        sources.append(weakref.ref(reader._stored[name]))
        return array(reader, name)

    monkeypatch.setattr(TorchReader, "_array", watched)
    gc.disable()
    try:
        ours = weakref.ref(gt.load(path)[0]._storage)
        assert len(sources) == 3 and ours() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.cfloat(), "'a/0' has dtype complex64"),
        (lambda x: x.to_sparse(), "'a/0' is a sparse_coo tensor"),
        (lambda x: x.to_sparse_csr(), "'a/0' is a sparse_csr tensor"),
        (lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8), "'a/0' is quantized (qint8)"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]), "'a/0' is a nested tensor"),
        (lambda x: x.to("meta"), "'a/0' is a meta tensor"),
        (lambda x: x.untyped_storage(), "Storage; save only tensors"),
        (lambda x: torch.nn.Linear(1, 1), "needs torch.nn.modules.linear.Linear"),
        (lambda x: np.float32(1), "needs numpy."),
    ],
)
def test_what_has_no_counterpart_is_named(tmp_path, make, message):
    torch.save({"a": [make(torch.ones(2, 2))]}, tmp_path / "m.pt")
    assert message in refusal(tmp_path / "m.pt")


class Marker:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("variable", ["UNRELATED", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"])
def test_no_code_runs(written, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    state = {"x": torch.ones(1), "extra": Marker(marker := tmp_path / "marker")}
    assert "open, which PyTorch's weights-only loader refuses" in refusal(written(state))
    assert "default pickle_protocol" in refusal(written(state, pickle_protocol=4))
    (plain := tmp_path / "plain.pt").write_bytes(pickle.dumps(state["extra"]))
    assert "not from torch.save" in refusal(plain)
    assert not marker.exists()
    pickle.loads(plain.read_bytes()).close()
    assert marker.exists()


def test_an_object_that_the_program_allows_is_still_refused(written):
    path = written({"args": argparse.Namespace(x=torch.ones(1))})
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert "'args' is of type Namespace" in refusal(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_archives(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(path := tmp_path / "m.pt"))
    assert "TorchScript" in refusal(path)
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    assert "tar archive" in refusal(path)
    with path.open("wb") as file:
        np.savez(file, x=np.ones(1))
    assert "not from torch.save" in refusal(path)


def test_a_file_cut_short(written):
    whole = (path := written({"x": torch.ones(9)})).read_bytes()
    for length in (*range(0, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "cut short" in refusal(path)


def test_a_damaged_archive_never_gives_another_shape_or_error(tmp_path):
    torch.save({"x": torch.ones(2, 3)}, path := tmp_path / "m.pt")
    whole = path.read_bytes()
    for place, mask in zip(range(0, len(whole), 7), itertools.cycle((0x01, 0xFF, 0x10))):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ mask]) + whole[place + 1 :])
        try:
            assert gt.load(path)["x"].shape == (2, 3)
        except gt.FormatError as error:
            assert "weights_only" not in str(error)


def test_torch_must_be_installed_and_recent(written, monkeypatch):
    load = partial(gt.load, written(torch.ones(1)))
    version = type(torch.__version__)
    monkeypatch.setattr(torch, "__version__", version("2.10.0+cu128"))
    assert load().tolist() == [1]
    monkeypatch.delattr(torch, "load")
    for old in "2.5.1+cpu", "2.6.0a0+git1", "1.13.0":
        monkeypatch.setattr(torch, "__version__", version(old))
        with pytest.raises(ImportError, match=r"pip install 'torch>=2\.6'"):
            load()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(gt.Error, match=r"m\.pt needs PyTorch.*pip install torch"):
        load()


@pytest.mark.parametrize("name", ["m.pt.safetensors", "m.bin.safetensors.index.json", "m.pth.npz"])
def test_only_the_end_of_a_name_counts(tmp_path, name):
    gt.save(tmp_path / name, {"x": gt.ones(1)})
    assert gt.load(tmp_path / name)["x"].tolist() == [1]
