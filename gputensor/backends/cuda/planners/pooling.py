"""Plans for pooling and its gradients."""

from math import prod
from typing import Any

from gputensor.backends.cuda.launch import Int, Operand
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.tiling import hint_strides, tile_index_type, vector_length
from gputensor.core.layout import ceil_div
from gputensor.core.primitives import WindowMax, Windows, WindowSpread, WindowSum
from gputensor.triton_kernels import pooling as kernels

# (the longest inner dim that it is for, pixels, inner). Vectors are 16 bytes in the last two.
_TILES = ((1, 256, 1), (16, 32, 16), (None, 16, 64))


@plans(WindowMax)
@plans(WindowSum)
@plans(WindowSpread)
def plan_pooling(plan: Plan, windows: Windows, x: Operand, *rest: Operand) -> None:
    """A maximum may also write its choices. The others may read some."""
    is_maximum, spreads = isinstance(windows, WindowMax), isinstance(windows, WindowSpread)
    out, *choices = rest if is_maximum else rest[::-1]
    constants: dict[str, Any] = {} if spreads else {"MAXIMUM": is_maximum}
    pixels, depth = prod(out.shape[:3]), out.shape[3]
    tile_pixels, tile_inner = next(tile for most, *tile in _TILES if depth <= (most or depth))
    narrowest = min(x.dtype, out.dtype, key=lambda dtype: dtype.size_in_bytes)
    length = vector_length(narrowest, depth, *x.strides) if x.strides[3] == 1 else 1
    strides = hint_strides(x.strides, length) if length > 1 else x.strides
    # Masked lanes count past the last image, and past each image's edges.
    slides = windows.down, windows.across
    beyond = ceil_div(tile_pixels, prod(out.shape[1:3])) * max(x.strides[0], prod(x.shape[1:]))
    beyond += tile_pixels * depth + tile_inner * x.strides[3]
    beyond += sum((s.span + s.stride) * max(step, depth) for s, step in zip(slides, x.strides[1:]))
    plan.launch(
        kernels.window_spread if spreads else kernels.window_fold,
        ceil_div(pixels, tile_pixels) * ceil_div(depth, tile_inner),
        stages=1,
        x=(reads(x), *x.shape[1:3], *strides),  # flat: Triton 3.6 loses a nested constant
        choices=(writes if is_maximum else reads)(*choices) if choices else None,
        out=writes(out),
        shape=(pixels, *out.shape[1:3], Int(depth, length)),
        down=tuple(windows.down),
        across=tuple(windows.across),
        divisor=windows.divisor if windows.divisor > 1 else None,
        COMPUTE=triton_type(x.dtype._compute),
        PIXELS=tile_pixels,
        INNER=tile_inner,
        INDEX=tile_index_type(beyond, x, out),
        **constants,
    )
