"""Finds attention that is written out, as `softmax(q @ k.T * scale + mask) @ v`, in a trace.

It reads values, not the graph: a gradient is matched only where its calls compute what the fused
backward pass would.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputensor.compiler.passes.chains import users_of
from gputensor.core import layout as layouts
from gputensor.core.backend import BufferView, Call
from gputensor.core.dtypes import bool_
from gputensor.core.layout import Shape
from gputensor.core.primitives import (
    WORDS_PER_BLOCK,
    Dropout,
    Matmul,
    Pointwise,
    Softmax,
    SoftmaxBackward,
)
from gputensor.core.program import Apply, Argument, Constant, Load
from gputensor.ops.pointwise.expression import add, div, mul, pick


class Mask(NamedTuple):
    """Scores stay where a Bool `ref` equals `keeps`, and become `fill`. Any other is added."""

    ref: BufferView
    shape: Shape  # of the scores, as that call saw them
    keeps: bool = True
    fill: float = -math.inf


class Edits(NamedTuple):
    """What some calls do to the scores or the weights: scale them, then mask them, or drop some."""

    scale: float = 1.0
    masks: tuple[Mask, ...] = ()
    dropout: tuple[BufferView, tuple[float, ...]] | None = (
        None  # the rng_key, and the call's scalars
    )


class Product(NamedTuple):
    place: int
    a: BufferView
    b: BufferView
    out: BufferView

    @property
    def transposed(self) -> "Product":
        return Product(self.place, *map(transposed, (self.b, self.a, self.out)))


class Gradients(NamedTuple):
    """`first` is the product that gives the weights' gradient. The others may be missing."""

    first: Product
    query: Product | None
    key: Product | None
    value: Product | None


class Match(NamedTuple):
    scores: Product  # q @ k.T
    mixing: Product  # weights @ v
    edits: Edits
    gradients: Gradients | None
    places: set[int]  # of all the calls that it stands for


def transposed(ref: BufferView) -> BufferView:
    rank = len(ref.layout.shape)
    return ref._replace(layout=layouts.permute(ref.layout, (*range(rank - 2), rank - 1, rank - 2)))


def matches(calls: Sequence[Call]) -> Iterator[Match]:
    """Those whose scores and weights no other call reads."""
    softmaxes = [place for place, call in enumerate(calls) if call.primitive == Softmax(log=False)]
    finder = _Finder(calls if softmaxes else ())
    return filter(None, map(finder.match, softmaxes))


class _Finder:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.readers = users_of(call.inputs for call in calls)
        self.writers = users_of(call.outputs for call in calls)
        self.places: set[int] = set()  # of the match in hand
        self.whole: BufferView  # its softmax's result

    def match(self, softmax: int) -> Match | None:
        (logits,), (self.whole,) = self.calls[softmax].inputs, self.calls[softmax].outputs
        self.places = {softmax}
        if len(logits.layout.shape) < 2 or not (
            self._is_whole(logits) and self._is_whole(self.whole)
        ):
            return None
        scores, end, before = self._origin(logits)
        weights, after = self._follow(self.whole)
        mixing = next(self._products_with(weights), None)
        if not (scores and mixing and self._is_whole(scores.out)) or end.buffer != logits.buffer:
            return None
        if before.dropout or after._replace(dropout=None) != Edits() or not before.scale > 0:
            return None
        self.places |= {scores.place, mixing.place}
        edits = before._replace(dropout=after.dropout)
        gradients = self._gradients(scores, mixing, edits)
        if gradients:
            self.places |= {each.place for each in gradients if each}
        found = Match(scores, mixing, edits, gradients, self.places)
        return found if self._is_closed(found) else None

    def _gradients(self, scores: Product, mixing: Product, edits: Edits) -> Gradients | None:
        calls, weights = self.calls, self.whole.buffer
        places = [p for p in self.readers[weights] if calls[p].primitive == SoftmaxBackward(False)]
        if len(places) != 1 or not all(map(self._is_whole, calls[places[0]].inputs)):
            return None
        (pulled, given), (result,) = calls[places[0]].inputs, calls[places[0]].outputs
        first, end, before = self._origin(pulled)
        grad, after = self._follow(result)
        if not (first and self._is_whole(first.out) and self._is_whole(result)):
            return None
        if (first.b, end.buffer, given.buffer) != (transposed(mixing.b), pulled.buffer, weights):
            return None
        zeroed = {mask._replace(fill=0) for mask in edits.masks if mask.ref.dtype is bool_}
        if before != Edits(dropout=edits.dropout) or (set(after.masks), after.dropout) != (
            zeroed,
            None,
        ):
            return None

        def product(left: BufferView, right: BufferView, turned: bool) -> Product | None:
            return next((p for p in self._products_with(left, turned) if p.b == right), None)

        query, key = product(grad, transposed(scores.b), False), product(grad, scores.a, True)
        found = Gradients(first, query, key, product(mixing.a, first.a, True))
        is_later = all(each.place > mixing.place for each in found if each)
        if not (is_later and math.isclose(after.scale, edits.scale, rel_tol=1e-12)):
            return None
        self.places.add(places[0])
        return found

    def _is_closed(self, found: Match) -> bool:
        """Whether its inner values go nowhere else, and its operands stay as they were."""
        products = [found.scores, found.mixing, *filter(None, found.gradients or ())]
        results = {found.mixing, *filter(None, (found.gradients or ())[1:])}
        if any(x.dtype is not found.scores.a.dtype for each in products for x in each[1:]):
            return False
        inner = {self.calls[place].outputs[0].buffer for place in self.places}
        inner -= {each.out.buffer for each in results}
        if not all(self.places.issuperset(self.readers[buffer]) for buffer in inner):
            return False
        if any(len(self.writers[self.calls[place].outputs[0].buffer]) > 1 for place in self.places):
            return False
        first_use: dict[int, int] = {}
        for place in sorted(self.places):
            for ref in self.calls[place].inputs:
                first_use.setdefault(ref.buffer, place)
        last = max(self.places)
        return not any(
            use < place < last for b, use in first_use.items() for place in self.writers[b]
        )

    def _is_whole(self, ref: BufferView) -> bool:
        """Whether it is as many matrices as the weights, of their shape, in a buffer of its own."""
        shape, wanted = ref.layout.shape, self.whole.layout.shape
        alike = shape[-2:] == wanted[-2:] and math.prod(shape) == math.prod(wanted)
        is_dense = layouts.is_contiguous(ref.layout) and not ref.layout.offset
        return alike and is_dense and ref.dtype._is_float and len(self.writers[ref.buffer]) == 1

    def _product(self, place: int) -> Product | None:
        call = self.calls[place]
        return (
            Product(place, *call.inputs, *call.outputs) if type(call.primitive) is Matmul else None
        )

    def _products_with(self, ref: BufferView, turned: bool = False) -> Iterator[Product]:
        """Those whose left factor is this or its transpose, whichever way they were asked."""
        for found in filter(None, map(self._product, self.readers[ref.buffer])):
            for each in (found, found.transposed):
                left = transposed(each.a) if turned else each.a
                if left.buffer == ref.buffer and self._is_whole(left):
                    yield each

    def _origin(self, ref: BufferView) -> tuple[Product | None, BufferView, Edits]:
        """The product that these scores were made from, and `_follow` of its result."""
        while earlier := self._source(ref):
            ref = earlier
        return self._product(*self.writers[ref.buffer]), *self._follow(ref)

    def _source(self, ref: BufferView) -> BufferView | None:
        """The scores that one edit made these from. A mask is not made by a product or an edit."""
        call = self.calls[self.writers[ref.buffer][0]]
        for source in call.inputs if isinstance(call.primitive, Pointwise | Dropout) else ():
            is_edited = self._is_whole(source) and _edited(call, source, Edits())
            if is_edited and (self._product(*self.writers[source.buffer]) or self._source(source)):
                return source
        return None

    def _follow(self, ref: BufferView) -> tuple[BufferView, Edits]:
        """Through each call that edits it, to the last one's result."""
        edits = Edits()
        while True:
            for place in self.readers[ref.buffer]:
                call = self.calls[place]
                source = next(each for each in call.inputs if each.buffer == ref.buffer)
                is_whole = self._is_whole(source) and self._is_whole(call.outputs[0])
                if is_whole and (more := _edited(call, source, edits)):
                    self.places.add(place)
                    ref, edits = call.outputs[0], more
                    break
            else:
                return ref, edits


def _edited(call: Call, source: BufferView, edits: Edits) -> Edits | None:
    """The edits with this call's, if it is a cast, a scaling, a mask or a dropout of the source."""
    shape = source.layout.shape
    if isinstance(call.primitive, Dropout):
        is_alike = shape[-1] % WORDS_PER_BLOCK == 0 and not edits.dropout  # the masks agree then
        return edits._replace(dropout=(call.inputs[1], call.scalars)) if is_alike else None
    if not isinstance(call.primitive, Pointwise) or len(call.outputs) > 1 or call.primitive.guarded:
        return None
    values: list[Edits | BufferView | float] = []
    for step in call.primitive.program.steps:
        value: Edits | BufferView | float | None = None
        if isinstance(step, Load):
            ref = call.inputs[step.index]
            value = edits if ref == source else ref if ref.buffer != source.buffer else None
        elif isinstance(step, Argument | Constant):
            value = float(call.scalars[step.index] if isinstance(step, Argument) else step.value)
        elif isinstance(step, Apply):
            value = _applied(step, [values[number] for number in step.operands], shape)
        if value is None:
            return None
        values.append(value)
    result = values[call.primitive.program.results[0]]
    return result if isinstance(result, Edits) else None


def _applied(step: Apply, operands: list[Edits | BufferView | float], shape: Shape) -> Edits | None:
    match operands:
        case [Edits() as x, float(number)] | [float(number), Edits() as x] if step.function is mul:
            return _scaled(x, number)
        case [Edits() as x, float(number)] if step.function is div and number:
            return _scaled(x, 1 / number)
        case [Edits() as x, BufferView() as ref] | [BufferView() as ref, Edits() as x] if (
            step.function is add
        ):
            return x._replace(masks=(*x.masks, Mask(ref, shape))) if ref.dtype._is_float else None
        case [BufferView() as ref, Edits() as x, float(fill)] | [
            BufferView() as ref,
            float(fill),
            Edits() as x,
        ]:
            mask = Mask(ref, shape, operands[1] is x, fill)
            return x._replace(masks=(*x.masks, mask)) if step.function is pick else None
    return None


def _scaled(edits: Edits, factor: float) -> Edits | None:
    if not 0 < factor < math.inf or any(mask.ref.dtype is not bool_ for mask in edits.masks):
        return None
    masks = tuple(mask._replace(fill=mask.fill * factor) for mask in edits.masks)
    return edits._replace(scale=edits.scale * factor, masks=masks)
