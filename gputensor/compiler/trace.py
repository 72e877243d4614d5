"""One run of a function under the recorder: its calls, its results and their gradient."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gputensor.autograd.engine import check_runnable, is_live_leaf, propagate, sorted_nodes
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.tracer import PENDING, Recorder, name_of_call
from gputensor.compiler.trees import Structure, flatten, is_plain, outline, plain_key
from gputensor.core.calls import Call, Ref
from gputensor.core.errors import AutogradError, MetaTensorError, TraceError
from gputensor.core.grad_mode import set_grad_enabled
from gputensor.core.graph import Node, attach, edge_of, node_serials
from gputensor.core.record import Record, empty, record_ids
from gputensor.core.storage import Storage
from gputensor.core.tracing import traced_by
from gputensor.ops.checks import describe
from gputensor.ops.elementwise import copy


class Given(NamedTuple):
    """The caller's argument with this place among the leaves."""

    place: int


@dataclass(frozen=True, eq=False)
class Kept:
    """The same value in every call: a number, or a tensor from before the trace."""

    value: Any


class Made(NamedTuple):
    """A tensor that each call makes anew. With a `refusal`, its graph is of no further use."""

    ref: Ref
    requires_grad: bool
    is_leaf: bool
    refusal: str | None = None


@dataclass
class Backward:
    """The gradients of `sources`, given one seed for each of the `outputs`."""

    outputs: list[Made]
    seeds: list[Ref]
    sources: list[Given | Kept] = field(default_factory=list)
    grads: list[Ref] = field(default_factory=list)


class Trace:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.windows: list[int] = []  # the buffer of each of the arguments' windows
        self.structure: Structure = None
        self.results: list[Given | Kept | Made] = []
        self.backward: Backward | None = None
        self._forward_length: int | None = None
        self._first_id, self._first_node = next(record_ids), next(node_serials)

    @property
    def forward_calls(self) -> list[Call]:
        return self.recorder.calls[: self._forward_length]

    @property
    def backward_calls(self) -> list[Call]:
        return self.recorder.calls[len(self.forward_calls) :]

    def record(self, function: Callable[..., Any], arguments: Arguments) -> None:
        """If this raises, the calls up to the error are still there."""
        with traced_by(self.recorder):
            storages, leaves = arguments.stand_ins()
            self.windows = list(range(len(storages)))
            args, kwargs = arguments.rebuilt(leaves)
            histories = [_history(leaf) for leaf in leaves]
            returned: list[Any] = []
            self.structure = flatten(function(*args, **kwargs), returned)
            _check_unchanged(arguments, [*args, *kwargs.values()], leaves, histories)
            places = {id(leaf): place for place, leaf in reversed(list(enumerate(leaves)))}
            outputs = self._describe_results(returned, places)
            self._forward_length = len(self.recorder.calls)
            if outputs:
                self._record_backward(outputs, leaves)

    def _describe_results(self, returned: list[Any], places: dict[int, int]) -> dict[Made, Record]:
        """Gives those of the results that can be differentiated."""
        described: dict[int, Given | Kept | Made] = {}
        taken = set(self.windows)
        outputs = {}
        for value in returned:
            if id(value) in described:
                continue
            if id(value) in places and not is_plain(value):
                described[id(value)] = Given(places[id(value)])
            elif is_plain(value) or (isinstance(value, Record) and value._id < self._first_id):
                described[id(value)] = Kept(value)
            elif isinstance(value, Record):
                owned = self._owned(value, taken)
                refusal = self._refusal(owned)
                made = Made(
                    self.recorder.ref(owned), owned._requires_grad, not value._node, refusal
                )
                described[id(value)] = made
                if value._node is not None and refusal is None:
                    outputs[made] = owned
            else:
                raise TraceError(
                    f"gt.compile: the function returned {describe(value)}; return tensors and "
                    "numbers, alone or in lists, tuples, dicts, dataclasses or a GradStore"
                )
        self.results = [described[id(value)] for value in returned]
        if outputs and any(
            isinstance(r, Made) and r.requires_grad and r.is_leaf for r in self.results
        ):
            raise TraceError(
                "gt.compile: the function returned a new leaf beside a result that requires "
                "grad; make the leaf outside, and pass it in"
            )
        return outputs

    def _owned(self, tensor: Record, taken: set[int]) -> Record:
        """The tensor or a copy, in memory that nothing else has."""
        if tensor.is_meta:
            raise MetaTensorError("gt.compile: a result is a meta tensor; fill the model first")
        if tensor._storage._array is not PENDING or self.recorder.ref(tensor).buffer in taken:
            with set_grad_enabled(True):
                tensor = copy(tensor)
        taken.add(self.recorder.ref(tensor).buffer)
        return tensor

    def _refusal(self, tensor: Record) -> str | None:
        try:
            for node in sorted_nodes(tensor._node):
                if node._leaf is None and node._sequence > self._first_node:
                    check_runnable(node)
        except AutogradError as error:
            return str(error)
        return None

    def _record_backward(self, outputs: dict[Made, Record], leaves: Sequence[Any]) -> None:
        tensors = list(outputs.values())
        seeds = [empty(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        backward = Backward(list(outputs), [self.recorder.ref(seed) for seed in seeds])
        root = empty((0,), tensors[0].dtype, tensors[0].device)
        with set_grad_enabled(True):
            attach("results", root, tensors, lambda *_: seeds)
        nodes = sorted_nodes(root._node)
        sources: dict[Node | None, Given | Kept] = {}
        for node in nodes:
            if node._leaf is not None:
                if is_live_leaf(node) and node._leaf._storage._array is not PENDING:
                    sources[node] = Kept(node._leaf)
            elif node._sequence < self._first_node:
                older = empty(node.shape, node.dtype, tensors[0].device, meta=True)
                older._node, older._requires_grad = node, True
                sources[node] = Kept(older)
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Record) and leaf._requires_grad:
                sources[edge_of(leaf)] = Given(place)
        taken = {ref.buffer for call in self.recorder.calls for ref in call.inputs + call.outputs}
        taken |= {seed.buffer for seed in backward.seeds}

        def receive(node: Node, grad: Record) -> None:
            backward.sources.append(sources[node])
            backward.grads.append(self.recorder.ref(self._owned(grad, taken)))

        self.recorder.begin_recomputation()
        targets = {node for node in sources if node}
        propagate(nodes, root, targets, receive, retain_graph=False, create_graph=False)
        self.backward = backward

    def left_behind(self) -> dict[int, Storage]:
        """What the function made and stored somewhere, by buffer."""
        if self.recorder.survivors():
            gc.collect()
        return self.recorder.survivors()

    def written(self) -> set[int]:
        return {ref.buffer for call in self.recorder.calls for ref in call.outputs}

    def signature(self) -> list[tuple[str, Hashable]]:
        """What must be equal in two traces of one computation, each part with a name for it."""
        recorder = self.recorder

        def identity(buffer: int) -> Hashable:
            if buffer in recorder.constants:
                return "upload", recorder.constants[buffer]
            return recorder.older[buffer]._serial if buffer in recorder.older else None

        parts: list[tuple[str, Hashable]] = []
        for call in recorder.calls:
            sources = tuple(identity(ref.buffer) for ref in call.inputs + call.outputs)
            numbers = f" with {', '.join(map(repr, call.scalars))}" if call.scalars else ""
            parts.append((name_of_call(call) + numbers, (call[:3], sources)))
        for result in self.results:
            value = result.value if isinstance(result, Kept) else None
            if not isinstance(result, Kept):
                parts.append(("a result", result))
            elif isinstance(value, Record):
                parts.append(("a result", value._id))
            else:
                parts.append((f"the result {value!r}", plain_key(value)))
        if self.backward:
            sources = tuple(map(_identity_of_source, self.backward.sources))
            parts.append(("the gradients", (sources, tuple(self.backward.grads))))
        return [*parts, ("the end", (self.structure, tuple(recorder.devices)))]


def _identity_of_source(source: Given | Kept) -> Hashable:
    if isinstance(source, Given):
        return source
    node = source.value._node
    return source.value._id if node is None else ("node", node._sequence)


def _history(leaf: Any) -> object:
    return (leaf._requires_grad, leaf._node) if isinstance(leaf, Record) else None


def _check_unchanged(
    arguments: Arguments, values: list[Any], leaves: list[Any], histories: list[object]
) -> None:
    """The function got copies of its containers and stand-ins for its tensors."""
    after: list[Any] = []
    outlines = [outline(flatten(value, after)) for value in values]
    before = list(map(outline, arguments.structures))
    if outlines != before or any(a is not b for a, b in zip(after, leaves)):
        raise TraceError(
            "gt.compile: the function changed a list, dict, dataclass or GradStore that it was "
            "given, which a replay cannot do; return a new one, or write tensors in place"
        )
    if histories != [_history(leaf) for leaf in leaves]:
        raise TraceError(
            "gt.compile: the function changed an argument's place in the graph, by a recorded "
            "write or requires_grad; work on its copy() or detach(), or write under gt.no_grad()"
        )
