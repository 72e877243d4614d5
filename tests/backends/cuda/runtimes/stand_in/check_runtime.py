"""What only the stand-in can show about the CuPy runtime."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

from gputensor.backends.cuda.runtimes import cupy_runtime
from gputensor.core.errors import DeviceError
from tests.backends.cuda.kernels import fetch, put, scale_launch, scaled
from tests.fake_driver.memory import PINNED

VALUES = np.arange(100, dtype=np.float32)


def double(runtime, block=1024):
    return scaled(runtime, runtime.prepare(scale_launch(100, block)), VALUES, 2)


def test_uploads_and_launches_do_not_wait(machine, first):
    first.synchronize()
    result = double(first)
    assert len(machine.queue) == 2
    assert np.array_equal(fetch(first, result), VALUES * 2)
    assert len(machine.queue) == 0


def test_each_device_has_one_blocking_stream_of_its_own(machine, first, second):
    results = [double(first), double(second)]
    busy = [(stream.device, stream.kind) for stream in machine.queue.streams if stream.waiting]
    assert sorted(busy) == [(0, "blocking"), (1, "blocking")]
    assert [result.data.device_id for result in results] == [0, 1]
    assert np.array_equal(fetch(second, results[1]), VALUES * 2)
    assert [stream.device for stream in machine.queue.streams if stream.waiting] == [0]


@pytest.mark.parametrize("callers_device", [0, 1])
def test_the_callers_device_and_stream_are_left_alone(machine, first, second, callers_device):
    with cupy.cuda.Device(callers_device), cupy.cuda.Stream(non_blocking=True) as stream:
        for runtime in (first, second):
            assert np.array_equal(
                fetch(runtime, double(runtime, 128 << callers_device)), VALUES * 2
            )
            runtime.empty_cache()
            with pytest.raises(MemoryError):
                runtime.allocate(machine.memory.capacity)
            assert cupy.cuda.runtime.getDevice() == callers_device
            assert cupy.cuda.get_current_stream() is stream


def test_a_new_thread_can_use_the_second_device(machine, second):
    def work():
        return fetch(second, double(second)), machine.thread.context

    with ThreadPoolExecutor(1) as pool:
        result, context = pool.submit(work).result()
    assert np.array_equal(result, VALUES * 2)
    assert context is None


def test_a_reading_that_is_dropped_does_not_open_the_first_device(machine, second):
    def work():
        for _ in range(2):
            second.timed(lambda: double(second))()
        return machine.thread.context

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is None


def test_cupy_on_the_default_stream_sees_our_work(first):
    assert np.array_equal(cupy.ndarray(100, "f4", double(first).data).get(), VALUES * 2)


def test_pinned_buffers_are_reused_and_given_back(machine, first, second):
    first.empty_cache()
    before = machine.memory.used[PINNED]
    for _ in range(10):
        put(first, VALUES)
        first.synchronize()
    assert machine.memory.used[PINNED] == before + 512
    first.empty_cache()
    assert machine.memory.used[PINNED] == before


def test_the_cache_is_emptied_to_make_room(machine, first, monkeypatch):
    first.empty_cache()
    monkeypatch.setattr(machine.memory, "capacity", machine.memory.used[0] + (3 << 20))
    first.allocate(2 << 20)
    held = first.allocate(3 << 20)
    with pytest.raises(MemoryError):
        first.allocate(1 << 20)
    del held
    first.prepare(scale_launch(100, block=2048))
    assert first.cached_bytes() < 1 << 20


def test_a_small_tensor_does_not_hold_on_to_a_large_free_block(machine, first, monkeypatch):
    first.empty_cache()
    monkeypatch.setattr(machine.memory, "capacity", machine.memory.used[0] + (9 << 20))
    first.allocate(6 << 20)
    small = [first.allocate(1 << 19) for _ in range(2)]
    assert first.allocate(8 << 20)[0].nbytes == 8 << 20
    small += [first.allocate(1 << 19) for _ in range(16)]
    assert first.cached_bytes() < 1 << 19


def test_uploads_that_outrun_the_gpu_do_not_pin_their_whole_size(machine, first, monkeypatch):
    monkeypatch.setattr(cupy_runtime, "_PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(cupy_runtime, "_MOST_QUEUED_PIECES", 2)
    first.empty_cache()
    before, values = machine.memory.used[PINNED], np.arange(2 << 20, dtype=np.float32)
    array, _ = put(first, values)
    assert machine.memory.used[PINNED] == before + (2 << 20)
    assert np.array_equal(fetch(first, array), values)


def test_a_kernel_is_loaded_once_for_all_sizes(first, monkeypatch):
    first.prepare(scale_launch(100))
    monkeypatch.delattr(cupy_runtime, "_load")
    assert callable(first.prepare(scale_launch(100_001)))


def test_a_crashed_kernel_is_a_device_error(machine, first):
    machine.queue.crashed = True
    with pytest.raises(DeviceError, match=r"cuda:0: cudaErrorIllegalAddress.*a kernel crashed"):
        first.synchronize()
    machine.queue.crashed = False
