"""The standard's functions that make, rearrange, search and reduce tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gputensor.array_api.promotion import promoted
from gputensor.core import errors
from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import AnyDType
from gputensor.ops.checks import Dims, ShapeLike, as_ints
from gputensor.ops.indexing.joining import band
from gputensor.tensors import creation, function_forms, joining, math_functions, ranges
from gputensor.tensors.interop import importing

__all__ = [
    "all", "any", "arange", "argmax", "argmin", "argsort", "asarray", "broadcast_arrays",
    "broadcast_to", "concat", "cumulative_sum", "empty", "empty_like", "expand_dims", "eye", "flip",
    "from_dlpack", "full", "full_like", "linspace", "matmul", "matrix_transpose", "max", "mean",
    "meshgrid", "min", "moveaxis", "nonzero", "ones", "ones_like", "permute_dims", "prod", "repeat",
    "reshape", "roll", "searchsorted", "sort", "squeeze", "stack", "std", "sum", "take",
    "tensordot", "tile", "tril", "triu", "unique_all", "unique_counts", "unique_inverse",
    "unique_values", "unstack", "var", "vecdot", "zeros", "zeros_like",
]  # fmt: skip

DType = AnyDType | None
Where = DeviceLike | None

asarray, from_dlpack = importing.asarray, importing.from_dlpack
empty, ones, zeros = creation.empty, creation.ones, creation.zeros


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType = None,
    device: Where = None,
) -> Any:
    return ranges.arange(start, stop, step, dtype=dtype, device=device)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DType = None,
    device: Where = None,
    endpoint: bool = True,
) -> Any:
    return ranges.linspace(start, stop, num + (not endpoint), dtype=dtype, device=device)[:num]


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType = None,
    device: Where = None,
) -> Any:
    like = creation.empty(
        (n_rows, n_rows if n_cols is None else n_cols), dtype=dtype, device=device
    )
    return band((like.shape[0], like.shape[1]), k, k, like.dtype, like.device)


def full(shape: ShapeLike, fill_value: Any, *, dtype: DType = None, device: Where = None) -> Any:
    return creation.full(shape, fill_value, dtype=dtype, device=device)


def full_like(x: Any, /, fill_value: Any, *, dtype: DType = None, device: Where = None) -> Any:
    return creation.full(x.shape, fill_value, dtype=dtype or x.dtype, device=device or x.device)


def empty_like(x: Any, /, *, dtype: DType = None, device: Where = None) -> Any:
    return creation.empty(x.shape, dtype=dtype or x.dtype, device=device or x.device)


def ones_like(x: Any, /, *, dtype: DType = None, device: Where = None) -> Any:
    return creation.ones(x.shape, dtype=dtype or x.dtype, device=device or x.device)


def zeros_like(x: Any, /, *, dtype: DType = None, device: Where = None) -> Any:
    return creation.zeros(x.shape, dtype=dtype or x.dtype, device=device or x.device)


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Any]:
    return list(joining.meshgrid(*arrays, indexing=indexing))


def tril(x: Any, /, *, k: int = 0) -> Any:
    return x.tril(k)


def triu(x: Any, /, *, k: int = 0) -> Any:
    return x.triu(k)


def broadcast_arrays(*arrays: Any) -> list[Any]:
    shape = joining.broadcast_shapes(*(x.shape for x in arrays))
    return [x.broadcast_as(shape) for x in arrays]


def broadcast_to(x: Any, /, shape: ShapeLike) -> Any:
    return x.broadcast_as(shape)


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Any:
    return joining.cat([x.flatten() if axis is None else x for x in promoted(*arrays)], axis or 0)


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Any:
    return joining.stack(promoted(*arrays), axis)


def unstack(x: Any, /, *, axis: int = 0) -> Any:
    return x.unbind(axis)


def expand_dims(x: Any, /, axis: int = 0) -> Any:
    return x.unsqueeze(axis)


def squeeze(x: Any, /, axis: Dims) -> Any:
    for dim in as_ints("squeeze", "axis", axis):
        if x.size(dim) != 1:
            raise errors.ShapeError(f"squeeze: axis {dim} of shape {x.shape} does not have size 1")
    return x.squeeze(axis)


def flip(x: Any, /, *, axis: Dims = None) -> Any:
    return x.flip(range(x.ndim) if axis is None else axis)


def moveaxis(x: Any, source: Dims, destination: Dims, /) -> Any:
    return x.movedim(source, destination)


def permute_dims(x: Any, /, axes: Sequence[int]) -> Any:
    return x.permute(axes)


def matrix_transpose(x: Any, /) -> Any:
    return x.mT


def reshape(x: Any, /, shape: ShapeLike, *, copy: bool | None = None) -> Any:
    return x.view(shape) if copy is False else (x.copy() if copy else x).reshape(shape)


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Any:
    return (x.flatten() if axis is None else x).repeat_interleave(repeats, axis or 0)


def roll(x: Any, /, shift: Dims, *, axis: Dims = None) -> Any:
    shifts = (shift,) * len(axis) if isinstance(shift, int) and isinstance(axis, tuple) else shift
    return x.roll(shifts, axis)


def tile(x: Any, repetitions: Sequence[int], /) -> Any:
    return x.tile(repetitions)


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    if axis is None and x.ndim != 1:
        raise errors.ArgumentError(f"take: shape {x.shape} needs an axis")
    return x.index_select(indices, axis or 0)


def matmul(x1: Any, x2: Any, /) -> Any:
    return function_forms.matmul(*promoted(x1, x2))


def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Sequence[int]] = 2) -> Any:
    a, b = promoted(x1, x2)
    return math_functions.tensordot(a, b, axes)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = (x.movedim(axis, -1) for x in promoted(x1, x2))
    return (a.unsqueeze(-2) @ b.unsqueeze(-1))[..., 0, 0]


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    return x.argmax(axis, keepdims)


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
    return x.argmin(axis, keepdims)


def nonzero(x: Any, /) -> Any:
    return x.cast_bool().nonzero().unbind(1)


def searchsorted(x1: Any, x2: Any, /, *, side: Any = "left", sorter: Any = None) -> Any:
    return math_functions.searchsorted(*promoted(x1, x2), side=side, sorter=sorter)


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return x.argsort(axis, descending)  # which is always stable


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return x.sort(axis, descending).values


class UniqueAll(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCounts(NamedTuple):
    values: Any
    counts: Any


class UniqueInverse(NamedTuple):
    values: Any
    inverse_indices: Any


def unique_all(x: Any, /) -> UniqueAll:
    values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
    firsts = inverse.flatten().argsort()[counts.cumsum(0) - counts]
    return UniqueAll(values, firsts, inverse, counts)


def unique_counts(x: Any, /) -> UniqueCounts:
    return UniqueCounts(*x.unique(return_counts=True))


def unique_inverse(x: Any, /) -> UniqueInverse:
    return UniqueInverse(*x.unique(return_inverse=True))


def unique_values(x: Any, /) -> Any:
    return x.unique()


def _accumulated(method: str, x: Any, dtype: DType, *arguments: Any) -> Any:
    out = getattr(x.cast(dtype or x.dtype), method)(*arguments)
    return out.cast(dtype or out.dtype)


def with_axis(x: Any, axis: Dims, keepdims: bool) -> tuple[Any, Dims, bool]:
    """The methods refuse an empty list of dims. A new dim of size 1 reduces to the same."""
    if isinstance(axis, tuple | list) and not axis:
        return x.unsqueeze(0), 0, False
    return x, axis, keepdims


def sum(x: Any, /, *, axis: Dims = None, dtype: DType = None, keepdims: bool = False) -> Any:
    x, axis, keepdims = with_axis(x, axis, keepdims)
    return _accumulated("sum", x, dtype, axis, keepdims)


def prod(x: Any, /, *, axis: Dims = None, dtype: DType = None, keepdims: bool = False) -> Any:
    return _accumulated("prod", x, dtype, axis, keepdims)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
) -> Any:
    if axis is None and x.ndim != 1:
        raise errors.ArgumentError(f"cumulative_sum: shape {x.shape} needs an axis")
    out, dim = _accumulated("cumsum", x, dtype, axis or 0), (axis or 0) % x.ndim
    return out.pad([(int(d == dim), 0) for d in range(x.ndim)]) if include_initial else out


def max(x: Any, /, *, axis: Dims = None, keepdims: bool = False) -> Any:
    return x.max(axis, keepdims)


def min(x: Any, /, *, axis: Dims = None, keepdims: bool = False) -> Any:
    return x.min(axis, keepdims)


def mean(x: Any, /, *, axis: Dims = None, keepdims: bool = False) -> Any:
    x, axis, keepdims = with_axis(x, axis, keepdims)
    return x.mean(axis, keepdims)


def std(x: Any, /, *, axis: Dims = None, correction: float = 0, keepdims: bool = False) -> Any:
    x, axis, keepdims = with_axis(x, axis, keepdims)
    return x.std(axis, keepdim=keepdims, correction=correction)


def var(x: Any, /, *, axis: Dims = None, correction: float = 0, keepdims: bool = False) -> Any:
    x, axis, keepdims = with_axis(x, axis, keepdims)
    return x.var(axis, keepdim=keepdims, correction=correction)


def all(x: Any, /, *, axis: Dims = None, keepdims: bool = False) -> Any:
    return x.cast_bool().all(axis, keepdims)


def any(x: Any, /, *, axis: Dims = None, keepdims: bool = False) -> Any:
    return x.cast_bool().any(axis, keepdims)
