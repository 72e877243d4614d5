"""Rearranging pixels: into sliding windows, or between space and channels."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import ShapeError
from gputensor.core.primitives import Slide
from gputensor.nn.functional.channel_norms import as_groups
from gputensor.nn.functional.padding import T, pad
from gputensor.ops.checks import as_count, as_size, check_tensor, has_dims
from gputensor.ops.indexing.joining import positions
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import filled, generate, upcast
from gputensor.ops.pointwise.expression import Expr, position
from gputensor.tensors import FloatTensor, IntTensor, Tensor

Sizes: TypeAlias = int | Sequence[int]


def for_each_dim(op: str, what: str, value: Any, dims: int) -> tuple[Any, ...]:
    """One value, alone or in a sequence, stands for all the dims."""
    values = tuple(value) if isinstance(value, tuple | list) or has_dims(value) else (value,)
    if len(values) not in (1, dims):
        each = f", or {dims} of them" if dims > 1 else ""
        raise ShapeError(f"{op}: {what} must be one number{each}, not {value}")
    return values * (dims // len(values))


def as_sizes(op: str, what: str, value: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    return tuple([as_size(op, what, size, least) for size in for_each_dim(op, what, value, dims)])


def as_slides(
    op: str, dims: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> list[Slide]:
    """A window's way along each dim. No stride, or an empty one, is the kernel's size."""
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    options = (
        as_sizes(op, "kernel_size", kernel_size, dims),
        as_sizes(op, "stride", stride, dims),
        as_sizes(op, "padding", padding, dims, least=0),
        as_sizes(op, "dilation", dilation, dims),
    )
    return list(map(Slide, *options))


def check_planes(op: str, dims: int, x: Tensor, kind: Kind | None = Kind.FLOAT) -> None:
    check_tensor(op, x, kind)
    if x.rank not in (dims + 1, dims + 2) or 0 in x.shape[-dims:]:
        spatial = ("length", "height, width", "depth, height, width")[dims - 1]
        raise ShapeError(
            f"{op}: needs shape ([batch,] channels, {spatial}) with no empty {spatial}, "
            f"not {x.shape}"
        )


def counting(shape: tuple[int, ...], like: Tensor) -> IntTensor:
    """0, 1, 2 and so on, on the device of `like`."""
    out: Any = positions(shape, like)
    numbers: IntTensor = out
    return numbers


def _tap_place(count: Expr, stride: Expr, dilation: Expr) -> Expr:
    return fn.mod(position, count) * stride + fn.trunc_div(position, count) * dilation


def tap_places(slide: Slide, count: int, like: Tensor) -> IntTensor:
    """(taps, count): where each tap of each window lies along the padded dim."""
    steps = count, slide.stride, slide.dilation
    shape = slide.taps, count
    places: IntTensor = generate(_tap_place, shape, i64, like.device, *steps, meta=like.is_meta)
    return places


def window_count(op: str, slide: Slide, size: int) -> int:
    if (room := size + 2 * slide.padding - slide.span) < 0:
        raise ShapeError(
            f"{op}: a window that spans {slide.span} does not fit a size of {size} with "
            f"padding {slide.padding}"
        )
    return room // slide.stride + 1


def _patch_places(op: str, slides: list[Slide], sizes: Sequence[int], like: Tensor) -> IntTensor:
    """(taps, windows): each one's pixel in the flattened, padded image."""
    rows, columns = (
        tap_places(slide, window_count(op, slide, size), like) for slide, size in zip(slides, sizes)
    )
    width = sizes[1] + 2 * slides[1].padding
    places = rows[:, None, :, None] * width + columns[None, :, None, :]
    return places.reshape(slides[0].taps * slides[1].taps, -1)


def unfold(
    input: T, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> T:
    """The windows of ([batch,] channels, height, width), as ([batch,] channels · taps, windows)."""
    check_planes("unfold", 2, input, None)
    down, across = slides = as_slides("unfold", 2, kernel_size, stride, padding, dilation)
    places = _patch_places("unfold", slides, input.shape[-2:], input)
    if down.padding or across.padding:
        input = pad(input, (across.padding, across.padding, down.padding, down.padding))
    *batch, channels, _, _ = input.shape
    patches = input.flatten(-2).index_select(places.flatten(), -1)
    return patches.reshape((*batch, channels * places.shape[0], places.shape[1]))


def fold(
    input: FloatTensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> FloatTensor:
    """Puts the windows of `unfold` back into an image of `output_size`, adding where they meet."""
    check_planes("fold", 1, input)
    down, across = slides = as_slides("fold", 2, kernel_size, stride, padding, dilation)
    sizes = as_sizes("fold", "output_size", output_size, 2)
    places = _patch_places("fold", slides, sizes, input)
    (taps, count), (*batch, values, windows) = places.shape, input.shape
    if values % taps or windows != count:
        raise ShapeError(
            f"fold: these sizes need shape ([batch,] channels * {taps}, {count}), not {input.shape}"
        )
    lead, padded = (*batch, values // taps), [n + 2 * s.padding for n, s in zip(sizes, slides)]
    patches = upcast(input).reshape((*lead, taps * count))
    sums = filled(patches, 0, (*lead, prod(padded))).index_add(places.flatten(), patches, -1)
    image = sums.reshape((*lead, *padded)).narrow(-2, down.padding, sizes[0])
    return image.narrow(-1, across.padding, sizes[1]).cast_float(input.dtype).contiguous()


def _regrouped(x: T, split: Sequence[int], order: Sequence[int], merged: Sequence[int]) -> T:
    """Splits the last three dims, reorders the parts, and merges them into a new tensor."""
    lead = x.shape[:-3]
    parts = x.reshape((prod(lead), *split)).permute((0, *order))
    return parts.copy().reshape((*lead, *merged))


def pixel_shuffle(input: T, upscale_factor: int) -> T:
    """(..., channels · r², height, width) as (..., channels, height · r, width · r)."""
    check_tensor("pixel_shuffle", input)
    r = as_count("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if input.rank < 3 or input.shape[-3] % r**2:
        raise ShapeError(
            f"pixel_shuffle: needs shape (..., channels * {r**2}, height, width), not {input.shape}"
        )
    c, (h, w) = input.shape[-3] // r**2, input.shape[-2:]
    return _regrouped(input, (c, r, r, h, w), (1, 4, 2, 5, 3), (c, h * r, w * r))


def pixel_unshuffle(input: T, downscale_factor: int) -> T:
    """The inverse of `pixel_shuffle`."""
    check_tensor("pixel_unshuffle", input)
    r = as_count("pixel_unshuffle", "downscale_factor", downscale_factor, 1)
    if input.rank < 3 or input.shape[-2] % r or input.shape[-1] % r:
        raise ShapeError(
            f"pixel_unshuffle: needs shape (..., channels, height * {r}, width * {r}), "
            f"not {input.shape}"
        )
    c, h, w = input.shape[-3], input.shape[-2] // r, input.shape[-1] // r
    return _regrouped(input, (c, h, r, w, r), (1, 3, 5, 2, 4), (c * r * r, h, w))


def channel_shuffle(input: T, groups: int) -> T:
    """Interleaves the `groups` runs of channels in (batch, channels, ...)."""
    check_tensor("channel_shuffle", input)
    if input.rank < 3:
        raise ShapeError(f"channel_shuffle: needs shape (batch, channels, ...), not {input.shape}")
    batch, channels, *spatial = input.shape
    count = as_groups("channel_shuffle", groups, channels)
    runs = input.reshape((batch, count, channels // count, *spatial))
    return runs.transpose(1, 2).copy().reshape(input.shape)
