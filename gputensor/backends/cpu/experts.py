"""Sorting by expert, and products over groups: one call of BLAS for each group that has rows."""

from collections.abc import Iterator

import numpy as np

from gputensor.backends.cpu.arrays import computes
from gputensor.backends.cpu.matmul import matmul
from gputensor.core import primitives as prims
from gputensor.core.dtypes import Array


@computes(prims.SortByExpert)
def sort_by_expert(primitive: prims.SortByExpert, ids: Array, order: Array, ends: Array) -> None:
    ids = ids.astype(np.int64, copy=False)
    if (bad := ids[(ids < 0) | (ids >= len(ends))]).size:
        raise prims.bad_expert(primitive.op, int(bad.max()), len(ends))
    order[...] = np.argsort(ids, stable=True)
    np.cumsum(np.bincount(ids, minlength=len(ends)), out=ends)


@computes(prims.RaggedMatmul)
def ragged_matmul(
    primitive: prims.RaggedMatmul, a: Array, b: Array, ends: Array, *others: Array
) -> None:
    order, out = others[0], others[-1]
    for group, rows in _filled_groups(primitive.op, ends, len(out)):
        taken = a[order[rows] // primitive.share] if primitive.routing == "gather" else a[rows]
        if primitive.routing == "scatter":
            product = np.empty_like(out[rows])
            matmul(primitive.matmul, taken, b[group], product)
            out[order[rows]] = product
        else:
            matmul(primitive.matmul, taken, b[group], out[rows])
    out[ends[-1] :] = 0


@computes(prims.RaggedInnerMatmul)
def ragged_inner_matmul(
    primitive: prims.RaggedInnerMatmul, a: Array, b: Array, ends: Array, out: Array
) -> None:
    is_empty = np.ones(len(ends), bool)
    for group, part in _filled_groups(primitive.op, ends, len(b)):
        matmul(primitive.matmul, a[:, part], b[part], out[group])
        is_empty[group] = False
    out[is_empty] = 0


def _filled_groups(op: str, ends: Array, size: int) -> Iterator[tuple[int, slice]]:
    ends = ends.astype(np.int64, copy=False)
    starts = np.concatenate([[0], ends[:-1]])
    if (bad := ends[(ends < np.maximum(starts, 0)) | (ends > size)]).size:
        raise prims.bad_end(op, int(bad.max()), size)
    for group in np.flatnonzero(ends > starts).tolist():
        yield group, slice(starts[group], ends[group])
