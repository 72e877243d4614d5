"""Folds a copy or a residual's add into the hand-written kernel whose result it takes.

Fusion has by now joined those that follow a map or a matmul.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gputensor.compiler.passes.chains import spelled_out
from gputensor.compiler.passes.simplify import are_independent, may_share, private_buffers
from gputensor.core import primitives as prims
from gputensor.core.backend import BufferView, Call
from gputensor.core.layout import is_contiguous
from gputensor.core.primitives import Primitive
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.expression import Formula, add, lower

# The outputs that may have any strides.
_ANY_STRIDES: dict[type[Primitive], Collection[int]] = {
    prims.Attention: (0,),
    prims.AttentionBackward: (0, 1, 2),
    prims.CrossEntropyBackward: (0,),
    prims.Rope: (0,),
    prims.Softmax: (0,),
    prims.SoftmaxBackward: (0,),
}


def folded(calls: Sequence[Call], visible: Collection[int]) -> list[Call]:
    private = private_buffers(calls, visible)
    writers: dict[int, int] = {}  # of the private buffers
    kept: list[Call] = []
    for call in calls:
        for source in (ref for ref in call.inputs if ref.buffer in writers):
            place = writers[source.buffer]
            both = _with_fold(kept[place], call, source)
            others = tuple(ref for ref in call.inputs if ref is not source)
            if both and are_independent(call._replace(inputs=others), kept[place:]):
                kept[place] = both
                break
        else:
            place = len(kept)
            kept.append(call)
        writers |= {ref.buffer: place for ref in call.outputs if ref.buffer in private}
    return kept


def _with_fold(producer: Call, call: Call, source: BufferView) -> Call | None:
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
    if not isinstance(primitive, prims.LayerNormBackward | prims.RmsNormBackward) or primitive.adds:
        return None
    if number == 0 and _only(add, 2, call):
        (addend,) = (ref for ref in call.inputs if ref is not source)
        if is_contiguous(target.layout) and not may_share(addend, target):
            inputs = (*producer.inputs, addend)
            return Call(replace(primitive, adds=True), inputs, outputs, producer.scalars)
    return None


def _only(formula: Formula, arity: int, call: Call) -> bool:
    """Whether the call is this formula and no more, on tensors of one shape and dtype."""
    if not isinstance(call.primitive, prims.Pointwise) or call.primitive.guarded:
        return False
    if len({(ref.dtype, ref.layout.shape) for ref in call.inputs + call.outputs}) > 1:
        return False
    plain = lower(formula, (call.outputs[0].dtype,) * arity, None, None).primitive.program
    program = call.primitive.program
    return (program.steps, program.results) == (plain.steps, plain.results)
