"""Moving between a batched tensor and the stack of its samples, which the graph follows.

An op on batched tensors is recorded as the op on their stacks. So what all samples share gets the
sum of their gradients, and a gradient for each sample needs a `per_sample` tensor.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gputensor.core import batched
from gputensor.core.batched import BatchedStorage, Level, Samples, is_batched, mapping, samples_of
from gputensor.core.errors import TransformError
from gputensor.core.graph import record_vjp, tracked
from gputensor.core.layout import Layout
from gputensor.core.tensor import Node, TensorImpl, new_tensor
from gputensor.ops.checks import R
from gputensor.ops.indexing.views import broadcast_as
from gputensor.ops.pointwise.elementwise import copy

VMAP = "vmap"  # the name of these nodes, each of which saves its level


def unstacked(x: R, level: Level, is_borrowed: bool = False) -> R:
    """The batched tensor whose samples are x's entries along dim 0."""
    out = batched.dim_hidden(x, level, is_borrowed)
    if tracked(x):
        record_vjp(VMAP, out, (x,), _stack_gradient, level)
    return out


def stacked(x: R, level: Level) -> R:
    """Every sample's x along a new dim 0."""
    if not is_batched(x, level):
        return broadcast_as(x, (level.size, *x.shape))
    out, node = batched.dim_shown(x, level), x._node
    if not tracked(x):
        return out
    if node and node._vjp is _stack_gradient and node._saved[0] is level:
        out._node, out._requires_grad = node._edges[0], True  # the two steps cancel
    else:
        record_vjp(VMAP, out, (x,), _unstack_gradient, level)
    return out


def _stack_gradient(grad: TensorImpl, needed: Sequence[bool], level: Level) -> tuple[TensorImpl]:
    return (stacked(grad, level),)


def _unstack_gradient(grad: TensorImpl, needed: Sequence[bool], level: Level) -> tuple[TensorImpl]:
    return (unstacked(grad, level, is_borrowed=True),)


def _shared_gradient(grad: TensorImpl, needed: Sequence[bool], level: Level) -> tuple[TensorImpl]:
    """The engine sums it, as it does after any broadcast."""
    return (stacked(grad, level),)


def levels_crossed(nodes: Iterable[Node]) -> set[Level]:
    return {x for node in nodes if node.name is VMAP for x in node._saved if isinstance(x, Level)}


def per_sample(x: R, levels: Iterable[Level]) -> R:
    """x, batched at all these levels. Nothing is copied."""
    for level in levels:
        if not is_batched(x, level):
            x = unstacked(stacked(x, level), level, is_borrowed=True)
    return x


def per_sample_if_tracked(values: Sequence[Any], levels: Sequence[Level]) -> list[Any]:
    """The inputs for a node that is recorded on one sample's shapes."""
    return [
        per_sample(x, levels) if isinstance(x, TensorImpl) and tracked(x) else x for x in values
    ]


def make_room(op: str, x: TensorImpl, levels: Iterable[Level]) -> None:
    """Before a write, give each sample its own copy of x's storage, which all its views follow."""
    storage, base = x._storage, x if x._base is None else x._base
    for level in levels:
        memory, strides, is_borrowed = samples_of(storage)
        if level in strides:
            continue
        is_leaf = base._requires_grad and base._node is None
        if storage._serial < level.first_serial or is_borrowed or is_leaf:
            raise TransformError(
                f"{op}: each sample of gt.vmap would write its own values to one tensor of shape "
                f"{x.shape}; write to a copy() made inside the function, or map over that tensor "
                "too. For batch norm's running statistics, use eval mode"
            )
        count = memory.nbytes // x._dtype.size_in_bytes
        copies = copy(new_tensor(memory, Layout((level.size, count), (0, 1), 0), x._dtype))
        copies._storage._version = memory._version
        storage._samples = Samples(copies._storage, {**strides, level: count}, False)
        storage.__class__ = BatchedStorage
        if base._requires_grad:
            record_vjp(VMAP, base, (base,), _shared_gradient, level)


def levels_that_draw() -> list[Level]:
    """Those whose samples each get their own random numbers. Raises if a draw is not allowed."""
    if mapping.forbids_draws or any(level.randomness == "error" for level in mapping.active):
        raise TransformError(
            f"{mapping.forbids_draws or 'vmap'}: the function draws random numbers; pass "
            "randomness='same' for one draw that all samples share, or 'different' to gt.vmap for "
            "one each. For dropout, eval mode draws none"
        )
    return [level for level in mapping.active if level.randomness == "different"]
