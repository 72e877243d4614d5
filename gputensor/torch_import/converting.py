"""Turns the ops of a graph from torch.export into those of our table.

The exported graph still has the model's own ops, `no_grad` blocks and in-place writes. Decomposing
it as a whole would lose the blocks, and so change the gradients. So this inlines the blocks, and
decomposes only the ops that the table lacks, one at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gputensor.autograd.trees import leaves_in, map_leaves, with_leaves
from gputensor.core.concurrency import setting
from gputensor.core.errors import UnsupportedOpError
from gputensor.torch_import import aten
from gputensor.torch_import.building import Builder, Value, aliases
from gputensor.torch_import.graph import STATEFUL

GRAD_MODE = "gputensor_grad"  # the key under which the watcher notes it on each node
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "sparse_grad"}
_IGNORED = {
    "lazy_load_decompositions",
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
}
# These take only a dtype or a shape from a tensor, which may be a weight that LoRA has replaced.
_CASTS = {"to", "_to_copy", "type_as", "prims.convert_element_type"}
_SHAPED_AS = {"view_as", "reshape_as", "expand_as"}
_FILLED = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "empty_permuted": 0}
# In-place ops whose other form has another overload.
_OUT_OF_PLACE = {
    "pow_.Scalar": "pow.Tensor_Scalar",
    "pow_.Tensor": "pow.Tensor_Tensor",
    "transpose_.default": "transpose.int",
}
_MASK_PLACES = {"where": 0, "masked_fill": 1}
_TAKE_BOOLS = "bitwise_", "__", "where.", "masked_fill.", "cat.", "stack.", "eq.", "ne."


class Converter:
    def __init__(self, graph: Builder) -> None:
        self._graph, self._autocasts = graph, False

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
                    self._graph.module = path.partition(".")[2]  # less the wrapper's child
                grad = node.meta.get("custom", {}).get(GRAD_MODE, self._graph.grad)
                with setting(self._graph, grad=grad):
                    values[node] = self._call(node.target, args, kwargs, node.meta.get("val"))
        raise AssertionError("a graph ends with its output")

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
        graph, op = self._graph, _name(target)
        name = op.partition(".")[0]
        if op == "getitem" and not isinstance(args[0], Value):
            return args[0][args[1]]
        if op == "wrap_with_set_grad_enabled":
            with setting(graph, grad=args[0]):
                return self.inline(args[1], args[2:])
        if op == "wrap_with_autocast":
            with setting(graph, autocast=False), setting(self, _autocasts=args[2]):
                return self.inline(args[4], args[5:])
        if name == "_vmap_increment_nesting":  # its tensors cannot even be looked at
            raise UnsupportedOpError([*graph.lacking, "torch.vmap"])
        if isinstance(fake, torch.Tensor) and fake.layout is not torch.strided:
            raise UnsupportedOpError([*graph.lacking, f"{fake.layout} tensors"])
        if name in _IGNORED:
            return None
        if name in ("_assert_scalar", "_assert_async"):
            return graph.add("check", (args[0], args[1] if args[1:] else "a tensor is false"))
        if isinstance(out := kwargs.get("out"), Value):
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
            new = out.fake.new_empty(out.fake.shape)
            graph.write(out, self._decomposed(target, args, kwargs, new, target.overloadpacket))
            return out
        kept = {k: v for k, v in kwargs.items() if k not in _PLACEMENT and v is not None}
        pure, result = _out_of_place(op), None
        if pure == op or torch.Tag.inplace_view in target.tags:
            result = self._pure(*self._respelled(pure, args, kept, fake), fake)
        elif pure in aten.TABLE:
            new = args[0].fake.new_empty(args[0].fake.shape)
            graph.write(result := args[0], self._promoted(pure, args, kept, new, in_place=True))
        return result or self._decomposed(target, args, kwargs, fake)

    def _respelled(self, op: str, args: Any, kwargs: Any, fake: Any) -> tuple[str, Any, Any]:
        """The table has one op for each of these families."""
        name = op.rpartition(".")[0]
        maker = name.removeprefix("new_").removesuffix("_like")
        if name == "scalar_tensor":
            return "full.default", ([], args[0]), kwargs
        if maker in (*_FILLED, "full", "rand", "randn"):
            size, *more = args[1:] if name.startswith("new_") else args
            size = self._shape(size) if name.endswith("_like") else size
            if maker in _FILLED:
                return "full.default", (size, _FILLED[maker]), kwargs
            return f"{maker}.default", (size, *more), kwargs
        if name in _SHAPED_AS:
            return f"{name.removesuffix('_as')}.default", (args[0], self._shape(args[1])), kwargs
        if name in _CASTS:
            if fake.dtype == args[0].fake.dtype and not aliases(fake, args[0].fake):
                return "clone.default", args[:1], {}
            return "cast", (args[0], fake.dtype), {}
        if name == "as_strided":
            x = args[0].fake
            order = sorted(range(x.ndim), key=lambda dim: -x.stride(dim))
            if x.permute(order).is_contiguous() and not x.storage_offset():
                return "strided", (args[0], order, *args[1:]), kwargs
        return op, args, kwargs

    def _pure(self, op: str, args: Any, kwargs: dict[str, Any], fake: Any) -> Value | None:
        """None if the op must be decomposed."""
        if op not in aten.TABLE:
            return None
        if op == "embedding.default" and any(args[3:4]):
            self._graph.lacking.add("embedding with scale_grad_by_freq")
        viewed = [x for x in leaves_in(args) if isinstance(x, Value) and aliases(fake, x.fake)]
        if op == "getitem" and args[0].parent is None:  # one of several new results
            viewed = []
        if viewed and viewed[0] is not args[0]:
            return None
        out = self._promoted(op, args, kwargs, fake)
        if viewed:
            self._graph.mark_as_view(out, args[0])
        return out

    def _promoted(
        self, op: str, args: Any, kwargs: dict[str, Any], fake: Any, in_place: bool = False
    ) -> Value:
        """The op, after the casts that PyTorch makes without being asked."""
        kwargs = {key: value for key, value in kwargs.items() if key != "dtype"}
        if op in aten.COMPARISONS or op in aten.ARITHMETIC:
            operands = [_stand_in(x) for x in args[:2]]
            is_own = in_place or op in aten.COMPARISONS
            dtype = torch.result_type(*operands) if is_own else fake.dtype
            is_wider = any(_is_float(x) and x.dtype.itemsize > dtype.itemsize for x in operands)
            if is_wider and op in aten.ARITHMETIC and dtype.itemsize == 2:
                dtype = torch.float32  # a rank-0 tensor is not rounded to a half first
            args = self._in_dtype(op, args, dtype)
        elif op in aten.PROMOTING:
            args = self._in_dtype(op, [x for x in args if type(x) is not torch.dtype], fake.dtype)
        elif self._autocasts and _is_float(fake) and op not in STATEFUL:
            args = map_leaves(lambda x: self._cast(x, fake.dtype) if _is_float(x) else x, args)
        if op in aten.FACTORIES or op in aten.RANDOM_FACTORIES or op.startswith("where."):
            kwargs["dtype"] = fake.dtype
        return self._graph.add(op, args, fake, kwargs)

    def _in_dtype(self, op: str, args: Any, dtype: Any) -> list[Any]:
        if dtype is torch.bool and not op.startswith(_TAKE_BOOLS):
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
        return self._graph.add("cast", (x, dtype), x.fake.new_empty(x.fake.shape, dtype=dtype))

    def _shape(self, x: Value) -> Any:
        shape = list(x.fake.shape)
        return shape if all(type(size) is int for size in shape) else self._graph.add("shape", (x,))

    def _decomposed(self, target: Any, args: Any, kwargs: Any, fake: Any, other: Any = None) -> Any:
        """`other` is what to trace in the target's place."""
        graph, is_aten = self._graph, hasattr(target, "overloadpacket")
        inputs = [x for x in leaves_in((args, kwargs)) if isinstance(x, Value)]
        if not is_aten or (traced := _trace(other or target, args, kwargs, fake)) is None:
            graph.lacking.add(str(target) if is_aten else _name(target))
            return map_leaves(lambda item: graph.add("lacking", (), item), fake)
        results = self.inline(traced, inputs, has_modules=False)
        if fake is None or aliases(fake, [x.fake for x in inputs]):
            return results
        # Later views share memory with the outer trace's tensors, and not with this one's.
        pairs = zip(leaves_in(graph.read(results)), leaves_in(fake), strict=True)
        return with_leaves(
            fake, [graph.value(ref, x) if torch.is_tensor(x) else ref for ref, x in pairs]
        )


def _trace(target: Any, args: Any, kwargs: dict[str, Any], fake: Any) -> Any:
    """One op as a graph of simpler ones, which takes its Values; or None if torch has none."""
    fakes = [x.fake for x in leaves_in((args, kwargs)) if isinstance(x, Value)]

    def call(*inputs: Any) -> Any:
        rest = iter(inputs)
        given = map_leaves(lambda x: next(rest) if isinstance(x, Value) else x, (args, kwargs))
        return target(*given[0], **given[1])

    with ExitStack() as stack:
        for mode in {x.fake_mode for x in leaves_in((fakes, fake)) if hasattr(x, "fake_mode")}:
            stack.enter_context(mode)
        # Tracing tells its inputs apart by identity, and an op may get one tensor twice.
        distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in fakes]
        try:
            traced = make_fx(call, _decompositions())(*distinct)
        except RuntimeError:  # as when it branches on data
            return None
    return None if any(node.target is target for node in traced.graph.nodes) else traced


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if _name(op) not in aten.TABLE}


def _name(target: Any) -> str:
    if hasattr(target, "overloadpacket"):
        return str(target).removeprefix("aten.")
    return str(target.__name__)


def _out_of_place(op: str) -> str:
    name, _, overload = op.rpartition(".")
    if name.endswith("__"):
        return op.replace("__i", "__", 1)
    return _OUT_OF_PLACE.get(op, f"{name[:-1]}.{overload}") if name.endswith("_") else op


def _plain(value: Any) -> Any:
    """torch.fx has its own classes of list."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _is_float(x: Any) -> bool:
    fake = x.fake if isinstance(x, Value) else x
    return isinstance(fake, torch.Tensor) and fake.is_floating_point()


def _stand_in(x: Any) -> Any:
    """Something real that counts the same in type promotion."""
    fake = x.fake if isinstance(x, Value) else x
    if isinstance(fake, torch.Tensor):
        return torch.empty((0,) * fake.ndim, dtype=fake.dtype, device="cpu")
    return (0, 0.0, False)[SYMBOLIC.index(type(fake))] if isinstance(fake, SYMBOLIC) else fake
