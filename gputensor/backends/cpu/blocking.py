"""Cutting large work into blocks, for the cache and the threads, by its shape alone."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import TypeAlias, TypeVar

from gputensor.backends.cpu.arrays import BLOCK
from gputensor.backends.cpu.threads import in_parallel
from gputensor.core.backend import Array
from gputensor.core.layout import Shape
from gputensor.core.rounding import ceil_div

Index: TypeAlias = tuple[int | slice, ...]
Result = TypeVar("Result")

# Elements that a thread takes at once. With fewer, threads spend their time passing the GIL.
SHARE = 4 * BLOCK
# The same for work of a single quick pass, which has no use for the cache.
SINGLE_PASS_SHARE = 4 * SHARE


def cut(size: int, most: int) -> list[slice]:
    """The fewest slices of up to `most`, of about one length."""
    length = ceil_div(size, ceil_div(size, most)) if size else 1
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def blocks(shape: Shape, most: int = BLOCK) -> Iterator[Index]:
    dim, inner = len(shape) - 1, 1
    while dim and inner * shape[dim] <= most:
        inner *= shape[dim]
        dim -= 1
    return product(*map(range, shape[:dim]), cut(shape[dim], most // inner))


def by_rows(work: Callable[..., Result], *arrays: Array) -> list[Result]:
    """Call `work` with the same whole rows of each array. Rows lie along the first's last dim."""
    *leading, columns = arrays[0].shape
    if arrays[0].size <= SHARE or not leading:
        return [work(*arrays)]
    indexes = blocks(tuple(leading), max(SHARE // columns, 1))
    return in_parallel(lambda index: work(*[array[index] for array in arrays]), indexes)


def in_memory_order(array: Array) -> list[int]:
    """The dims, from the outermost in memory to the innermost."""
    return sorted(range(array.ndim), key=lambda dim: -array.strides[dim])
