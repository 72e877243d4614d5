"""Finds the causal part of an attention mask, so that the kernels can skip its tiles.

While it is exported, transformers always writes its masks out, as the `&` of several conditions.
Those that depend only on sizes are evaluated once for each size, on the CPU.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from math import prod
from typing import Any

import numpy as np

from gputensor.core.device import Device
from gputensor.core.dtypes import bool_
from gputensor.core.grad_mode import uncast
from gputensor.core.tracing import traced_by
from gputensor.tensors import Tensor
from gputensor.torch_import.aten import COMPARISONS, PURE, SIZES, Mask
from gputensor.torch_import.graph import Graph, Node, Ref
from gputensor.torch_import.running import Runner

_LARGEST = 2**28  # elements of a mask that is evaluated: 16,384 tokens
_AND = "__and__.Tensor", "bitwise_and.Tensor", "logical_and.default"


def conditions_of(nodes: dict[int, Node], ref: Ref) -> Iterator[Ref]:
    """Bool tensors whose `&` broadcasts to this one."""
    node = nodes[ref.id]
    parts = node.args if node.op in _AND else node.args[:1]
    if node.op in (*_AND, "expand.default", "cast") and all(
        nodes[part.id].dtype is bool_ for part in parts
    ):
        for part in parts:
            yield from conditions_of(nodes, part)
    else:
        yield ref


def fixed_nodes(nodes: dict[int, Node]) -> set[int]:
    """Those whose values follow from sizes alone."""
    fixed: set[int] = set()
    for id, node in nodes.items():
        is_known = node.op == "constant" and not node.args[0].is_meta
        if is_known or node.op in SIZES or (node.op in PURE and fixed.issuperset(node.refs())):
            fixed.add(id)
    return fixed


class FixedMask:
    """The `&` of some fixed conditions. `sizes` are the nodes whose values it needs."""

    def __init__(self, nodes: dict[int, Node], conditions: Sequence[Ref]) -> None:
        # A comparison is left until its operands are known to be the same in every sample.
        terms = [
            (node.op, node.args) if node.op in COMPARISONS else ("alias.default", (ref,))
            for ref in conditions
            for node in [nodes[ref.id]]
        ]
        cut = {id: Node("input", (id,)) if node.op in SIZES else node for id, node in nodes.items()}
        graph = Graph(cut, terms).pruned(effects=())
        self.sizes = [Ref(id) for id, node in graph.nodes.items() if node.op == "input"]
        self._runner = Runner(graph)
        self._recognised = lru_cache(maxsize=1024)(self._recognise)

    def combined(
        self, device: Device, move: Callable[..., Any], sizes: list[Any], others: list[Any]
    ) -> Mask:
        """With the conditions that depend on data. `move` brings a constant to the device."""
        known = self._recognised(tuple(tuple(x) if type(x) is list else x for x in sizes))
        if known is None:
            terms = self._terms(device, move, sizes)
            known, others = Mask(), [*others, *(PURE[op](*args) for op, args in terms)]
        return known._replace(rest=reduce(operator.and_, others) if others else None)

    def _terms(self, device: Device, move: Callable[..., Any], sizes: Sequence[Any]) -> list[Any]:
        given = {ref.id: size for ref, size in zip(self.sizes, sizes)}
        return self._runner.run(device, {"input": given.__getitem__, "constant": move})

    @uncast
    def _recognise(self, sizes: tuple[Any, ...]) -> Mask | None:
        seen: Any = np.ones((1, 1), bool)
        with traced_by(None):
            for op, args in self._terms(Device("cpu"), lambda constant: constant, sizes):
                args = [_collapsed(x) if isinstance(x, Tensor) else x for x in args]
                shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in args))
                if prod(shape[:-2]) != 1 or prod(shape) > _LARGEST:
                    return None
                seen = seen & PURE[op](*args).numpy().reshape(shape[-2:])
        if seen.all():
            return Mask()
        length, window = len(seen), int(seen[-1].sum())
        band = np.tri(length, dtype=bool) & ~np.tri(length, k=-window, dtype=bool)
        if not window or not np.array_equal(seen, band):
            return None
        return Mask(None, True, window if window < length else None)


def _collapsed(x: Any) -> Any:
    """Only the first sample, if all are the same."""
    return x[:1] if x.rank > 2 and x.numel() and (x == x[:1]).all() else x
