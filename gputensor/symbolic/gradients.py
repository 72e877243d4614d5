"""Builds gradient nodes."""

from collections.abc import Collection, Sequence
from operator import getitem

from gputensor.core.errors import AutogradError
from gputensor.symbolic.evaluation import Expansion, Gradient, Incoming
from gputensor.symbolic.node import Node, check_node, differentiable_inputs, node_list, reachable
from gputensor.symbolic.ops import Custom
from gputensor.symbolic.tensor import Tensor, call


def grad(ys: Tensor | Sequence[Tensor], xs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """For each of `xs`, the gradient of the sum of all elements of `ys`, as a symbolic tensor.

    An x may be any Float node. Its gradient is zeros if the ys do not depend on it.
    """
    roots, targets = node_list("grad", "ys", ys), node_list("grad", "xs", xs)
    dependent, expansions = set(targets), {}
    for node in reachable(roots, differentiable_inputs):
        if isinstance(node._op, Incoming):  # it stands for all that the engine computed before it
            dependent.add(node)
        elif not dependent.isdisjoint(differentiable_inputs(node)):
            dependent.add(node)
            if isinstance(node._op, Custom):
                expansions[node] = _expand(node, node._op, dependent)
    built = [g for expansion in expansions.values() for g in expansion.grads if g is not None]
    joint = Tensor(Gradient(roots, targets, expansions), [*roots, *targets, *built])
    return [call("gradient", getitem, joint, number) for number in range(len(targets))]


def _expand(node: Node, op: Custom, dependent: Collection[Node]) -> Expansion:
    gy, operands = Tensor(Incoming()), node._inputs[: op.arity]
    rule = getattr(op.user, "grad", None)
    if rule is None:
        raise AutogradError(
            f"grad: the op of {node._origin}, has no grad method; "
            "write one, or build it with set_differentiable(False)"
        )
    result = rule(gy, list(operands), node)
    grads = list(result) if isinstance(result, Sequence) else [result]
    if len(grads) != op.arity:
        raise AutogradError(
            f"grad: {op.name}.grad gave {len(grads)} gradients for {op.arity} inputs; "
            "give a list with a symbolic tensor or None for each"
        )
    for gradient in grads:
        if gradient is not None:
            check_node(f"{op.name}.grad", "each result", gradient)
    grads = [gradient if x in dependent else None for x, gradient in zip(operands, grads)]

    def newer_inputs(built: Node) -> Sequence[Node]:
        return built._inputs if built._serial > gy._serial else ()

    waiting: dict[Node, None] = {gy: None}
    for built in reachable([g for g in grads if g is not None], newer_inputs):
        if any(source in waiting for source in built._inputs):
            if isinstance(built._op, Gradient):
                raise AutogradError(
                    f"grad: {op.name}.grad calls symbolic.grad on a value that depends on gy; "
                    "take that gradient first, and then combine it with gy"
                )
            waiting[built] = None
    return Expansion(gy, grads, list(waiting)[1:])
