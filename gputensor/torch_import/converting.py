"""Turns a graph from torch.export into ours.

The exported graph still has the model's own ops, `no_grad` blocks and in-place writes. Decomposing
it as a whole would lose the blocks, and so change the gradients. So this inlines the blocks, turns
each write into a new value, and decomposes only the ops that the table lacks, one at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gputensor.autograd.trees import leaves_in, map_leaves
from gputensor.core.concurrency import setting
from gputensor.core.dtypes import ALL_DTYPES, AnyDType
from gputensor.core.errors import ExportError, UnsupportedOpError
from gputensor.torch_import import aten
from gputensor.torch_import.graph import Graph, Node, Ref

DTYPES = {getattr(torch, dtype._long_name): dtype for dtype in ALL_DTYPES}

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "sparse_grad"}
_CASTS = {"to", "_to_copy", "type_as", "convert_element_type"}
_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "empty_permuted": 0}
_IGNORED = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size"}
_MASK_PLACES = {"where": 0, "masked_fill": 1}
_OF_BOOLS = "bitwise_", "__", "where", "masked_fill", "cat", "stack", "eq", "ne."
_OUT_OF_PLACE = {
    "pow.Scalar": "pow.Tensor_Scalar",
    "pow.Tensor": "pow.Tensor_Tensor",
    "transpose.default": "transpose.int",
}
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass(eq=False)
class Value:
    """A tensor or number of the exported graph. `ref` is its value as of the latest write."""

    ref: Ref
    fake: Any  # with PyTorch's shape, strides, dtype and aliasing, but no data
    parent: Value | None = None  # what it is a view of
    steps: tuple[Node, ...] = ()  # which take it from the parent, less their first argument
    writes: int = 0  # to its memory, that `ref` reflects

    @property
    def base(self) -> Value:
        return self if self.parent is None else self.parent.base


class Converter:
    """`lacking` collects the names of what cannot be converted, so that all are reported."""

    def __init__(self) -> None:
        self.lacking: set[str] = set()
        self._nodes: dict[int, Node] = {}
        self._sources: dict[Value, int] = {}  # the tensors from outside, and their first nodes
        self._writers: dict[
            Value, tuple[str, bool]
        ] = {}  # the module and grad mode of a last write
        self.module, self.grad, self.autocast, self.casts = "", True, True, False

    def source(self, op: str, argument: Any, fake: Any) -> Value:
        value = Value(self._add(op, (argument,), fake), fake)
        self._sources[value] = value.ref.id
        return value

    def finish(self, outputs: Sequence[Any]) -> Graph:
        refs, nodes = self._read(list(outputs)), {}
        sources = {id: value for value, id in self._sources.items() if value.writes}
        for id, node in self._nodes.items():
            if id in sources:  # work on a copy, since backward may need the old values
                nodes[~id], node = node, node._replace(op="clone.default", args=(Ref(~id),))
            nodes[id] = node
        for id, value in sources.items():
            (module, tracked), source = self._writers[value], nodes[~id]
            if source.op == "constant":
                raise ExportError(
                    f"from_torch: {module or 'the model'} changes a tensor in place that is "
                    "no buffer; register it with register_buffer"
                )
            arguments = Ref(~id), value.ref, tracked and source.op == "input"
            nodes[len(self._nodes) + id] = Node("write", arguments, module=module)
        return Graph(nodes, refs).pruned()

    def inline(self, graph_module: Any, inputs: Sequence[Any], has_modules: bool = True) -> Any:
        values, remaining = dict[Any, Any](), iter(inputs)
        for node in graph_module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            args, kwargs = _plain(args), {key: _plain(item) for key, item in kwargs.items()}
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(graph_module)
            else:
                if has_modules:
                    path = [("",), *node.meta.get("nn_module_stack", {}).values()][-1][0]
                    self.module = path.partition(".")[2]  # less the name of the wrapper's child
                values[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
        raise AssertionError("a graph ends with its output")

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        op = _name(target)
        name, _, overload = op.partition(".")
        if op == "getitem" and not isinstance(args[0], Value):
            return args[0][args[1]]
        if op == "wrap_with_set_grad_enabled":
            with setting(self, grad=args[0]):
                return self.inline(args[1], args[2:])
        if op == "wrap_with_autocast":
            with setting(self, autocast=False, casts=args[2]):
                return self.inline(args[4], args[5:])
        if name == "_vmap_increment_nesting":  # its tensors cannot even be looked at
            raise UnsupportedOpError([*self.lacking, "torch.vmap"])
        if name in _IGNORED:
            return None
        if name in ("_assert_scalar", "_assert_async"):
            message = args[1] if args[1:] else "a tensor is false"
            return self._add("check", (args[0], message))
        kept = {k: v for k, v in kwargs.items() if k not in _PLACEMENT and v is not None}
        pure = f"{name.removesuffix('_')}.{overload}"
        if name.startswith("__i") and name.endswith("__"):
            pure = f"__{name[3:]}.{overload}"
        elif name.endswith("__") or not overload:
            pure = op
        if pure == op or torch.Tag.inplace_view in target.tags:
            result = self._pure(
                _OUT_OF_PLACE.get(pure, pure) if pure != op else op, args, kept, fake
            )
        elif (pure := _OUT_OF_PLACE.get(pure, pure)) in aten.TABLE:
            self._write(args[0], self._op(pure, args, kept, fake, in_place=True).ref, self.grad)
            result = args[0]
        else:
            result = None
        return self._decompose(target, args, kwargs, fake) if result is None else result

    def _pure(self, op: str, args: Any, kwargs: dict[str, Any], fake: Any) -> Value | None:
        """None if the op must be decomposed."""
        name = op.partition(".")[0]
        maker = name.removeprefix("new_").removesuffix("_like")
        if name == "scalar_tensor":
            op, args = "full.default", ([], args[0])
        elif maker in (*_FILLED, "full", "rand", "randn") and "generator" not in kwargs:
            args = args[1:] if name.startswith("new_") else args
            size = self._shape(args[0]) if name.endswith("_like") else args[0]
            op = f"{'full' if maker in _FILLED else maker}.default"
            args = (size, _FILLED[maker]) if maker in _FILLED else (size, *args[1:])
        elif name in ("view_as", "reshape_as", "expand_as"):
            op, args = f"{name[:-3]}.default", (args[0], self._shape(args[1]))
        elif name in _CASTS or op == "prims.convert_element_type.default":
            op, args, kwargs = "cast", (args[0], self._dtype(fake.dtype)), {}
            if fake.dtype == args[0].fake.dtype and not _aliases(fake, args[0].fake):
                op, args = "clone.default", args[:1]
        elif name == "as_strided" and (dense := self._in_memory_order(args[0])):
            return self._op(op, (dense, *args[1:]), kwargs, fake)
        if op not in aten.TABLE or name == "as_strided" or "generator" in kwargs:
            return None
        if name == "embedding" and any(args[3:4]):
            self.lacking.add("embedding with scale_grad_by_freq")
        tensors = [x for x in leaves_in(args) if isinstance(x, Value)]
        viewed = next((x for x in tensors if _aliases(fake, x.fake)), None)
        if op == "getitem" and args[0].parent is None:  # one of several new results
            return self._op(op, args, kwargs, fake)
        if viewed is not None and viewed is not args[0]:
            return None
        out = self._op(op, args, kwargs, fake)
        if viewed is not None:
            node = self._nodes[out.ref.id]
            step = (node._replace(args=node.args[1:]),)
            is_item = op == "getitem"
            out.parent, out.steps = (
                (viewed.parent, viewed.steps + step) if is_item else (viewed, step)
            )
            out.writes = viewed.base.writes
        return out

    def _op(
        self, op: str, args: Any, kwargs: dict[str, Any], fake: Any, in_place: bool = False
    ) -> Value:
        kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
        if op in aten.COMPARISONS or (in_place and op in aten.ARITHMETIC):
            args = self._promoted(op, args, torch.result_type(*map(_stand_in, args[:2])))
        elif op in aten.PROMOTING:
            args = [x for x in args if not isinstance(x, torch.dtype)]
            args = self._promoted(op, args, fake.dtype)
        elif self.casts and isinstance(fake, torch.Tensor) and fake.is_floating_point():
            args = map_leaves(lambda x: self._cast(x, fake.dtype) if _is_float(x) else x, args)
        if op in aten.FACTORIES or op in aten.RANDOM_FACTORIES or op.startswith("where."):
            kwargs["dtype"] = self._dtype(fake.dtype)
        return Value(self._add(op, args, fake, kwargs), fake)

    def _promoted(self, op: str, args: Any, dtype: Any) -> list[Any]:
        if dtype is torch.bool and not op.startswith(_OF_BOOLS):
            dtype = torch.uint8  # we have no arithmetic on Bools

        def promote(x: Any) -> Any:
            if isinstance(x, Value):
                return self._cast(x, dtype)
            if op in aten.COMPARISONS and dtype.is_floating_point:
                return torch.tensor(x, dtype=dtype, device="cpu").item()
            if op in aten.COMPARISONS or op in aten.ARITHMETIC or op.startswith("rsub"):
                return bool(x) if dtype is torch.bool else int(x) if type(x) is bool else x
            return x

        mask = _MASK_PLACES.get(op.partition(".")[0])
        return [x if place == mask else map_leaves(promote, x) for place, x in enumerate(args)]

    def _cast(self, x: Value, dtype: Any) -> Value:
        if not isinstance(x.fake, torch.Tensor) or x.fake.dtype == dtype:
            return x
        fake = x.fake.new_empty(x.fake.shape, dtype=dtype)
        return Value(self._add("cast", (x, self._dtype(dtype)), fake), fake)

    def _shape(self, x: Value) -> Any:
        shape = list(x.fake.shape)
        return shape if all(type(size) is int for size in shape) else self._add("shape", (x,))

    def _in_memory_order(self, x: Value) -> Value | None:
        """With its dims permuted so that flattening it gives PyTorch's memory, if that can be."""
        order = sorted(range(x.fake.ndim), key=lambda dim: -x.fake.stride(dim))
        fake = x.fake.permute(order)
        if not fake.is_contiguous() or fake.storage_offset():
            return None
        return Value(self._add("permute.default", (x, order), fake), fake)

    def _decompose(self, target: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        inputs = [x for x in leaves_in((args, kwargs)) if isinstance(x, Value)]

        def call(*fakes: Any) -> Any:
            rest = iter(fakes)
            given = map_leaves(lambda x: next(rest) if isinstance(x, Value) else x, (args, kwargs))
            return target(*given[0], **given[1])

        if hasattr(target, "overloadpacket"):
            fakes = [x.fake for x in inputs]
            modes = [x.fake_mode for x in leaves_in((fakes, fake)) if hasattr(x, "fake_mode")]
            # Or a recurrent layer would become one op of a vendor's library.
            vendors = (
                torch.backends.mkldnn.flags(False, None, None, None),
                torch.backends.cudnn.flags(),
            )
            with modes[0] if modes else nullcontext(), vendors[0], vendors[1]:
                try:
                    traced = make_fx(call, _decompositions())(*map(_distinct, fakes))
                except RuntimeError:  # as when it branches on data
                    traced = None
            if traced and all(node.target is not target for node in traced.graph.nodes):
                return self.inline(traced, inputs, has_modules=False)
        self.lacking.add(str(target) if hasattr(target, "overloadpacket") else _name(target))
        return map_leaves(lambda item: Value(self._add("lacking", (), item), item), fake)

    def _write(self, x: Value, new: Ref, tracked: bool) -> None:
        """Give x new values, and likewise what it is a view of. Other views follow when read."""
        if not tracked:  # the values change, and the gradient passes as if they had not
            with setting(self, grad=True):
                new = self._add("scatter_view", (x, new, [], False), x.fake)
        base, path = x.base, [(x, new)]
        while x.parent is not None:
            steps, parent = x.steps, x.parent
            is_tracked = all(step.grad and step.op != "detach.default" for step in steps)
            if not is_tracked or _layout(x.fake) != _layout(parent.fake):
                views = [(step.op, step.args) for step in steps if step.op != "detach.default"]
                with setting(self, grad=True):
                    new = self._add("scatter_view", (parent, new, views, is_tracked), parent.fake)
            x = parent
            path.append((x, new))
        self._writers[base] = self.module, tracked
        count = base.writes + 1
        for value, ref in path:
            value.ref, value.writes = ref, count

    def _read(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._read, x))
        if isinstance(x, torch.dtype):
            return self._dtype(x)
        if isinstance(x, torch.Tensor | torch.Generator | complex):
            self.lacking.add(f"an op with a {type(x).__name__} built into it")
        if not isinstance(x, Value):
            return x
        if x.parent is not None and x.writes != x.base.writes:
            ref = self._read(x.parent)
            for step in x.steps:
                ref = self._store(step._replace(args=(ref, *step.args)))
            x.ref, x.writes = ref, x.base.writes
        return x.ref

    def _add(self, op: str, args: Any, fake: Any = None, kwargs: Any = None) -> Ref:
        dtype = shape = None
        if isinstance(fake, torch.Tensor):
            dtype = self._dtype(fake.dtype)
            shape = tuple(size if type(size) is int else None for size in fake.shape)
        args = tuple(args if op == "constant" else self._read(args))
        kwargs = {key: self._read(value) for key, value in (kwargs or {}).items()}
        return self._store(
            Node(op, args, kwargs, dtype, shape, self.module, self.grad, self.autocast)
        )

    def _store(self, node: Node) -> Ref:
        self._nodes[len(self._nodes)] = node
        return Ref(len(self._nodes) - 1)

    def _dtype(self, dtype: Any) -> AnyDType | None:
        if dtype not in DTYPES:
            self.lacking.add(f"{dtype} tensors")
        return DTYPES.get(dtype)


def _name(target: Any) -> str:
    if hasattr(target, "overloadpacket"):
        return str(target).removeprefix("aten.")
    return str(target.__name__)


def _plain(value: Any) -> Any:
    """torch.fx has its own classes of list."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if _name(op) not in aten.TABLE}


def _distinct(fake: Any) -> Any:
    """Tracing tells its inputs apart by identity, and an op may get one tensor twice."""
    return fake.detach() if isinstance(fake, torch.Tensor) else fake


def _aliases(a: Any, b: Any) -> bool:
    """Whether a tensor, or any in a list, shares memory with the other or others."""
    first, second = (
        [x.untyped_storage() for x in leaves_in(side) if isinstance(x, torch.Tensor)]
        for side in (a, b)
    )
    return any(x is y for x in first for y in second)


def _layout(fake: Any) -> str:
    """As text, because to compare sizes that vary would restrict them."""
    return str((fake.shape, fake.stride(), fake.storage_offset()))


def _is_float(x: Any) -> bool:
    return isinstance(x, Value) and isinstance(x.fake, torch.Tensor) and x.fake.is_floating_point()


def _stand_in(x: Any) -> Any:
    """Something real that counts the same in type promotion."""
    fake = x.fake if isinstance(x, Value) else x
    if isinstance(fake, torch.Tensor):
        return torch.empty((0,) * fake.ndim, dtype=fake.dtype, device="cpu")
    return (0, 0.0, False)[SYMBOLIC.index(type(fake))] if isinstance(fake, SYMBOLIC) else fake
