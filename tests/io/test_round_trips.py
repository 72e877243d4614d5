import json
import weakref

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gputensor as gt
from gputensor.core.dtypes import ALL_DTYPES
from gputensor.core.layout import spec_of
from gputensor.io.files import open_tensors
from gputensor.io.safetensors_file import SafetensorsReader

INDEX = "m.safetensors.index.json"
DICT_FILES = ["m.safetensors", INDEX, "m.npz"]


def contents(tensors):
    return {name: (x.dtype, x.shape, x.to_bytes()) for name, x in tensors.items()}


def layouts():
    x = gt.arange(12.0).reshape(3, 4)
    return {
        "plain": x,
        "transposed": x.T,
        "strided": x[1:, ::2],
        "broadcast": x[0].broadcast_as((2, 4)),
        "rank 0": x[1, 1],
        "empty": x[:0],
        "file": gt.tensor([-0.0, gt.inf, float("nan")], requires_grad=True),
        "模型/allow_pickle.npy": x > 4,
    }


@pytest.mark.parametrize("name", DICT_FILES)
def test_every_layout_comes_back(device, tmp_path, name):
    tensors = layouts()
    gt.save(tmp_path / name, tensors)
    loaded = gt.load(str(tmp_path / name))
    assert contents(loaded) == contents(tensors)
    assert all(x.device is device and not x.requires_grad for x in loaded.values())
    assert gt.load(tmp_path / name, "cpu")["plain"].device == "cpu"
    gt.save(tmp_path / name, {})
    assert gt.load(tmp_path / name) == {}


def test_safetensors_agrees_with_pytorch_on_every_dtype(tmp_path):
    tensors = {dtype.name: gt.arange(6).reshape(2, 3).cast(dtype).T for dtype in ALL_DTYPES}
    gt.save(tmp_path / "ours.safetensors", tensors, metadata={"format": "pt"})
    theirs = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    assert contents({name: gt.tensor(x) for name, x in theirs.items()}) == contents(tensors)
    safetensors.torch.save_file(theirs, tmp_path / "theirs.safetensors", {"a": "é"})
    assert contents(gt.load(tmp_path / "theirs.safetensors")) == contents(tensors)
    assert gt.load_metadata(tmp_path / "theirs.safetensors") == {"a": "é"}
    with safetensors.safe_open(tmp_path / "ours.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_numpy_reads_what_is_saved(tmp_path):
    tensors = layouts()
    gt.save(tmp_path / "a.npz", tensors)
    with np.load(tmp_path / "a.npz") as archive:
        for name, tensor in tensors.items():
            gt.save(tmp_path / "a.npy", tensor)
            for array in (archive[name], np.load(tmp_path / "a.npy"), gt.load(tmp_path / "a.npy")):
                np.testing.assert_array_equal(np.asarray(array), tensor.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [">f8", ">f2", ">i2", "<u4", "?"])
@pytest.mark.parametrize("order", "CF")
def test_numpy_files_give_their_logical_values(tmp_path, dtype, order):
    array = np.arange(6).reshape(2, 3).astype(dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array)
    for tensor in (gt.load(tmp_path / "a.npy"), gt.load(tmp_path / "a.npz")["x"]):
        assert tensor.tolist() == array.tolist() and tensor.dtype.size_in_bytes == array.itemsize


def test_unaligned_data_and_loose_bools(device, tmp_path):
    header = json.dumps(
        {
            "mask": {"dtype": "BOOL", "shape": [2], "data_offsets": [0, 2]},
            "x": {"dtype": "F32", "shape": [2], "data_offsets": [2, 10]},
        }
    ).encode()
    header += b" " * (-len(header) % 8 + 1)
    data = b"\0\2" + np.array([1.5, -2], "<f4").tobytes()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    loaded = gt.load(tmp_path / "m.safetensors")
    assert (loaded["x"] * 2).tolist() == [3, -4] and loaded["mask"].to_bytes() == b"\0\1"


@pytest.mark.parametrize("name", DICT_FILES)
def test_ties_and_only_ties_survive(tmp_path, name):
    x = gt.randn((2, 2))
    tensors = {"embed": x, "equal": x.copy(), "transposed": x.T, "a head": x.detach()}
    gt.save(tmp_path / name, tensors, **({"max_shard_bytes": 16} if name == INDEX else {}))
    loaded = gt.load(tmp_path / name)
    assert contents(loaded) == contents(tensors) and gt.load_metadata(tmp_path / name) == {}
    assert [key for key in tensors if loaded[key] is loaded["embed"]] == ["embed", "a head"]


def test_other_libraries_read_files_with_ties(tmp_path):
    x = gt.ones(2)
    for name in ("m.safetensors", "m.npz"):
        gt.save(tmp_path / name, {"embed": x, "head": x})
    assert list(safetensors.numpy.load_file(tmp_path / "m.safetensors")) == ["embed"]
    with np.load(tmp_path / "m.npz") as archive:
        assert archive["embed"].tolist() == archive["head"].tolist() == [1, 1]


def test_shards_have_the_usual_layout_and_replace_the_old_set(tmp_path):
    tensors = {"a": gt.ones(2), "b": gt.ones(2), "large": gt.ones(9), "c": gt.ones(1)}
    gt.save(tmp_path / INDEX, tensors, max_shard_bytes=16, metadata={"step": "1"})
    index = json.loads((tmp_path / INDEX).read_text())
    files = [f"m-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)]
    assert index == {"metadata": {"total_size": 56}, "weight_map": dict(zip(tensors, files))}
    assert torch.equal(safetensors.torch.load_file(tmp_path / files[2])["large"], torch.ones(9))
    assert gt.load_metadata(tmp_path / INDEX) == {"step": "1"}
    for limit, count in [(16, 3), (16, 3), (99, 1)]:
        tensors["a"] += 1
        gt.save(tmp_path / INDEX, tensors, max_shard_bytes=limit)
        assert contents(gt.load(tmp_path / INDEX)) == contents(tensors)
        assert len(list(tmp_path.iterdir())) == count + 1


def test_foreign_shards_may_be_links_and_are_never_deleted(tmp_path):
    safetensors.numpy.save_file({"x": np.ones(2)}, tmp_path / "blob")
    (tmp_path / "part.safetensors").symlink_to("blob")
    (tmp_path / INDEX).write_text('{"weight_map": {"x": "part.safetensors"}}')
    assert gt.load(tmp_path / INDEX)["x"].tolist() == [1, 1]
    gt.save(tmp_path / INDEX, {"y": gt.ones(1)})
    assert (tmp_path / "part.safetensors").exists()


@pytest.mark.parametrize("name", DICT_FILES)
def test_the_lazy_reader(tmp_path, name):
    x = gt.arange(6).reshape(2, 3)
    gt.save(tmp_path / name, {"x": x, "tied": x})
    with open_tensors(tmp_path / name) as reader:
        assert reader.specs == dict.fromkeys(("x", "tied"), spec_of((2, 3), gt.i64))
        assert reader.read("tied").tolist() == x.tolist()
        with pytest.raises(gt.FormatError, match="no tensor 'y'"):
            reader.read("y")


def test_the_host_holds_one_tensor_at_a_time(kernel_device, tmp_path, monkeypatch):
    gt.save(tmp_path / "m.safetensors", {name: gt.ones(4, device="cpu") for name in "abc"})
    read, arrays = SafetensorsReader._array, []

    def watched(self, name):
        assert all(array() is None for array in arrays)
        array = read(self, name)
        arrays.append(weakref.ref(array))
        return array

    monkeypatch.setattr(SafetensorsReader, "_array", watched)
    assert len(gt.load(tmp_path / "m.safetensors")) == len(arrays) == 3
