"""The one path by which existing tensors change, and how the graph follows such a change."""

from collections.abc import Sequence
from typing import Any

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.errors import AutogradError, MetaTensorError, ShapeError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import Patch, attach, is_stale, tracked
from gputensor.core.layout import (
    Layout,
    Shape,
    broadcast,
    is_contiguous,
    may_overlap,
    overlaps_itself,
    row_major,
    span,
)
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.checks import R, as_operand, check_broadcasts_to, check_same_device
from gputensor.ops.elementwise import (
    FIRST_ARGUMENT,
    RESULT,
    apply_to,
    contiguous,
    copy,
    filled,
    prepare,
    record,
    separate,
)
from gputensor.ops.expression import Formula
from gputensor.ops.lowering import lower
from gputensor.ops.views import carve


def check_writable(op: str, target: Record) -> None:
    if overlaps_itself(target._layout):
        raise ShapeError(
            f"{op}: cannot write to a broadcast view (shape {target.shape}, strides "
            f"{target._layout.strides}), whose elements share memory; write to a copy()"
        )


def begin_write(
    op: str, targets: Sequence[Record], sources: Sequence[Record], elementwise: bool = False
) -> list[Record]:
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
    if elementwise and (source is target or broadcast(source, target.shape) == target):
        return False
    return may_overlap(source, target)


def store(
    op: str,
    formula: Formula,
    targets: Sequence[Record],
    *arguments: Record | Scalar,
    working: AnyDType | None = None,
    guarded: bool = False,
) -> None:
    """Write a formula's results into tensors of one shape, unseen by the graph."""
    tensors, scalars, signature = separate(arguments)
    for tensor in tensors:
        check_broadcasts_to(op, tensor._layout.shape, targets[0]._layout.shape)
    dtypes = tuple([target._dtype for target in targets])
    lowered = lower(formula, signature, working or dtypes[0], dtypes, guarded)
    dispatch(lowered.primitive, begin_write(op, targets, tensors, True), targets, scalars)


def write_is_recorded(op: str, x: Record, sources: Sequence[Any]) -> bool:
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
        if isinstance(source, Record) and (source._requires_grad or source._base is not None):
            recorded = tracked(source) or recorded
    if recorded and overlaps_itself(base._layout):
        raise AutogradError(f"{op}: cannot record a write to a broadcast tensor; use a copy()")
    return recorded


def update(op: str, formula: Formula, x: R, *others: Record | Scalar) -> R:
    """In place, x = formula(x, *others)."""
    return update_with(op, formula, x, (x, *others))


def update_with(op: str, formula: Formula, x: R, arguments: Sequence[Any]) -> R:
    """In place, x = formula(*arguments), of which x is the first."""
    recorded = write_is_recorded(op, x, arguments)
    shape = x._layout.shape
    for argument in arguments:
        if isinstance(argument, Record) and argument._layout.shape != shape:
            check_broadcasts_to(op, argument._layout.shape, shape)
    recipe, tensors, scalars = prepare(formula, arguments, x._dtype, x._dtype)
    if not recorded:
        dispatch(recipe.primitive, begin_write(op, (x,), tensors, True), (x,), scalars)
        return x
    preserved = list(arguments)
    for index in recipe.kept:  # the gradient needs old values, which the write is about to replace
        value = None if index == RESULT else arguments[index - FIRST_ARGUMENT]
        if isinstance(value, Record) and value._storage is x._storage:
            preserved[index - FIRST_ARGUMENT] = copy(value)
    # A view's write is recorded on its base, and a kept result must outlast x's next write.
    if x._base is not None or RESULT in recipe.kept:
        return assign(op, x, apply_to(formula, preserved, x._dtype))
    dispatch(recipe.primitive, begin_write(op, (x,), tensors, True), (x,), scalars)
    record(op, recipe, x, preserved, tensors)
    x._recorded_writes += 1
    return x


def assign(op: str, x: R, value: Any, region: Layout | None = None) -> R:
    """Write a checked tensor or scalar over x, or over `region`: a layout of its elements."""
    recorded = write_is_recorded(op, x, (value,))
    region = region or x._layout
    if recorded and isinstance(value, Record) and value._storage is x._storage:
        value = copy(value)  # as a view of the base it is about to go out of date
    store(op, functions.copy, (alias(x, region),), value)
    if recorded:
        record_write(op, x, region, value)
    return x


def copy_into(x: R, source: Any) -> R:
    source = as_operand("copy_", x, source)
    if x.is_meta and not (isinstance(source, Record) and source.is_meta):
        write_is_recorded("copy_", x, (source,))  # a refused copy must leave x meta
        check_writable("copy_", x)
        if isinstance(source, Record):
            check_same_device("copy_", x, source)
            check_broadcasts_to("copy_", source.shape, x.shape)
        x._storage._allocate()
        whole = row_major((x._storage.nbytes // x.dtype.size_in_bytes,))
        if not is_contiguous(x._layout) or span(x._layout) != span(whole):
            store("copy_", functions.copy, (alias(x, whole),), 0)
    return assign("copy_", x, source)


def record_write(op: str, x: Record, region: Layout, value: Record | Scalar) -> None:
    """Make the base's node: its old value, with the region replaced."""
    base = x if x._base is None else x._base
    whole, written, seen = (
        layout._replace(offset=layout.offset - base._layout.offset)
        for layout in (base._layout, region, x._layout)
    )
    sources = (value,) if isinstance(value, Record) else ()

    def rule(grad: Record, needed: Sequence[bool]) -> list[Record | None]:
        memory = grad if is_contiguous(whole) else spread(grad, whole, (span(whole),))
        old = region_of(overwritten(memory, written, 0), whole) if needed[0] else None
        return [old, *(region_of(memory, written) for _ in needed[1:])]

    def view_rule(grad: Record, needed: Sequence[bool]) -> tuple[Record | Patch]:
        if is_contiguous(whole):
            return (Patch(grad, seen),)
        return (region_of(spread(grad, seen, (span(whole),)), whole),)

    if written == whole and sources and sources[0]._requires_grad:
        # The old value stays an input, so that its leaves get a gradient of zero, not none.
        attach(op, base, (base, *sources), _replaced_rule)
    else:
        attach(op, base, (base, *sources), rule)
    base._recorded_writes += 1
    if x is not base and not overlaps_itself(seen):
        attach(op, x, (base,), view_rule)
        x._recorded_writes = base._recorded_writes


def _replaced_rule(grad: Record, needed: Sequence[bool]) -> tuple[Patch, Record]:
    nothing = Layout((0,), (1,), 0)
    return Patch(alias(grad, nothing), nothing), grad


def region_of(x: R, region: Layout) -> R:
    """The elements at `region`, a layout within x's row-major order."""
    return carve(
        "region",
        contiguous(x),
        lambda layout: region._replace(offset=layout.offset + region.offset),
    )


def overwritten(x: R, region: Layout, value: Record | Scalar) -> R:
    """A copy of x with `value` at `region`, a layout within its row-major order."""
    return assign("overwrite", copy(x), value, region)


def spread(values: R, region: Layout, shape: Shape) -> R:
    """Zeros of this shape, with `values` at `region`."""
    return assign("spread", filled(values, 0, shape), values, region)
