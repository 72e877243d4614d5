"""Loads cubins, and runs launches by decoding their raw parameters for the interpreter.

The Launch that is being made supplies only what a GPU never sees: the extent of each operand,
which the checks need. Addresses, numbers and the grid come from the call to the driver.
"""

import ctypes
import re
import struct
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gputensor.backends.cuda.compiling import sass
from gputensor.backends.cuda.compiling.compiler import TRITON_LOCK, variant_of
from gputensor.backends.cuda.emulator.runtime import interpret
from gputensor.backends.cuda.launch import Access, Address, CallScalar, Const, Int, Pointer
from gputensor.backends.cuda.runtimes import cupy_runtime
from gputensor.core.layout import row_major
from tests.fake_driver.errors import Misuse
from tests.fake_driver.streams import Touch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


@dataclass
class Function:
    device: int
    cubin: bytes
    compiled: object
    shared_memory_limit: int = 48 * 1024


class Kernels:
    def __init__(self, machine):
        self._machine = machine
        self.compiled = {}  # by cubin
        self.variants = defaultdict(set)  # by cubin
        self.caller = threading.local()
        self.launch_count = self.early_count = 0

    def load(self, address):
        device = self._machine.driver_device()
        self._machine.graphs.forbid_on_this_thread("a module is loaded")
        cubin = _read_elf(address)
        arch, cuda_major = _built_for(cubin)
        if arch != self._machine.gpus[device].arch:
            raise Misuse(f"a cubin for sm_{arch} is loaded on {self._machine.gpus[device].name}")
        if cuda_major > self._machine.driver[0]:
            raise Misuse(f"a cubin from CUDA {cuda_major} is loaded by an older driver")
        self._machine.memory.check_room(len(cubin), device)
        return self._machine.add(Function(device, cubin, self.compiled[cubin]))

    def function(self, module, name):
        if b"\0.text." + name + b"\0" not in self._machine.get(module, Function).cubin:
            raise Misuse(f"the cubin has no kernel {name}")
        return module

    def set_attribute(self, handle, attribute, value):
        function = self._machine.get(handle, Function)
        limit = self._machine.gpus[function.device].shared_memory
        if attribute != _MAX_DYNAMIC_SHARED_SIZE_BYTES or value > limit:
            raise Misuse(f"attribute {attribute} cannot be {value}")
        function.shared_memory_limit = value

    def launch_ex(self, config, handle, table, extra):
        """The layouts are those of CUlaunchConfig and CUlaunchAttribute in cuda.h."""
        *sizes, stream, attribute, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        if count != 1 or struct.unpack("i4xi", ctypes.string_at(attribute, 12)) != (6, 1):
            raise Misuse("a launch has other attributes than programmatic stream serialization")
        function = self._machine.get(handle, Function)
        if self._machine.gpus[function.device].arch < 90 or self._machine.driver < (12, 3):
            raise Misuse("a launch starts early on a GPU or a driver that cannot")
        if not waits_first(function.cubin):
            raise Misuse(f"{function.compiled.name} starts early, and does not wait")
        self.launch(handle, *sizes, stream, table, extra)
        self.early_count += 1

    def launch(self, handle, *call):
        grid, block, (shared_memory, stream, table, extra) = call[:3], call[3:6], call[6:]
        machine, device = self._machine, self._machine.driver_device()
        function = machine.get(handle, Function)
        name, ptx = function.compiled.name, function.compiled.ptx
        if function.device != device:
            raise Misuse(f"{name} is loaded on device {function.device}, not on device {device}")
        if not 0 < grid[0] < 2**31 or not all(0 < n < 2**16 for n in grid[1:]) or extra:
            raise Misuse(f"{name} is launched on the grid {grid}")
        if block != (int(re.search(r"\.reqntid (\d+)", ptx)[1]), 1, 1):
            raise Misuse(f"{name} is launched with the block {block}")
        if not function.compiled.shared_memory <= shared_memory <= function.shared_memory_limit:
            raise Misuse(f"{name} is launched with {shared_memory} bytes of shared memory")

        decoder = _Decoder(_read_parameters(table, ptx), self.caller.addresses)
        declared = self.caller.launch
        arguments = decoder.decode(declared.arguments)
        launch = replace(declared, programs=grid[0], grid_yz=grid[1:], arguments=arguments)
        if room := grid[0] * function.compiled.scratch_per_program:
            if int.from_bytes(decoder.raw[0], "little") % 128 or not declared.scratch:
                raise Misuse(f"{name} gets no aligned scratch for its tensor descriptors")
            used = declared.scratch.operand.viewed(row_major((room,)))
            launch = replace(
                launch, scratch=decoder.decode(replace(declared.scratch, operand=used))
            )
        if decoder.raw != [bytes(8)] * (1 if room else 2):
            raise Misuse(f"{name} does not end with a null for each scratch that it lacks")
        if variant_of(launch) not in self.variants[function.cubin]:
            raise Misuse(f"{name} was compiled for other types, hints or constants")
        touches = list(_touches([*decoder.pointers, *launch.indirect], decoder.addresses))
        for touch in touches:
            machine.memory.check(touch.start, touch.end, device)

        def action():
            interpret(launch, decoder.addresses, decoder.scalars)

        machine.queue.submit(machine.stream(stream, device), name, touches, action)
        self.launch_count += 1


class _Decoder:
    """Rebuilds arguments from raw parameters. Each address gets a new slot."""

    def __init__(self, raw, addresses):
        self.raw = raw
        self.addresses = list(addresses)  # only indirect operands still use these slots
        self.scalars, self.pointers = [], []

    def decode(self, argument):
        match argument:
            case Const():
                return argument
            case Int():
                return replace(argument, value=self._take("i8" if argument.wide else "i4"))
            case Address():
                return Int(self._take("i8"), always_wide=True)
            case CallScalar(_, dtype):
                self.scalars.append(self._take(dtype._numpy))
                return CallScalar(len(self.scalars) - 1, dtype)
            case Pointer(operand):
                address = self._take("u8")
                if operand.aligned and address % 16:
                    raise Misuse(f"{address:#x} is hinted as aligned")
                self.addresses.append(address - operand.byte_offset)
                self.pointers.append(
                    replace(argument, operand=replace(operand, slot=len(self.addresses) - 1))
                )
                return self.pointers[-1]
        return tuple(map(self.decode, argument))

    def _take(self, dtype):
        raw = self.raw.pop(0)
        if len(raw) != np.dtype(dtype).itemsize:
            raise Misuse(f"a parameter of {len(raw)} bytes is given as {np.dtype(dtype)}")
        return np.frombuffer(raw, dtype).item()


@cache
def waits_first(cubin):
    """Whether every thread meets griddepcontrol.wait before it can branch or touch memory."""
    for instruction in sass.disassemble(cubin):
        if instruction.opcode == "ACQBULK":
            return not instruction.guard
        if instruction.targets or re.match(
            r"LDG|LD$|ST$|STG|ATOM|RED|UTMA|UBLK|EXIT", instruction.opcode
        ):
            return False
    return False


def _touches(pointers, addresses):
    for pointer in pointers:
        operand = pointer.operand
        if 0 not in operand.shape:
            size, start = operand.dtype.size_in_bytes, addresses[operand.slot] + operand.byte_offset
            reaches = [(n - 1) * step * size for n, step in zip(operand.shape, operand.strides)]
            low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
            yield Touch(start + low, start + high + size, Access.WRITE in pointer.access)


def _read_parameters(table, ptx):
    header = ptx[ptx.index(".entry") :].partition(")")[0]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[busf](\d+)", header)]
    addresses = (ctypes.c_size_t * len(sizes)).from_address(table)
    return [ctypes.string_at(address, size) for address, size in zip(addresses, sizes)]


def _read_elf(address):
    header = ctypes.string_at(address, 64)
    segments, sections = struct.unpack_from("<QQ", header, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", header, 54)
    ends = segments + segment_size * segment_count, sections + section_size * section_count
    return ctypes.string_at(address, max(ends))


def _built_for(cubin):
    """The architecture and the CUDA major version, from either format of the ELF header."""
    if cubin[8] == 7:
        return cubin[48], cubin[20] // 10
    return cubin[49], int(re.search(rb"release (\d+)\.", cubin)[1])


def install(machine):
    """Learn each cubin's source, and each launch's declarations, as the runtime makes them."""
    kernels = machine.kernels = Kernels(machine)
    compile_launch, make_launcher = cupy_runtime.compile_launch, cupy_runtime.make_launcher

    waiting_first = cupy_runtime.waiting_first

    def noting_compile_launch(launch, *arguments):
        with TRITON_LOCK:
            compiled = compile_launch(launch, *arguments)
            kernels.compiled[compiled.cubin] = compiled
            kernels.variants[compiled.cubin].add(variant_of(launch))
        return compiled

    def noting_waiting_first(kernel):
        if waiting := waiting_first(kernel):
            kernels.compiled[waiting.cubin] = waiting
            kernels.variants[waiting.cubin] = kernels.variants[kernel.cubin]
        return waiting

    def noting_make_launcher(launch, *arguments):
        launcher = make_launcher(launch, *arguments)

        def noting_launcher(addresses, scalars):
            kernels.caller.launch, kernels.caller.addresses = launch, addresses
            launcher(addresses, scalars)

        return noting_launcher

    cupy_runtime.compile_launch = noting_compile_launch
    cupy_runtime.make_launcher = noting_make_launcher
    cupy_runtime.waiting_first = noting_waiting_first
