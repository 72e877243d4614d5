"""A kernel launch as data, and the interface of the runtimes that carry one out.

A launch names memory by slot, not by address, so it is prepared once and run many times.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gputensor.backends.cuda.gpus import Gpu
from gputensor.core.backend import Reading
from gputensor.core.concurrency import new_lock
from gputensor.core.dtypes import AnyDType, Bytes, Scalar
from gputensor.core.errors import Error
from gputensor.core.layout import Layout, Shape
from gputensor.core.program import Fault

VECTOR_BYTES = 16
DESCRIPTOR_BYTES = 128  # of a tensor descriptor, which is aligned to as many


@dataclass(frozen=True)
class Operand:
    """A tensor as a planner sees it. The layout's offset counts from its slot's address."""

    slot: int
    dtype: AnyDType
    layout: Layout
    slot_aligned: bool

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def byte_offset(self) -> int:
        return self.layout.offset * self.dtype.size_in_bytes

    @property
    def aligned(self) -> bool:
        """Whether the first element's address is a multiple of VECTOR_BYTES."""
        return self.slot_aligned and self.byte_offset % VECTOR_BYTES == 0

    def viewed(self, layout: Layout) -> Operand:
        return replace(self, layout=layout)


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


@dataclass(frozen=True)
class Pointer:
    """The address of an operand's first element. The kernel may touch only that operand.

    It is hinted as aligned when it is. A Bool operand's elements are u8, 0 or 1, unless `as_i1`.
    Where data picks some of its elements, `touched` is how many at most.
    """

    operand: Operand
    access: Access
    as_i1: bool = False
    touched: int | None = None


@dataclass(frozen=True)
class Address:
    """Where an operand's first element is, as a plain i64. It gives no right to touch it."""

    operand: Operand


@dataclass(frozen=True)
class Int:
    """A run-time int that is fixed in this launch: i32 if it fits and may be, else i64.

    `multiple_of` is a promise to the compiler, and part of the compiled variant.
    """

    value: int
    multiple_of: int = 1
    always_wide: bool = False

    @property
    def wide(self) -> bool:
        return self.always_wide or not -(2**31) <= self.value < 2**31


@dataclass(frozen=True)
class CallScalar:
    """One of the scalars given with each call, as f32, f64, an Int dtype or Triton's i1."""

    index: int
    dtype: AnyDType


@dataclass(frozen=True)
class Const:
    """A compile-time value: each one is another compiled variant. It may stand inside a tuple."""

    value: Hashable


Argument: TypeAlias = "Pointer | Address | Int | CallScalar | Const | tuple[Argument, ...]"
Parameter: TypeAlias = Pointer | Address | Int | CallScalar


def flattened(arguments: Sequence[Argument]) -> Iterator[Parameter]:
    """What is passed at run time: tuples are spelled out, and constants dropped."""
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from flattened(argument)
        elif not isinstance(argument, Const):
            yield argument


@dataclass(frozen=True)
class Launch:
    """`programs` runs of a `@triton.jit` kernel on grid axis 0, at least one.

    `arguments` follow the kernel's signature. `indirect` declares what the kernel reaches through
    addresses that it is given as plain numbers. With `fma`, the compiler may leave a product
    unrounded where it is added to something. `multiply_adds` counts those of matrix products.
    `clocks` is an estimate for `time_model`, where more than memory may set the launch's speed.
    `scratch` is the bytes where each program keeps the tensor descriptors that it makes.
    An `early` launch may start before the one ahead has ended, and then waits for it on the GPU.
    """

    kernel: Any
    programs: int
    arguments: tuple[Argument, ...]
    warps: int = 4
    stages: int = 3
    indirect: tuple[Pointer, ...] = ()
    fma: bool = True
    multiply_adds: int = 0
    clocks: float = 0
    grid_yz: tuple[int, int] = (1, 1)  # our own kernels use axis 0 only
    early: bool = False
    by_user: bool = False  # so the emulator's rules of style do not apply
    scratch: Pointer | None = None

    @property
    def scratch_per_program(self) -> int:
        return self.scratch.operand.shape[0] // self.programs if self.scratch else 0


# Queues a launch, given the address of each slot and the call's scalars.
Launcher: TypeAlias = Callable[[Sequence[int], Sequence[Scalar]], None]


class BoundLaunch(NamedTuple):
    """A launch with all that its Launcher would be given."""

    launch: Launch
    addresses: Sequence[int]
    scalars: Sequence[Scalar]


class Runtime(Protocol):
    """One GPU's memory and its one ordered queue of work."""

    gpu: Gpu
    can_start_early: bool

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """An array of bytes and its aligned address. Raises MemoryError when there is no room.

        Dropping the array frees it, which is safe while queued work still uses it.
        """

    def upload(self, array: Any, data: Bytes) -> None:
        """Queue a copy over the whole array. Only a large one may wait. `data` is free at once."""

    def download(self, array: Any, start: int, nbytes: int) -> Bytes:
        """Wait for the queue, then copy some bytes. `nbytes` may be 0."""

    def compile_ahead(self, launches: Sequence[Launch]) -> None:
        """Compile these side by side, so that preparing each is quick."""

    def prepare(self, launch: Launch) -> Launcher: ...

    def capture(self, launches: Sequence[BoundLaunch]) -> Callable[[], None]:
        """A function that queues all these launches at once. It keeps no memory alive."""

    def timed(self, work: Callable[[], object]) -> Reading | None:
        """Call `work`, and time what it queues. Only a real GPU has a clock."""

    def synchronize(self) -> None: ...

    def cached_bytes(self) -> int: ...

    def empty_cache(self) -> None: ...


# The record in device memory through which kernels report a bad index or a zero divisor.
#
# It holds three i64: the number of the site that failed first (0 for none), and two details.

RECORD_LENGTH = 3
NO_FAULT = np.zeros(RECORD_LENGTH, np.int64).view(np.uint8)

_sites: list[tuple[Fault, str]] = []
_lock = new_lock()


def site_number(fault: Fault, op: str) -> int:
    with _lock:
        if (fault, op) not in _sites:
            _sites.append((fault, op))
        return _sites.index((fault, op)) + 1


def error_of(site: int, first_detail: int, second_detail: int) -> Error:
    fault, op = _sites[site - 1]
    error = fault(op, first_detail, second_detail)
    error.add_note(
        "The GPU runs behind Python, so this comes from an op before this line. "
        "No optimizer step has taken effect since, and the device is still usable."
    )
    return error
