"""Folds a copy or a residual's add into the hand-written kernel whose result it takes.

Fusion has by now joined those that follow a map or a matmul.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from gputensor.compiler.chains import spelled_out
from gputensor.compiler.simplify import private_buffers
from gputensor.core.calls import Call, Ref
from gputensor.core.fused.attention import Attention, AttentionBackward
from gputensor.core.fused.cross_entropy import CrossEntropyBackward
from gputensor.core.fused.layer_norm import LayerNormBackward
from gputensor.core.fused.rms_norm import RmsNormBackward
from gputensor.core.fused.rope import Rope
from gputensor.core.fused.softmax import Softmax, SoftmaxBackward
from gputensor.core.layout import Layout, is_contiguous, may_overlap, span
from gputensor.core.primitives import Map, Primitive
from gputensor.ops import functions
from gputensor.ops.expression import Formula, add
from gputensor.ops.lowering import lower

# The outputs that may have any strides.
_ANY_STRIDES: dict[type[Primitive], Collection[int]] = {
    Attention: (0,),
    AttentionBackward: (0, 1, 2),
    CrossEntropyBackward: (0,),
    Rope: (0,),
    Softmax: (0,),
    SoftmaxBackward: (0,),
}


def folded(calls: Sequence[Call], visible: Collection[int]) -> list[Call]:
    private = private_buffers(calls, visible)
    writers: dict[int, int] = {}  # of the private buffers
    kept: list[Call] = []
    for call in calls:
        for source in (ref for ref in call.inputs if ref.buffer in writers):
            place = writers[source.buffer]
            both = _with_fold(kept[place], call, source)
            if both and _can_precede(call, source, kept[place:]):
                kept[place] = both
                break
        else:
            place = len(kept)
            kept.append(call)
        writers |= {ref.buffer: place for ref in call.outputs if ref.buffer in private}
    return kept


def _with_fold(producer: Call, call: Call, source: Ref) -> Call | None:
    primitive, target = producer.primitive, call.outputs[0]
    number = [ref.buffer for ref in producer.outputs].index(source.buffer)
    made, taken = (spelled_out(ref, ref.layout) for ref in (producer.outputs[number], source))
    if made != taken:
        return None
    outputs = (*producer.outputs[:number], target, *producer.outputs[number + 1 :])
    if number in _ANY_STRIDES.get(type(primitive), ()) and _only(functions.copy, 1, call):
        # A copy that changes which dim runs along memory is left to do that job.
        strides = zip(taken.layout.strides, target.layout.strides)
        if all(after == 1 for before, after in strides if before == 1):
            return producer._replace(outputs=outputs)
    if not isinstance(primitive, LayerNormBackward | RmsNormBackward) or primitive.adds:
        return None
    if number == 0 and _only(add, 2, call):
        (addend,) = (ref for ref in call.inputs if ref is not source)
        if is_contiguous(target.layout) and not _may_share(addend, target):
            inputs = (*producer.inputs, addend)
            return Call(replace(primitive, adds=True), inputs, outputs, producer.scalars)
    return None


def _only(formula: Formula, arity: int, call: Call) -> bool:
    """Whether the call is this formula and no more, on tensors of one shape and dtype."""
    if not isinstance(call.primitive, Map) or call.primitive.guarded:
        return False
    if len({(ref.dtype, ref.layout.shape) for ref in call.inputs + call.outputs}) > 1:
        return False
    plain = lower(formula, (call.outputs[0].dtype,) * arity, None, None).primitive.program
    program = call.primitive.program
    return (program.steps, program.results) == (plain.steps, plain.results)


def _can_precede(call: Call, source: Ref, others: Sequence[Call]) -> bool:
    """Whether the call could run before these, or during the first, but for its `source`."""
    read = [ref for ref in call.inputs if ref is not source]
    for other in others:
        pairs = *product(call.outputs, other.inputs + other.outputs), *product(read, other.outputs)
        if any(_may_share(mine, theirs) for mine, theirs in pairs):
            return False
    return True


def _may_share(a: Ref, b: Ref) -> bool:
    if a.buffer != b.buffer:
        return False
    if a.dtype is not b.dtype:
        return True
    periods = {stride for stride in a.layout.strides if stride}
    return may_overlap(a.layout, b.layout) and all(
        may_overlap(*runs)
        for runs in ((_within(period, a.layout), _within(period, b.layout)) for period in periods)
    )


def _within(period: int, layout: Layout) -> Layout:
    """A run that holds all its addresses modulo `period`, which tells interleaved slices apart."""
    shape, strides, offset = layout
    reduced = Layout(shape, tuple(stride % period for stride in strides), offset % period)
    wraps = reduced.offset + span(reduced) > period
    return Layout((period,), (1,), 0) if wraps else reduced
