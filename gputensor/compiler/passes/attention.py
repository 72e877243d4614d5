"""Puts the fused kernels in the place of attention that is written out.

Only the products that give its results are replaced. The calls that made the scores are then
unused, and go with other dead work.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from gputensor.compiler.passes.attention_patterns import Match, matches, transposed
from gputensor.compiler.passes.chains import unrepeated
from gputensor.compiler.passes.simplify import without_dead_work
from gputensor.compiler.tracer import Recorder
from gputensor.core import layout as layouts
from gputensor.core.backend import BufferView, Call
from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import bool_, f16
from gputensor.core.grad_mode import uncast
from gputensor.core.layout import Shape
from gputensor.core.primitives import Attention, AttentionBackward, AttentionForm, Matmul, Pointwise
from gputensor.core.program import Check
from gputensor.core.tensor import Storage, TensorImpl, alias, empty, new_tensor
from gputensor.core.tracing import traced_by
from gputensor.ops import reductions
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise.elementwise import apply, copy
from gputensor.ops.pointwise.expression import Expr, add, and_, ne, not_, pick

_WIDEST_HEAD = 256
_HUGE_SCORES = 2**30  # bytes, from which not storing them is worth a slower kernel
_LARGEST_EVALUATED_MASK = 2**24  # elements
# A score that is filled with no more than this gets no weight beside any score that is not.
_HIDING, _HIDING_F16 = -1e9, -6e4


class _Unsuited(Exception):
    pass


@uncast
def replacements(
    recorder: Recorder, given: Collection[int], made: Collection[int], forward_length: int
) -> dict[int, list[Call]]:
    """What is to stand at some places of the trace. `made` buffers are returned or stored.

    The calls from `forward_length` on run later, when the caller asks for gradients.
    """
    calls, replaced = recorder.calls, dict[int, list[Call]]()
    outside = {*recorder.older, *given}
    visible = outside.union(made)
    # The caller may write to these before the backward pass, which did not need them.
    writable = visible.difference(r.buffer for call in calls[forward_length:] for r in call.inputs)
    for match in matches(calls):
        backend = recorder.devices[match.mixing.out.buffer]._backend
        inner = {calls[place].outputs[0].buffer for place in match.places}
        kept = (each.out.buffer for each in (match.mixing, *(match.gradients or ())[1:]) if each)
        if not inner.difference(kept).isdisjoint(visible) or not match.places.isdisjoint(replaced):
            continue
        unsafe = writable if max(match.places) >= forward_length else ()
        try:
            new = _Rewrite(recorder, match, outside, unsafe).by_place()
        except _Unsuited:
            continue
        before = sum(backend.estimate(calls[place]) for place in match.places)
        after = sum(backend.estimate(call) for each in new.values() for call in each)
        if after <= before or recorder.sizes[match.scores.out.buffer] >= _HUGE_SCORES:
            replaced |= new
    return replaced


class _Rewrite:
    """Records, with ordinary ops, the calls that give one match's results."""

    def __init__(
        self, recorder: Recorder, match: Match, outside: Collection[int], unsafe: Collection[int]
    ) -> None:
        self.outside = outside  # these buffers may hold anything by the next call
        self.unsafe = unsafe  # and these by the backward pass
        self.recorder, self.match, self.calls = recorder, match, recorder.calls
        edits, (scores, mixing) = match.edits, match[:2]
        *batch, _, _ = max((scores.out.layout.shape, *(m.shape for m in edits.masks)), key=len)
        self.batch = (1, 1, *batch)[-2:] if len(batch) <= 2 else (batch[0], math.prod(batch[1:]))
        self.q, self.k, self.v = map(self._heads, (scores.a, transposed(scores.b), mixing.b))
        self.shape = (*self.q.shape[:3], self.k.shape[2])
        self.offset: int | None = None
        self.seen: TensorImpl | None = None  # whether each query sees a key, if that is in doubt

        products = (recorder.calls[each.place].primitive for each in (scores, mixing))
        self.allow_tf32 = all(each == Matmul(allow_tf32=True) for each in products)
        fills = {mask.fill for mask in edits.masks}
        self.is_finite = fills not in (set(), {-math.inf})
        hiding = _HIDING_F16 if self.q.dtype is f16 else _HIDING
        if self.is_finite and not (len(fills) == 1 and fills.pop() <= hiding):
            raise _Unsuited
        if max(self.q.shape[3], self.v.shape[3]) > _WIDEST_HEAD:
            raise _Unsuited

    def by_place(self) -> dict[int, list[Call]]:
        new = {self.match.mixing.place: self._recorded(self._forward)}
        if gradients := self.match.gradients:
            places = sorted(each.place for each in gradients if each)
            new |= {place: [] for place in places}
            new[places[0]] = self._recorded(self._backward)
        return new

    def _forward(self) -> None:
        mask, dropout = self._mask(), self.match.edits.dropout
        if mask is not None:
            best = reductions.reduce("max", mask, -1, keepdim=True)
            self.seen = seen = best if mask.dtype is bool_ else apply(ne, best, -math.inf)
            if self.is_finite:
                # Equal fills weigh all keys alike, and so does a query of zeros that sees them all.
                self.q, mask = apply(pick, seen, self.q, 0), apply(_or_unseen, mask, seen)
            mask = alias(mask, layouts.broadcast(mask._layout, self.shape))
        rng_key = self.recorder.stand_in(dropout[0]) if dropout else None
        self.inputs = [x for x in (self.q, self.k, self.v, mask, rng_key) if x is not None]
        self.scalars = (
            self.match.edits.scale,
            self.offset or 0,
            *(dropout[1] if dropout else (0, 1)),
        )
        causal = self.offset is not None
        self.form = AttentionForm(mask is not None, False, bool(dropout), causal, self.allow_tf32)

        result = self._heads(self.match.mixing.out)
        gives_nan = self.seen is not None and not self.is_finite  # where the kernel gives 0
        self.out = empty(result.shape, result.dtype, result.device) if gives_nan else result
        self.statistics = empty((2, *self.shape[:3]), result.dtype._compute, result.device)
        dispatch(Attention(self.form), self.inputs, (self.out, self.statistics), self.scalars)
        if self.seen is not None and gives_nan:
            store("attention", pick, (result,), self.seen, self.out, math.nan)
        self.saved = [self._safe(x) for x in (*self.inputs, self.out)]

    def _safe(self, x: TensorImpl) -> TensorImpl:
        ref = self.recorder.ref(x)
        if ref.buffer not in self.unsafe:
            return x
        private = copy(self.recorder.stand_in(unrepeated(ref)))
        return alias(private, layouts.broadcast(private._layout, x.shape))

    def _backward(self) -> None:
        assert self.match.gradients
        first, *products = self.match.gradients
        grads = [
            self._heads(product.out) if product else empty(x.shape, x.dtype, x.device)
            for product, x in zip(products, self.inputs)
        ]
        inputs = *self.saved, self.statistics, self._heads(first.a)
        dispatch(AttentionBackward(self.form), inputs, grads, self.scalars)
        if self.seen is not None and self.is_finite:
            store("attention", pick, grads[:1], self.seen, grads[0], 0)

    def _mask(self) -> TensorImpl | None:
        """All the masks as one, but for one that is known to be causal."""
        kept, added = [], []
        masks, before = self.match.edits.masks, self.calls[: self.match.mixing.place]
        for mask in masks:
            layout = layouts.broadcast(mask.ref.layout, mask.shape)
            x = self._heads(mask.ref._replace(layout=layout))
            x = self.recorder.stand_in(ref := unrepeated(self.recorder.ref(x)))
            if len(masks) == 1:
                self.offset = _causal_offset(before, self.outside, ref, mask.keeps, self.shape)
                if self.offset is not None:
                    return None
            if x.dtype is not bool_:
                added.append(x)
            else:
                kept.append(x if mask.keeps else apply(not_, x))
        compute = self.q.dtype._compute
        total = reduce(lambda a, b: apply(add, a, b, working=compute), added) if added else None
        both = reduce(lambda a, b: apply(and_, a, b), kept) if kept else None
        if total is not None and total.dtype not in (self.q.dtype, compute):
            raise _Unsuited
        if total is not None and both is not None:
            raise _Unsuited  # a fill hides a NaN, and an added -inf does not
        return both if total is None else total

    def _heads(self, ref: BufferView) -> TensorImpl:
        layout = layouts.reshape(ref.layout, (*self.batch, *ref.layout.shape[-2:]))
        if layout is None:
            raise _Unsuited
        return self.recorder.stand_in(ref._replace(layout=layout))

    def _recorded(self, work: Callable[[], None]) -> list[Call]:
        self.recorder.calls = []
        try:
            work()
            return self.recorder.calls
        finally:
            self.recorder.calls = self.calls


def _or_unseen(mask: Expr, seen: Expr) -> Expr:
    return mask | ~seen


def _causal_offset(
    calls: Sequence[Call], older: Collection[int], mask: BufferView, keeps: bool, shape: Shape
) -> int | None:
    """If the mask is made from constants alone, and shows query i the keys up to i + offset."""
    if mask.layout.shape != (1, 1, *shape[2:]) or math.prod(shape[2:]) > _LARGEST_EVALUATED_MASK:
        return None
    numbers: dict[int, int] = {}  # so that each layer's copy of one mask is evaluated only once

    def renumbered(refs: Sequence[BufferView]) -> tuple[BufferView, ...]:
        return tuple(r._replace(buffer=numbers.setdefault(r.buffer, len(numbers))) for r in refs)

    making = []
    for primitive, inputs, outputs, scalars in without_dead_work(calls, {mask.buffer}, False):
        if not isinstance(primitive, Pointwise) or any(ref.buffer not in numbers for ref in inputs):
            return None
        is_fresh = all(ref.buffer not in older for ref in outputs)
        if not is_fresh or any(isinstance(step, Check) for step in primitive.program.steps):
            return None
        making.append(Call(primitive, renumbered(inputs), renumbered(outputs), scalars))
    return _evaluated(tuple(making), renumbered([mask])[0], keeps) if making else None


@lru_cache(maxsize=64)
def _evaluated(calls: tuple[Call, ...], mask: BufferView, keeps: bool) -> int | None:
    cpu, sizes = Device("cpu"), dict[int, int]()
    for buffer, dtype, layout in (mask, *(r for call in calls for r in call.inputs + call.outputs)):
        nbytes = (layout.offset + layouts.span(layout)) * dtype.size_in_bytes
        sizes[buffer] = max(sizes.get(buffer, 0), nbytes)
    with traced_by(None):
        storages = {buffer: Storage(cpu, nbytes) for buffer, nbytes in sizes.items()}

        def tensor(ref: BufferView) -> Any:
            return new_tensor(storages[ref.buffer], ref.layout, ref.dtype)

        for primitive, inputs, outputs, scalars in calls:
            dispatch(primitive, list(map(tensor, inputs)), list(map(tensor, outputs)), scalars)
        values = to_numpy("attention", tensor(mask))[0, 0]
    shown, hidden = (keeps, not keeps) if mask.dtype is bool_ else (0, -math.inf)
    offset = int((values[0] == shown).sum()) - 1
    expected = np.where(np.tri(len(values), values.shape[1], offset, bool), shown, hidden)
    return offset if offset >= 0 and (values == expected).all() else None
