"""Counts the bytes that a launch moves, and the arithmetic of its matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Any

from gputensor.backends.cuda.launch import Access, CallScalar, Launch, Operand, Pointer, flattened
from gputensor.core.dtypes import Scalar
from gputensor.core.layout import span
from gputensor.core.rounding import rounded_up
from gputensor.triton_kernels import attention, attention_backward, gather, scatter

# For kernels that touch some rows of a table: that argument, and the one that holds those rows.
_TABLE_AND_ROWS = {
    gather.gather_rows: ("x", "out"),
    scatter.put_rows: ("target", "source"),
    scatter.add_runs: ("target", "source"),
}

# For each score, how many products a kernel takes over the keys' width, and over the values'.
_ATTENTION_PRODUCTS = {
    attention.attention: (1, 1),
    attention_backward.attention_query_gradient: (2, 1),
    attention_backward.attention_key_gradients: (2, 2),
}


def bytes_moved(launch: Launch, addresses: Sequence[int]) -> int:
    """Each element that the launch reads counts once, and so does each that it writes.

    Rows that data picks are taken to be all different, so that count is an upper bound.
    """
    named = _by_name(launch)
    table, rows = map(named.get, _TABLE_AND_ROWS.get(launch.kernel, ("", "")))
    moved = {}
    for pointer in flattened((*launch.arguments, *launch.indirect)):
        if not isinstance(pointer, Pointer):
            continue
        operand, accesses = pointer.operand, pointer.access
        elements = _distinct_elements(operand)
        if launch.by_user and Access.WRITE in accesses:  # it may read them too, and seldom does
            accesses = Access.WRITE
        if pointer is table and rows:
            elements = min(elements, prod(rows.operand.shape))
            if launch.kernel is scatter.put_rows and not named["ACCUMULATE"].value:
                accesses = Access.WRITE
        start = addresses[operand.slot] + operand.byte_offset
        for access in accesses:
            moved[start, _steps(operand), access] = elements * operand.dtype.size_in_bytes
    return sum(moved.values())


def flops(launch: Launch, scalars: Sequence[Scalar]) -> int:
    """Two for each multiply-add of a matrix product, attention's included. Nothing else counts."""
    named = _by_name(launch)
    if launch.kernel in _ATTENTION_PRODUCTS:
        return _attention_flops(launch.kernel, named, scalars)
    return 2 * launch.multiply_adds


def _attention_flops(kernel: Any, named: dict[str, Any], scalars: Sequence[Scalar]) -> int:
    batches, heads, _, queries, keys = (size.value for size in named["sizes"])
    form, offset = named["FORM"].value, named["offset"]
    scores = queries * keys
    # An offset that is on the device may hide nothing. Otherwise whole tiles are skipped.
    if form.causal and isinstance(offset, CallScalar):
        scores = 0
        for first in range(0, queries, form.queries):
            end = min(first + form.queries, queries)
            seen = max((1 if form.packed else end) + int(scalars[offset.index]), 0)
            scores += (end - first) * min(rounded_up(seen, form.keys), keys)
    widths = (named[name][0].operand.shape[3] for name in ("q", "v"))
    per_score = sum(count * width for count, width in zip(_ATTENTION_PRODUCTS[kernel], widths))
    return int(2 * batches * heads * scores * per_score)


def _by_name(launch: Launch) -> dict[str, Any]:
    return dict(zip(launch.kernel.arg_names, launch.arguments))


def _steps(operand: Operand) -> tuple[tuple[int, int], ...]:
    """The stride and size of each dim that leads to other elements, whatever the dims' order."""
    dims = zip(operand.strides, operand.shape)
    return tuple(sorted((stride, size) for stride, size in dims if stride and size != 1))


def _distinct_elements(operand: Operand) -> int:
    return min(prod(size for _, size in _steps(operand)), span(operand.layout))
