"""Runs an optimizer's rule for one element over all the tensors of a group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.tensor import TensorImpl
from gputensor.ops.pointwise.expression import Expr, Formula, followed, name_of, pick
from gputensor.ops.tensor_lists import Row, store_each
from gputensor.optim.parameter_state import MASTER, ParameterState


@dataclass
class Element:
    """One element as a rule sees it. The rule replaces `weight` and entries of `state`."""

    weight: Expr
    state: dict[str, Expr]
    grad: Expr
    step: Expr  # counted from 1
    lr: Expr


# rule(element, **settings). A setting is a bool that picks a variant, or a run-time number.
Rule: TypeAlias = Callable[..., None]


class Batch(NamedTuple):
    """The parameters of one group that have gradients, and what their step shares."""

    states: Sequence[ParameterState]
    grads: Sequence[TensorImpl]
    lr: TensorImpl
    lr_factor: TensorImpl
    allowed: TensorImpl | None  # a Bool on the device: where it is false, nothing may change
    directions: Sequence[TensorImpl] = ()  # of each step, for an optimizer that finds them first


def run_rule(rule: Rule, batch: Batch, **settings: bool | float) -> None:
    flags = tuple((name, value) for name, value in settings.items() if isinstance(value, bool))
    numbers = {name: value for name, value in settings.items() if not isinstance(value, bool)}
    alike: dict[tuple[tuple[str, ...], AnyDType], list[Row]] = {}
    for state, grad in zip(batch.states, batch.grads):
        row = (state.own(state.parameter), *state.tensors.values(), state.own(grad), state.count)
        alike.setdefault((state.names, state.dtype), []).append(row)
    allowed = () if batch.allowed is None else (batch.allowed,)
    for (names, dtype), rows in alike.items():
        store_each(
            _formula(rule, names, dtype, bool(allowed), flags, tuple(numbers)),
            rows,
            batch.lr,
            batch.lr_factor,
            *numbers.values(),
            *allowed,
            working=dtype._compute,
            updated=1 + len(names),
            guarded=True,
        )


@cache
def _formula(
    rule: Rule,
    names: tuple[str, ...],
    dtype: AnyDType,
    may_skip: bool,
    flags: tuple[tuple[str, bool], ...],
    numbers: tuple[str, ...],
) -> Formula:
    def formula(*arguments: Expr) -> tuple[Expr, ...]:
        weight, state = arguments[0], dict(zip(names, arguments[1:]))
        grad, count, lr, lr_factor, *rest = arguments[1 + len(names) :]
        if MASTER in state:  # so a checkpoint's weights and masters load in either order
            weight = followed(dtype)(state.pop(MASTER), weight)
        old = (weight, *state.values())
        element = Element(weight, state, grad, count + 1, lr * lr_factor)
        rule(element, **dict(flags), **dict(zip(numbers, rest)))
        new = (element.weight, *element.state.values())
        if may_skip:
            new = tuple(pick(rest[-1], after, before) for after, before in zip(new, old))
        return (new[0], *new) if MASTER in names else new

    formula.__name__ = name_of(rule)
    return formula
