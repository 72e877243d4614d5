"""Calls as elementwise chains and back, and lining two chains up element by element."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from gputensor.compiler.programs import Chain
from gputensor.core import layout as layouts
from gputensor.core.calls import Call, Ref
from gputensor.core.dtypes import Kind
from gputensor.core.fused.chains import MatmulThenMap
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.primitives import Map, Matmul, map_of
from gputensor.core.program import Check, Load

# The buffer of a matmul's unrounded product, which exists only in registers.
PRODUCT = -1
_JOINER = " + "


class Fusible(NamedTuple):
    """A chain, and the matmul whose product is its first input, if there is one."""

    chain: Chain
    matmul: Matmul | None = None
    factors: tuple[Ref, ...] = ()


def spelled_out(ref: Ref, layout: Layout) -> Ref:
    """With stride 0 at each dim of size 1, so that equal views are equal refs."""
    strides = tuple([stride if size > 1 else 0 for size, stride in zip(*layout[:2])])
    return Ref(ref.buffer, ref.dtype, Layout(layout.shape, strides, layout.offset))


def as_fusible(call: Call) -> Fusible | None:
    """A map that reports faults, or heeds them, must keep its place among the others."""
    primitive = call.primitive
    if isinstance(primitive, Map):
        if primitive.guarded or any(isinstance(step, Check) for step in primitive.program.steps):
            return None
        return Fusible(_chain(primitive, call.inputs, call))
    if not isinstance(primitive, Matmul | MatmulThenMap):
        return None
    a, b, *extras = call.inputs
    if a.dtype.kind is not Kind.FLOAT:
        return None
    stacked = row_major((prod(a.layout.shape[:-1]), b.layout.shape[-1]))
    product = spelled_out(Ref(PRODUCT, a.dtype._compute, stacked), stacked)
    if isinstance(primitive, MatmulThenMap):
        return Fusible(_chain(primitive.map, (product, *extras), call), primitive.matmul, (a, b))
    (out,) = call.outputs
    out = spelled_out(out, stacked._replace(offset=out.layout.offset))
    chain = Chain((), (Load(0, product.dtype),), (0,), (product,), (out,), ())
    return Fusible(chain, primitive, (a, b))


def _chain(primitive: Map, inputs: tuple[Ref, ...], call: Call) -> Chain:
    program, shape = primitive.program, call.outputs[0].layout.shape
    inputs, outputs = (
        tuple([spelled_out(ref, layouts.broadcast(ref.layout, shape)) for ref in refs])
        for refs in (inputs, call.outputs)
    )
    names = tuple(program.name.split(_JOINER))
    return Chain(names, program.steps, program.results, inputs, outputs, call.scalars)


def map_for(chain: Chain) -> Map:
    return map_of(_JOINER.join(chain.names), chain.steps, chain.results)


def as_call(fusible: Fusible) -> Call:
    chain, matmul, factors = fusible
    if matmul and chain.inputs and chain.inputs[0].buffer == PRODUCT:
        inputs = (*factors, *chain.inputs[1:])
        return Call(MatmulThenMap(matmul, map_for(chain)), inputs, chain.outputs, chain.scalars)
    return Call(map_for(chain), tuple(map(_unrepeated, chain.inputs)), chain.outputs, chain.scalars)


def _unrepeated(ref: Ref) -> Ref:
    """A map broadcasts by itself, and NumPy then converts each element only once."""
    shape, strides, _ = ref.layout
    sizes = tuple([size if stride else 1 for size, stride in zip(shape, strides)])
    return ref._replace(layout=ref.layout._replace(shape=sizes))


def _viewed(chain: Chain, view: Callable[[Layout], Layout | None]) -> Chain | None:
    refs = []
    for ref in chain.inputs + chain.outputs:
        if (layout := view(ref.layout)) is None:
            return None
        refs.append(spelled_out(ref, layout))
    count = len(chain.inputs)
    return chain._replace(inputs=tuple(refs[:count]), outputs=tuple(refs[count:]))


def reshaped(chain: Chain, shape: Shape) -> Chain | None:
    if chain.outputs[0].layout.shape == shape:
        return chain
    return _viewed(chain, lambda layout: layouts.reshape(layout, shape))


def in_memory_order(chain: Chain, ref: Ref) -> Chain:
    """With its dims permuted so that it walks this operand as it lies."""
    if chain.counts_positions:
        return chain
    strides = ref.layout.strides
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return _viewed(chain, lambda layout: layouts.permute(layout, order)) or chain


def lined_up(producer: Fusible, consumer: Chain, buffer: int) -> tuple[Chain, Chain] | None:
    """Both chains in one shape, if the consumer reads each element that the producer stores."""
    first = producer.chain
    stored = next(ref for ref in first.outputs if ref.buffer == buffer)
    loaded = next(ref for ref in consumer.inputs if ref.buffer == buffer)
    if prod(stored.layout.shape) != prod(loaded.layout.shape):
        return None
    first = first if producer.matmul else in_memory_order(first, stored)
    consumer = in_memory_order(consumer, loaded)
    shapes = [first.outputs[0].layout.shape]
    if not producer.matmul:
        shapes.append(consumer.outputs[0].layout.shape)
    for shape in shapes:
        a, b = reshaped(first, shape), reshaped(consumer, shape)
        if a and b and not set(a.outputs).isdisjoint(b.inputs):
            return a, b
    return None
