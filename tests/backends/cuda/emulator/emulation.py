"""Runs a kernel on NumPy arrays in the emulator."""

import numpy as np

from gputensor.backends.cuda.emulator.memory import Heap
from gputensor.backends.cuda.emulator.runtime import interpret
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Access, Operand, Pointer
from gputensor.backends.cuda.plan import Plan
from gputensor.core.dtypes import as_dtype
from gputensor.core.layout import Layout


def run(kernel, *arguments, programs=1, indirect=(), scalars=(), access=None, descriptors=0):
    """Arrays become pointers, which may read and write unless `access` names them."""
    addresses = []

    def declared(value, name=None):
        if isinstance(value, tuple):
            return tuple(map(declared, value))
        if not isinstance(value, np.ndarray):
            return value
        layout = Layout(value.shape, tuple(s // value.itemsize for s in value.strides), 0)
        operand = Operand(len(addresses), as_dtype(value.dtype), layout, False)
        addresses.append(value.ctypes.data)
        return Pointer(operand, (access or {}).get(name, Access.READ | Access.WRITE))

    named = {name: declared(value, name) for name, value in zip(kernel.arg_names, arguments)}
    indirect = declared(tuple(indirect))
    plan = Plan(KNOWN_GPUS["h100"], len(addresses))
    plan.launch(kernel, programs, indirect=indirect, descriptors=descriptors, **named)
    scratch = [Heap().allocate(nbytes) for nbytes in plan.scratch_bytes]
    addresses += [0, *(address for _, address in scratch)]  # after the fault record's slot
    interpret(plan.launches[0], addresses, scalars)
