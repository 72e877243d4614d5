import errno
import fcntl
import itertools
import json
import os
import resource
import stat
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gputensor as gt
from gputensor.io import safetensors_file

INDEX = "m.safetensors.index.json"
FILES = ["m.safetensors", INDEX, "m.npz", "m.npy"]


def save(path, value, size=4):
    x = gt.full(size, value)
    options = {"max_shard_bytes": 1} if path.name == INDEX else {}
    gt.save(path, x if path.suffix == ".npy" else {"a": x, "b": x.copy()}, **options)


def stored(path):
    loaded = gt.load(path)
    return {
        v for x in (loaded.values() if isinstance(loaded, dict) else [loaded]) for v in x.tolist()
    }


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(path, message):
    with pytest.raises(gt.FormatError, match=message) as caught:
        gt.load(path)
    assert path.name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("name", FILES)
def test_an_interrupt_at_any_step_leaves_the_old_or_the_new(tmp_path, monkeypatch, name):
    outcomes = []
    for steps in itertools.count():
        folder = tmp_path / str(steps)
        folder.mkdir()
        save(path := folder / name, 1.0)
        before, calls = snapshot(folder), itertools.count()

        def fsync(descriptor, calls=calls, steps=steps):
            if next(calls) == steps:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                save(path, 2.0)
                break
            except KeyboardInterrupt:
                outcomes.append(stored(path))
        assert outcomes[-1] == {2.0} or snapshot(folder) == before
    # Every file is synced before its rename, and its folder afterwards.
    assert outcomes == [{1.0}] * (5 if name == INDEX else 1) + [{2.0}]


@pytest.mark.parametrize("name", FILES)
def test_a_full_disk_leaves_the_old_file(tmp_path, name):
    save(tmp_path / name, 1.0)
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError):
            save(tmp_path / name, 2.0, size=300)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", FILES)
def test_permissions_are_the_usual_ones_or_the_old_files(tmp_path, name):
    umask = os.umask(0o027)
    try:
        save(tmp_path / name, 1.0)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    save(tmp_path / name, 2.0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_a_link_is_replaced_and_its_target_kept(tmp_path):
    save(tmp_path / "cached.npy", 1.0)
    (tmp_path / "m.npy").symlink_to("cached.npy")
    save(tmp_path / "m.npy", 2.0)
    assert (stored(tmp_path / "cached.npy"), stored(tmp_path / "m.npy")) == ({1.0}, {2.0})


def test_a_pending_fault_stops_the_save(kernel_device, tmp_path):
    innocent = gt.ones(2, device="cpu")
    gt.ones(2)[gt.tensor([5])]
    with pytest.raises(gt.IndexRangeError):
        gt.save(tmp_path / "m.safetensors", {"x": innocent})
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("name", "make", "options", "message"),
    [
        ("m.npy", lambda x: x.cast(gt.bf16), {}, "bf16.*safetensors"),
        ("m.npz", lambda x: {"a": x, "b": x.cast(gt.bf16)}, {}, "'b' is bf16"),
        ("m.npy", lambda x: {"a": x}, {}, "one tensor"),
        ("m.npz", lambda x: {"a": x}, {"metadata": {"a": "b"}}, "no metadata"),
        ("m.npz", lambda x: {"a\0b": x}, {}, "cannot hold the name"),
        ("m.safetensors", lambda x: x, {}, "dict of tensors"),
        ("m.npz", lambda x: {"a": {"b": x}}, {}, "flat dict"),
        ("m.safetensors", lambda x: {"a": [x, {1, 2}]}, {}, "a/1 is a value of type set"),
        ("m.safetensors", lambda x: {1.5: x}, {}, "must be text or an int"),
        ("m.safetensors", lambda x: {"a": [gt.phantom(1)]}, {}, "a/0 is a meta"),
        ("m.safetensors", lambda x: {"a": "b" * 2**24}, {}, "over 16 MiB"),
        (INDEX, lambda x: {"a": 1}, {}, "no tensors"),
        ("m.safetensors", lambda x: {"__metadata__": x}, {}, "cannot hold the name"),
        ("m.safetensors", lambda x: {"a": gt.phantom(1)}, {}, "a is a meta"),
        ("m.safetensors", lambda x: {"a": x}, {"metadata": {"step": 1}}, "'step'"),
        ("m.safetensors", lambda x: {"a": x}, {"metadata": {"gputensor.ties": ""}}, "reserved"),
        ("m.safetensors", lambda x: {"a": x}, {"max_shard_bytes": 1}, "index.json"),
        (INDEX, lambda x: {"a": x}, {"max_shard_bytes": 0}, "at least 1"),
        ("m.pt", lambda x: {"a": x}, {}, "does not write; use .safetensors"),
        ("m.bin.index.json", lambda x: {"a": x}, {}, "does not write"),
        ("m", lambda x: {"a": x}, {}, "must end in"),
    ],
)
def test_a_refused_save_writes_nothing(tmp_path, name, make, options, message):
    with pytest.raises(gt.Error, match=message):
        gt.save(tmp_path / name, make(gt.ones(2)), **options)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_missing_files_and_folders_are_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name):
        gt.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        save(tmp_path / "absent" / name, 1.0)
    (tmp_path / name).mkdir()
    for call in (gt.load, lambda path: save(path, 1.0)):
        with pytest.raises(IsADirectoryError):
            call(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_short_is_refused(tmp_path, name):
    save(path := tmp_path / name, 1.0)
    whole = path.read_bytes().rstrip(b"\n")
    for length in (*range(0, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(path, "cut short|not JSON")


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.npy"])
def test_a_damaged_byte_gives_no_other_error(tmp_path, name):
    save(path := tmp_path / name, 1.0)
    whole, refused = path.read_bytes(), 0
    for place, mask in zip(range(len(whole)), itertools.cycle((0x01, 0xFF, 0x10))):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ mask]) + whole[place + 1 :])
        try:
            gt.load(path)
        except gt.FormatError:
            refused += 1
    assert refused > len(whole) // 2


@pytest.mark.parametrize("shape", [[2**40], [2**62, 2**62], [0, 2**62, 2**62], [-1], [1] * 99])
def test_an_absurd_shape_is_refused(tmp_path, shape):
    data = b"" if 0 in shape else bytes(4)
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, len(data)]}
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    with (tmp_path / "m.npy").open("wb") as file:
        fields = {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)}
        np.lib.format.write_array_header_1_0(file, fields)
        file.write(data)
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.write(tmp_path / "m.npy", "x.npy")
    for path in tmp_path.iterdir():
        assert_refused(path, "cannot load")


def test_unsupported_dtypes_are_named(tmp_path):
    eight_bits = torch.zeros(2, dtype=torch.float8_e4m3fn)
    safetensors.torch.save_file({"x": eight_bits}, tmp_path / "m.safetensors")
    assert_refused(tmp_path / "m.safetensors", "'x' has dtype F8_E4M3")
    for dtype in ("complex64", "uint64", "<U3", "V2"):
        np.save(tmp_path / "m.npy", np.zeros(2, dtype))
        assert_refused(tmp_path / "m.npy", f"dtype .?{dtype}")


def test_numpys_objects_are_not_unpickled(tmp_path):
    objects = np.array([{}], object)
    np.save(tmp_path / "m.npy", objects)
    np.savez(tmp_path / "m.npz", x=objects)
    for path in tmp_path.iterdir():
        assert_refused(path, "pickle")


@pytest.mark.parametrize("name", FILES)
def test_a_git_lfs_pointer_is_recognized(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    assert_refused(tmp_path / name, "git lfs pull")


def test_shards_stay_in_the_folder_and_must_hold_their_tensors(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    for place in (tmp_path, folder):
        save(place / "s.safetensors", 1.0)
    for file in ("../s.safetensors", str(tmp_path / "s.safetensors"), "s.bin", 3):
        (folder / INDEX).write_text(json.dumps({"weight_map": {"a": file}}))
        assert_refused(folder / INDEX, "same folder")
    (folder / INDEX).write_text('{"weight_map": {"c": "s.safetensors"}}')
    assert_refused(folder / INDEX, "'c' in s.safetensors")
    (folder / "s.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"s\.safetensors"):
        gt.load(folder / INDEX)


@pytest.mark.parametrize("ties", ["", "[]", '{"b": "absent"}', '{"b": "b"}', '{"b": []}'])
def test_bad_ties_are_refused(tmp_path, ties):
    path = tmp_path / "m.safetensors"
    safetensors.numpy.save_file({"a": np.ones(1)}, path, {"gputensor.ties": ties})
    assert_refused(path, "gputensor.ties")


def test_libraries_load_only_when_needed(tmp_path):
    gt.save(tmp_path / "m.safetensors", {"x": gt.ones(1, dtype=gt.bf16)})
    script = (
        "import sys, gputensor\n"
        "assert not {'safetensors', 'ml_dtypes', 'torch', 'triton'} & set(sys.modules)\n"
        "assert gputensor.load(sys.argv[1], 'cpu')['x'].tolist() == [1]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.safetensors"], check=True)


def test_a_nested_dict_for_npz_and_bare_metadata_are_told_the_fix(tmp_path):
    flat = {"weight": gt.zeros(2)}
    with pytest.raises(gt.FormatError, match=r"save others to \.safetensors"):
        gt.save(tmp_path / "m.npz", {"model": flat})
    with pytest.raises(gt.KindError, match="metadata must be a dict"):
        gt.save(tmp_path / "m.safetensors", flat, metadata="step 3")
    assert not any(tmp_path.iterdir())


def test_a_file_is_byte_for_byte_what_the_library_writes(tmp_path):
    x = gt.ones((2, 3))
    gt.save(path := tmp_path / "m.safetensors", {"x": x}, metadata={"a": "b"})
    assert path.read_bytes() == safetensors.numpy.save({"x": x.numpy()}, {"a": "b"})


def test_values_that_another_tool_has_edited_load(tmp_path):
    gt.save(path := tmp_path / "m.safetensors", {"é": gt.ones(2)}, metadata={"a": "é\n"})
    with safetensors.safe_open(path, "np") as file:
        edited, metadata = {"é": file.get_tensor("é") * 2}, file.metadata()
    safetensors.numpy.save_file(edited, path, metadata)
    assert stored(path) == {2.0} and gt.load_metadata(path) == {"a": "é\n"}


@pytest.mark.parametrize("locks", [True, False])
def test_two_savers_of_one_index_leave_one_whole_set(tmp_path, monkeypatch, locks):
    """The second starts when the first has chosen its names, and runs as far as it can."""
    write, flock = safetensors_file.write_safetensors, fcntl.flock
    stuck, second = threading.Event(), []

    def note_waiting(file, operation):
        if not locks:
            raise OSError(errno.ENOSYS, "no locks")
        if second:
            stuck.set()
        flock(file, operation)

    def start_second(*arguments, **options):
        if not second:
            second.append(None)
            second[0] = pool.submit(save, tmp_path / INDEX, 2.0)
            second[0].add_done_callback(lambda _: stuck.set())
            assert stuck.wait(60)
        elif threading.current_thread() is threading.main_thread():
            assert stored_so_far() <= {1.0}, "the first saver writes over the second's shards"
        write(*arguments, **options)

    def stored_so_far():
        return {value for path in tmp_path.glob("*.safetensors") for value in stored(path)}

    monkeypatch.setattr(fcntl, "flock", note_waiting)
    monkeypatch.setattr(safetensors_file, "write_safetensors", start_second)
    with ThreadPoolExecutor(1) as pool:
        save(tmp_path / INDEX, 1.0)
    assert isinstance(second[0].exception(), type(None) if locks else FileExistsError)
    assert stored(tmp_path / INDEX) == {2.0 if locks else 1.0} and len(snapshot(tmp_path)) == 3


def test_equal_contents_give_equal_bytes(tmp_path):
    metadata = {key: f'{key} "é" \\ \n\x01\x7f\u2028 😀' for key in "abcdefgh"}
    paths = [tmp_path / f"{n}.safetensors" for n in range(2)]
    for path in paths:
        gt.save(path, {"x": gt.ones(3)}, metadata=metadata)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert gt.load_metadata(paths[0]) == metadata and gt.load(paths[0])["x"].tolist() == [1, 1, 1]
