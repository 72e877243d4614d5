"""What a row of the op table says."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import gputensor as gt

FLOATS = (gt.f32, gt.f64, gt.bf16, gt.f16)
INTS = (gt.i64, gt.i32, gt.i16, gt.i8, gt.u32, gt.u16, gt.u8)
BOOLS = (gt.bool,)
NUMBERS = FLOATS + INTS
ALL = NUMBERS + BOOLS


def same(value):
    return value


@dataclass(frozen=True)
class Values:
    """A tensor operand. `shape` and `dtype` turn those of the case into its own."""

    shape: Callable = same
    dtype: Callable = same
    floats: tuple[float, float] = (-3, 3)
    ints: tuple[int, int] = (-9, 9)
    is_divisor: bool = False  # never an Int zero


@dataclass(frozen=True)
class Indices:
    """An Int operand that indexes dim `dim` of the case's shape."""

    shape: Callable
    dim: int


@dataclass(frozen=True)
class Given:
    """An operand that is not a tensor: `of(shape, dtype)` of the case."""

    of: Callable


def number(for_float, for_int=None, for_bool=None):
    by_kind = {gt.Kind.FLOAT: for_float, gt.Kind.INT: for_int, gt.Kind.BOOL: for_bool}
    return Given(lambda _, dtype: by_kind[dtype.kind])


def always(dtype):
    return lambda _: dtype


def row(shape):
    return shape[-1:]


def column(shape):
    return (*shape[:-1], 1) if shape else ()


X = Values()
POSITIVE = Values(floats=(0.3, 3))
MASK = Values(dtype=always(gt.bool))
# f32 holds this Float and the halves do not, so rounding it to a half would show.
NUMBER = number(1 + 1229 / 4096, 3, True)


@dataclass(frozen=True)
class Op:
    """One way to call a public op.

    `reference` takes the operands as arrays of float64, of Python ints or of bools. Its result is
    rounded or wrapped to the dtype that `gives` makes of the case's.
    """

    name: str  # a method's, or "gt." and a function's
    call: Callable
    reference: Callable
    operands: tuple = (X,)
    dtypes: tuple = ALL
    gives: Callable = same  # a tuple of dtypes if the results differ; a type for a Python value
    note: str = ""  # tells apart rows of one name
    min_rank: int = 0

    # The error allowed, before rounding to a half: `ulps` of the result's magnitude plus `floor`.
    ulps: float = 0
    floor: float = 0
    accumulates: bool = False  # so its error grows with the size, and extremes may overflow
    signed_zero: bool = True  # whether the sign of a zero result is defined

    in_place: bool = False
    views: bool = False  # it shares memory with its input just when the reference does
    may_refuse: bool = False  # it raises ShapeError just when the reference raises ValueError
    reads_values: bool = False  # so it has no meta form
    differentiable: bool = True
    smooth_at_ties: bool = True  # or else finite differences need distinct elements
    is_form: bool = False  # another spelling of a row, with the same kernels

    def __str__(self):
        return f"{self.name} ({self.note})" if self.note else self.name

    def form(self, name, call=None, **changes):
        """Another spelling: by default the method or function `name`, on the operands."""
        return replace(self, name=name, call=call or calling(name), **{"is_form": True, **changes})

    def form_in_place(self, name=None, call=None, **changes):
        return self.form(name or f"{self.name}_", call, in_place=True, **changes)


def calling(name, *more, **keywords):
    """Calls a method or a gt function on the operands, and then on `more`."""
    if name.startswith("gt."):
        return lambda *operands: getattr(gt, name[3:])(*operands, *more, **keywords)
    return lambda x, *operands: getattr(x, name)(*operands, *more, **keywords)


def op(name, reference, operands=(X,), dtypes=ALL, **details):
    return Op(name, details.pop("call", calling(name)), reference, operands, dtypes, **details)


def op_with(name, arguments, reference, operands=(X,), dtypes=ALL, **details):
    """An op whose operands are followed by fixed arguments."""
    note = ", ".join(map(str, arguments))
    return Op(name, calling(name, *arguments), reference, operands, dtypes, note=note, **details)
