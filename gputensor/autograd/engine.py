"""The backward walk. Nothing here recurses, so a graph may be of any depth."""

import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter

from gputensor.autograd.accumulator import Sums, add_gradient, take_total
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import Node, Saved, edge_of, tracked
from gputensor.core.record import Record
from gputensor.ops.checks import check_same_device, check_same_dtype, check_same_shape
from gputensor.ops.elementwise import filled


def root_of(output: Record) -> Node | None:
    # Here and below, not `with`: a Ctrl-C as that begins or ends would leave the mode switched.
    was_enabled = mode.enabled
    try:
        mode.enabled = True
        return edge_of(output) if tracked(output) else None
    finally:
        mode.enabled = was_enabled


def sorted_nodes(root: Node | None) -> list[Node]:
    """The root first, and each node before its inputs."""
    found = {root} if root else set()
    stack = list(found)
    while stack:
        for edge in stack.pop()._edges:
            if edge is not None and edge not in found:
                found.add(edge)
                stack.append(edge)
    # A node is made after its inputs, so their order in time is a topological one.
    return sorted(found, key=attrgetter("_sequence"), reverse=True)


def is_live_leaf(node: Node) -> bool:
    """Whether this is the node of a tensor that is still a leaf that requires grad."""
    leaf = node._leaf
    return leaf is not None and leaf._requires_grad and leaf._node is None


def seed_for(output: Record, grad: Record | None) -> Record:
    if grad is None:
        return filled(output, 1)
    check_same_dtype("backward", output, grad)
    check_same_device("backward", output, grad)
    check_same_shape("backward", output, grad, "pass a grad of the output's shape")
    return grad


def propagate(
    nodes: Sequence[Node],
    seed: Record,
    targets: Collection[Node],
    receive: Callable[[Node, Record], None],
    *,
    retain_graph: bool,
    create_graph: bool,
    widen: bool = False,
) -> None:
    """Send `seed` back from the first of the sorted `nodes`, and hand each target its gradient.

    Only rules on the way to a target run. With `widen`, half-precision targets get theirs in f32.
    """
    waiting = _consumer_counts(nodes, targets)
    if nodes[0] not in waiting:
        return
    for node in waiting:
        if node not in targets:
            check_runnable(node)
    sums: Sums = {}
    add_gradient(sums, nodes[0], seed)
    ready, arrivals = [(False, 0, nodes[0])], itertools.count()
    was_enabled = mode.enabled
    try:
        mode.enabled = bool(create_graph)
        while ready:
            node = heapq.heappop(ready)[2]
            if node in targets:
                receive(node, take_total(sums, node, node.dtype._compute if widen else node.dtype))
                continue
            for edge in _run_rule(node, waiting, sums, retain_graph or create_graph):
                # Targets first, then the latest op, which frees memory soonest. A leaf's own age
                # depends on what other graphs are alive, so it must not count.
                turn = next(arrivals) if edge in targets else -edge._sequence
                heapq.heappush(ready, (edge not in targets, turn, edge))
    finally:
        mode.enabled = was_enabled


def _consumer_counts(nodes: Sequence[Node], targets: Collection[Node]) -> dict[Node, int]:
    """For each node that leads to a target, how many gradients it will be sent."""
    leading: set[Node | None] = set()
    for node in reversed(nodes):
        if node in targets or not leading.isdisjoint(node._edges):
            leading.add(node)
    counts = {nodes[0]: 0} if nodes[0] in leading else {}
    for node in nodes:
        if node in counts and node not in targets:
            for edge in node._edges:
                if edge is not None and edge in leading:
                    counts[edge] = counts.get(edge, 0) + 1
    return counts


def check_runnable(node: Node) -> None:
    """Done for all nodes first, so that a refused backward frees nothing and adds nothing."""
    if node._rule is None:
        raise AutogradError(
            f"backward: an earlier backward has freed what {node.name} saved; pass "
            "retain_graph=True to that one, or detach() values that are carried between steps"
        )
    for value in node._saved:
        if type(value) is Saved and not value.fetch and value.storage._version != value.version:
            raise value.overwritten(node)


def _run_rule(node: Node, waiting: dict[Node, int], sums: Sums, keep: bool) -> list[Node]:
    """Gives the inputs that now have all their gradients."""
    assert node._rule is not None
    needed, saved, holds_tensors = [], [], False
    for edge in node._edges:
        needed.append(edge in waiting)
    for value in node._saved:
        if type(value) is Saved:
            value, holds_tensors = value.restore(node), True
        saved.append(value)
    grads = node._rule(take_total(sums, node, node.dtype), needed, *saved)
    if holds_tensors and not keep:
        node._rule, node._saved = None, ()
    complete = []
    for edge, need, grad in zip(node._edges, needed, grads):
        if need:
            assert edge is not None and grad is not None, f"{node.name} left out a gradient"
            add_gradient(sums, edge, grad)
            waiting[edge] -= 1
            if not waiting[edge]:
                complete.append(edge)
    return complete
