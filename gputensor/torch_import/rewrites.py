"""Puts our fused ops in place of the formulas that PyTorch models write out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from gputensor.core.dtypes import bf16, bool_, f16, f32
from gputensor.core.errors import KindError
from gputensor.torch_import.graph import EFFECTS, Graph, Node, Ref, refs_in
from gputensor.torch_import.masks import FixedMask, conditions_of, fixed_nodes

_MUL, _ADD, _POW = "mul.Tensor", "add.Tensor", "pow.Tensor_Scalar"
_ATTENTION = "scaled_dot_product_attention.default"
_RESHAPES = "view.default", "reshape.default"
_ROUNDED = bf16, f16, f32

# In a pattern, text names an argument, a tuple is an op with its arguments, and the rest is exact.
_CUBIC = (_MUL, (_ADD, "x", (_MUL, (_POW, "x", 3), 0.044715)), math.sqrt(2 / math.pi))
_GELU = (_MUL, (_MUL, "x", 0.5), (_ADD, ("tanh.default", _CUBIC), 1))
_MEAN_SQUARE = (_ADD, ("mean.dim", (_POW, "x", 2), [-1], True), "eps")
_NORMED = [(_MUL, "x", ("rsqrt.default", _MEAN_SQUARE)), (_MUL, "x", (_POW, _MEAN_SQUARE, -0.5))]
_SWIGLU = (_MUL, ("silu.default", "gate"), "up")
_REPEATED = ("reshape.default", ("expand.default", ("unsqueeze.default", "x", 2), "to"), "shape")


class Rewriter:
    """`layers` maps the names of a Linear's weight and bias to the names of that layer.

    The `changed` layers have an adapter or a hook, so they must be called.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Mapping[tuple[str, str | None], list[str]],
        changed: frozenset[str],
        is_compiled: bool,
    ) -> None:
        self._old, self._layers, self._changed = graph, layers, changed
        self._is_compiled = is_compiled
        self._nodes: dict[int, Node] = {}
        self._next = max(graph.nodes, default=0) + 1
        self._uses = Counter(ref for node in graph.nodes.values() for ref in node.refs())
        self._uses.update(refs_in(graph.outputs))
        self._fixed, self._masks = fixed_nodes(graph.nodes), dict[Ref, Ref]()

    def rewritten(self) -> Graph:
        rules: dict[str, list[Callable[[Node], Node | None]]] = {
            _MUL: [self._gelu, self._rms_norm, self._swiglu],
            _ATTENTION: [self._attention],
            "linear.default": [self._layer],
            "cross_entropy_loss.default": [self._loss],
        }
        for id, node in self._old.nodes.items():
            self._nodes[id] = next(filter(None, (r(node) for r in rules.get(node.op, ()))), node)
        graph = Graph(self._nodes, self._old.outputs).pruned(EFFECTS)
        called = {node.args[0] for node in graph.nodes.values() if node.op == "layer"}
        for node in graph.nodes.values():
            if node.module in self._changed - called:
                raise KindError(
                    f"from_torch: an adapter or a hook on {node.module} would have no effect, "
                    "since the export changes its weight before the product, as torch.autocast does"
                )
        return graph

    def _add(self, node: Node) -> Ref:
        self._next += 1
        self._nodes[self._next] = node
        return Ref(self._next)

    def _shape(self, ref: Ref) -> tuple[int | None, ...]:
        return self._nodes[ref.id].shape or ()

    def _uncast(self, value: Any, grad: bool) -> Any:
        """Fused ops compute in f32 themselves, so a pattern looks through such casts."""
        was_widened = False
        while type(value) is Ref and (node := self._nodes[value.id]).op == "cast":
            source = self._nodes[node.args[0].id]
            if node.grad != grad or node.dtype not in _ROUNDED or source.dtype not in _ROUNDED:
                break
            if was_widened and source.dtype is not node.dtype:  # it rounds on purpose
                break
            value, was_widened = node.args[0], was_widened or source.dtype not in (node.dtype, f32)
        return value

    def _cast(self, ref: Ref, like: Node) -> Ref:
        node = self._nodes[ref.id]
        if node.dtype is like.dtype:
            return ref
        return self._add(like._replace(op="cast", args=(ref, like.dtype), shape=node.shape))

    def _match(self, pattern: Any, node: Node) -> dict[str, Any] | None:
        """What the pattern's names stand for, if the node has its form."""

        def of_value(pattern: Any, value: Any, names: dict[str, Any]) -> dict[str, Any] | None:
            value = self._uncast(value, node.grad)
            if isinstance(pattern, str):
                return {**names, pattern: value} if names.get(pattern, value) == value else None
            if isinstance(pattern, tuple):
                is_node = type(value) is Ref and value.id in self._old.nodes
                return of_node(pattern, self._old.nodes[value.id], names) if is_node else None
            return names if value == pattern else None

        def of_node(pattern: Any, found: Node, names: Any) -> dict[str, Any] | None:
            op, *parts = pattern
            if (found.op, len(found.args), found.grad) != (op, len(parts), node.grad):
                return None
            if found.kwargs:  # such as `alpha`
                return None
            for args in [found.args, found.args[::-1]] if op in (_MUL, _ADD) else [found.args]:
                bound = names
                for part, value in zip(parts, args):
                    bound = None if bound is None else of_value(part, value, bound)
                if bound is not None:
                    return dict(bound)
            return None

        return of_node(pattern, node, {})

    def _gelu(self, node: Node) -> Node | None:
        if (found := self._match(_GELU, node)) is None:
            return None
        x = self._cast(found["x"], node)
        return node._replace(op="gelu.default", args=(x,), kwargs={"approximate": "tanh"})

    def _rms_norm(self, node: Node) -> Node | None:
        width = node.shape[-1] if node.shape else None
        for pattern in *((_MUL, "weight", normed) for normed in _NORMED), *_NORMED:
            found = self._match(pattern, node)
            if found is None or width is None or type(found["eps"]) is not float:
                continue
            weight = found.get("weight")
            if weight is not None:
                if type(weight) is not Ref or self._nodes[weight.id].shape != (width,):
                    continue
                weight = self._cast(weight, node)
            if found["eps"] >= 0 and self._nodes[found["x"].id].shape == node.shape:
                args = self._cast(found["x"], node), [width], weight, found["eps"]
                return node._replace(op="rms_norm.default", args=args)
        return None

    def _swiglu(self, node: Node) -> Node | None:
        found = self._match(_SWIGLU, node)
        if found is None or type(found["up"]) is not Ref:
            return None
        if any(self._nodes[ref.id].shape != node.shape for ref in found.values()):
            return None
        return node._replace(op="swiglu", args=tuple(self._cast(x, node) for x in found.values()))

    def _attention(self, node: Node) -> Node:
        q, k, v, *more = node.args
        keys, values = (self._shared_heads(ref, node) for ref in (k, v))
        if keys and values and self._shape(keys)[1] == self._shape(values)[1]:
            k, v = keys, values
        if more and more[0] is not None and self._nodes[more[0].id].dtype is bool_:
            more[0] = self._mask(more[0], node)
        return node._replace(args=(q, k, v, *more))

    def _shared_heads(self, ref: Ref, attention: Node) -> Ref | None:
        """The keys or values before each of their heads was repeated for a group of queries."""
        node = self._nodes[ref.id]
        if node.grad != attention.grad or (found := self._match(_REPEATED, node)) is None:
            return None
        source: Ref = found["x"]
        before, repeated, after, queries = map(
            self._shape, (source, node.args[0], ref, attention.args[0])
        )
        if len(before) != 4 or self._nodes[source.id].dtype is not node.dtype:
            return None
        (batch, heads, keys, width), groups = before, repeated[2]
        if not (heads and groups) or repeated != (batch, heads, groups, keys, width):
            return None
        is_grouped = after == (batch, heads * groups, keys, width) and queries[:-2] == after[:2]
        return source if is_grouped else None

    def _mask(self, ref: Ref, attention: Node) -> Ref:
        if ref not in self._masks:
            conditions = list(conditions_of(self._old.nodes, ref))
            fixed = FixedMask(self._old.nodes, [x for x in conditions if x.id in self._fixed])
            others = [x for x in conditions if x.id not in self._fixed]
            node = Node("mask", (fixed, fixed.sizes, others), module=attention.module)
            self._masks[ref] = self._add(node)
        return self._masks[ref]

    def _layer(self, node: Node) -> Node | None:
        """Call the Linear itself, so that an adapter or a hook on it takes effect."""
        x, *weights = (*node.args, None)[:3]
        sources = [ref and self._nodes[ref.id] for ref in weights]
        if any(source and source.op != "weight" for source in sources):
            return None
        key: Any = tuple(source and source.args[0] for source in sources)
        names = self._layers.get(key, [])
        name = node.module if node.module in names else next(iter(names), None)
        if name not in self._changed:
            return None
        return node._replace(op="layer", args=(name, x))

    def _loss(self, node: Node) -> Node | None:
        """Our cross-entropy reads halves as they are, and need not store a layer's logits."""
        logits, target, *more = node.args
        ranks = len(self._shape(logits)), len(self._shape(target))
        if ranks != (2, 1) or more[:1] not in ([], [None]):  # probabilities, or class weights
            return None
        chain = [logits]
        while (last := self._nodes[chain[-1].id]).grad == node.grad and (
            last.op in _RESHAPES or self._uncast(chain[-1], node.grad) != chain[-1]
        ):
            chain.append(last.args[0])
        classes = self._shape(logits)[-1]
        if classes is None or self._shape(chain[-1])[-1:] != (classes,):
            return None
        # If the model returns its logits too, only the compiler can tell that nobody reads them.
        is_spare = self._is_compiled or all(self._uses[ref.id] == 1 for ref in chain)
        if last.op == "linear.default" and last.grad == node.grad and is_spare:
            x, weight, bias = (*last.args, None)[:3]
            if len(self._shape(last.args[1])) == 2:
                args = x, weight, bias, target, *more
                return node._replace(op="linear_cross_entropy", args=args)
        rows = node._replace(op="reshape.default", args=(chain[-1], [-1, classes]), dtype=None)
        return node._replace(args=(self._add(rows), target, *more))
