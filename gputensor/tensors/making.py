"""Methods that make a tensor like this one, or fill this one with random numbers."""

from __future__ import annotations

from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DType, DTypeLike, Kind, Scalar, as_dtype, f64, i64
from gputensor.core.errors import ArgumentError, KindError
from gputensor.core.tensor import Ints, TensorImpl, empty
from gputensor.ops.checks import ShapeLike, as_scalar, as_shape, python_number
from gputensor.ops.generator import Draws, Generator, as_generator, weighted_indices
from gputensor.ops.indexing.writes import assign
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, detach, generate
from gputensor.ops.pointwise.expression import Expr, pick
from gputensor.tensors.host_data import from_data

T = TypeVar("T")


class Options(TypedDict, total=False):
    device: DeviceLike | None
    requires_grad: bool


def as_leaf(op: str, x: TensorImpl, requires_grad: bool) -> Any:
    if requires_grad and x.dtype.kind is not Kind.FLOAT:
        raise KindError(f"{op}: only Float tensors can require grad, and this one is {x.dtype}")
    x._requires_grad, x._base = bool(requires_grad), None
    return x


def dtype_or(default: AnyDType, dtype: DTypeLike | None) -> AnyDType:
    return default if dtype is None else as_dtype(dtype)


def constant(
    op: str, shape: Any, value: Any, dtype: AnyDType, device: Device, meta: bool = False
) -> Any:
    number = python_number(value)
    if dtype.kind is not Kind.FLOAT and number is not None and number % 1 == 0:
        value = bool(number) if dtype.kind is Kind.BOOL and number in (0, 1) else int(number)
    value = as_scalar(op, dtype, value)
    return generate(functions.copy, as_shape(op, shape), dtype, device, value, meta=meta)


def made_like(
    op: str,
    x: TensorImpl,
    shape: Any,
    value: Scalar | None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Any:
    """A constant, or for None an unwritten tensor, with x's dtype and device by default."""
    chosen, meta = dtype_or(x.dtype, dtype), device is None and x.is_meta
    place = x.device if device is None else usable_device(device)
    if value is None:
        return as_leaf(op, empty(as_shape(op, shape), chosen, place, meta), requires_grad)
    return as_leaf(op, constant(op, shape, value, chosen, place, meta), requires_grad)


class Making(TensorImpl):
    __slots__ = ()

    @overload
    def new_zeros(
        self, size: ShapeLike, *more: int, dtype: DType[T], **o: Unpack[Options]
    ) -> T: ...
    @overload
    def new_zeros(self, size: ShapeLike, *more: int, **options: Unpack[Options]) -> Self: ...
    def new_zeros(self, size: ShapeLike, *more: int, **options: Any) -> Any:
        """`gt.zeros`, with this tensor's dtype and device unless they are given."""
        return made_like("new_zeros", self, (size, *more) if more else size, 0, **options)

    @overload
    def new_ones(self, size: ShapeLike, *more: int, dtype: DType[T], **o: Unpack[Options]) -> T: ...
    @overload
    def new_ones(self, size: ShapeLike, *more: int, **options: Unpack[Options]) -> Self: ...
    def new_ones(self, size: ShapeLike, *more: int, **options: Any) -> Any:
        """`gt.ones`, with this tensor's dtype and device unless they are given."""
        return made_like("new_ones", self, (size, *more) if more else size, 1, **options)

    @overload
    def new_empty(
        self, size: ShapeLike, *more: int, dtype: DType[T], **o: Unpack[Options]
    ) -> T: ...
    @overload
    def new_empty(self, size: ShapeLike, *more: int, **options: Unpack[Options]) -> Self: ...
    def new_empty(self, size: ShapeLike, *more: int, **options: Any) -> Any:
        """`gt.empty`, with this tensor's dtype and device unless they are given."""
        return made_like("new_empty", self, (size, *more) if more else size, None, **options)

    @overload
    def new_full(
        self, size: ShapeLike, fill_value: Scalar, *, dtype: DType[T], **options: Unpack[Options]
    ) -> T: ...
    @overload
    def new_full(self, size: ShapeLike, fill_value: Scalar, **options: Unpack[Options]) -> Self: ...
    def new_full(self, size: ShapeLike, fill_value: Scalar, **options: Any) -> Any:
        """`gt.full`, with this tensor's dtype and device unless they are given."""
        return made_like("new_full", self, size, a_number("new_full", fill_value), **options)

    @overload
    def new_tensor(self, data: object, *, dtype: DType[T], **options: Unpack[Options]) -> T: ...
    @overload
    def new_tensor(self, data: object, **options: Unpack[Options]) -> Self: ...
    def new_tensor(
        self,
        data: object,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike | None = None,
        requires_grad: bool = False,
    ) -> Any:
        """`gt.tensor`, with this tensor's dtype and device unless they are given."""
        place = self.device if device is None else usable_device(device)
        made = from_data("new_tensor", data, dtype_or(self.dtype, dtype), place)
        return as_leaf("new_tensor", made, requires_grad)


def a_number(op: str, value: Any) -> Scalar:
    """None must not pass for `made_like`'s own."""
    number = python_number(value)
    return as_scalar(op, f64, value) if number is None else number


def _is_below(unit: Expr, chance: Expr) -> Expr:
    return pick(unit < chance, 1.0, 0.0)


def _exponential(unit: Expr, rate: Expr) -> Expr:
    return -functions.log1p(-unit) / rate


class Drawing(TensorImpl, Generic[Ints]):
    __slots__ = ()

    def multinomial(
        self, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
    ) -> Ints:
        """`gt.multinomial`."""
        source = as_generator("multinomial", generator)
        out: Ints = weighted_indices(self, num_samples, replacement, i64, source)
        return out

    def uniform_(
        self, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
    ) -> Self:
        """Write uniform draws from [a, b)."""
        drawn = Draws.like("uniform_", self, generator).uniform(a, b, self._dtype)
        return assign("uniform_", self, drawn)

    def normal_(
        self, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
    ) -> Self:
        """Write normal draws."""
        drawn = Draws.like("normal_", self, generator).normal(mean, std, self._dtype)
        return assign("normal_", self, drawn)

    def exponential_(self, lambd: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Write exponential draws, whose mean is 1 / lambd."""
        if not (rate := as_scalar("exponential_", f64, lambd)) > 0:
            raise ArgumentError(f"exponential_: lambd must be above 0, not {lambd}")
        unit = Draws.like("exponential_", self, generator).standard("uniform", self._dtype)
        return assign("exponential_", self, apply(_exponential, unit, rate, dtype=self._dtype))

    def bernoulli(self, *, generator: Generator | None = None) -> Self:
        """1 with the probability that each element holds, else 0."""
        return self._coins("bernoulli", self, generator)

    def bernoulli_(self, p: Self | float = 0.5, *, generator: Generator | None = None) -> Self:
        """Write 1 with probability p, else 0."""
        return assign("bernoulli_", self, self._coins("bernoulli_", p, generator))

    def _coins(self, op: str, p: Any, generator: Generator | None) -> Self:
        if isinstance(p, TensorImpl):
            p = detach(p)
        elif not 0 <= (p := as_scalar(op, f64, p)) <= 1:
            raise ArgumentError(f"{op}: p must be from 0 to 1, not {p}")
        unit = Draws.like(op, self, generator).standard("uniform", self._dtype)
        out: Self = apply(_is_below, unit, p, working=unit.dtype, dtype=self._dtype)
        return out
