"""Finishes sums that another kernel has left in parts. EPILOGUE and `out` are as in `matmul`."""

import triton
import triton.language as tl


@triton.jit
def finish_splits(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    second: tl.tuple,
    splits: tl.tensor,
    EPILOGUE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Add up `parts` (splits, count). `second` is None, or another (parts, out, count).

    Those are no more, so the first programs take them on, which spares a launch.
    """
    start = tl.program_id(0).to(INDEX) * BLOCK
    position = start + tl.arange(0, BLOCK)
    total = _sum_of_splits(parts, position, count, splits, SPLITS)
    store_sums(out, position, position < count, total, width, EPILOGUE)
    if second is not None:
        if start < second[2]:
            sums = _sum_of_splits(second[0], position, second[2], splits, SPLITS)
            tl.store(second[1] + position, sums, position < second[2])


@triton.jit
def _sum_of_splits(
    parts: tl.tensor, position: tl.tensor, count: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    terms = tl.zeros((SPLITS, position.shape[0]), parts.dtype.element_ty)
    for first in range(0, splits, SPLITS):
        split = (first + tl.arange(0, SPLITS)[:, None]).to(position.dtype)
        inside = (split < splits) & (position < count)[None, :]
        terms += tl.load(parts + split * count + position[None, :], inside, 0)
    return tl.sum(terms, 0)


@triton.jit
def store_sums(
    out: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """Store sums by their row-major `position` in the result, which is `width` wide."""
    if EPILOGUE is None:
        tl.store(out + position, total, inside)
    else:
        row, column = position // width, position % width
        EPILOGUE(out, (row, (width,), inside, column, (width,), inside), (total,), None)
