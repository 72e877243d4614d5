"""CUDA graphs on the CuPy runtime, and the stand-in's rules for them."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cupy.cuda import driver

from gputensor.backends.cuda.launch import BoundLaunch
from gputensor.backends.cuda.runtimes import cupy_runtime
from gputensor.core.errors import OutOfMemoryError
from tests.backends.cuda.kernels import fetch, put, scale_launch, scaled
from tests.fake_driver.graphs import Graph

VALUES = np.arange(100, dtype=np.float32)


class Chain:
    """Two launches of one kernel, which give six times the values."""

    def __init__(self, runtime, block=1024):
        self.runtime = runtime
        self.arrays, (a, b, c) = zip(*(put(runtime, VALUES) for _ in range(3)))
        launch = scale_launch(100, block)
        self.launches = [BoundLaunch(launch, [a, b], [2]), BoundLaunch(launch, [b, c], [3])]

    def capture(self):
        return self.runtime.capture(self.launches)

    def holds(self, factor):
        return np.array_equal(fetch(self.runtime, self.arrays[2]), VALUES * factor)


@pytest.fixture
def meanwhile(monkeypatch):
    """Call a function just before the next launch."""

    def install(function):
        def launch(*arguments, real=driver.launchKernel):
            monkeypatch.undo()
            function()
            real(*arguments)

        monkeypatch.setattr(driver, "launchKernel", launch)

    return install


def live_graphs(machine):
    return sum(isinstance(each, Graph) and each.device == 0 for each in machine._objects.values())


def test_a_capture_runs_nothing_and_a_replay_is_queued_on_the_devices_stream(machine, second):
    chain = Chain(second, block=64)  # a kernel that has yet to be loaded
    replay = chain.capture()
    assert chain.holds(1)
    launches = machine.kernels.launch_count, machine.graphs.launch_count + 1
    replay()
    assert (machine.kernels.launch_count, machine.graphs.launch_count) == launches
    assert [(s.device, s.kind) for s in machine.queue.streams if s.waiting] == [(1, "blocking")]
    assert chain.holds(6)
    assert cupy.cuda.runtime.getDevice() == 0


def test_other_threads_go_on_working_during_a_capture(first, meanwhile):
    def work():
        cupy.cuda.Stream.null.synchronize()
        result = fetch(first, scaled(first, first.prepare(scale_launch(100)), VALUES, 5))
        first.empty_cache()
        assert np.array_equal(result, VALUES * 5)

    chain = Chain(first)
    with ThreadPoolExecutor(1) as pool:
        meanwhile(lambda: pool.submit(work).result())
        chain.capture()()
    assert chain.holds(6)


def test_an_interrupted_capture_leaves_nothing_behind(machine, first, meanwhile):
    def interrupt():
        raise KeyboardInterrupt

    chain = Chain(first)
    first.empty_cache()
    meanwhile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chain.capture()
    cupy.cuda.runtime.deviceSynchronize()
    assert live_graphs(machine) == 0
    assert chain.holds(1)
    chain.capture()()
    assert chain.holds(6)


def test_a_capture_that_finds_no_room_empties_the_pool_and_tries_again(first, monkeypatch):
    def record(*arguments, real=cupy_runtime.record_graph):
        if first.cached_bytes() >= 1 << 24:
            raise OutOfMemoryError
        return real(*arguments)

    chain = Chain(first)
    first.allocate(1 << 24)
    monkeypatch.setattr(cupy_runtime, "record_graph", record)
    chain.capture()()
    assert chain.holds(6)


def test_a_graph_lasts_as_long_as_its_replay_and_its_queued_work(machine, first):
    chain = Chain(first)
    first.empty_cache()
    replay = chain.capture()
    first.empty_cache()
    replay()
    one_graph = live_graphs(machine)
    del replay
    for _ in range(3):
        chain.capture()
    assert live_graphs(machine) == one_graph > 0
    first.empty_cache()
    assert live_graphs(machine) == 0
    assert chain.holds(6)


@pytest.mark.parametrize(
    ("reason", "forbidden"),
    [
        ("waiting for the device", lambda _: cupy.cuda.runtime.deviceSynchronize()),
        ("an allocation", lambda _: cupy.cuda.runtime.malloc(16)),
        ("a module is loaded", lambda runtime: runtime.prepare(scale_launch(100, 32))),
    ],
)
def test_what_a_capture_forbids_fails_it_and_no_more(machine, first, meanwhile, reason, forbidden):
    chain = Chain(first)
    meanwhile(lambda: forbidden(first))
    with pytest.raises(RuntimeError):
        chain.capture()
    assert machine.take_misuses() == [f"{reason} during a capture"]
    chain.capture()()
    assert chain.holds(6)


def test_a_capturing_blocking_stream_forbids_waits_and_the_null_stream(machine, first):
    stream, runtime = cupy.cuda.Stream(), cupy.cuda.runtime
    for handle, reason in (
        (stream.ptr, "a wait, an event or a copy"),
        (0, "use of the null stream"),
    ):
        stream.begin_capture()
        with pytest.raises(RuntimeError):
            runtime.streamSynchronize(handle)
        assert machine.take_misuses() == [f"{reason} during a capture"]
        with pytest.raises(RuntimeError, match="cudaErrorStreamCaptureInvalidated"):
            runtime.streamEndCapture(stream.ptr)


def test_a_replay_on_freed_memory_is_rejected(machine, first):
    chain = Chain(first)
    replay = chain.capture()
    del chain
    replay()
    assert machine.take_misuses() == ["a buffer is used after it was freed"]
