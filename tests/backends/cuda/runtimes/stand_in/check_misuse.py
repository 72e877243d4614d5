"""The stand-in must reject each planted misuse, or passing on it would mean nothing."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import cupy
import numpy as np
import pytest
from cupy.cuda import driver, runtime

from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Int
from gputensor.backends.cuda.runtimes import cupy_runtime
from tests.backends.cuda.kernels import fetch, matmul_launch, put, scale_launch, scaled

VALUES = np.arange(100, dtype=np.float32)


@pytest.fixture
def rejected(machine):
    @contextmanager
    def expect(reason):
        with pytest.raises(RuntimeError):
            yield
        [misuse] = machine.take_misuses()
        assert reason in misuse

    return expect


@pytest.fixture
def tamper(monkeypatch):
    """Have `change` edit the list of cuLaunchKernel's arguments, or what they point to."""

    def install(change):
        def launch(*arguments, real=driver.launchKernel):
            arguments = list(arguments)
            change(arguments)
            real(*arguments)

        monkeypatch.setattr(driver, "launchKernel", launch)

    return install


def launch_scale(gpu, source, target, launch=None):
    gpu.prepare(launch or scale_launch(100))([source, target], [2])


def test_a_buffer_of_the_other_device(first, second, rejected):
    (_a, mine), (theirs_array, theirs) = put(first, VALUES), put(second, VALUES)
    with rejected("a buffer of device 1 is used on device 0"):
        launch_scale(first, mine, theirs)
    with rejected("a buffer of device 1 is used on device 0"):
        fetch(first, theirs_array)


@pytest.mark.parametrize("returned_to_driver", [False, True])
def test_a_freed_buffer(first, rejected, returned_to_driver):
    first.empty_cache()
    _a, source = put(first, VALUES)
    _, target = first.allocate(4 << 20)
    del _
    if returned_to_driver:
        first.empty_cache()
    with rejected("after it was freed"):
        launch_scale(first, source, target)


def test_a_buffer_that_is_too_small(first, rejected):
    (_a, source), (_b, target) = put(first, VALUES), first.allocate(396)
    with rejected("4 bytes past its buffer"):
        launch_scale(first, source, target)


def test_a_false_alignment(first, rejected):
    (_a, source), (_b, target) = put(first, VALUES), first.allocate(512)
    with rejected("hinted as aligned"):
        launch_scale(first, source, target + 4)


def test_unordered_streams_until_an_event_joins_them(first, rejected):
    result = scaled(first, first.prepare(scale_launch(100)), VALUES, 2)
    other, host = cupy.cuda.Stream(non_blocking=True), np.empty(100, "f4")
    copy = (host.ctypes.data, result.data.ptr, 400, runtime.memcpyDeviceToHost, other.ptr)
    with rejected("share a buffer on unordered streams"):
        runtime.memcpyAsync(*copy)
    other.wait_event(first.stream.record())
    runtime.memcpyAsync(*copy)
    assert np.array_equal(host, VALUES * 2)


def test_a_pinned_buffer_that_is_released_too_early(first, rejected, monkeypatch):
    monkeypatch.setattr(cupy.cuda.Event, "done", True)
    _arrays = put(first, VALUES), put(first, VALUES + 1)
    with rejected("pinned buffer changed while it was queued"):
        first.synchronize()


def test_a_launch_without_the_right_context(first, second, rejected, monkeypatch):
    arrays = put(second, VALUES), put(second, VALUES)
    launcher = second.prepare(scale_launch(100))
    first.synchronize()
    monkeypatch.setattr(driver, "ctxSetCurrent", lambda _: None)
    call = [address for _, address in arrays], [2]
    with rejected("loaded on device 1, not on device 0"):
        launcher(*call)
    with rejected("a thread that has no context"), ThreadPoolExecutor(1) as pool:
        pool.submit(launcher, *call).result()


@pytest.mark.parametrize(
    ("position", "value", "reason"),
    [(1, 0, "on the grid"), (4, 64, "with the block"), (7, 50_000, "bytes of shared memory")],
)
def test_a_wrong_configuration(first, rejected, tamper, position, value, reason):
    tamper(lambda arguments: arguments.__setitem__(position, value))
    with rejected(reason):
        scaled(first, first.prepare(scale_launch(100)), VALUES, 2)


def test_shared_memory_that_was_not_asked_for(first, rejected, monkeypatch):
    monkeypatch.setattr(driver, "funcSetAttribute", lambda *_: None)
    monkeypatch.setattr(first, "_functions", {})
    with rejected("bytes of shared memory"):
        first.prepare(matmul_launch())([0, 0, 0], [])


def test_a_cubin_for_another_gpu_or_a_newer_driver(machine, first, rejected, monkeypatch):
    first.synchronize()
    with rejected("a cubin for sm_80"):
        driver.moduleLoadData(compile_launch(scale_launch(100), KNOWN_GPUS["a100"]).cubin)
    monkeypatch.setattr(machine, "driver", (11, 8))
    with rejected("is loaded by an older driver"):
        driver.moduleLoadData(compile_launch(scale_launch(100), first.gpu).cubin)


def test_the_cubin_of_another_variant(first, rejected, monkeypatch):
    hinted = cupy_runtime.compile_launch(scale_launch(128), first.gpu, 12)
    monkeypatch.setattr(cupy_runtime, "compile_launch", lambda *_: hinted)
    with rejected("compiled for other types, hints or constants"):
        scaled(first, first.prepare(scale_launch(100)), VALUES, 2)


def test_a_kernel_that_leaves_its_operand(first, rejected):
    launch = scale_launch(100)
    launch = replace(launch, arguments=(*launch.arguments[:2], Int(101), *launch.arguments[3:]))
    _result = scaled(first, first.prepare(launch), VALUES, 2)
    with rejected("kernel scale, program 0"):
        first.synchronize()


def test_the_raw_bytes_decide_the_result(first, tamper):
    (_a, source), (_b, other_source) = put(first, VALUES), put(first, VALUES + 1)
    result, target = put(first, np.zeros(100, "f4"))

    def change(arguments):
        table = (ctypes.c_size_t * 4).from_address(arguments[9])
        ctypes.c_uint64.from_address(table[0]).value = other_source
        ctypes.c_int32.from_address(table[2]).value = 3
        ctypes.c_float.from_address(table[3]).value = 10

    tamper(change)
    launch_scale(first, source, target)
    assert fetch(first, result)[:5].tolist() == [10, 20, 30, 0, 0]
