"""Launches a loaded kernel with as little work on the host as Python allows."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from cupy.cuda import driver

from gputensor.backends.cuda.launch import Address, CallScalar, Int, Launch, Launcher, Pointer
from gputensor.backends.cuda.runtimes.compiler import CompiledKernel
from gputensor.backends.cuda.runtimes.context import Context
from gputensor.backends.cuda.runtimes.parameters import parameters_of
from gputensor.core.dtypes import Scalar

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
    arguments = (function, *grid, *block, kernel.shared_memory, stream, table, 0)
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
            driver.launchKernel(*arguments)

    return partial(context.call, pack_and_launch)


def _cast(value: Scalar, scalar: CallScalar) -> Scalar:
    """NumPy's conversion, for what struct refuses: a float too large for f32 is infinite."""
    with np.errstate(over="ignore"):
        cast: Scalar = np.array(value, scalar.dtype._numpy).item()
    return cast
