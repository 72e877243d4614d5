"""What an `Expr` is lowered to, once dtypes are known: a program that each backend can run.

A program is a list of steps. A step names earlier steps by their position in the list, and its
`dtype` is that of its value: never f16 or bf16, which exist in memory only.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from gputensor.core.dtypes import AnyDType, Array, Scalar, bf16, f16
from gputensor.core.errors import Error

# Makes the error from the op's name and two ints that describe what went wrong.
Fault: TypeAlias = Callable[[str, int, int], Error]


@dataclass(frozen=True, eq=False)
class Function:
    """A function of single elements, in each backend's terms.

    `triton` is an expression over `{0}`, `{1}`, ... that may use `tl`, `libdevice` and
    `scalar_math`. `triton_int` replaces it for Int values. `in_epilogue` replaces it for f32
    values while tensor cores wait: it has no branches, and may use `quick_math`.
    """

    name: str
    numpy: Callable[..., Array]
    triton: str
    triton_int: str | None = None
    in_epilogue: str | None = field(default=None, kw_only=True)


def _rounding(half: AnyDType) -> Function:
    def rounded(x: Array) -> Array:
        return x.astype(half._numpy).astype(x.dtype)

    triton = f"{{0}}.to(tl.{half._long_name}).to(tl.float32)"
    quick = "quick_math.round_bf16({0})" if half is bf16 else None
    return Function(f"round_{half}", rounded, triton, in_epilogue=quick)


# What storing an f32 value as a half, and loading it again, does to it.
ROUNDINGS: dict[AnyDType, Function] = {half: _rounding(half) for half in (bf16, f16)}


@dataclass(frozen=True)
class Load:
    """An element of an input tensor."""

    index: int
    dtype: AnyDType


@dataclass(frozen=True)
class Argument:
    """One of the scalars given with each call."""

    index: int
    dtype: AnyDType


@dataclass(frozen=True, eq=False)
class Constant:
    value: Scalar
    dtype: AnyDType

    def __eq__(self, other: object) -> bool:
        """By its text, since 0.0 == -0.0 and programs are cached by their steps."""
        return isinstance(other, Constant) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[str, AnyDType]:
        """Not the dataclass's repr, which runs code that gt.compile cannot guard."""
        return repr(self.value), self.dtype


@dataclass(frozen=True)
class Position:
    """The element's row-major number in the output."""

    dtype: AnyDType


@dataclass(frozen=True)
class Convert:
    """Float to Int truncates and saturates, and NaN gives 0. Int to Int wraps."""

    source: int
    dtype: AnyDType


@dataclass(frozen=True)
class Apply:
    function: Function
    operands: tuple[int, ...]
    dtype: AnyDType


@dataclass(frozen=True)
class Check:
    """Where `failed` is true, the op raises `fault` with the two Int `details`. It has no value."""

    failed: int
    fault: Fault
    details: tuple[int, int]


Step: TypeAlias = Load | Argument | Constant | Position | Convert | Apply | Check


@dataclass(frozen=True, eq=False)
class LoweredExpr:
    """`results` names the step that each output takes. Every load comes before any store."""

    name: str
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def dtype_of(self, number: int) -> AnyDType:
        step = self.steps[number]
        assert not isinstance(step, Check)
        return step.dtype
