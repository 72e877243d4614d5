"""The runtime of the `emulated` device, and the interpreter that runs its launches."""

import linecache
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.emulator.builder import BUILDER
from gputensor.backends.cuda.emulator.memory import (
    Heap,
    MemoryRegion,
    TrackedPointer,
    watch_for_races,
)
from gputensor.backends.cuda.emulator.patch import emulating
from gputensor.backends.cuda.emulator.races import Clock
from gputensor.backends.cuda.emulator.rewrite import is_kernel_frame, rewritten
from gputensor.backends.cuda.emulator.values import (
    TRITON_TYPES,
    Handle,
    KernelError,
    Violation,
    make_tensor,
    plain,
    tensor_of,
)
from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    DESCRIPTOR_BYTES,
    Address,
    Argument,
    BoundLaunch,
    CallScalar,
    Const,
    Int,
    Launch,
    Launcher,
    Pointer,
)
from gputensor.core.dtypes import Bytes, Scalar, bool_, u8

# Runs one launch on host memory, a program at a time.

_POINTER_TYPES = {element.name: tl.pointer_type(element) for element in TRITON_TYPES.values()}


def interpret(
    launch: Launch,
    addresses: Sequence[int],
    scalars: Sequence[Scalar],
    is_allocated: Callable[[int, int], bool] | None = None,
) -> None:
    """Run a launch whose slots are at these host addresses. A failed check is a KernelError.

    `is_allocated(start, end)` tells live memory. Without it the caller vouches for the addresses.
    """
    kernel = launch.kernel
    with emulating(), np.errstate(all="ignore"):
        place = f"kernel {kernel.__name__}"
        try:
            binder = _Binder(addresses, scalars, is_allocated)
            arguments = list(map(binder.bind, kernel.arg_names, launch.arguments))
            BUILDER.indirect = tuple(
                binder.region(f"indirect[{i}]", pointer)
                for i, pointer in enumerate(launch.indirect)
            )
            BUILDER.clock = Clock()
            if launch.scratch:
                binder.check_scratch(launch.scratch)
            BUILDER.has_scratch = launch.scratch is not None
            watch_for_races(binder.regions, BUILDER.clock, BUILDER.has_scratch or launch.by_user)
            function = rewritten(kernel)
            BUILDER.by_user, grid = launch.by_user, (launch.programs, *launch.grid_yz)
            BUILDER.set_grid_dim(*grid)
            for z, y, x in product(*map(range, reversed(grid))):
                program = x if launch.grid_yz == (1, 1) else (x, y, z)
                place = f"kernel {kernel.__name__}, program {program}"
                BUILDER.set_grid_idx(x, y, z)
                BUILDER.clock.start_program()
                function(*arguments)
        except Violation as violation:
            raise KernelError(f"{place}: {violation}{_source_lines(violation, kernel)}") from None
        except Exception as error:
            error.add_note(f"In {place}:{_source_lines(error, kernel)}")
            raise
        finally:
            BUILDER.indirect = ()


class _Binder:
    """Makes Triton values of a launch's arguments, and collects the regions that they declare."""

    def __init__(
        self,
        addresses: Sequence[int],
        scalars: Sequence[Scalar],
        is_allocated: Callable[[int, int], bool] | None,
    ) -> None:
        self._addresses, self._scalars, self._is_allocated = addresses, scalars, is_allocated
        self.regions: list[MemoryRegion] = []

    def bind(self, name: str, argument: Argument) -> Any:
        match argument:
            case Const(value):
                return plain(value)
            case Int(value, multiple_of):
                if value % multiple_of:
                    raise Violation(
                        f"false hint: `{name}` is {value}, no multiple of {multiple_of}"
                    )
                return tensor_of(np.array([value], np.int64 if argument.wide else np.int32), ())
            case Address(operand):
                address = self._addresses[operand.slot] + operand.byte_offset
                return tensor_of(np.array([address], np.int64), ())
            case CallScalar(index, dtype):
                return tensor_of(np.array([self._scalars[index]], dtype._numpy), ())
            case Pointer(operand):
                region = self.region(name, argument)
                as_bytes = operand.dtype is bool_ and not argument.as_i1
                element = TRITON_TYPES[(u8 if as_bytes else operand.dtype)._numpy]
                pointer = TrackedPointer(element, (region,))
                handle = Handle(np.array([region.start], np.uint64), pointer)
                return make_tensor(handle, _POINTER_TYPES[element.name], ())
        return tuple(self.bind(f"{name}[{i}]", item) for i, item in enumerate(argument))

    def check_scratch(self, pointer: Pointer) -> None:
        """On a GPU, the descriptors that programs make overwrite it. Here they are objects."""
        operands = list(self.regions)
        scratch = self.region("scratch", pointer)
        if scratch.start % DESCRIPTOR_BYTES:
            raise Violation(f"the descriptors' scratch is not aligned to {DESCRIPTOR_BYTES} bytes")
        for region in operands:
            if region.start < scratch.end and scratch.start < region.end:
                raise Violation(f"the descriptors' scratch overlaps {region.name}")
        scratch.poison()

    def region(self, name: str, pointer: Pointer) -> MemoryRegion:
        region = MemoryRegion(name, pointer, self._addresses[pointer.operand.slot])
        if region.end > region.start:
            if self._is_allocated and not self._is_allocated(region.start, region.end):
                raise Violation(f"{region.name} is in freed memory, or runs past its allocation")
            self.regions.append(region)
        return region


def _source_lines(error: Exception, kernel: Any) -> str:
    """The kernel's line that raised, then the line in each helper that it was calling."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code, line) for frame, line in frames if is_kernel_frame(frame)]
    definition = kernel.fn.__code__
    return "".join(
        f"\n  {code.co_filename}:{line}: {linecache.getline(code.co_filename, line).strip()}"
        for code, line in places or [(definition, definition.co_firstlineno)]
    )


# The runtime of the `emulated` device. Its queue is always empty: work is done when given.


class EmulatedRuntime:
    can_start_early = False

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._heap = Heap()

    def allocate(self, nbytes: int) -> tuple[Bytes, int]:
        return self._heap.allocate(nbytes)

    def upload(self, array: Bytes, data: Bytes) -> None:
        array[:] = data

    def download(self, array: Bytes, start: int, nbytes: int) -> Bytes:
        return array[start : start + nbytes].copy()

    def compile_ahead(self, launches: Sequence[Launch]) -> None:
        pass

    def prepare(self, launch: Launch) -> Launcher:
        if launch.by_user:  # the interpreter accepts code that the compiler refuses
            compile_launch(launch, self.gpu)
        return partial(interpret, launch, is_allocated=self._heap.holds)

    def capture(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        def replay() -> None:
            for launch in launches:
                interpret(*launch, is_allocated=self._heap.holds)

        return replay

    def timed(self, work: Callable[[], object]) -> None:
        work()

    def synchronize(self) -> None:
        pass

    def cached_bytes(self) -> int:
        return self._heap.quarantined_bytes

    def empty_cache(self) -> None:
        self._heap.shrink_quarantine(0)
