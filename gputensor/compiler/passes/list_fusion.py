"""Joins work on lists of tensors: clipping to the update after it, and the draws of dropouts."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gputensor.compiler.passes.chains import JOINER, Chain, joined, with_inputs
from gputensor.compiler.passes.simplify import are_independent, only_rows, private_buffers
from gputensor.core.backend import BufferView, Call
from gputensor.core.layout import row_major
from gputensor.core.primitives import PointwiseEach, RngKeys, pointwise_of

Column = tuple[BufferView, ...]


def with_lists_fused(calls: Sequence[Call], visible: Collection[int]) -> list[Call]:
    """A `PointwiseEach` computes for itself a column that an earlier one made only for it."""
    private = private_buffers(calls, visible)
    made: dict[BufferView, tuple[int, int]] = {}  # the place and the row that give each such tensor
    result = list(calls)
    for place, call in enumerate(calls):
        if not isinstance(each := call.primitive, PointwiseEach):
            continue
        for column in _columns(call)[0][each.in_place :]:
            sources = {made[ref][0] if ref in made else -1 for ref in column}
            if len(sources) == 1 and (source := sources.pop()) >= 0:
                rows = [made[ref][1] for ref in column]
                producer = only_rows(result[source], rows)
                if are_independent(producer._replace(outputs=()), result[source + 1 : place + 1]):
                    result[place] = _joined(producer, result[place]) or result[place]
        if len(each.pointwise.program.results) == 1 and not (
            each.in_place or each.pointwise.guarded
        ):
            made |= {ref: (place, n) for n, ref in enumerate(call.outputs) if ref.buffer in private}
    return result


def _columns(call: Call) -> tuple[list[Column], Column, list[Column]]:
    """Of a `PointwiseEach`: the columns read, the shared inputs, and the columns written."""
    each = call.primitive
    assert isinstance(each, PointwiseEach)
    end = len(call.inputs) - each.shared
    inputs, outputs = (
        [refs[start : start + each.rows] for start in range(0, len(refs), each.rows)]
        for refs in (call.inputs[:end], call.outputs)
    )
    return inputs, call.inputs[end:], outputs


def _joined(producer: Call, consumer: Call) -> Call | None:
    """Each column and each shared tensor is given a number, and stands in a chain as one tensor."""
    each = consumer.primitive
    assert isinstance(each, PointwiseEach)
    numbers: dict[Column | BufferView, int] = {}

    def stand_in(operand: Column | BufferView) -> BufferView:
        dtype = operand.dtype if isinstance(operand, BufferView) else operand[0].dtype
        return BufferView(numbers.setdefault(operand, len(numbers)), dtype, row_major(()))

    def chain(call: Call) -> Chain:
        assert isinstance(call.primitive, PointwiseEach)
        program, (read, shared, written) = call.primitive.pointwise.program, _columns(call)
        inputs, outputs = (
            (*map(stand_in, read), *map(stand_in, shared)),
            tuple(map(stand_in, written)),
        )
        names = tuple(program.name.split(JOINER))
        return Chain(names, program.steps, program.results, inputs, outputs, call.scalars)

    second = chain(consumer)
    both, operands = joined(chain(producer), second, keep_first=False), list(numbers)
    if not set(second.inputs[: each.in_place]) <= set(both.inputs):
        return None
    # The consumer was numbered first, so its columns that are written in place stay in front.
    order = sorted(
        both.inputs, key=lambda x: (isinstance(operands[x.buffer], BufferView), x.buffer)
    )
    both = with_inputs(both, order)
    read = [operands[x.buffer] for x in order]
    shared = [x for x in read if isinstance(x, BufferView)]
    inputs = (*(ref for x in read if not isinstance(x, BufferView) for ref in x), *shared)
    fused = pointwise_of(JOINER.join(both.names), both.steps, both.results, each.pointwise.guarded)
    primitive = replace(each, pointwise=fused, shared=len(shared))
    return Call(primitive, inputs, consumer.outputs, both.scalars)


def with_rng_keys_batched(calls: Sequence[Call]) -> list[Call]:
    """Each draw is followed by a call that counts it. A run of draws needs only one such pair."""
    result: list[Call] = []
    runs: dict[int, int] = {}  # by a generator's buffer: the place of a pair that others may join
    for call in calls:
        draw = result[-1] if result else call
        state = draw.inputs[0].buffer if isinstance(draw.primitive, RngKeys) else None
        is_count = call.outputs[0].buffer == state and call.scalars == (1,)
        if is_count and state in runs and result[runs[state]].scalars == draw.scalars:
            rng_keys = result[runs[state]].outputs + result.pop().outputs
            result[runs[state]] = draw._replace(outputs=rng_keys)
            result[runs[state] + 1] = call._replace(scalars=(len(rng_keys),))
            continue
        if is_count:
            runs[call.outputs[0].buffer] = len(result) - 1
        elif not isinstance(call.primitive, RngKeys):
            for ref in call.inputs + call.outputs:
                runs.pop(ref.buffer, None)
        result.append(call)
    return result
