"""Many tensors laid end to end in a few flat ones, so that a few collectives carry them all."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import TypeVar

from gputensor.core.layout import row_major
from gputensor.core.record import Record, alias
from gputensor.core.rounding import rounded_up
from gputensor.ops import functions
from gputensor.ops.tensor_lists import store_each

T = TypeVar("T")

# Enough that a collective's latency does not count, and little beside a large model's memory.
BUCKET_ELEMENTS = 2**25
# Each tensor starts at a multiple of this many elements, which keeps the kernels' loads wide.
ALIGNMENT = 16


def in_buckets(
    items: Iterable[T], kind: Callable[[T], Hashable], size: Callable[[T], int], scale: int = 1
) -> list[list[T]]:
    """Runs of one kind, of at most `scale` buckets' elements unless one item has more."""
    buckets: list[list[T]] = []
    filling: dict[Hashable, tuple[list[T], int]] = {}
    for item in items:
        bucket, used = filling.get(kind(item), ([], 0))
        if not bucket or used + size(item) > scale * BUCKET_ELEMENTS:
            buckets.append(bucket := [])
            used = 0
        bucket.append(item)
        filling[kind(item)] = bucket, used + size(item)
    return buckets


def room_for(*tensors: Record) -> int:
    return sum(rounded_up(prod(tensor.shape), ALIGNMENT) for tensor in tensors)


def slots_in(flat: Record, tensors: Sequence[Record], start: int = 0) -> list[Record]:
    """A view of `flat` for each of the tensors. Nothing is read from the gaps between them."""
    slots = []
    for tensor in tensors:
        slots.append(alias(flat, row_major(tensor.shape)._replace(offset=start)))
        start += room_for(tensor)
    return slots


def copy_each(sources: Sequence[Record], targets: Sequence[Record]) -> None:
    """The sources have one dtype."""
    if sources:
        rows = list(zip(sources, targets, strict=True))
        store_each(functions.copy, rows, working=sources[0].dtype, written=1)
