"""Sends each op on a batched tensor to its rule, or else to its decomposition."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, TypeAlias, TypeVar

from gputensor.core.batched import Level, check_readable, is_batched, levels_of, mapping
from gputensor.core.concurrency import setting
from gputensor.core.dispatch import observing
from gputensor.core.errors import TransformError
from gputensor.core.layout import is_contiguous
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl
from gputensor.ops.batching.levels import unstacked
from gputensor.ops.bind import intercepting_last
from gputensor.ops.op import Op, as_tuple
from gputensor.ops.pointwise.elementwise import copy

# rule(op, level, *inputs), where some input is batched at that level.
Rule: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Rule)

_RULES: dict[type[Op], Rule] = {}


def rule_for(*kinds: type[Op]) -> Callable[[F], F]:
    """Registers a rule that gives the op's results as batched tensors."""

    def register(rule: F) -> F:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def batches(*kinds: type[Op]) -> Callable[[F], F]:
    """Registers a rule that gives the samples' results along dim 0, or None to decompose."""

    def register(rule: F) -> F:
        def on_stacks(op: Op, level: Level, *inputs: Any) -> Any:
            forms = as_tuple(op.infer(*inputs))  # so that an error names one sample's shapes
            if (stacks := rule(op, level, *inputs)) is None:
                return _decomposed(op, level, *inputs)
            results = [
                None if stack is None else _as_inferred(unstacked(stack, level), form)
                for stack, form in zip(as_tuple(stacks), forms)
            ]
            return tuple(results) if isinstance(stacks, tuple) else results[0]

        rule_for(*kinds)(on_stacks)
        return rule

    return register


def _as_inferred(x: TensorImpl, form: Any) -> TensorImpl:
    """Callers may count on a result being contiguous."""
    return copy(x) if is_contiguous(form.layout) and not is_contiguous(x._layout) else x


@cache
def rule_of(kind: type[Op]) -> Rule | None:
    found = next((_RULES[base] for base in kind.__mro__ if base in _RULES), None)
    return found or (_decomposed if kind.decompose is not Op.decompose else None)


def _decomposed(op: Op, level: Level, *inputs: Any) -> Any:
    if not op.defines("decompose"):
        refuse(op)
    op.infer(*inputs)
    return op.decompose(*inputs)


def refuse(op: Op, *_: Any) -> NoReturn:
    raise TransformError(
        f"vmap: {op.name} has no batching rule for these arguments; call it outside gt.vmap. For a "
        "kernel of your own that takes any leading dims, pass batchable=True to gt.custom_op"
    )


def _intercept(op: Op, *inputs: Any) -> Any:
    if not (levels := levels_of(*inputs)):
        return op.apply(*inputs)
    check_readable(levels)
    return (rule_of(type(op)) or refuse)(op, levels[-1], *inputs)


def _check_plain(
    primitive: Primitive, inputs: Sequence[TensorImpl], outputs: Sequence[TensorImpl], *_: object
) -> None:
    if any(map(is_batched, (*inputs, *outputs))):
        raise TransformError(f"vmap: {type(primitive).__name__} has no batching rule")


@contextmanager
def batching(levels: Iterable[Level]) -> Iterator[None]:
    """Let this thread's ops take tensors that are batched at these levels."""
    with (
        setting(mapping, readable=(*mapping.readable, *levels)),
        intercepting_last(_intercept),
        observing(_check_plain, must_see_all=False),
    ):
        yield
