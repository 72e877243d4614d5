"""Runs a graph with our ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gputensor.core.device import Device
from gputensor.core.dtypes import Kind
from gputensor.core.errors import DTypeError, ShapeError
from gputensor.core.grad_mode import autocast_dtype, no_grad, uncast
from gputensor.tensors import Tensor
from gputensor.torch_import.aten import FACTORIES, RANDOM_FACTORIES, TABLE
from gputensor.torch_import.graph import Graph, Node, refs_in, resolved

# Even under no_grad, these give their argument itself if they have nothing to do.
_MAY_PASS_ON = {"cast", "contiguous.default", "dropout.default"}


class Runner:
    """Frees each value after its last use, as Python does for the model's own variables."""

    def __init__(self, graph: Graph) -> None:
        last = {ref: id for id, node in graph.nodes.items() for ref in (id, *node.refs())}
        self._ending: dict[int, list[int]] = {id: [] for id in graph.nodes}
        for ref in last.keys() - set(refs_in(graph.outputs)):
            self._ending[last[ref]].append(ref)
        self._graph = graph

    def run(self, device: Device, sources: Mapping[str, Callable[..., Any]]) -> list[Any]:
        """`sources` has the ops that reach outside the graph, such as "input"."""
        values: dict[int, Any] = {}
        read, is_exact = values.__getitem__, autocast_dtype() is None
        for id, node in self._graph.nodes.items():
            function = sources.get(node.op) or TABLE[node.op]
            function = function if node.grad else no_grad(function)
            function = function if node.autocast or is_exact else _exactly(function, node)
            kwargs = {key: resolved(value, read) for key, value in node.kwargs.items()}
            if node.op in FACTORIES or node.op in RANDOM_FACTORIES:
                kwargs["device"] = device
            try:
                values[id] = _as_exported(node, function(*resolved(node.args, read), **kwargs))
            except Exception as error:
                error.add_note(f"in {node.op} of the imported {node.module or 'model'}")
                raise
            for ref in self._ending[id]:
                del values[ref]
        return list(resolved(self._graph.outputs, read))


def _exactly(function: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """With autocast off, and any half that it made outside this block widened again."""

    def call(*args: Any, **kwargs: Any) -> Any:
        halves = [x for x in args if isinstance(x, Tensor) and x.dtype is lowered]
        if halves and node.dtype is not None and node.dtype.kind is Kind.FLOAT:
            args = tuple(x.to(node.dtype) if any(x is h for h in halves) else x for x in args)
        return function(*args, **kwargs)

    lowered = autocast_dtype()
    return uncast(call)


def _as_exported(node: Node, out: Any) -> Any:
    if node.shape is None or node.dtype is None:
        return out
    if out.shape != node.shape and not (
        out.rank == len(node.shape) and all(b in (a, None) for a, b in zip(out.shape, node.shape))
    ):
        raise ShapeError(
            f"from_torch: the result has shape {out.shape}, and was exported with {node.shape}; "
            "a layer must keep its size, and squeeze() needs a dim if a varying size can be 1"
        )
    if out.dtype is not node.dtype and node.op == "weight":
        raise DTypeError(
            f"from_torch: {node.args[0]} was exported as {node.dtype}, and is {out.dtype}; cast "
            "the PyTorch model before the import, or use gt.autocast"
        )
    if out.dtype is not node.dtype:
        is_autocast = autocast_dtype() and out.dtype.kind is node.dtype.kind is Kind.FLOAT
        out = out if is_autocast else out.to(node.dtype)
    if not node.grad and out.requires_grad and node.op not in _MAY_PASS_ON:
        return out.detach()
    return out
