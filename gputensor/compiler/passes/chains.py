"""Chains of elementwise calls, and the programs that they are joined into."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from gputensor.core import layout as layouts
from gputensor.core import program as ir
from gputensor.core.backend import BufferView, Call
from gputensor.core.dtypes import Kind, Scalar
from gputensor.core.layout import Layout, Shape, row_major
from gputensor.core.primitives import Matmul, MatmulThenPointwise, Pointwise, pointwise_of


class Chain(NamedTuple):
    """A program with its operands, all of which are spelled out in one shape."""

    names: tuple[str, ...]
    steps: tuple[ir.Step, ...]
    results: tuple[int, ...]
    inputs: tuple[BufferView, ...]
    outputs: tuple[BufferView, ...]
    scalars: tuple[Scalar, ...]

    @property
    def counts_positions(self) -> bool:
        return any(isinstance(step, ir.Position) for step in self.steps)


def operands_of(step: ir.Step) -> Iterable[int]:
    if isinstance(step, ir.Apply):
        return step.operands
    return (step.source,) if isinstance(step, ir.Convert) else ()


class _Builder:
    def __init__(self) -> None:
        self.steps: dict[ir.Step, int] = {}
        self.inputs: dict[BufferView, int] = {}
        self.scalars: list[Scalar] = []

    def add(self, step: ir.Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def take(self, chain: Chain, results: Sequence[int], known: dict[BufferView, int]) -> list[int]:
        """Add what these results need. `known` has the steps that stand for some inputs."""
        needed = set(results)
        for number in reversed(range(len(chain.steps))):
            if number in needed:
                needed.update(operands_of(chain.steps[number]))
        moved: dict[int, int] = {}
        for number in sorted(needed):
            step = chain.steps[number]
            assert not isinstance(step, ir.Check)
            if isinstance(step, ir.Load):
                ref = chain.inputs[step.index]
                if ref in known:
                    moved[number] = self._as_stored(known[ref], ref)
                    continue
                step = replace(step, index=self.inputs.setdefault(ref, len(self.inputs)))
            elif isinstance(step, ir.Argument):
                self.scalars.append(chain.scalars[step.index])
                step = replace(step, index=len(self.scalars) - 1)
            elif isinstance(step, ir.Convert):
                step = replace(step, source=moved[step.source])
            elif isinstance(step, ir.Apply):
                step = replace(step, operands=tuple(moved[n] for n in step.operands))
            moved[number] = self.add(step)
        return [moved[result] for result in results]

    def _as_stored(self, number: int, ref: BufferView) -> int:
        """A half is rounded as if it had been stored: fusing must not change what ops see."""
        if ref.dtype not in ir.ROUNDINGS:
            return number
        return self.add(ir.Apply(ir.ROUNDINGS[ref.dtype], (number,), ref.dtype._compute))

    def chain(self, names: tuple[str, ...], stores: dict[BufferView, int]) -> Chain:
        steps, inputs, scalars = tuple(self.steps), tuple(self.inputs), tuple(self.scalars)
        return Chain(names, steps, tuple(stores.values()), inputs, tuple(stores), scalars)


def joined(first: Chain, second: Chain, keep_first: bool = True) -> Chain:
    """Both in one. Where the second loads what the first stores, it takes the value instead."""
    builder = _Builder()
    stores = dict(zip(first.outputs, builder.take(first, first.results, {})))
    later = dict(zip(second.outputs, builder.take(second, second.results, stores)))
    return builder.chain(first.names + second.names, stores | later if keep_first else later)


def trimmed(chain: Chain, outputs: Sequence[BufferView]) -> Chain:
    """Only these outputs, and what they need."""
    builder, stores = _Builder(), dict(zip(chain.outputs, chain.results))
    results = builder.take(chain, [stores[output] for output in outputs], {})
    return builder.chain(chain.names, dict(zip(outputs, results)))


def with_inputs(chain: Chain, order: Sequence[BufferView]) -> Chain:
    """The same, taking its inputs in this order."""
    steps = tuple(
        replace(step, index=order.index(chain.inputs[step.index]))
        if type(step) is ir.Load
        else step
        for step in chain.steps
    )
    return chain._replace(steps=steps, inputs=tuple(order))


# The buffer of a matmul's unrounded product, which exists only in registers.
PRODUCT = -1
JOINER = " + "


class Fusible(NamedTuple):
    """A chain, and the matmul whose product is its first input, if there is one."""

    chain: Chain
    matmul: Matmul | None = None
    factors: tuple[BufferView, ...] = ()


def spelled_out(ref: BufferView, layout: Layout) -> BufferView:
    """With stride 0 at each dim of size 1, so that equal views are equal refs."""
    strides = tuple([stride if size > 1 else 0 for size, stride in zip(*layout[:2])])
    return BufferView(ref.buffer, ref.dtype, Layout(layout.shape, strides, layout.offset))


def users_of(operands: Iterable[Iterable[BufferView]]) -> defaultdict[int, list[int]]:
    """Given some operands of each call: for each buffer, the places of the calls that have it."""
    users = defaultdict(list)
    for place, refs in enumerate(operands):
        for buffer in dict.fromkeys(ref.buffer for ref in refs):
            users[buffer].append(place)
    return users


def is_movable_map(call: Call) -> bool:
    """One that reports faults, or heeds them, must keep its place among the others."""
    if not isinstance(each := call.primitive, Pointwise) or each.guarded:
        return False
    return not any(isinstance(step, ir.Check) for step in each.program.steps)


def as_fusible(call: Call) -> Fusible | None:
    primitive = call.primitive
    if isinstance(primitive, Pointwise):
        return Fusible(_chain(primitive, call.inputs, call)) if is_movable_map(call) else None
    if not isinstance(primitive, Matmul | MatmulThenPointwise):
        return None
    a, b, *extras = call.inputs
    if a.dtype.kind is not Kind.FLOAT:
        return None
    stacked = row_major((prod(a.layout.shape[:-1]), b.layout.shape[-1]))
    product = spelled_out(BufferView(PRODUCT, a.dtype._compute, stacked), stacked)
    if isinstance(primitive, MatmulThenPointwise):
        return Fusible(
            _chain(primitive.pointwise, (product, *extras), call), primitive.matmul, (a, b)
        )
    (out,) = call.outputs
    out = spelled_out(out, stacked._replace(offset=out.layout.offset))
    chain = Chain((), (ir.Load(0, product.dtype),), (0,), (product,), (out,), ())
    return Fusible(chain, primitive, (a, b))


def _chain(primitive: Pointwise, inputs: tuple[BufferView, ...], call: Call) -> Chain:
    program, shape = primitive.program, call.outputs[0].layout.shape
    inputs, outputs = (
        tuple([spelled_out(ref, layouts.broadcast(ref.layout, shape)) for ref in refs])
        for refs in (inputs, call.outputs)
    )
    names = tuple(program.name.split(JOINER))
    return Chain(names, program.steps, program.results, inputs, outputs, call.scalars)


def pointwise_for(chain: Chain) -> Pointwise:
    return pointwise_of(JOINER.join(chain.names), chain.steps, chain.results)


def as_call(fusible: Fusible) -> Call:
    chain, matmul, factors = fusible
    if matmul and chain.inputs and chain.inputs[0].buffer == PRODUCT:
        inputs = (*factors, *chain.inputs[1:])
        return Call(
            MatmulThenPointwise(matmul, pointwise_for(chain)), inputs, chain.outputs, chain.scalars
        )
    return Call(
        pointwise_for(chain), tuple(map(unrepeated, chain.inputs)), chain.outputs, chain.scalars
    )


def unrepeated(ref: BufferView) -> BufferView:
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


def in_memory_order(chain: Chain, ref: BufferView) -> Chain:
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
