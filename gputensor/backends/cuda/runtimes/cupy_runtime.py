"""A real GPU. CuPy supplies its memory, its stream, copies and launches."""

import atexit
import ctypes
import re
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from gputensor.backends.cuda.compiling.compiler import compile_ahead, compile_launch, parameters_of
from gputensor.backends.cuda.compiling.miscompiles import assembled, checked
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel
from gputensor.backends.cuda.driver import FORK_ADVICE, Libcuda
from gputensor.backends.cuda.launch import (
    Address,
    BoundLaunch,
    CallScalar,
    Int,
    Launch,
    Launcher,
    Pointer,
)
from gputensor.core.backend import Reading
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.errors import DeviceError, Error, OutOfMemoryError

# Runs CUDA calls on one GPU, whichever GPU the calling thread has selected.

T = TypeVar("T")

# The driver and the runtime number these alike.
_OUT_OF_MEMORY = 2
_KERNEL_CRASHES = (700, 702, 710, 714, 715, 716, 717, 718, 719)


class Context:
    """A GPU's primary context.

    Switching contexts in the driver, unlike `cudaSetDevice`, binds one on a new thread, and can
    return to none. So a process that uses only cuda:1 takes no memory on cuda:0.
    """

    def __init__(self, libcuda: Libcuda, index: int) -> None:
        self._libcuda = libcuda
        self._index = index
        self._handle = libcuda.primary_context(index)
        atexit.register(self._select_for_good)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with this GPU selected, and raise CUDA's errors as ours."""
        if self._libcuda.forked:
            raise DeviceError(FORK_ADVICE)
        try:
            previous = driver.ctxGetCurrent()
            if previous == self._handle:
                return function(*arguments)
            try:
                driver.ctxSetCurrent(self._handle)
                return function(*arguments)
            finally:
                # To CUDA a thread without a context is on GPU 0, so that one may stay selected.
                if previous or self._index:
                    driver.ctxSetCurrent(previous)
        except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
            raise self._translated(error) from error

    def launch_with(self, config: ctypes.Structure, function: int, parameters: int) -> None:
        if status := self._libcuda.launch(config, function, parameters):
            raise driver.CUDADriverError(status)

    def _select_for_good(self) -> None:
        """Python's shutdown frees CuPy's objects, which with no GPU selected would open GPU 0."""
        if not self._libcuda.forked and not driver.ctxGetCurrent():
            driver.ctxSetCurrent(self._handle)

    def _translated(self, error: Any) -> Error:
        message = f"cuda:{self._index}: {error}"
        if error.status == _OUT_OF_MEMORY:
            return OutOfMemoryError(f"{message}; free some tensors, then call gt.empty_cache()")
        if error.status in _KERNEL_CRASHES:
            message += (
                "; a kernel crashed, and this process cannot use the GPU again. "
                'The device "emulated" names the kernel that is at fault'
            )
        return DeviceError(message)


# Programmatic dependent launch: a kernel starts before the one ahead ends, and waits for it there.
#
# That hides the time to start it. The wait is added to a kernel's PTX as its first instruction, so
# no kernel's source knows of it, and none can touch memory too soon.

FIRST_ARCH = 90
FIRST_DRIVER = (12, 3)  # before it, graphs cannot hold such launches

# Waiting first lets only one kernel at a time take up room ahead of its turn.
_PROLOGUE = "\tgriddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;\n"
_BODY = re.compile(r"\.entry \w+\(.*?\)[^{]*\{\n", re.DOTALL)
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # from cuda.h, as are the two structures


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def waiting_first(kernel: CompiledKernel) -> CompiledKernel | None:
    """The kernel with the wait, or None if the assembler then miscompiles it."""
    ptx, count = _BODY.subn(lambda body: body[0] + _PROLOGUE, kernel.ptx)
    assert count == 1, f"{kernel.name} has {count} entry points"
    result = checked(assembled(kernel._replace(ptx=ptx)))
    return None if result.defects else result


# The launch itself.

_CELL_BYTES = 8
_SCALAR_FORMATS = {
    "f32": "f4x", "f64": "d", "bool": "?7x",
    "i64": "q", "i32": "i4x", "i16": "h6x", "i8": "b7x", "u32": "I4x", "u16": "H6x", "u8": "B7x",
}  # fmt: skip


class _Parameters:
    """What `cuLaunchKernel` reads: a `table` of the addresses of the parameters' values.

    Each value has a cell of 8 bytes, little end first, so a narrower one is read from its start.
    The cells that change come first, addresses and then scalars, and one call packs them all.
    """

    def __init__(self, launch: Launch) -> None:
        parameters = parameters_of(launch)
        pointers = [p.operand for p in parameters if isinstance(p, Pointer | Address)]
        self.places = [(operand.slot, operand.byte_offset) for operand in pointers]
        self.scalars = [p for p in parameters if isinstance(p, CallScalar)]
        formats = "Q" * len(pointers) + "".join(_SCALAR_FORMATS[s.dtype.name] for s in self.scalars)
        self.pack_into = struct.Struct("<" + formats).pack_into

        self.cells = (ctypes.c_int64 * len(parameters))()
        self.table = (ctypes.c_void_p * len(parameters))()
        order = {Pointer: 0, Address: 0, CallScalar: 1, Int: 2}
        by_cell = sorted(enumerate(parameters), key=lambda entry: order[type(entry[1])])
        for cell, (position, parameter) in enumerate(by_cell):
            self.table[position] = ctypes.addressof(self.cells) + cell * _CELL_BYTES
            if isinstance(parameter, Int):
                self.cells[cell] = parameter.value


def make_launcher(
    launch: Launch, kernel: CompiledKernel, function: int, context: Context, stream: int
) -> Launcher:
    parameters = _Parameters(launch)
    places, pack_into = parameters.places, parameters.pack_into
    indices = [scalar.index for scalar in parameters.scalars]
    grid, block = (launch.programs, *launch.grid_yz), (kernel.threads, 1, 1)
    table = ctypes.addressof(parameters.table)
    if launch.early:
        allowed = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        config = LaunchConfig(grid, block, kernel.shared_memory, stream, allowed, 1)
        start = partial(context.launch_with, config, function, table)
    else:
        arguments = (function, *grid, *block, kernel.shared_memory, stream, table, 0)
        start = partial(driver.launchKernel, *arguments)
    lock = threading.Lock()  # the driver reads the cells after releasing the GIL

    def pack_and_launch(addresses: Sequence[int], scalars: Sequence[Scalar]) -> None:
        values: list[Scalar] = []
        for slot, offset in places:
            values.append(addresses[slot] + offset)
        for index in indices:
            values.append(scalars[index])
        with lock:
            try:
                pack_into(parameters.cells, 0, *values)
            except (OverflowError, struct.error):
                values[len(places) :] = [_cast(scalars[s.index], s) for s in parameters.scalars]
                pack_into(parameters.cells, 0, *values)
            start()

    return partial(context.call, pack_and_launch)


def _cast(value: Scalar, scalar: CallScalar) -> Scalar:
    """NumPy's conversion, for what struct refuses: a float too large for f32 is infinite."""
    with np.errstate(over="ignore"):
        cast: Scalar = np.array(value, scalar.dtype._numpy).item()
    return cast


# Memory, copies and the stream.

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
