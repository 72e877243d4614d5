"""Applies a formula to tensors and scalars, and records its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any, TypeAlias, TypeVar

from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, DType, Scalar
from gputensor.core.graph import Rule, attach, link, save, tracked
from gputensor.core.layout import Shape, is_contiguous
from gputensor.core.primitives import Map
from gputensor.core.record import Record, empty
from gputensor.core.storage import Form, form_of
from gputensor.ops import functions
from gputensor.ops.checks import R, broadcast_shapes, result_in
from gputensor.ops.expression import Formula, gradient_of
from gputensor.ops.lowering import lower

T = TypeVar("T", bound=Record)

# Places in (grad, result, *arguments), which gradients are formulas of.
GRAD, RESULT, FIRST_ARGUMENT = range(3)


def separate(
    arguments: Sequence[Any],
) -> tuple[list[Record], list[Scalar], tuple[AnyDType | None, ...]]:
    """The tensors, the scalars, and the signature that `lower` takes."""
    tensors, scalars = [], []
    signature: list[AnyDType | None] = []
    for argument in arguments:
        if isinstance(argument, Record):
            tensors.append(argument)
            signature.append(argument._dtype)
        else:
            scalars.append(argument)
            signature.append(None)
    return tensors, scalars, tuple(signature)


# All that a recipe depends on in an argument: a tensor's dtype, its shape and whether it requires
# grad, or None for a scalar. No scalar's value is ever part of a key.
Trait: TypeAlias = tuple[AnyDType, Shape, bool] | None


@dataclass(frozen=True, eq=False, slots=True)
class Recipe:
    """What applying a formula comes to, worked out once for arguments of the same traits.

    `rule` gets those of (grad, result, *arguments) that are `kept`, after the gradient.
    """

    name: str
    primitive: Map
    form: Form
    rule: Rule
    kept: tuple[int, ...]


def apply(
    formula: Formula,
    *arguments: R | Scalar,
    working: AnyDType | None = None,
    dtype: AnyDType | None = None,
) -> R:
    """The formula of each element, broadcasting. At least one argument is a tensor.

    Dtypes are not checked here: tensors are converted to the `working` dtype, as in `lower`.
    """
    out: R = apply_to(formula, arguments, working, dtype)
    return out


def apply_to(
    formula: Formula,
    arguments: Sequence[Any],
    working: AnyDType | None = None,
    dtype: AnyDType | None = None,
) -> Any:
    """`apply` for callers that hold the arguments as a sequence: unpacking one is slow."""
    recipe, tensors, scalars = prepare(formula, arguments, working, dtype)
    out = result_in(recipe.name, recipe.form, tensors)
    dispatch(recipe.primitive, tensors, (out,), scalars)
    if recipe.form.dtype._is_float and tracked(*tensors):
        record(recipe.name, recipe, out, arguments, tensors)
    return out


def prepare(
    formula: Formula, arguments: Sequence[Any], working: AnyDType | None, dtype: AnyDType | None
) -> tuple[Recipe, list[Record], list[Scalar]]:
    tensors, scalars = [], []
    key: list[Any] = [formula, working, dtype]
    for argument in arguments:
        if isinstance(argument, Record):
            tensors.append(argument)
            key.append((argument._dtype, argument._layout.shape, argument._requires_grad))
        else:
            scalars.append(argument)
            key.append(None)
    return _recipe(*key), tensors, scalars


def record(
    op: str, recipe: Recipe, out: Record, arguments: Sequence[Any], tensors: Sequence[Record]
) -> None:
    saved = []
    for index in recipe.kept:
        value = out if index == RESULT else arguments[index - FIRST_ARGUMENT]
        saved.append(save(value, index == RESULT) if isinstance(value, Record) else value)
    link(op, out, tensors, recipe.rule, saved)


@lru_cache(maxsize=8192)
def _recipe(
    formula: Formula, working: AnyDType | None, dtype: AnyDType | None, *traits: Trait
) -> Recipe:
    signature = tuple([trait and trait[0] for trait in traits])
    primitive, working, (dtype,) = lower(formula, signature, working, dtype and (dtype,))
    name = primitive.program.name
    tensors = {place: trait for place, trait in enumerate(traits) if trait}
    shape = reduce(partial(broadcast_shapes, name), [trait[1] for trait in tensors.values()])
    gradients = {
        place: gradient_of(formula, len(traits), place)
        for place, (_, _, wanted) in tensors.items()
        if wanted and dtype._is_float
    }
    kept = sorted({index for gradient in gradients.values() for index in gradient.used} - {GRAD})
    steps: list[_Step | None] = []
    for place, (its_dtype, its_shape, _) in tensors.items():
        # A broadcast input's gradient is yet to be summed, so it stays unrounded until then.
        target = its_dtype if its_shape == shape else its_dtype._compute
        backward, used = gradients.get(place, (None, ()))
        places = [[GRAD, *kept].index(index) for index in used]
        steps.append((backward, places, target) if place in gradients else None)
    return Recipe(name, primitive, form_of(shape, dtype), _rule(working, steps), tuple(kept))


# An input's gradient: its formula, the places of its arguments in (grad, *saved), and its dtype.
_Step: TypeAlias = tuple[Formula | None, list[int], AnyDType]


def _rule(working: AnyDType, steps: Sequence[_Step | None]) -> Rule:
    def rule(grad: Record, needed: Sequence[bool], *saved: Any) -> list[Record | None]:
        values = (grad, *saved)
        grads: list[Record | None] = []
        for step, need in zip(steps, needed):
            if not (need and step):
                grads.append(None)
                continue
            backward, places, dtype = step
            if backward is None:
                grads.append(grad)
            else:
                grads.append(apply_to(backward, [values[i] for i in places], working, dtype))
        return grads

    return rule


def generate(
    formula: Formula,
    shape: Shape,
    dtype: DType[T],
    device: Device,
    *scalars: Scalar,
    working: AnyDType | None = None,
    meta: bool = False,
) -> T:
    """A constant from a formula of scalars and `position`."""
    out: T = empty(shape, dtype, device, meta)
    lowered = lower(formula, (None,) * len(scalars), working or dtype, (dtype,))
    dispatch(lowered.primitive, (), (out,), scalars)
    return out


def filled(like: R, value: Scalar, shape: Shape | None = None, dtype: AnyDType | None = None) -> R:
    """A constant on the device of `like`, and with its shape and dtype unless they are given."""
    shape = like.shape if shape is None else shape
    out: R = generate(
        functions.copy, shape, dtype or like.dtype, like.device, value, meta=like.is_meta
    )
    return out


def copy(x: R) -> R:
    return apply(functions.copy, x)


def copy_for(x: R, *sources: Record) -> R:
    """A copy to write the sources into: meta if any of them is."""
    if not any(source.is_meta for source in sources):
        return copy(x)
    out: R = empty(x.shape, x.dtype, x.device, meta=True)
    if tracked(x):
        attach("copy", out, (x,), lambda grad, _: (grad,))
    return out


def contiguous(x: R) -> R:
    return x if is_contiguous(x._layout) else copy(x)


def cast(x: Record, dtype: DType[T]) -> T:
    out: Any = x if x._dtype is dtype else apply(functions.copy, x, dtype=dtype)
    return out  # type: ignore[no-any-return]


def widened(x: R) -> R:
    """In the dtype that it is computed in, for ops that must round only once."""
    out: R = cast(x, x._dtype._compute)
    return out
