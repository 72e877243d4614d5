import os
import subprocess
import sys
import threading

import pytest

import gputensor as gt


def python(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_importing_and_using_the_cpu_load_no_heavy_library():
    script = """
import sys, gputensor as gt
heavy = {"cupy", "triton", "ml_dtypes", "torch", "safetensors", "huggingface_hub", "tokenizers"}
print(sorted(heavy & set(sys.modules)))
gt.randn(3, device="cpu", requires_grad=True).softmax(0).backward()
print(sorted(heavy & set(sys.modules)))
"""
    assert python(script).stdout == "[]\n[]\n"


def test_the_variable_picks_the_default_and_a_bad_one_is_named():
    script = "import gputensor as gt; print(gt.zeros(1).device)"
    assert python(script, GPUTENSOR_DEVICE="emulated").stdout == "emulated\n"
    assert (
        "GPUTENSOR_DEVICE: 'gpu' is not a device" in python(script, GPUTENSOR_DEVICE="gpu").stderr
    )


def test_an_error_that_is_never_read_is_reported_at_exit():
    result = python("import gputensor as gt; gt.arange(3)[[7]]", GPUTENSOR_DEVICE="emulated")
    assert "index 7 is out of range" in result.stderr


def test_names():
    assert gt.Device("cuda") is gt.Device("cuda:0") and gt.Device("cuda:1").index == 1
    assert gt.Device("cuda:0") == "cuda" and gt.Device("cuda:1") != "cuda"
    assert (gt.Device("cpu").type, str(gt.Device("cpu"))) == ("cpu", "cpu")
    for name in ("gpu", "cuda:", "cuda:-1", "cpu:0", 0):
        with pytest.raises(gt.DeviceError, match="is not a device"):
            gt.Device(name)


def test_asking_for_a_missing_gpu_never_falls_back():
    for ask in (lambda: gt.zeros(1, device="cuda:99"), lambda: gt.set_default_device("cuda:99")):
        with pytest.raises(gt.DeviceError):
            ask()


def test_a_with_block_is_for_its_thread_and_the_set_default_for_all():
    seen = []

    def look():
        seen.append(str(gt.zeros(1).device))

    gt.set_default_device("emulated")
    try:
        with gt.Device("emulated"), gt.Device("cpu"):
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            look()
    finally:
        gt.set_default_device(None)
    assert seen == ["emulated", "cpu"]


def test_a_move_gives_a_contiguous_leaf(kernel_device):
    x = gt.arange(6.0, device="cpu", requires_grad=True).reshape(2, 3).T
    moved = x.to_device(kernel_device)
    assert x.cpu() is x and moved.to(kernel_device) is moved and moved.tolist() == x.tolist()
    assert moved.is_leaf and moved.requires_grad and moved.is_contiguous()
    assert (x.to("bf16").dtype, x.to(kernel_device, gt.i8).device) == (gt.bf16, moved.device)
    assert gt.tensor(1.0).cpu().shape == ()
    for mix in (lambda: x + moved, lambda: x @ moved.T, lambda: x.detach().copy_(moved)):
        with pytest.raises(gt.DeviceError, match="to_device"):
            mix()


def test_memory_is_counted_until_it_is_freed(device):
    before = gt.memory_stats()
    x = gt.zeros(1000)
    view = x[:1]
    del x
    during = gt.memory_stats()
    del view
    gt.empty_cache()
    assert during.allocated_bytes - before.allocated_bytes == 4000
    assert min(during.peak_bytes, during.reserved_bytes) >= during.allocated_bytes
    assert gt.memory_stats().allocated_bytes == before.allocated_bytes


def test_absurd_sizes_are_refused_and_the_device_goes_on(device):
    with pytest.raises(gt.OutOfMemoryError, match="4,000,000,000,000,000 more bytes"):
        gt.zeros(10**15)
    for shape in ((2**40, 2**40), (2**40, 2**40, 0), (1,) * 33):
        with pytest.raises(gt.ShapeError):
            gt.zeros(shape)
    assert gt.ones(1).item() == 1


def test_a_meta_tensor_gets_storage_from_copy(device):
    x = gt.phantom((2, 3), dtype=gt.bf16)
    identity, row = x.id, x[1]
    assert (x @ x.T + gt.ones(2, dtype=gt.bf16)).is_meta
    reads = (x.tolist, x.cpu, x.to_bytes, lambda: gt.ones(3, dtype=gt.bf16).copy_(row))
    for read in reads:
        with pytest.raises(gt.MetaTensorError):
            read()
    with pytest.raises(gt.ShapeError):
        x.copy_(gt.ones(2, dtype=gt.bf16))
    assert x.is_meta
    row.copy_(gt.ones(3, dtype=gt.bf16))
    assert (x.id, x.tolist()) == (identity, [[0, 0, 0], [1, 1, 1]])
