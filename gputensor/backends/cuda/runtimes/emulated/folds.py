"""Reductions and scans. The combine function runs on whole blocks, once per level of a tree."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.runtimes.emulated.builder import SEMANTIC
from gputensor.backends.cuda.runtimes.emulated.values import Array, plain, tensor_of

# Triton's own combine functions, for floats and for ints.
_UFUNCS: dict[Any, tuple[np.ufunc, np.ufunc]] = {
    tl.standard._sum_combine.fn: (np.add, np.add),
    tl.standard._elementwise_max.fn: (np.fmax, np.maximum),
    tl.standard._elementwise_min.fn: (np.fmin, np.minimum),
    tl.standard._xor_combine.fn: (np.bitwise_xor, np.bitwise_xor),
}


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, combine_fn, shape = plain(axis), plain(combine_fn), input[0]._dims
    dims = range(len(shape)) if axis is None else [range(len(shape))[axis]]
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    result_shape = tuple(size for dim, size in enumerate(kept) if keep_dims or dim not in dims)
    parts = [x.handle.data.ravel() if axis is None else x.handle.data for x in input]
    # With the axis last and contiguous, NumPy sums pairwise, as accurately as a tree.
    parts = [np.ascontiguousarray(_move_last(part, axis or 0)) for part in parts]
    if ufunc := _ufunc(combine_fn, parts[0]):
        parts = [ufunc.reduce(parts[0], axis=-1, dtype=parts[0].dtype, keepdims=True)]
    while half := parts[0].shape[-1] // 2:
        parts = _combine(combine_fn, [p[..., :half] for p in parts], [p[..., half:] for p in parts])
    return tuple(tensor_of(part.reshape(result_shape or 1), result_shape) for part in parts)


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    if isinstance(input, tl.tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    axis, combine_fn, order = plain(axis), plain(combine_fn), -1 if reverse else 1
    parts = [x.handle.data.swapaxes(axis, -1)[..., ::order].copy() for x in input]
    done = 1
    while done < parts[0].shape[-1]:
        # Runs of length `done` are scanned. Fold each even run's total into the run after it.
        pairs = [part.reshape(-1, 2, done) for part in parts]
        totals = [pair[:, 0, -1:].repeat(done, axis=1) for pair in pairs]
        results = _combine(combine_fn, totals, [pair[:, 1].copy() for pair in pairs])
        for pair, result in zip(pairs, results):
            pair[:, 1] = result
        done *= 2
    return tuple(tensor_of(p[..., ::order].swapaxes(axis, -1), input[0]._dims) for p in parts)


def _move_last(x: Array, axis: int) -> Array:
    return x if axis in (-1, x.ndim - 1) else np.moveaxis(x, axis, -1)


def _ufunc(combine_fn: Any, x: Array) -> np.ufunc | None:
    if combine_fn.fn not in _UFUNCS:
        return None
    for_floats, for_ints = _UFUNCS[combine_fn.fn]
    if x.dtype.kind in "iu":
        return None if for_ints is np.add and x.itemsize == 4 else for_ints  # to check overflow
    return for_floats if x.itemsize >= 4 else None  # NumPy would hide the rounding of halves


def _combine(combine_fn: Any, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    results = combine_fn(*(tensor_of(part, part.shape) for part in (*left, *right)))
    results = results if isinstance(results, tuple) else (results,)
    return [np.broadcast_to(SEMANTIC.to_tensor(x).handle.data, left[0].shape) for x in results]
