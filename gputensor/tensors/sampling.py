"""Functions that make random tensors. A seed gives the same draws on every device."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dtypes import DTypeLike, Kind, f32, i64
from gputensor.core.errors import KindError
from gputensor.ops.checks import (
    ShapeLike,
    as_shape,
    as_size,
    check_tensor,
    dtype_of_kind,
    has_dims,
    python_number,
)
from gputensor.ops.generator import Draws, Generator, as_generator, weighted_indices
from gputensor.tensors.joining import broadcast_shapes
from gputensor.tensors.kinds import FloatTensor, IntTensor, Tensor
from gputensor.tensors.making import as_leaf, dtype_or
from gputensor.tensors.spelling import also_named


class _Options(TypedDict, total=False):
    dtype: DTypeLike | None
    device: DeviceLike | None
    requires_grad: bool
    generator: Generator | None


def _draws(
    op: str, shape: ShapeLike, device: DeviceLike | None, generator: Generator | None
) -> Draws:
    return Draws(as_generator(op, generator), as_shape(op, shape), usable_device(device))


def _parameters(
    op: str, names: tuple[str, str], args: tuple[Any, ...], named: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """Two numbers and a shape, from `op(shape)`, `op(a, b, shape)` or keywords."""
    if (
        len(args) > 1
        and named["shape"] is None
        and all(hasattr(a, "__index__") and not has_dims(a) for a in args)
    ):
        args = (args,)  # the sizes, as separate arguments
    positional = ("shape",) if len(args) == 1 and named["shape"] is None else (*names, "shape")
    given = {name: value for name, value in named.items() if value is not None}
    values = {names[0]: 0.0, names[1]: 1.0, **given, **dict(zip(positional, args))}
    sizes_apart = len(args) > 1 and python_number(args[-1]) is not None and "shape" not in given
    if (
        sizes_apart
        or len(args) > 3
        or "shape" not in values
        or given.keys() & positional[: len(args)]
    ):
        raise KindError(
            f"{op}: takes {op}(2, 3), {op}((2, 3)) or {op}({names[0]}, {names[1]}, (2, 3))"
        )
    return values[names[0]], values[names[1]], values["shape"]


@overload
def rand(
    shape: ShapeLike, *sizes: int, lo: float = 0.0, hi: float = 1.0, **options: Unpack[_Options]
) -> FloatTensor: ...
@overload
def rand(lo: float, hi: float, shape: ShapeLike, **options: Unpack[_Options]) -> FloatTensor: ...
@also_named(size="shape")
def rand(
    *args: Any,
    lo: float | None = None,
    hi: float | None = None,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Any:
    """`rand(lo, hi, shape)`: uniform draws from [lo, hi). `rand(shape)` draws from [0, 1)."""
    low, high, sizes = _parameters("rand", ("lo", "hi"), args, {"lo": lo, "hi": hi, "shape": shape})
    chosen = dtype_of_kind("rand", dtype_or(f32, dtype), Kind.FLOAT)
    drawn = _draws("rand", sizes, device, generator).uniform(low, high, chosen)
    return as_leaf("rand", drawn, requires_grad)


@overload
def randn(
    shape: ShapeLike, *sizes: int, mean: float = 0.0, std: float = 1.0, **options: Unpack[_Options]
) -> FloatTensor: ...
@overload
def randn(
    mean: float, std: float, shape: ShapeLike, **options: Unpack[_Options]
) -> FloatTensor: ...
@also_named(size="shape")
def randn(
    *args: Any,
    mean: float | None = None,
    std: float | None = None,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
) -> Any:
    """`randn(mean, std, shape)`: normal draws. `randn(shape)` has mean 0 and std 1."""
    named = {"mean": mean, "std": std, "shape": shape}
    center, spread, sizes = _parameters("randn", ("mean", "std"), args, named)
    chosen = dtype_of_kind("randn", dtype_or(f32, dtype), Kind.FLOAT)
    drawn = _draws("randn", sizes, device, generator).normal(center, spread, chosen)
    return as_leaf("randn", drawn, requires_grad)


@also_named(low="lo", high="hi", size="shape")
def randint(
    lo: int = 0,
    hi: Any = None,
    shape: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
) -> IntTensor:
    """Uniform ints from [lo, hi), i64 by default. `randint(hi, shape)` starts at 0."""
    if hi is None:
        lo, hi = 0, lo
    elif shape is None and isinstance(hi, Sequence):
        lo, hi, shape = 0, lo, hi
    if shape is None:
        raise KindError("randint: takes randint(hi, (2, 3)) or randint(lo, hi, (2, 3))")
    chosen = dtype_of_kind("randint", dtype_or(i64, dtype), Kind.INT)
    out: IntTensor = _draws("randint", shape, device, generator).integers(lo, hi, chosen)
    return out


def _like(op: str, x: Tensor, options: Any) -> Any:
    check_tensor(op, x)
    return {"dtype": x.dtype, "device": x.device} | {
        k: v for k, v in options.items() if v is not None
    }


def rand_like(x: Tensor, **options: Unpack[_Options]) -> FloatTensor:
    """`rand` in x's shape, with its dtype and device unless they are given."""
    chosen: _Options = _like("rand_like", x, options)
    return rand(x.shape, **chosen)


def randn_like(x: Tensor, **options: Unpack[_Options]) -> FloatTensor:
    """`randn` in x's shape, with its dtype and device unless they are given."""
    chosen: _Options = _like("randn_like", x, options)
    return randn(x.shape, **chosen)


def randint_like(
    x: Tensor, low: int = 0, high: int | None = None, **options: Unpack[_Options]
) -> Any:
    """`randint` in x's shape, with its dtype, of any kind, and device unless they are given."""
    chosen = _like("randint_like", x, options)
    dtype, requires_grad = chosen.pop("dtype"), chosen.pop("requires_grad", False)
    return as_leaf("randint_like", randint(low, high, x.shape, **chosen).cast(dtype), requires_grad)


def normal(
    mean: FloatTensor | float = 0.0,
    std: FloatTensor | float = 1.0,
    size: ShapeLike | None = None,
    **options: Unpack[_Options],
) -> FloatTensor:
    """Normal draws of a size, or one for each element of a mean or std. They have no gradient."""
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if not tensors and size is not None:
        return randn(float(mean), float(std), as_shape("normal", size), **options)
    if not tensors or size is not None:
        raise KindError("normal: takes two numbers and a size, or a tensor for the mean or the std")
    chosen: _Options = _like("normal", tensors[0], options)
    noise = randn(broadcast_shapes(*[x.shape for x in tensors]), **chosen)
    return (noise * std + mean).detach()


def randperm(
    n: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
) -> IntTensor:
    """The ints from 0 to n - 1 in a random order, i64 by default."""
    chosen = dtype_of_kind("randperm", dtype_or(i64, dtype), Kind.INT)
    draws = _draws("randperm", as_size("randperm", "n", n), device, generator)
    out: IntTensor = draws.permutation(chosen)
    return out


@also_named(input="probs", num_samples="n")
def multinomial(
    probs: FloatTensor,
    n: int,
    replacement: bool = False,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    generator: Generator | None = None,
) -> IntTensor:
    """n indices into the last dim, each as likely as its entry. Entries need not sum to 1.

    The draws are distinct unless `replacement` is set. The result is on the device of `probs`
    unless another is named.
    """
    chosen = dtype_of_kind("multinomial", dtype_or(i64, dtype), Kind.INT)
    drawn = weighted_indices(probs, n, replacement, chosen, as_generator("multinomial", generator))
    out: IntTensor = drawn.to(device)
    return out
