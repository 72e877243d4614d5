"""A real GPU. CuPy supplies its memory, its stream, copies and launches, and computes nothing."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gputensor.backends.cuda.compiling.compiler import compile_ahead, compile_launch
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel
from gputensor.backends.cuda.driver import Libcuda
from gputensor.backends.cuda.launch import BoundLaunch, Launch, Launcher
from gputensor.backends.cuda.runtimes.launcher import (
    FIRST_ARCH,
    FIRST_DRIVER,
    Context,
    make_launcher,
    waiting_first,
)
from gputensor.core.backend import Reading
from gputensor.core.dtypes import Bytes

T = TypeVar("T")

_BYTE = np.dtype(np.uint8)
_SHARED_MEMORY_WITHOUT_ASKING = 48 * 1024

# Uploads go in pieces, so that a large one reuses a few pinned buffers instead of pinning its size.
_PIECE_BYTES = 8 << 20
_MOST_QUEUED_PIECES = 32

# A pool cuts up its free blocks, and gives one back only when it is whole again. Small tensors have
# their own, or a loss that is kept could hold on to the gigabytes that the logits left.
_LARGE_BYTES = 1 << 20


class _Allocation:
    """As much of a CuPy array of bytes as is used here. A whole one is slow to make."""

    __slots__ = ("data", "nbytes")

    data: Any  # CuPy's pointer, which gives the memory back to the pool when it dies
    nbytes: int


class CupyRuntime:
    """Every call names this runtime's own stream, so CuPy's current stream is never touched."""

    def __init__(self, libcuda: Libcuda, index: int) -> None:
        self.gpu = libcuda.describe(index)
        self._driver_major = libcuda.version.major
        self.can_start_early = self.gpu.arch >= FIRST_ARCH and libcuda.version >= FIRST_DRIVER
        self.context = Context(libcuda, index)
        self.stream = self.context.call(cupy.cuda.Stream)
        # Pools of our own: their blocks are used only on our stream, so a freed one can be handed
        # out while work on it is still queued.
        self._pools = [self.context.call(cupy.cuda.memory.SingleDeviceMemoryPool) for _ in range(2)]
        self._pinned_pool = cupy.cuda.PinnedMemoryPool()
        self._uploads: deque[tuple[Any, Any]] = deque()  # each one's event and pinned buffer
        self._uploads_lock = threading.RLock()
        self._functions: dict[CompiledKernel, int] = {}
        self._unused: list[object] = []  # graphs and events, to destroy with this GPU selected

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        block, malloc = _Allocation(), self._pools[nbytes >= _LARGE_BYTES].malloc
        try:
            block.data = self.context.call(malloc, nbytes)
        except MemoryError:  # CuPy has emptied this pool in vain, and knows nothing of the other
            self.empty_cache()
            block.data = self.context.call(malloc, nbytes)
        block.nbytes = nbytes
        return block, block.data.ptr

    def upload(self, array: Any, data: Bytes) -> None:
        if data.nbytes != array.nbytes:
            raise ValueError(f"cannot fill {array.nbytes} bytes with {data.nbytes}")
        for start in range(0, data.nbytes, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            self.context.call(self._upload_piece, array.data.ptr + start, piece)

    def download(self, array: Any, start: int, nbytes: int) -> Bytes:
        data = np.empty(nbytes, _BYTE)
        if nbytes:
            source, kind = array.data.ptr + start, runtime.memcpyDeviceToHost
            copy = (data.ctypes.data, source, nbytes, kind, self.stream.ptr)
            self.context.call(runtime.memcpyAsync, *copy)
        self.synchronize()
        return data

    def compile_ahead(self, launches: Sequence[Launch]) -> None:
        compile_ahead(launches, self.gpu, self._driver_major)

    def prepare(self, launch: Launch) -> Launcher:
        return self._launcher(launch, self.stream)

    def capture(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        self.context.call(self._unused.clear)  # CUDA keeps a graph until its launches are done
        graph = self._making_room(record_graph, launches, self._launcher)
        return self._holding(graph, partial(self.context.call, graph.launch, self.stream))

    def timed(self, work: Callable[[], object]) -> Reading:
        self.context.call(self._unused.clear)
        start, end = (self.context.call(cupy.cuda.Event) for _ in range(2))
        self.context.call(self.stream.record, start)
        work()
        self.context.call(self.stream.record, end)

        def seconds() -> float:
            end.synchronize()
            return float(runtime.eventElapsedTime(start.ptr, end.ptr)) / 1000

        return self._holding((start, end), partial(self.context.call, seconds))

    def synchronize(self) -> None:
        self.context.call(runtime.streamSynchronize, self.stream.ptr)
        if self._uploads:
            self.context.call(self._release_finished_uploads)

    def keep_until_done(self, owner: object) -> None:
        """Hold another library's array for the work queued so far, which its pool cannot see."""
        event = self.context.call(partial(cupy.cuda.Event, disable_timing=True))
        self._uploads.append((self.context.call(self.stream.record, event), owner))
        self.context.call(self._release_finished_uploads)

    def cached_bytes(self) -> int:
        return sum(pool.free_bytes() for pool in self._pools)

    def empty_cache(self) -> None:
        self.synchronize()
        self.context.call(self._release_finished_uploads)
        self.context.call(self._unused.clear)
        for pool in (self._pinned_pool, *self._pools):
            self.context.call(pool.free_all_blocks)

    def _launcher(self, launch: Launch, stream: Any) -> Launcher:
        kernel = compile_launch(launch, self.gpu, self._driver_major)
        if launch.early:
            waiting = waiting_first(kernel)
            launch, kernel = replace(launch, early=waiting is not None), waiting or kernel
        if kernel not in self._functions:
            self._functions[kernel] = self._making_room(_load, kernel)
        return make_launcher(launch, kernel, self._functions[kernel], self.context, stream.ptr)

    def _making_room(self, function: Callable[..., T], *arguments: Any) -> T:
        """Code and graphs need device memory too, and the pool may hold it all."""
        try:
            return self.context.call(function, *arguments)
        except MemoryError:
            self.empty_cache()
            return self.context.call(function, *arguments)

    def _holding(self, resource: object, user: T) -> T:
        """Destroying anything on a thread that has no GPU selected would open GPU 0."""
        weakref.finalize(user, self._unused.append, resource).atexit = False
        return user

    def _upload_piece(self, address: int, piece: Bytes) -> None:
        self._release_finished_uploads()
        if piece.nbytes >= _LARGE_BYTES and len(self._uploads) >= _MOST_QUEUED_PIECES:
            self.synchronize()  # or a host that outruns the bus would pin a whole model
        pinned = self._pinned_pool.malloc(piece.nbytes)
        np.frombuffer(pinned, _BYTE, piece.nbytes)[:] = piece
        event, kind = cupy.cuda.Event(disable_timing=True), runtime.memcpyHostToDevice
        try:
            runtime.memcpyAsync(address, pinned.ptr, piece.nbytes, kind, self.stream.ptr)
        finally:  # even after an interrupt, a queued copy keeps its buffer
            self._uploads.append((self.stream.record(event), pinned))

    def _release_finished_uploads(self) -> None:
        with self._uploads_lock:
            while self._uploads and (oldest := self._uploads[0])[0].done:
                if self._uploads and self._uploads[0] is oldest:  # a finalizer may have come by
                    self._uploads.popleft()


def _load(kernel: CompiledKernel) -> int:
    """The kernel's function handle. It stays loaded, as queued work may need it at any time."""
    function: int = driver.moduleGetFunction(driver.moduleLoadData(kernel.cubin), kernel.name)
    if kernel.shared_memory >= _SHARED_MEMORY_WITHOUT_ASKING:
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(function, attribute, kernel.shared_memory)
    return function


# Records launches as a CUDA graph.


def record_graph(
    launches: Sequence[BoundLaunch], launcher_on: Callable[[Launch, Any], Launcher]
) -> Any:
    """A `cupy.cuda.Graph` for any stream of the selected GPU. It holds copies of the parameters."""
    # On a stream of its own, the recording cannot swallow other threads' work. As that is
    # non-blocking, their use of the null stream cannot break the recording either.
    stream = cupy.cuda.Stream(non_blocking=True)
    launchers = [launcher_on(each.launch, stream) for each in launches]
    try:
        # The other modes forbid calls such as cudaFree meanwhile, and a finalizer may make one.
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        for launcher, (_, addresses, scalars) in zip(launchers, launches):
            launcher(addresses, scalars)
        return stream.end_capture()
    except BaseException:
        # While any stream is capturing, nobody can wait for the whole device.
        with suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
        raise
