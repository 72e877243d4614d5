"""The one path by which existing tensors change, and how the graph follows such a change."""

from collections.abc import Sequence
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.errors import AutogradError, MetaTensorError, ShapeError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import SliceGrad, is_stale, record_vjp, tracked
from gputensor.core.layout import Layout, Shape, is_contiguous, overlaps_itself, row_major, span
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.bind import bind
from gputensor.ops.checks import R, as_operand, check_broadcasts_to, check_same_device
from gputensor.ops.indexing.views import select
from gputensor.ops.op import InPlace
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import Pointwise, apply, contiguous, copy, filled, separate
from gputensor.ops.pointwise.expression import FIRST_ARGUMENT, RESULT, Formula, lower
from gputensor.ops.precision import fitted


def check_writable(op: str, target: TensorImpl) -> None:
    if overlaps_itself(target._layout):
        raise ShapeError(
            f"{op}: cannot write to a broadcast view or to overlapping windows (shape "
            f"{target.shape}, strides {target._layout.strides}), whose elements share memory; "
            "write to a copy()"
        )


def begin_write(
    op: str, targets: Sequence[TensorImpl], sources: Sequence[TensorImpl], elementwise: bool = False
) -> list[TensorImpl]:
    """Check a write and count it. Gives the sources, with copies of those it would disturb.

    An `elementwise` write may read the very elements that it writes.
    """
    safe = list(sources)
    for target in targets:
        storage, layout = target._storage, target._layout
        if overlaps_itself(layout):
            check_writable(op, target)
        for index, source in enumerate(safe):
            if source._storage is not storage:
                check_same_device(op, target, source)
                if source._storage._array is None and storage._array is not None:
                    raise MetaTensorError(f"{op}: a meta tensor has no values to write")
            elif _is_disturbed(source._layout, layout, elementwise):
                safe[index] = copy(alias(source))
    for target in targets:
        target._storage._version += 1
    return safe


def _is_disturbed(source: Layout, target: Layout, elementwise: bool) -> bool:
    if elementwise and (source is target or layouts.broadcast(source, target.shape) == target):
        return False
    return layouts.may_overlap(source, target)


class Store(InPlace):
    """The first `count` inputs take the formula of the others, unseen by the graph."""

    name: str
    formula: Formula
    count: int
    working: AnyDType
    guarded: bool

    def targets(self, *inputs: Any) -> Sequence[TensorImpl]:
        return inputs[: self.count]

    def write(self, *inputs: Any) -> None:
        targets = inputs[: self.count]
        tensors, scalars, signature = separate(inputs[self.count :])
        for tensor in tensors:
            check_broadcasts_to(self.name, tensor._layout.shape, targets[0]._layout.shape)
        dtypes = tuple([target._dtype for target in targets])
        lowered = lower(self.formula, signature, self.working, dtypes, self.guarded)
        sources = begin_write(self.name, targets, tensors, True)
        dispatch(lowered.primitive, sources, targets, scalars)


def store(
    op: str,
    formula: Formula,
    targets: Sequence[TensorImpl],
    *arguments: TensorImpl | Scalar,
    working: AnyDType | None = None,
    guarded: bool = False,
) -> None:
    """Write a formula's results into tensors of one shape, unseen by the graph."""
    write = Store(op, formula, len(targets), working or targets[0]._dtype, guarded)
    bind(write, *targets, *arguments)


def write_is_recorded(op: str, x: TensorImpl, sources: Sequence[Any]) -> bool:
    """Whether the graph must follow a write of `sources` into x. Raises if it cannot."""
    if not mode.enabled or not x._dtype._is_float:
        return False
    base = x if x._base is None else x._base
    if base._requires_grad and base._node is None:
        raise AutogradError(
            f"{op}: cannot write to a leaf that requires grad, or to a view of one; "
            "do it inside `with gt.no_grad():`, or write to a copy()"
        )
    if base._requires_grad and not x._requires_grad and not is_stale(x):
        raise AutogradError(
            f"{op}: this view was made under no_grad, so a write to it cannot be recorded; "
            "take the view again, or write under no_grad too"
        )
    recorded = base._requires_grad
    for source in sources:
        if isinstance(source, TensorImpl) and (source._requires_grad or source._base is not None):
            recorded = tracked(source) or recorded
    if recorded and overlaps_itself(base._layout):
        raise AutogradError(f"{op}: cannot record a write to a broadcast tensor; use a copy()")
    return recorded


class Update(InPlace):
    """x = formula(x, *others)."""

    name: str
    formula: Formula

    def functional(self, *inputs: Any) -> Pointwise:
        return Pointwise(self.formula, inputs[0]._dtype, inputs[0]._dtype)

    def write(self, *inputs: Any) -> Any:
        op, x, pure = self.name, inputs[0], self.functional(*inputs)
        recorded = write_is_recorded(op, x, inputs)
        tensors, scalars, _ = separate(inputs)
        for tensor in tensors:
            check_broadcasts_to(op, tensor._layout.shape, x._layout.shape)
        plan, preserved = pure.plan(inputs), list(inputs)
        if recorded:
            for index in plan.kept:  # the gradient needs old values, which the write will replace
                value = None if index == RESULT else inputs[index - FIRST_ARGUMENT]
                if isinstance(value, TensorImpl) and value._storage is x._storage:
                    preserved[index - FIRST_ARGUMENT] = copy(value)
            # A view's write is recorded on its base, and a kept result must outlast x's next write.
            if x._base is not None or RESULT in plan.kept:
                return assign(op, x, apply(self.formula, *preserved, working=x._dtype))
        dispatch(plan.primitive, begin_write(op, (x,), tensors, True), (x,), scalars)
        if recorded:
            record_vjp(op, x, inputs, pure.vjp, *pure.save(x, *preserved))
            x._recorded_writes += 1
        return x


class Assign(InPlace):
    """x = value, or only within `region`: a layout of x's elements."""

    name: str
    region: Layout | None

    def write(self, x: TensorImpl, value: Any) -> TensorImpl:
        recorded = write_is_recorded(self.name, x, (value,))
        region = self.region or x._layout
        if recorded and isinstance(value, TensorImpl) and value._storage is x._storage:
            value = copy(value)  # as a view of the base it is about to go out of date
        store(self.name, functions.copy, (alias(x, region),), value)
        if recorded:
            record_write(self.name, x, region, value)
        return x


def assign(op: str, x: R, value: Any, region: Layout | None = None) -> R:
    """`Assign` of a checked tensor or scalar."""
    out: R = bind(Assign(op, region), x, value)
    return out


def copy_into(x: R, source: Any) -> R:
    source = as_operand("copy_", x, fitted(source, x))
    if x.is_meta and not (isinstance(source, TensorImpl) and source.is_meta):
        write_is_recorded("copy_", x, (source,))  # a refused copy must leave x meta
        check_writable("copy_", x)
        if isinstance(source, TensorImpl):
            check_same_device("copy_", x, source)
            check_broadcasts_to("copy_", source.shape, x.shape)
        x._storage._allocate()
        whole = row_major((x._storage.nbytes // x.dtype.size_in_bytes,))
        if not is_contiguous(x._layout) or span(x._layout) != span(whole):
            store("copy_", functions.copy, (alias(x, whole),), 0)
    return assign("copy_", x, source)


def record_write(op: str, x: TensorImpl, region: Layout, value: TensorImpl | Scalar) -> None:
    """Make the base's node: its old value, with the region replaced."""
    base = x if x._base is None else x._base
    whole, written, seen = (
        layout._replace(offset=layout.offset - base._layout.offset)
        for layout in (base._layout, region, x._layout)
    )
    sources = (value,) if isinstance(value, TensorImpl) else ()

    def vjp(grad: TensorImpl, needed: Sequence[bool]) -> list[TensorImpl | None]:
        memory = grad if is_contiguous(whole) else embed_in_zeros(grad, whole, (span(whole),))
        old = region_of(assign("overwrite", copy(memory), 0, written), whole) if needed[0] else None
        return [old, *(region_of(memory, written) for _ in needed[1:])]

    def view_vjp(grad: TensorImpl, needed: Sequence[bool]) -> tuple[TensorImpl | SliceGrad]:
        if is_contiguous(whole):
            return (SliceGrad(grad, seen),)
        return (region_of(embed_in_zeros(grad, seen, (span(whole),)), whole),)

    if written == whole and sources and sources[0]._requires_grad:
        # The old value stays an input, so that its leaves get a gradient of zero, not none.
        record_vjp(op, base, (base, *sources), _replaced_vjp)
    else:
        record_vjp(op, base, (base, *sources), vjp)
    base._recorded_writes += 1
    if x is not base and not overlaps_itself(seen):
        record_vjp(op, x, (base,), view_vjp)
        x._recorded_writes = base._recorded_writes


def _replaced_vjp(grad: TensorImpl, needed: Sequence[bool]) -> tuple[SliceGrad, TensorImpl]:
    nothing = Layout((0,), (1,), 0)
    return SliceGrad(alias(grad, nothing), nothing), grad


def region_of(x: R, region: Layout) -> R:
    """The elements at `region`, a layout within x's row-major order."""
    return select(
        "region", contiguous(x), lambda at: region._replace(offset=at.offset + region.offset)
    )


def embed_in_zeros(values: R, region: Layout, shape: Shape) -> R:
    """Zeros of this shape, with `values` at `region`."""
    return assign("spread", filled(values, 0, shape), values, region)
