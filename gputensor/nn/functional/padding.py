"""Padding, in PyTorch's order: the last dim first."""

from collections.abc import Sequence
from typing import Any, TypeVar

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.layout import MAX_RANK, check_limits
from gputensor.ops.checks import as_ints, check_choice, check_tensor, python_number
from gputensor.ops.indexing import joining
from gputensor.ops.indexing.gathering import index_select
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import generate
from gputensor.ops.pointwise.expression import Expr, position
from gputensor.tensors import Tensor

T = TypeVar("T", bound=Tensor)


def _reflect(before: Expr, size: Expr) -> Expr:
    return size - 1 - fn.abs_(size - 1 - fn.abs_(position - before))


def _replicate(before: Expr, size: Expr) -> Expr:
    return fn.clamp(position - before, fn.minimum(size, 0), size - 1)


def _circular(before: Expr, size: Expr) -> Expr:
    return fn.mod(position - before, size)


_SOURCES = {"reflect": _reflect, "replicate": _replicate, "circular": _circular}


def pad(input: T, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> T:
    """A copy with a border. `pad` is (before, after) for the last dim, then for the one before it.

    A negative width crops. Padding [1, 2, 3] by (2, 0) puts in front: `value` or 0 for "constant",
    [3, 2] for "reflect", [1, 1] for "replicate" and [2, 3] for "circular".
    """
    check_tensor("pad", input)
    check_choice("pad", "mode", mode, ("constant", *_SOURCES))
    widths = as_ints("pad", "a width", pad, 2 * MAX_RANK)
    if len(widths) % 2 or len(widths) > 2 * input.rank:
        raise ShapeError(
            f"pad: needs a width before and after each of the last dims of shape {input.shape}, "
            f"last dim first, not {widths}"
        )
    pairs = [(0, 0)] * (input.rank - len(widths) // 2) + [*zip(widths[::2], widths[1::2])][::-1]
    for size, (before, after) in zip(input.shape, pairs):
        if size + min(before, 0) + min(after, 0) < 0:
            raise ShapeError(f"pad: {widths} crops more than there is of shape {input.shape}")
    check_limits(tuple(size + sum(pair) for size, pair in zip(input.shape, pairs)))
    if mode != "constant" and value:
        raise ArgumentError(f"pad: mode {mode!r} takes no value; use mode 'constant'")
    if mode in ("constant", "circular"):  # the others look past the crop
        for dim, (before, after) in enumerate(pairs):
            if min(before, after) < 0:
                input = input.slice(dim, max(-before, 0), input.shape[dim] + min(after, 0))
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "constant" or not any(widths):
        return joining.pad(input, pairs, _as_filling(input, value))
    out = input
    for dim, (size, (before, after)) in enumerate(zip(input.shape, pairs)):
        if before or after:
            most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after))
            if not size or max(before, after) > most:
                raise ShapeError(
                    f"pad: dim {dim} of shape {input.shape} is too short to pad by "
                    f"{(before, after)} in mode {mode!r}"
                )
            shape, place = (before + size + after,), input.device
            sources = generate(_SOURCES[mode], shape, i64, place, before, size, meta=input.is_meta)
            out = index_select(out, sources, dim)
    return input.copy() if out is input else out


def _as_filling(x: Tensor, value: float | None) -> Any:
    """PyTorch's `value` is a float for every kind, so one that the kind holds exactly will do."""
    number = 0 if value is None else python_number(value)
    if x.dtype.kind is Kind.BOOL and number in (0, 1):
        return bool(number)
    if x.dtype.kind is Kind.INT and isinstance(number, float) and number.is_integer():
        return int(number)
    return value if number is None else number
