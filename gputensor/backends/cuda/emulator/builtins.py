"""The emulator's own reductions, scans, compiler hints and libdevice functions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.emulator import arithmetic
from gputensor.backends.cuda.emulator.builder import SEMANTIC
from gputensor.backends.cuda.emulator.values import Array, Violation, plain, tensor_of
from gputensor.core import host_math

# Reductions and scans. The combine function runs on whole blocks, once per level of a tree.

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


# Checks the promises that a kernel makes to the compiler.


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


# NumPy stand-ins for the functions of NVIDIA's libdevice.

_AS_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot pow sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh"
)
_EXACT_IN_NUMPY = "abs rint floor ceil trunc fmod copysign nextafter isnan isinf"


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ROUNDED: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "tan")},
    "fast_dividef": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10.0**x,
    "erfc": host_math.erfc,
    "erfinv": host_math.erfinv,
    "lgamma": host_math.lgamma,
    "normcdfinv": host_math.ndtri,
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: arithmetic.in_f64(function) for name, function in _ROUNDED.items()},
    **{name: getattr(np, name) for name in _EXACT_IN_NUMPY.split()},
    "erf": arithmetic.erf,
    "fma": arithmetic.fused_multiply_add,
    "nearbyint": np.rint,
    "llrint": lambda x: arithmetic.convert(np.rint(x), np.dtype(np.int64)),
    "round": _round_half_away,
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "rcp_rn": np.reciprocal,
}


def stand_in(name: str) -> Callable[..., tl.tensor]:
    def call(*arguments: Any) -> tl.tensor:
        if name not in _FUNCTIONS:
            raise Violation(f"libdevice.{name} is not emulated, so this kernel runs only on a GPU")
        tensors = [SEMANTIC.to_tensor(argument) for argument in arguments]
        types = [tensor.dtype.name for tensor in tensors]
        int_power = name == "pow" and types in (["fp32", "int32"], ["fp64", "int32"])
        if set(types) not in ({"fp32"}, {"fp64"}) and not int_power:
            raise Violation(f"libdevice.{name} takes all fp32 or all fp64, not {', '.join(types)}")
        result = _FUNCTIONS[name](*(tensor.handle.data for tensor in tensors))
        return tensor_of(result, result.shape if any(tensor._dims for tensor in tensors) else ())

    return call
