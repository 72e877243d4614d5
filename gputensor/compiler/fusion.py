"""Joins elementwise work to the map or matmul before it, and to the reduction after it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from math import prod

from gputensor.compiler.chains import (
    Fusible,
    as_call,
    as_fusible,
    in_memory_order,
    lined_up,
    map_for,
    reshaped,
    spelled_out,
)
from gputensor.compiler.programs import Chain, joined, trimmed
from gputensor.compiler.simplify import private_buffers, without_dead_work, written_once
from gputensor.core.calls import Call, Ref
from gputensor.core.fused.chains import MapThenReduce
from gputensor.core.layout import may_overlap
from gputensor.core.primitives import Primitive, Reduce
from gputensor.core.program import ROUNDINGS, Apply

# Beyond these, a kernel's registers spill. A matmul's tile leaves fewer to spare.
_MOST_STEPS, _MOST_OPERANDS, _MOST_EPILOGUE_OPERANDS = 96, 16, 5
# Putting a matmul off keeps its factors in memory for longer.
_FURTHEST_MATMUL_DELAY = 8

Supports = Callable[[Primitive], bool]


def fused(
    calls: list[Call], visible: Collection[int], sizes: Sequence[int], supports: Supports
) -> list[Call]:
    calls = without_dead_work(_with_constants_inlined(calls, visible, sizes), visible)
    while True:
        shorter = without_dead_work(_Pass(supports).run(calls), visible)
        if len(shorter) == len(calls):
            return _with_reductions_fused(shorter, visible, supports)
        calls = shorter


def _with_constants_inlined(
    calls: Sequence[Call], visible: Collection[int], sizes: Sequence[int]
) -> list[Call]:
    """A tensor of one value, such as backward's seed, becomes a scalar where a map reads it."""
    unchanging = written_once(calls, visible)
    constants: dict[int, Chain] = {}
    result = []
    for call in calls:
        if (fusible := as_fusible(call)) and not fusible.matmul:
            chain = fusible.chain
            for ref in dict.fromkeys(ref for ref in chain.inputs if ref.buffer in constants):
                chain = joined(constants[ref.buffer]._replace(outputs=(ref,)), chain, False)
                call = as_call(Fusible(trimmed(chain, chain.outputs)))
            if not chain.inputs and not chain.counts_positions and len(chain.outputs) == 1:
                buffer, dtype, layout = chain.outputs[0]
                if (
                    buffer in unchanging
                    and prod(layout.shape) * dtype.size_in_bytes == sizes[buffer]
                ):
                    constants[buffer] = chain._replace(names=())
        result.append(call)
    return result


class _Pass:
    """Takes the calls in order, and joins each to one that it reads from where it can."""

    def __init__(self, supports: Supports) -> None:
        self.supports = supports
        self.calls: list[Call | None] = []
        self.last_write: dict[int, int] = defaultdict(lambda: -1)
        self.last_read: dict[int, int] = defaultdict(lambda: -1)

    def run(self, calls: Iterable[Call]) -> list[Call]:
        for call in calls:
            self.calls.append(None)
            self._put(*(self._joined(call) or (len(self.calls) - 1, call)))
        return [call for call in self.calls if call]

    def _put(self, place: int, call: Call) -> None:
        self.calls[place] = call
        for refs, last in ((call.inputs, self.last_read), (call.outputs, self.last_write)):
            for ref in refs:
                last[ref.buffer] = max(last[ref.buffer], place)

    def _joined(self, call: Call) -> tuple[int, Call] | None:
        consumer = as_fusible(call)
        if consumer is None or consumer.matmul:
            return None
        end = len(self.calls) - 1
        for buffer in sorted({r.buffer for r in call.inputs}, key=lambda b: -self.last_write[b]):
            place = self.last_write[buffer]
            earlier = self.calls[place] if place >= 0 else None
            producer = earlier and as_fusible(earlier)
            if not earlier or not producer or not (both := _join(producer, consumer.chain, buffer)):
                continue
            if not self.supports(both.primitive):
                continue
            if self._undisturbed_since(place, call):
                return place, both
            too_far = producer.matmul and end - place > _FURTHEST_MATMUL_DELAY
            if not too_far and self._undisturbed_since(place, earlier):
                self.calls[place] = None
                return end, both
        return None

    def _undisturbed_since(self, place: int, call: Call) -> bool:
        """Whether the call may trade places with all those after `place`."""
        return all(self.last_write[r.buffer] <= place for r in call.inputs + call.outputs) and all(
            self.last_read[ref.buffer] <= place for ref in call.outputs
        )


def _join(producer: Fusible, consumer: Chain, buffer: int) -> Call | None:
    if not (pair := lined_up(producer, consumer, buffer)):
        return None
    first, second = pair
    # One kernel runs its elements in any order, so what is written may be shared only element
    # by element; and a matmul reads each element of its factors many times.
    stored = first.outputs + second.outputs
    if any(
        _overlap(a, b) and a != b for a in stored for b in stored + first.inputs + second.inputs
    ):
        return None
    if any(_overlap(a, b) for a in stored for b in producer.factors):
        return None
    chain = joined(first, second)
    most_operands = _MOST_EPILOGUE_OPERANDS if producer.matmul else _MOST_OPERANDS
    # Outputs that turn out to be unused are dropped after this pass, which makes room for more.
    if len(chain.steps) > _MOST_STEPS or len(chain.inputs) + len(chain.outputs) > most_operands + 1:
        return None
    if producer.matmul and chain.counts_positions:
        return None
    return as_call(producer._replace(chain=chain))


def _overlap(a: Ref, b: Ref) -> bool:
    return a.buffer == b.buffer and may_overlap(a.layout, b.layout)


def _with_reductions_fused(
    calls: Sequence[Call], visible: Collection[int], supports: Supports
) -> list[Call]:
    """A map whose only result is read by one reduction and nothing else is never stored."""
    private = private_buffers(calls, visible)
    last_write: dict[int, int] = {}
    result: list[Call | None] = list(calls)
    for place, call in enumerate(calls):
        source = last_write.get(call.inputs[0].buffer) if call.inputs else None
        if (
            isinstance(call.primitive, Reduce)
            and source is not None
            and call.inputs[0].buffer in private
        ):
            unchanged = all(last_write.get(r.buffer, -1) < source for r in calls[source].inputs)
            both = _reduction_of(calls[source], call, call.primitive) if unchanged else None
            if both and supports(both.primitive):
                result[source], result[place] = None, both
        last_write |= {ref.buffer: place for ref in call.outputs}
    return [call for call in result if call]


def _reduction_of(source: Call, call: Call, reduce: Reduce) -> Call | None:
    producer, (reduced,) = as_fusible(source), call.inputs
    if not producer or producer.matmul or reduce.reduction not in ("sum", "mean", "max", "min"):
        return None
    chain = producer.chain
    if len(chain.outputs) > 1 or not chain.inputs or chain.counts_positions:
        return None
    if prod(chain.outputs[0].layout.shape) != prod(reduced.layout.shape):
        return None
    shaped = reshaped(in_memory_order(chain, chain.outputs[0]), reduced.layout.shape)
    if not shaped or shaped.outputs[0] != spelled_out(reduced, reduced.layout):
        return None
    if reduced.dtype in ROUNDINGS:
        rounded = Apply(ROUNDINGS[reduced.dtype], shaped.results, reduced.dtype._compute)
        shaped = shaped._replace(steps=(*shaped.steps, rounded), results=(len(shaped.steps),))
    return Call(MapThenReduce(map_for(shaped), reduce), shaped.inputs, call.outputs, shaped.scalars)
