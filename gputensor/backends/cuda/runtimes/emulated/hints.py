"""Checks the promises that a kernel makes to the compiler."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.runtimes.emulated.errors import Violation
from gputensor.backends.cuda.runtimes.emulated.values import Array, plain


def multiple_of(input: Any, values: Any) -> Any:
    """Each run of consecutive values starts at a multiple. For pointers it counts bytes."""
    for rows, step, multiple in _along_each_dim(input, values):
        starts = np.ones(rows.shape, bool)
        starts[..., 1:] = np.diff(rows) != step
        if (rows[starts] % multiple).any():
            raise _false_hint("multiple_of", input, values)
    return input


def max_contiguous(input: Any, values: Any) -> Any:
    for rows, step, length in _along_each_dim(input, values):
        if (_steps_in_groups(rows, length) != step).any():
            raise _false_hint("max_contiguous", input, values)
    return input


def max_constancy(input: Any, values: Any) -> Any:
    for rows, _, length in _along_each_dim(input, values):
        if _steps_in_groups(rows, length).any():
            raise _false_hint("max_constancy", input, values)
    return input


def _along_each_dim(x: Any, values: Any) -> Iterator[tuple[Array, int, int]]:
    """The data with each dim last in turn, the step between consecutive values, and the hint."""
    data, step = np.array([plain(x)]) if not isinstance(x, tl.tensor) else x.handle.data, 1
    if isinstance(x, tl.tensor) and x.dtype.is_ptr():
        step = x.handle.dtype.pointee.itemsize
    values = plain(values)
    per_dim = [values] if isinstance(values, int) else [plain(value) for value in values]
    if len(per_dim) != data.ndim:
        raise Violation(f"a hint needs one value for each of {data.ndim} dims, not {per_dim}")
    for dim, value in enumerate(per_dim):
        yield data.astype(np.int64).swapaxes(dim, -1), step, value


def _steps_in_groups(rows: Array, length: int) -> Array:
    return np.diff(rows.reshape(-1, min(length, rows.shape[-1])))


def _false_hint(hint: str, x: Any, values: Any) -> Violation:
    subject = "its argument"
    if isinstance(x, tl.tensor) and x.dtype.is_ptr():
        subject = "a pointer into " + " or ".join(region.name for region in x.handle.dtype.regions)
    return Violation(f"false hint: tl.{hint} of {values} does not hold for {subject}")
