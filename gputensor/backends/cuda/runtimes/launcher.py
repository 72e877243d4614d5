"""Launches a loaded kernel with as little work on the host as Python allows."""

import atexit
import ctypes
import re
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from cupy.cuda import driver, runtime

from gputensor.backends.cuda.compiling.compiler import parameters_of
from gputensor.backends.cuda.compiling.miscompiles import assembled, checked
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel
from gputensor.backends.cuda.driver import FORK_ADVICE, Libcuda
from gputensor.backends.cuda.launch import Address, CallScalar, Int, Launch, Launcher, Pointer
from gputensor.core.dtypes import Scalar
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


def early_config(
    grid: tuple[int, ...], block: tuple[int, ...], shared_memory: int, stream: int
) -> LaunchConfig:
    allowed = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    return LaunchConfig(grid, block, shared_memory, stream, ctypes.pointer(allowed), 1)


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
        config = early_config(grid, block, kernel.shared_memory, stream)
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
