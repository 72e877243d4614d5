"""One call of `eval`: runs each needed node once, in the order in which they were built."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gputensor.autograd.engine import propagate, root_of, sorted_nodes
from gputensor.core import graph
from gputensor.core.device import Device, default_device
from gputensor.core.dtypes import Kind, f32
from gputensor.core.errors import DeviceError, KindError
from gputensor.core.grad_mode import no_grad, set_grad_enabled
from gputensor.core.layout import Shape
from gputensor.core.tensor import Node as GradNode
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.checks import check_broadcasts_to, check_tensor, describe
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import contiguous, copy, filled
from gputensor.symbolic.node import (
    GraphError,
    Node,
    Op,
    as_tensor,
    blame,
    differentiable_inputs,
    meta,
    reachable,
)
from gputensor.symbolic.ops import Assign, Constant, Custom, Placeholder
from gputensor.tensors.creation import zeros

# How a gradient node runs the ordinary engine.
#
# The nodes before it have already run, with recording on, so nothing is computed again. Each of its
# xs was joined to a probe: a leaf without storage that is sent the same gradient. The engine stops
# at its targets, and with probes as targets a gradient still flows on through one x to another.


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


def evaluate(targets: Sequence[Node], feeds: Mapping[Any, Any] | None) -> list[Any]:
    nodes = reachable(targets)
    fed = _needed_feeds(nodes, {} if feeds is None else feeds)
    assigns = _assigns(nodes)
    held = [node._op.array for node in nodes if isinstance(node._op, Constant)]
    held += [data for data in fed.values() if isinstance(data, TensorImpl)]
    with _device_for(held), no_grad():
        values = Evaluation(nodes, targets, fed).run()
        taken = {tensor._storage for tensor in held}

        def owned(node: Node) -> TensorImpl:
            value: TensorImpl = alias(as_tensor(values[node]))
            value = copy(value) if value._storage in taken else contiguous(value)
            taken.add(value._storage)
            return value

        results = [owned(node) if node._op.has_value else None for node in targets]
        for array, value in [(op.array, owned(node)) for node, op in assigns.items()]:
            # Guarded, so that variables stay good after an error that a GPU has yet to report.
            store("assign", functions.copy, (array,), value, guarded=True)
    return results


def _needed_feeds(nodes: Sequence[Node], feeds: Mapping[Any, Any]) -> dict[Node, Any]:
    if not isinstance(feeds, Mapping):
        raise KindError(f"eval: feeds must map placeholders to arrays, not be {describe(feeds)}")
    for key in feeds:
        if not (isinstance(key, Node) and isinstance(key._op, Placeholder)):
            raise KindError(f"eval: only placeholders can be fed, not {key!r}")
    placeholders = [node for node in nodes if isinstance(node._op, Placeholder)]
    if missing := [node._origin for node in placeholders if node not in feeds]:
        raise GraphError(f"eval: a feed is missing for {'; and for '.join(missing)}")
    return {node: feeds[node] for node in placeholders}


def _assigns(nodes: Sequence[Node]) -> dict[Node, Assign]:
    assigns = {node: node._op for node in nodes if isinstance(node._op, Assign)}
    writers: dict[Node, Node] = {}
    for node in assigns:
        if (first := writers.setdefault(node._inputs[0], node)) is not node:
            raise GraphError(
                f"eval: both {first._origin}, and {node._origin}, write one variable; "
                "evaluate them in separate calls"
            )
    return assigns


def _device_for(held: Sequence[TensorImpl]) -> Device:
    """Host data may go to a GPU, but work never leaves one unasked."""
    devices = {tensor.device for tensor in held if tensor.device.type != "cpu"}
    if len(devices) > 1:
        raise DeviceError(
            f"eval: the variables, constants and feeds are on {sorted(map(str, devices))}, "
            "and a call runs on one device; move them with to_device"
        )
    return devices.pop() if devices else default_device()


def _needs(node: Node) -> Sequence[Node]:
    """The inputs that it cannot start without. A gradient computes its others as it goes."""
    return [*node._op.ys, *node._op.xs] if isinstance(node._op, Gradient) else node._inputs


class Evaluation:
    def __init__(
        self, nodes: Sequence[Node], targets: Sequence[Node], feeds: dict[Node, Any]
    ) -> None:
        self.nodes, self.feeds = nodes, feeds
        self.values: dict[Node, Any] = {}
        self.uses = Counter([*targets, *(source for node in nodes for source in node._inputs)])
        self.passes = [node._op for node in nodes if isinstance(node._op, Gradient)]
        ys = [y for gradient in self.passes for y in gradient.ys]
        self.recorded = set(reachable(ys, differentiable_inputs))
        self.xs = {x for gradient in self.passes for x in gradient.xs}
        self.probes: dict[Node, GradNode] = {}
        self.expansions: dict[Node, Expansion] = {}  # of the gradient that is running

    def run(self) -> dict[Node, Any]:
        try:
            # Feeds first, so that a bad one is refused before any hook fires.
            for node in (*self.feeds, *(node for node in self.nodes if node not in self.feeds)):
                if self._is_ready(node):
                    self._step(node)
            return dict(self.values)
        finally:
            self.values.clear()  # the rules of users' ops refer back to this object

    def _is_ready(self, node: Node) -> bool:
        """Not so for what waits on a `gy`: `_user_rule` runs that."""
        return not isinstance(node._op, Incoming) and all(n in self.values for n in _needs(node))

    def _step(self, node: Node) -> None:
        try:
            with set_grad_enabled(node in self.recorded and node._op.differentiable):
                value = self._compute(node)
            if node in self.xs:
                value, self.probes[node] = probed(value)
        except Exception as error:
            blame(error, node)
            raise
        self.values[node] = value
        self._release(_needs(node))

    def _release(self, sources: Iterable[Node]) -> None:
        for source in sources:
            self.uses[source] -= 1
            if not self.uses[source]:
                self.values.pop(source, None)

    def _compute(self, node: Node) -> Any:
        op = node._op
        if isinstance(op, Placeholder):
            return op.accept(self.feeds[node])
        if isinstance(op, Gradient):
            self.expansions = op.expansions
            return gradients(
                [as_tensor(self.values[y]) for y in op.ys],
                [self.probes[x] for x in op.xs],
                retain_graph=op is not self.passes[-1],
                create_graph=node in self.recorded,
            )
        inputs = [self.values[source] for source in node._inputs]
        if not isinstance(op, Custom):
            return op.compute(inputs)
        with no_grad():
            output = op.compute(inputs)
        operands = [as_tensor(value) for value in inputs[: op.arity]]
        if output.dtype.kind is Kind.FLOAT and graph.tracked(*operands):
            rule = partial(self._user_rule, node, [x.shape for x in operands])
            graph.record_vjp(op.name, output, operands, rule)
        return output

    def _user_rule(
        self, node: Node, shapes: Sequence[Shape], gy: TensorImpl, needed: Sequence[bool]
    ) -> list[TensorImpl | None]:
        expansion, op = self.expansions[node], f"the grad of {node._label}"
        self.values[expansion.gy] = gy
        for waiting in expansion.after_gy:
            if self._is_ready(waiting):
                self._step(waiting)
        grads: list[TensorImpl | None] = [None] * len(shapes)
        for number, (source, shape) in enumerate(zip(expansion.grads, shapes)):
            if needed[number]:
                grad = filled(gy, 0, shape) if source is None else as_tensor(self.values[source])
                check_tensor(op, grad, Kind.FLOAT, "each result")
                check_broadcasts_to(op, shape, grad.shape)
                grads[number] = grad
        self._release(source for source in expansion.grads if source is not None)
        return grads
