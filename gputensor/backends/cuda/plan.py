"""The launches and scratch memory that compute one primitive on one set of layouts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import triton.language as tl

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import (
    DESCRIPTOR_BYTES,
    RECORD_LENGTH,
    VECTOR_BYTES,
    Access,
    Argument,
    Const,
    Int,
    Launch,
    Operand,
    Pointer,
    site_number,
)
from gputensor.backends.cuda.tuning.cache import measured_choices
from gputensor.core.backend import BUFFER_ALIGNMENT
from gputensor.core.dtypes import AnyDType, Array, Scalar, bool_, i64, u8
from gputensor.core.errors import ShapeError
from gputensor.core.layout import Layout, Shape, rounded_up, row_major, span
from gputensor.core.primitives import Primitive
from gputensor.core.program import Fault

MAX_PROGRAMS = 2**31 - 1

# Masked lanes of a last block count past the end, so i32 indices need room to spare.
_NARROW_LIMIT = 2**30
# Kernels round a size up to whole blocks in its own type, so it needs room for the largest.
_NARROW_ARGUMENT_LIMIT = 2**31 - 2**16


T = TypeVar("T")


class Decision(NamedTuple):
    """A problem that a planner met, and each candidate's repr, with the one that it took first."""

    problem: str
    candidates: list[str]


class Plan:
    """What a planner adds to. Slots are the inputs, the outputs, the fault record, then scratch."""

    def __init__(self, gpu: Gpu, tensor_count: int, chosen: Mapping[str, str] = {}) -> None:
        self.gpu, self._chosen = gpu, chosen
        self.decisions: list[Decision] = []
        self.typical_scalars: dict[int, Scalar] = {}  # by index, where a value decides the work
        self.typical_inputs: dict[int, Callable[[], Array]] = {}  # the same for vectors, by slot
        self.launches: list[Launch] = []
        self.scratch_bytes: list[int] = []
        self.may_fault = False
        self.fault_record = Operand(tensor_count, i64, row_major((RECORD_LENGTH,)), True)

    def choose(self, problem: str, candidates: Sequence[T]) -> T:
        """The one place where blocks are chosen: the tuner's, a measured table's, or the first.

        Every candidate must give a right result. Problems of one description share their choice.
        """
        named = {repr(candidate): candidate for candidate in candidates}
        wishes = self._chosen.get(problem), measured_choices(self.gpu).get(problem), *named
        taken = next(name for name in wishes if name is not None and name in named)
        if len(named) > 1:
            self.decisions.append(Decision(problem, [*dict.fromkeys((taken, *named))]))
        return named[taken]

    def scratch(self, shape: Shape, dtype: AnyDType) -> Operand:
        """A contiguous, uninitialized tensor that lasts for one call."""
        self.scratch_bytes.append(prod(shape) * dtype.size_in_bytes)
        slot = self.fault_record.slot + len(self.scratch_bytes)
        return Operand(slot, dtype, row_major(shape), True)

    @property
    def scratch_starts(self) -> list[int]:
        """Where each piece of scratch starts if all lie in one buffer, then where the last ends."""
        padded = (rounded_up(size, BUFFER_ALIGNMENT) for size in self.scratch_bytes)
        return list(accumulate(padded, initial=0))

    def start_early(self) -> None:
        """A user's kernel may wait in a way of its own, so it is left as it is."""
        self.launches = [replace(launch, early=not launch.by_user) for launch in self.launches]

    def fault_site(self, fault: Fault, op: str) -> tuple[Pointer, Int]:
        """The record and the site that a kernel passes to `report_fault`."""
        self.may_fault = True
        return updates(self.fault_record), Int(site_number(fault, op))

    def launch(
        self,
        kernel: Any,
        programs: int,
        *,
        warps: int = 4,
        stages: int = 3,
        indirect: Sequence[Pointer] = (),
        fma: bool = True,
        multiply_adds: int = 0,
        clocks: float = 0,
        descriptors: int = 0,
        **arguments: Any,
    ) -> None:
        """Add a launch, with the kernel's arguments by name.

        A parameter annotated `tl.constexpr` takes any plain value. Elsewhere a plain int is an
        unhinted `Int`, and None is a constant. Each program may make that many `descriptors`.
        """
        if programs > MAX_PROGRAMS:
            raise ShapeError(f"{kernel.__name__}: the tensor is too large for one kernel launch")
        if set(arguments) != set(kernel.arg_names):
            raise TypeError(f"{kernel.__name__} takes {kernel.arg_names}, not {list(arguments)}")
        ordered = tuple(
            Const(arguments[p.name]) if p.is_constexpr else _as_argument(arguments[p.name])
            for p in kernel.params
        )
        if programs:
            room = programs * descriptors * DESCRIPTOR_BYTES
            scratch = updates(self.scratch((room,), u8)) if room else None
            settings = (warps, stages, tuple(indirect), fma, multiply_adds, clocks)
            self.launches.append(Launch(kernel, programs, ordered, *settings, scratch=scratch))


def _as_argument(value: Any) -> Argument:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    if value is None:
        return Const(None)
    argument = Int(value) if isinstance(value, int) else value
    if isinstance(argument, Int) and argument.value > _NARROW_ARGUMENT_LIMIT:
        return replace(argument, always_wide=True)
    return argument


# Called with the plan, the primitive, then its inputs and outputs as operands.
Planner: TypeAlias = Callable[..., None]
PLANNERS: dict[type[Primitive], Planner] = {}

P = TypeVar("P", bound=Planner)


def plans(primitive: type[Primitive]) -> Callable[[P], P]:
    def register(planner: P) -> P:
        PLANNERS[primitive] = planner
        return planner

    return register


def operand_like(dtype: AnyDType, shape: Shape, strides: Shape, aligned: bool = True) -> Operand:
    """All that a plan depends on in a tensor. `make_plan` gives it its slot."""
    return Operand(0, dtype, Layout(shape, strides, 0), aligned)


def make_plan(
    gpu: Gpu, primitive: Primitive, operands: Sequence[Operand], chosen: Mapping[str, str] = {}
) -> Plan:
    plan = Plan(gpu, len(operands), chosen)
    PLANNERS[type(primitive)](
        plan, primitive, *(replace(x, slot=n) for n, x in enumerate(operands))
    )
    return plan


def size_class(size: int) -> int:
    """Rounded up to four significant bits, so that sizes which differ little are tuned once."""
    return rounded_up(size, 1 << max(size.bit_length() - 4, 0))


def reads(operand: Operand) -> Pointer:
    return Pointer(operand, Access.READ)


def writes(operand: Operand, touched: int | None = None) -> Pointer:
    return Pointer(operand, Access.WRITE, touched=touched)


def updates(operand: Operand) -> Pointer:
    return Pointer(operand, Access.READ | Access.WRITE)


def hinted(value: int) -> Int:
    """A size or stride whose alignment decides whether loads can be 16 bytes wide."""
    return Int(value, VECTOR_BYTES if value % VECTOR_BYTES == 0 else 1)


def stride_argument(stride: int) -> Int | Const:
    """A stride, of which the compiler learns whether it is 1 and whether it is aligned."""
    return Const(1) if stride == 1 else hinted(stride)


def index_type(*operands: Operand) -> Any:
    """The Triton type for positions and offsets in these operands. i32 divides much faster."""
    largest = max(max(span(operand.layout), prod(operand.shape)) for operand in operands)
    return tl.int32 if largest < _NARROW_LIMIT else tl.int64


def stored_repr(name: str, fields: NamedTuple) -> str:
    """A repr under a fixed name. Tuning caches and tables store it, so it must never change."""
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in fields._asdict().items())})"


def triton_type(dtype: AnyDType) -> Any:
    """The Triton type that holds this dtype in memory."""
    return tl.uint8 if dtype is bool_ else getattr(tl, dtype._long_name)
