"""How a gradient node runs the ordinary engine.

The nodes before it have already run, with recording on, so nothing is computed again. Each of its
xs was joined to a probe: a leaf without storage that is sent the same gradient. The engine stops at
its targets, and with probes as the targets a gradient still flows on through one x to another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gputensor.autograd.engine import propagate, root_of, sorted_nodes
from gputensor.core import graph
from gputensor.core.dtypes import Kind, f32
from gputensor.core.grad_mode import set_grad_enabled
from gputensor.core.tensor import Node as GradNode
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.checks import check_tensor
from gputensor.ops.pointwise.elementwise import filled
from gputensor.symbolic.node import Node, Op, as_tensor, meta
from gputensor.tensors.creation import zeros


class Incoming(Op):
    """The `gy` of a user's op, which gets its value when the engine arrives there."""

    name = "gy"

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        return None


@dataclass
class Expansion:
    """What a user's `grad` built, for one gradient node."""

    gy: Node
    grads: list[Node | None]
    after_gy: list[Node]  # those that must wait for it, in order


@dataclass
class Gradient(Op):
    """Its node's inputs are the ys, the xs, then the expansions' grads. It gives a tuple."""

    ys: list[Node]
    xs: list[Node]
    expansions: dict[Node, Expansion]
    name = "grad"

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        return inputs[len(self.ys) : len(self.ys) + len(self.xs)]

    def show(self, inputs: Sequence[Node]) -> list[str]:
        return [f"[{', '.join(node._label for node in nodes)}]" for nodes in (self.ys, self.xs)]


def probed(value: Any) -> tuple[TensorImpl, GradNode]:
    """The value to use from here on, and the target that gets its gradient."""
    value = as_tensor(value)
    check_tensor("grad", value, Kind.FLOAT, "each of xs")
    joined, probe = alias(value), meta(value.shape, value.dtype)
    probe._requires_grad = True
    graph.record_vjp("probe", joined, (value, probe), lambda grad, _: (grad, grad))
    return joined, joined._node.inputs[-1]


def gradients(
    ys: Sequence[TensorImpl], probes: Sequence[GradNode], retain_graph: bool, create_graph: bool
) -> tuple[TensorImpl, ...]:
    """Of the sum of all the ys' elements; zeros for a probe that they do not reach."""
    for y in ys:
        check_tensor("grad", y, Kind.FLOAT, "each of ys")
    total, seeds = meta((), f32), [filled(y, 1) for y in ys]
    found: dict[GradNode, TensorImpl] = {}
    with set_grad_enabled(True):
        graph.record_vjp("grad", total, ys, lambda *_: seeds)
    propagate(
        sorted_nodes(root_of(total)),
        alias(total),
        set(probes),
        found.__setitem__,
        retain_graph=retain_graph,
        create_graph=create_graph,
    )
    return tuple(
        found[probe] if probe in found else zeros(probe.shape, dtype=probe.dtype)
        for probe in probes
    )
