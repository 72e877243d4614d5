"""Joins rotary embeddings, and a decoding step's writes to its key-value cache, in one call."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gputensor.compiler.passes.simplify import are_independent, private_buffers
from gputensor.core.backend import BufferView, Call
from gputensor.core.dtypes import Scalar
from gputensor.core.layout import permute
from gputensor.core.primitives import MOST_PARTS, Placement, Rope, RotateAndScatter, Scatter


class _Row(NamedTuple):
    """Where a scatter writes. Parts that agree in this are all in range, or none is."""

    op: str
    number: BufferView
    rows: int


class _Part(NamedTuple):
    inputs: tuple[BufferView, ...]
    target: BufferView
    scalars: tuple[Scalar, ...] = ()
    row: _Row | None = None

    @property
    def as_call(self) -> Call:
        """With what it touches, to tell which calls depend on it."""
        return Call(Rope(), self.inputs + ((self.row.number,) if self.row else ()), (self.target,))


def with_cache_writes_joined(calls: Sequence[Call], visible: Collection[int]) -> list[Call]:
    """A rope may wait for later ones. A scatter may report a fault, so no call overtakes it."""
    private = private_buffers(calls, visible)
    result: list[Call] = []
    parts: list[_Part] = []
    waiting: list[Call] = []  # the calls that those stand for
    for call in calls:
        more = _with_part(parts, call, private)
        if not more and (any(part.row for part in parts) or not are_independent(call, waiting)):
            result += _joined(parts, waiting)
            parts, waiting = [], []
            more = _with_part(parts, call, private)
        (waiting if more else result).append(call)
        parts = more or parts
    return result + _joined(parts, waiting)


def _with_part(parts: list[_Part], call: Call, private: Collection[int]) -> list[_Part] | None:
    if isinstance(call.primitive, Rope):
        new = _Part(call.inputs, call.outputs[0], call.scalars)
    elif (row := _row_of(call)) and all(part.row in (None, row) for part in parts):
        source, target = _squeezed(call.inputs[1]), _squeezed(call.outputs[0], kept=1)
        new = _Part((source,), target, (), row)
        for rope in parts:
            if not rope.row and source.buffer in private and _squeezed(rope.target) == source:
                new = _Part(tuple(map(_squeezed, rope.inputs)), target, rope.scalars, row)
                parts = [part for part in parts if part is not rope]
                break
    else:
        return None
    others = [new.as_call._replace(outputs=()), *(part.as_call for part in parts)]
    is_free = are_independent(new.as_call, others)
    return [*parts, new] if is_free and len(parts) < MOST_PARTS else None


def _row_of(call: Call) -> _Row | None:
    """If the call replaces one row of Floats."""
    scatter = call.primitive
    if not isinstance(scatter, Scatter) or scatter.accumulate or scatter.lead_rank != 1:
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


def _joined(parts: Sequence[_Part], calls: list[Call]) -> list[Call]:
    row = next((part.row for part in parts if part.row), None)
    if len(calls) < 2 and not row:
        return calls
    placements = tuple(Placement(len(part.inputs) > 1, bool(part.row)) for part in parts)
    return [
        Call(
            RotateAndScatter(row.op if row else "rope", placements),
            sum((part.inputs for part in parts), (row.number,) if row else ()),
            tuple(part.target for part in parts),
            sum((part.scalars for part in parts), ()),
        )
    ]
