"""Rewrites for a decoding step, whose time would otherwise go on its launches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import NamedTuple

from gputensor.compiler.passes import chains
from gputensor.compiler.passes.simplify import are_independent, private_buffers, written_once
from gputensor.core import layout as layouts
from gputensor.core import primitives as prims
from gputensor.core.backend import BufferView, Call
from gputensor.core.dtypes import Scalar, bf16, f16, f32
from gputensor.core.layout import permute

# Joins the products of a few rows with several weights, and the norm before them, in one call.

_FURTHEST = 16  # calls, from the first product to the last


class _Part(NamedTuple):
    """A chain whose first inputs are the products with these weights."""

    matmul: prims.Matmul
    chain: chains.Chain
    weights: tuple[BufferView, ...]

    @property
    def as_call(self) -> Call:
        """With what it touches, to tell which calls depend on it."""
        inputs = self.weights + self.chain.inputs[len(self.weights) :]
        return Call(self.matmul, inputs, self.chain.outputs, self.chain.scalars)


def with_projections_joined(
    calls: Sequence[Call], visible: Collection[int], estimate: Callable[[Call], float]
) -> list[Call]:
    private, temporary = private_buffers(calls, visible), written_once(calls, visible)
    readers: defaultdict[int, list[int]] = defaultdict(list)
    writers: dict[int, int] = {}
    for place, call in enumerate(calls):
        for ref in call.inputs:
            readers[ref.buffer].append(place)
        writers |= {ref.buffer: place for ref in call.outputs if ref.buffer in temporary}
    result: list[Call | None] = list(calls)
    for place, call in enumerate(calls):
        if result[place] is not call or not (first := _as_part(call)):
            continue
        x, norm = call.inputs[0], None
        parts, places = _siblings(result, place, first, private)
        if readers[x.buffer] == places and (source := writers.get(x.buffer)) is not None:
            norm = _norm_giving(x, calls[source], [c for c in result[source + 1 : place] if c])
            places += [source] if norm else []
        both = _as_one_call(x, norm, parts)
        # Every program reads all the rows, so none may overwrite them.
        rows = Call(first.matmul, norm.inputs if norm else (x,), ())
        is_sound = len(places) > 1 and are_independent(rows, [both])
        if is_sound and estimate(both) < sum(estimate(calls[each]) for each in places):
            for each in places:
                result[each] = both if each == place else None
    return [call for call in result if call]


def _as_part(call: Call) -> _Part | None:
    x = call.inputs[0] if call.inputs else None
    if not x or len(x.layout.shape) != 2 or x.layout.shape[0] > prims.MOST_ROWS:
        return None
    fusible = chains.as_fusible(call)
    if not (fusible and fusible.matmul and x.dtype in (bf16, f16, f32)):
        return None
    chain, weight = fusible.chain, fusible.factors[1]
    is_suited = weight.layout.strides[0] == 1 and not chain.counts_positions
    return _Part(fusible.matmul, chain, (weight,)) if is_suited else None


def _siblings(
    calls: Sequence[Call | None], start: int, first: _Part, private: Collection[int]
) -> tuple[list[_Part], list[int]]:
    """The product at `start` and the later ones that can run there: their parts and places."""
    parts, places = [first], [start]
    passed: list[Call] = []
    leader = calls[start]
    for place, call in enumerate(calls[start + 1 : start + _FURTHEST], start + 1):
        if not (call and leader):
            continue
        new = _as_part(call) if call.inputs[:1] == leader.inputs[:1] else None
        is_free = new and new.matmul == first.matmul and are_independent(call, passed)
        if new and is_free and (more := _with_part(parts, new, private)):
            parts, places = more, [*places, place]
        else:
            passed.append(call)
    return parts, places


def _with_part(parts: list[_Part], new: _Part, private: Collection[int]) -> list[_Part] | None:
    """It stands beside the others, or joins the one whose result it takes, as in a gated layer."""
    needed = [part for part in parts if not are_independent(new.as_call, [part.as_call])]
    if not needed:
        return [*parts, new] if len(parts) < prims.MOST_PARTS else None
    gate, *others = needed
    first, second = gate.chain, new.chain
    taken = set(first.outputs).intersection(new.as_call.inputs[1:])
    rest = new.as_call._replace(inputs=(*new.weights, *set(second.inputs[1:]) - taken))
    if others or len(gate.weights) > 1 or not are_independent(rest, [gate.as_call]):
        return None
    products = first.inputs[0], second.inputs[0]._replace(buffer=chains.PRODUCT - 1)
    both = chains.joined(first, second._replace(inputs=(products[1], *second.inputs[1:])))
    unread = {ref for ref in taken if ref.buffer in private}
    both = chains.trimmed(both, [ref for ref in both.outputs if ref not in unread])
    if not set(products) <= set(both.inputs):
        return None
    both = chains.with_inputs(
        both, (*products, *(ref for ref in both.inputs if ref not in products))
    )
    gated = _Part(gate.matmul, both, gate.weights + new.weights)
    return [gated if part is gate else part for part in parts]


def _norm_giving(x: BufferView, call: Call, since: Sequence[Call]) -> Call | None:
    """The call with its input in x's shape, if it is a norm that gives x and can be done later."""
    if not isinstance(call.primitive, prims.RmsNorm | prims.LayerNorm):
        return None
    (source, *parameters), (made,) = call.inputs, call.outputs
    *lead, width = made.layout.shape
    if x != made._replace(layout=layouts.reshape(made.layout, (prod(lead), width)) or made.layout):
        return None
    rows = layouts.reshape(source.layout, x.layout.shape)
    if not rows or not are_independent(call._replace(outputs=()), since):
        return None
    return call._replace(inputs=(source._replace(layout=rows), *parameters))


def _as_one_call(x: BufferView, norm: Call | None, parts: Sequence[_Part]) -> Call:
    each, kind = [part.as_call for part in parts], norm and norm.primitive
    assert isinstance(kind, prims.RmsNorm | prims.LayerNorm | None)
    projections = tuple(
        prims.Projection(len(part.weights), chains.pointwise_for(part.chain)) for part in parts
    )
    return Call(
        prims.Projections(parts[0].matmul, kind, projections),
        sum((call.inputs for call in each), norm.inputs if norm else (x,)),
        sum((call.outputs for call in each), ()),
        sum((call.scalars for call in each), norm.scalars if norm else ()),
    )


# Joins rotary embeddings, and a decoding step's writes to its key-value cache, in one call.


class _Row(NamedTuple):
    """Where a scatter writes. Parts that agree in this are all in range, or none is."""

    op: str
    number: BufferView
    rows: int


class _Write(NamedTuple):
    inputs: tuple[BufferView, ...]
    target: BufferView
    scalars: tuple[Scalar, ...] = ()
    row: _Row | None = None

    @property
    def as_call(self) -> Call:
        """With what it touches, to tell which calls depend on it."""
        return Call(
            prims.Rope(), self.inputs + ((self.row.number,) if self.row else ()), (self.target,)
        )


def with_cache_writes_joined(calls: Sequence[Call], visible: Collection[int]) -> list[Call]:
    """A rope may wait for later ones. A scatter may report a fault, so no call overtakes it."""
    private = private_buffers(calls, visible)
    result: list[Call] = []
    parts: list[_Write] = []
    waiting: list[Call] = []  # the calls that those stand for
    for call in calls:
        more = _with_write(parts, call, private)
        if not more and (any(part.row for part in parts) or not are_independent(call, waiting)):
            result += _joined(parts, waiting)
            parts, waiting = [], []
            more = _with_write(parts, call, private)
        (waiting if more else result).append(call)
        parts = more or parts
    return result + _joined(parts, waiting)


def _with_write(parts: list[_Write], call: Call, private: Collection[int]) -> list[_Write] | None:
    if isinstance(call.primitive, prims.Rope):
        new = _Write(call.inputs, call.outputs[0], call.scalars)
    elif (row := _row_of(call)) and all(part.row in (None, row) for part in parts):
        source, target = _squeezed(call.inputs[1]), _squeezed(call.outputs[0], kept=1)
        new = _Write((source,), target, (), row)
        for rope in parts:
            if not rope.row and source.buffer in private and _squeezed(rope.target) == source:
                new = _Write(tuple(map(_squeezed, rope.inputs)), target, rope.scalars, row)
                parts = [part for part in parts if part is not rope]
                break
    else:
        return None
    others = [new.as_call._replace(outputs=()), *(part.as_call for part in parts)]
    is_free = are_independent(new.as_call, others)
    return [*parts, new] if is_free and len(parts) < prims.MOST_PARTS else None


def _row_of(call: Call) -> _Row | None:
    """If the call replaces one row of Floats."""
    scatter = call.primitive
    if not isinstance(scatter, prims.Scatter) or scatter.accumulate or scatter.lead_rank != 1:
        return None
    (index, source), (target,) = call.inputs, call.outputs
    if index.layout.shape != (1,) or not source.dtype._is_float or len(source.layout.shape) < 2:
        return None
    return _Row(scatter.op, index, target.layout.shape[0])


def _squeezed(ref: BufferView, kept: int = 0) -> BufferView:
    """Without its dims of size 1, but for the last one and `kept` first ones."""
    *outer, _ = ref.layout.shape
    dims = [dim for dim, size in enumerate(outer) if size > 1 or dim < kept]
    return ref._replace(layout=permute(ref.layout, [*dims, len(outer)]))


def _joined(parts: Sequence[_Write], calls: list[Call]) -> list[Call]:
    row = next((part.row for part in parts if part.row), None)
    if len(calls) < 2 and not row:
        return calls
    placements = tuple(prims.Placement(len(part.inputs) > 1, bool(part.row)) for part in parts)
    return [
        Call(
            prims.RotateAndScatter(row.op if row else "rope", placements),
            sum((part.inputs for part in parts), (row.number,) if row else ()),
            tuple(part.target for part in parts),
            sum((part.scalars for part in parts), ()),
        )
    ]
