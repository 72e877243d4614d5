"""The ops that apply a formula to each element."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from gputensor.core import primitives as prims
from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, DType, Scalar
from gputensor.core.layout import Shape, TensorSpec, is_contiguous, spec_of
from gputensor.core.tensor import TensorImpl, empty
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, broadcast_shapes
from gputensor.ops.op import Detach, Op, Operands, tensors_in
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.expression import GRAD, Expr, Formula, gradient_of, lower, name_of

T = TypeVar("T", bound=TensorImpl)


def separate(
    arguments: Sequence[Any],
) -> tuple[list[TensorImpl], list[Scalar], tuple[AnyDType | None, ...]]:
    """The tensors, the scalars, and the signature that `lower` takes."""
    tensors, scalars = [], []
    signature: list[AnyDType | None] = []
    for argument in arguments:
        if isinstance(argument, TensorImpl):
            tensors.append(argument)
            signature.append(argument._dtype)
        else:
            scalars.append(argument)
            signature.append(None)
    return tensors, scalars, tuple(signature)


# All that a plan depends on in an argument: a tensor's dtype, its shape and whether it requires
# grad, or None for a scalar. No scalar's value is ever part of a key.
_ArgumentSpec: TypeAlias = tuple[AnyDType, Shape, bool] | None

# The op that gives an argument's gradient, and what picks its inputs from (grad, *saved).
_Backward: TypeAlias = tuple["Pointwise | None", Callable[[Sequence[Any]], Sequence[Any]]]


class _Plan(NamedTuple):
    primitive: prims.Pointwise
    form: TensorSpec
    kept: tuple[int, ...]  # those of (grad, result, *arguments) that the gradients need
    backward: tuple[_Backward | None, ...]


class Pointwise(Op):
    """A formula of each element, broadcasting. `working` is as in `lower`."""

    formula: Formula
    working: AnyDType | None = None
    dtype: AnyDType | None = None

    @cached_property
    def name(self) -> str:
        return name_of(self.formula)

    def plan(self, arguments: Sequence[Any]) -> _Plan:
        specs = [
            (x._dtype, x._layout.shape, x._requires_grad) if isinstance(x, TensorImpl) else None
            for x in arguments
        ]
        return _plan(self.formula, self.working, self.dtype, *specs)

    def infer(self, *arguments: Any) -> TensorSpec:
        return self.plan(arguments).form

    def primitive(self, *arguments: Any) -> prims.Pointwise:
        return self.plan(arguments).primitive

    def save(self, out: TensorImpl, *arguments: Any) -> Sequence[Any]:
        plan, values = self.plan(arguments), (None, out, *arguments)
        return plan.backward, *(values[index] for index in plan.kept)

    def vjp(
        self, grad: TensorImpl, needed: Sequence[bool], backward: Sequence[Any], *saved: Any
    ) -> list[TensorImpl | None]:
        values = (grad, *saved)
        grads: list[TensorImpl | None] = []
        for need in needed:
            if need:
                op, inputs_from = backward[len(grads)]
                grads.append(grad if op is None else bind(op, *inputs_from(values)))
            else:
                grads.append(None)
        return grads


@lru_cache(maxsize=8192)
def _plan(
    formula: Formula, working: AnyDType | None, dtype: AnyDType | None, *specs: _ArgumentSpec
) -> _Plan:
    dtypes = tuple([spec and spec[0] for spec in specs])
    primitive, working, (dtype,) = lower(formula, dtypes, working, dtype and (dtype,))
    tensors = {place: spec for place, spec in enumerate(specs) if spec}
    shapes = [spec[1] for spec in tensors.values()]
    shape = reduce(partial(broadcast_shapes, primitive.program.name), shapes)
    gradients = {
        place: gradient_of(formula, len(specs), place)
        for place, (_, _, wanted) in tensors.items()
        if wanted and dtype._is_float
    }
    kept = sorted({index for gradient in gradients.values() for index in gradient.used} - {GRAD})
    backward: list[_Backward | None] = [None] * len(specs)
    for place, (derivative, used) in gradients.items():
        its_dtype, its_shape, _ = tensors[place]
        # A broadcast input's gradient is yet to be summed, so it stays unrounded until then.
        target = its_dtype if its_shape == shape else its_dtype._compute
        places = [[GRAD, *kept].index(index) for index in used]
        inputs_from = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
        op = None if derivative is None else Pointwise(derivative, working, target)
        backward[place] = op, inputs_from
    return _Plan(primitive, spec_of(shape, dtype), tuple(kept), tuple(backward))


def apply(
    formula: Formula,
    *arguments: R | Scalar,
    working: AnyDType | None = None,
    dtype: AnyDType | None = None,
) -> R:
    """`Pointwise` of at least one tensor. Dtypes are not checked here."""
    out: R = bind(Pointwise(formula, working, dtype), *arguments)
    return out


class PointwiseMany(Op):
    """A formula with a result for each of `dtypes`, in one launch. It has no gradient."""

    name: str
    formula: Formula
    working: AnyDType
    dtypes: tuple[AnyDType, ...]

    def infer(self, *arguments: Any) -> tuple[TensorSpec, ...]:
        shapes = [x.shape for x in tensors_in(arguments)]
        shape = reduce(partial(broadcast_shapes, self.name), shapes)
        return tuple(spec_of(shape, dtype) for dtype in self.dtypes)

    def primitive(self, *arguments: Any) -> prims.Pointwise:
        return lower(self.formula, separate(arguments)[2], self.working, self.dtypes).primitive


class Generate(Op):
    """A constant from a formula of scalars and `position`. With no tensor, it needs a device."""

    formula: Formula
    form: TensorSpec
    working: AnyDType
    meta: bool

    @cached_property
    def name(self) -> str:
        return name_of(self.formula)

    def infer(self, device: Device, *scalars: Scalar) -> TensorSpec:
        return self.form

    def allocate(self, form: TensorSpec, inputs: Sequence[Any]) -> TensorImpl:
        out: TensorImpl = empty(form.shape, form.dtype, inputs[0], self.meta)
        return out

    def primitive(self, device: Device, *scalars: Scalar) -> prims.Pointwise:
        dtypes = (None,) * len(scalars)
        return lower(self.formula, dtypes, self.working, (self.form.dtype,)).primitive

    def operands(self, out: TensorImpl, device: Device, *scalars: Scalar) -> Operands:
        return (), (out,), scalars


def generate(
    formula: Formula,
    shape: Shape,
    dtype: DType[T],
    device: Device,
    *scalars: Scalar,
    working: AnyDType | None = None,
    meta: bool = False,
) -> T:
    out: T = bind(
        Generate(formula, spec_of(shape, dtype), working or dtype, meta), device, *scalars
    )
    return out


def detach(x: R) -> R:
    return bind(Detach(), x)


def filled(like: R, value: Scalar, shape: Shape | None = None, dtype: AnyDType | None = None) -> R:
    """A constant on the device of `like`, and with its shape and dtype unless they are given."""
    shape = like.shape if shape is None else shape
    out: R = generate(
        functions.copy, shape, dtype or like.dtype, like.device, value, meta=like.is_meta
    )
    return out


def copy(x: R) -> R:
    return apply(functions.copy, x)


def copy_for(x: R, *sources: TensorImpl) -> R:
    """A copy to write the sources into: meta if any of them is."""
    if not any(source.is_meta for source in sources):
        return copy(x)
    out: R = bind(Pointwise(_first), x, filled(next(s for s in sources if s.is_meta), 0, ()))
    return out


def _first(x: Expr, _: Expr) -> Expr:
    return x


def contiguous(x: R) -> R:
    return x if is_contiguous(x._layout) else copy(x)


def cast(x: TensorImpl, dtype: DType[T]) -> T:
    out: Any = x if x._dtype is dtype else apply(functions.copy, x, dtype=dtype)
    result: T = out
    return result


def upcast(x: R) -> R:
    """In the dtype that it is computed in, for ops that must round only once."""
    out: R = cast(x, x._dtype._compute)
    return out
