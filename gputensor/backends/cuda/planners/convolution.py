"""Plans for convolutions and their gradients: on tensor cores, unless their groups are thin."""

from functools import partial
from math import gcd, prod
from typing import Any, NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.launch import VECTOR_BYTES, Argument, Int, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, plans, reads, triton_type, writes
from gputensor.backends.cuda.planners.elementwise import plan_copy
from gputensor.backends.cuda.planners.matmul_choice import (
    Choice,
    MatmulConfig,
    MatmulProblem,
    choose_among,
    estimated_seconds,
    launch_clocks,
    tile_count,
    with_splits,
)
from gputensor.backends.cuda.planners.reductions import plan_sum_of_parts
from gputensor.backends.cuda.planners.tiling import (
    merge_dims,
    overhang,
    split_rows,
    tile_index_type,
)
from gputensor.core import primitives as prims
from gputensor.core.dtypes import f64
from gputensor.core.layout import (
    Layout,
    Shape,
    ceil_div,
    is_contiguous,
    narrow,
    permute,
    rounded_up,
)
from gputensor.triton_kernels import convolution as kernels
from gputensor.triton_kernels.matmul import pad_rows
from gputensor.triton_kernels.rows import Tile

# Brings a convolution's tensors into the one layout that its kernels take, and back.
#
# Those that are in it already, as channels-last images with enough channels are, are not copied.

_PADDING_ELEMENTS = 2048


def vector_of(x: Operand) -> int:
    return VECTOR_BYTES // x.dtype.size_in_bytes


def in_groups(x: Operand, dim: int, groups: int) -> Operand:
    """With one dim split in two: the groups, and their members."""
    shape, strides, offset = x.layout
    members = shape[dim] // groups
    shape = (*shape[:dim], groups, members, *shape[dim + 1 :])
    return x.viewed(Layout(shape, (*strides[:dim], members * strides[dim], *strides[dim:]), offset))


def permuted(x: Operand, *order: int) -> Operand:
    return x.viewed(permute(x.layout, order))


def as_pixels(image: Operand, groups: int) -> Operand:
    """(images, rows, columns, groups, channels of a group)."""
    return permuted(in_groups(image, 1, groups), 0, 3, 4, 1, 2)


def packed(plan: Plan, x: Operand, multiple: int) -> Operand:
    """Aligned and contiguous, with zeros that make the last size a multiple."""
    copy = room_for(plan, x, multiple)
    if copy.shape != x.shape:
        _plan_padding(plan, x, copy)
    elif copy is not x:
        plan_copy(plan, x, copy)
    return copy


def room_for(plan: Plan, x: Operand, multiple: int) -> Operand:
    """`x` if it is packed, and otherwise scratch that is."""
    if x.aligned and is_contiguous(x.layout) and x.shape[-1] % multiple == 0:
        return x
    return plan.scratch((*x.shape[:-1], rounded_up(x.shape[-1], multiple)), x.dtype)


def unpack(plan: Plan, room: Operand, out: Operand) -> None:
    if room is not out:
        plan_copy(plan, without_padding(room, out.shape), out)


def without_padding(x: Operand, shape: Shape) -> Operand:
    return x.viewed(narrow(x.layout, len(x.shape) - 1, 0, shape[-1]))


def _plan_padding(plan: Plan, x: Operand, copy: Operand) -> None:
    sizes, (strides,) = merge_dims(x.shape[:-1], x.strides[:-1])
    width, vector = copy.shape[-1], vector_of(x)
    columns = vector if width <= 2 * vector else 4 * vector
    rows = _PADDING_ELEMENTS // columns
    beyond = overhang(rows, sizes, strides) + rows * width + 2 * columns * x.strides[-1]
    plan.launch(
        pad_rows,
        ceil_div(prod(sizes), rows) * ceil_div(width, columns),
        x=(reads(x), strides, x.strides[-1]),
        out=writes(copy),
        row_sizes=sizes,
        rows=prod(sizes),
        columns=x.shape[-1],
        width=Int(width, vector),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=tile_index_type(beyond, x, copy),
    )


# The arguments that `triton_kernels.convolution` describes.

_NARROW_BITS = 30  # of a pixel's number, wherever indices are i32
_PIECE_ELEMENTS = 2**29


class WindowAxis(NamedTuple):
    stride: int
    dilation: int
    shift: int
    taps: int
    spread: int
    size: int  # of the result

    @property
    def phases(self) -> int:
        return min(self.spread, self.size)

    @property
    def length(self) -> int:
        """Of the longest phase."""
        return ceil_div(self.size, self.spread)

    @property
    def phasing(self) -> Shape:
        shared = gcd(self.spread, self.dilation)
        period = self.spread // shared
        return self.phases, self.spread, shared, period, pow(-self.dilation // shared, -1, period)

    @property
    def pairs(self) -> int:
        """How many pairs of a result pixel and a tap are multiplied."""
        if self.spread == 1:
            return self.size * self.taps
        firsts = ((-tap * self.dilation - self.shift) % self.spread for tap in range(self.taps))
        return sum(len(range(first, self.size, self.spread)) for first in firsts)

    def reach(self, taps_beyond: int) -> int:
        """A bound on the positions that a kernel computes, masked ones included."""
        taps = self.taps + taps_beyond + self.spread  # a phase's first may be past the last
        window = taps * (abs(self.dilation) + self.spread)
        return self.size * self.stride + window + abs(self.shift)


class ImageWindows(NamedTuple):
    """Those of `source` for each pixel of `result`. Both are packed, as from `as_pixels`."""

    source: Operand
    result: Operand
    walks: tuple[WindowAxis, ...]

    @property
    def taps(self) -> int:
        return prod(walk.taps for walk in self.walks)

    @property
    def phases(self) -> int:
        return prod(walk.phases for walk in self.walks)

    @property
    def pixels(self) -> int:
        """Of the largest phase."""
        return self.result.shape[0] * prod(walk.length for walk in self.walks)

    @property
    def pairs(self) -> int:
        return self.result.shape[0] * prod(walk.pairs for walk in self.walks)

    @property
    def phasings(self) -> tuple[Shape, ...] | None:
        is_spread = any(walk.spread > 1 for walk in self.walks)
        return tuple(walk.phasing for walk in self.walks) if is_spread else None

    def pieces(self) -> list["ImageWindows"]:
        """A huge batch in runs of images, for i32 indices: i64 ones are slow, and spill."""
        batch, images = self.result.shape[0], (self.source, self.result)
        most = max(_PIECE_ELEMENTS // max(prod(x.shape[1:]) for x in images), 1)
        length, pieces = ceil_div(batch, ceil_div(batch, most)), []
        for first in range(0, batch, length):
            count = min(length, batch - first)
            source, result = (x.viewed(narrow(x.layout, 0, first, count)) for x in images)
            pieces.append(ImageWindows(source, result, self.walks))
        return pieces

    def arguments(self, tile: Shape, weight: Operand, beyond: int) -> dict[str, Any]:
        """A tile has at most so many (pixels or channels, taps). Other offsets reach `beyond`."""
        block, taps = tile
        down, across = self.walks
        images = self.result.shape[0] + ceil_div(block, down.length * across.length)
        for image in self.source, self.result:
            _, height, width, *channels = image.shape
            lines = images * height + down.reach(taps)
            beyond = max(beyond, (lines * width + across.reach(0) + block) * prod(channels))
        return {
            "source": image_argument(reads(self.source)),
            "grid": (self.pixels, divisor_of(down.length), divisor_of(across.length)),
            "walks": tuple(walk[:4] for walk in self.walks),
            "INDEX": tile_index_type(max(beyond, self.pixels), self.source, self.result, weight),
        }


def windows_of(
    axes: tuple[prims.Axis, ...], kernel: Shape, source: Operand, result: Operand, transposed: bool
) -> ImageWindows:
    walks = tuple(
        WindowAxis(1, -dilation, padding, taps, stride, size)
        if transposed
        else WindowAxis(stride, dilation, -padding, taps, 1, size)
        for (stride, dilation, padding), taps, size in zip(axes, kernel, result.shape[1:])
    )
    return ImageWindows(source, result, walks)


def image_argument(pointer: Pointer) -> Argument:
    _, height, width, *channels = pointer.operand.shape
    return pointer, Int(height), Int(width), channel_count(pointer.operand, prod(channels))


def channel_count(x: Operand, count: int) -> Int:
    return Int(count, 1 if count % vector_of(x) else vector_of(x))


def divisor_of(value: int) -> Shape:
    """Rounding the reciprocal up adds less than 1 / value to any narrow quotient."""
    shift = _NARROW_BITS + (value - 1).bit_length()
    return value, ceil_div(2**shift, value), shift


# The blocks that a convolution may use on each architecture, and the choice among them.
#
# A convolution is described as the matrix product that it amounts to. Its rows are pixels and its
# columns filters, except in a weight's gradient: there the rows are filters, the sum runs over
# pixels, and the first operand is `transposed`.

# Layers of 64 filters are common, so there is a tall block for their results and a wide one for
# their weights. Rates are those of the matmul's nearest blocks, less a tenth for finding windows.
_AMPERE = (
    MatmulConfig(128, 256, 32, 8, 4, 760),
    MatmulConfig(128, 128, 32, 4, 4, 700),
    MatmulConfig(256, 64, 32, 8, 4, 600),
    MatmulConfig(64, 64, 64, 4, 4, 450),
    MatmulConfig(128, 16, 32, 4, 4, 200),
)
_AMPERE_WEIGHTS = (
    MatmulConfig(128, 128, 32, 4, 4, 700),
    MatmulConfig(64, 128, 32, 4, 4, 550),
    MatmulConfig(64, 64, 64, 4, 4, 450),
    MatmulConfig(16, 64, 64, 4, 4, 170),
)
_HOPPER = (
    MatmulConfig(128, 256, 64, 8, 3, 1350),
    MatmulConfig(128, 128, 64, 8, 3, 1130),
    MatmulConfig(128, 64, 64, 4, 3, 850),
    MatmulConfig(64, 64, 64, 4, 4, 630),
    MatmulConfig(128, 16, 32, 4, 4, 280),
)
_HOPPER_WEIGHTS = (
    MatmulConfig(128, 256, 64, 8, 3, 1350),
    MatmulConfig(128, 128, 64, 8, 3, 1130),
    MatmulConfig(64, 128, 64, 4, 4, 850),
    MatmulConfig(64, 64, 64, 4, 4, 630),
    MatmulConfig(16, 64, 64, 4, 4, 170),
)
_TF32 = (MatmulConfig(128, 128, 32, 8, 3, 360), MatmulConfig(64, 64, 32, 4, 3, 220))
_F32 = (MatmulConfig(128, 64, 16, 8, 3, 48), MatmulConfig(64, 64, 16, 8, 3, 40))
_F32_WEIGHTS = (MatmulConfig(128, 128, 16, 8, 3, 55), _F32[1])
_F64 = (MatmulConfig(64, 64, 16, 8, 3, 30),)
_TURING = (MatmulConfig(64, 64, 16, 8, 2, 30),)

# For halves: (blocks for images, blocks for weights), from each architecture up to the next one.
_HALVES = {
    80: (_AMPERE, _AMPERE_WEIGHTS),
    90: (_HOPPER, _HOPPER_WEIGHTS),
    120: (_AMPERE, _AMPERE_WEIGHTS),
}


def choose_config(plan: Plan, problem: MatmulProblem) -> Choice:
    """The one place where the choice is made. Any of the candidates gives a right result."""
    # Windows overlap, so most of the factors' elements come from the cache.
    seconds = partial(estimated_seconds, plan.gpu, [problem], cached=True)
    choices = sorted(candidates(plan.gpu, problem), key=seconds)
    return choose_among(plan, "convolution", problem, choices)


def candidates(gpu: Gpu, problem: MatmulProblem) -> list[Choice]:
    table = configs(gpu, problem)
    if problem.transposed[0]:
        return with_splits(gpu, problem, table)
    return [Choice(config, 1) for config in table]


def configs(gpu: Gpu, problem: MatmulProblem) -> tuple[MatmulConfig, ...]:
    if problem.dtype is f64:
        return _F64
    if gpu.arch < 80:
        return _TURING
    if problem.dtype.size_in_bytes == 4:
        return _TF32 if problem.tf32 else (_F32, _F32_WEIGHTS)[problem.transposed[0]]
    tables = next(tables for arch, tables in reversed(_HALVES.items()) if arch <= gpu.arch)
    return tables[problem.transposed[0]]


# The plans.

# The smallest tile for tensor cores has 16 x 8 pairs of channels. A thin group would fill less
# than an eighth of it.
_THIN_PAIRS = 16
_THIN_TILE_ELEMENTS = 2048
_THIN_WIDTHS = (4, 16, 64)
_WIDEST_TILE = 256

# Takes a weight in groups to (groups, filters, tap rows, tap columns, channels that they read).
_FILTERS = (0, 1, 3, 4, 2)
# Takes that to the order of the kernels for thin groups.
_ACROSS_GROUPS = (2, 3, 4, 0, 1)


@plans(prims.Convolution)
@plans(prims.TransposedConvolution)
def plan_convolution(
    plan: Plan,
    primitive: prims.Convolution | prims.TransposedConvolution,
    source: Operand,
    weight: Operand,
    *rest: Operand,
) -> None:
    axes, groups, tf32 = primitive.geometry
    transposed = isinstance(primitive, prims.TransposedConvolution)
    weight = permuted(in_groups(weight, 0, groups), *((0, 2, 3, 4, 1) if transposed else _FILTERS))
    thin = _is_thin(weight)
    multiple = 1 if thin else vector_of(source)
    source, out = packed(plan, as_pixels(source, groups), multiple), as_pixels(rest[-1], groups)
    windows = windows_of(axes, weight.shape[2:4], source, room_for(plan, out, multiple), transposed)
    copy = packed(plan, permuted(weight, *_ACROSS_GROUPS) if thin else weight, multiple)
    bias = rest[0] if len(rest) == 2 else None
    bias_reach = (bias.shape[0] + _WIDEST_TILE) * bias.strides[0] if bias else 0
    for piece in windows.pieces():
        if thin:
            tile, blocks = _thin_tile(weight)
            kernel = kernels.convolve_thin
            programs = ceil_div(piece.pixels, tile.columns) * piece.phases * blocks
            arguments = _thin_arguments(piece, tile, weight, copy, bias_reach)
        else:
            depth = ceil_div(piece.taps, piece.phases) * source.shape[-1]
            sizes = groups * piece.phases, piece.pixels, piece.result.shape[-1], depth
            problem = MatmulProblem(weight.dtype, *sizes, tf32, (False, True))
            config, _ = choice = choose_config(plan, problem)
            kernel, programs = kernels.convolve, tile_count(problem, config)
            arguments = _product_arguments(piece, problem, config, weight, copy, bias_reach)
            arguments["clocks"] = launch_clocks(plan.gpu, [problem], choice)
        plan.launch(
            kernel,
            programs,
            weight=reads(copy),
            bias=bias and (reads(bias), bias.strides[0]),
            out=image_argument(writes(piece.result)),
            phasings=piece.phasings,
            **arguments,
        )
    unpack(plan, windows.result, out)


@plans(prims.ConvolutionWeightGradient)
def plan_weight_gradient(
    plan: Plan,
    primitive: prims.ConvolutionWeightGradient,
    image: Operand,
    features: Operand,
    out: Operand,
) -> None:
    axes, groups, tf32 = primitive.geometry
    weight = permuted(in_groups(out, 0, groups), *_FILTERS)
    thin = _is_thin(weight)
    multiple = 1 if thin else vector_of(image)
    image, features = (packed(plan, as_pixels(x, groups), multiple) for x in (image, features))
    pieces = windows_of(axes, weight.shape[2:4], image, features, transposed=False).pieces()
    longest = pieces[0]
    if thin:
        tile, blocks = _thin_tile(weight)
        kernel, blocks = kernels.correlate_thin, blocks * longest.taps * weight.shape[-1]
        splits, steps = split_rows(plan.gpu, tile, blocks, longest.pixels)
        out = permuted(weight, *_ACROSS_GROUPS)
        shape = out.shape
    else:
        out, shape = weight, (*weight.shape[:-1], longest.source.shape[-1])
        sizes = shape[0], shape[1], longest.taps * shape[-1], longest.pixels
        problem = MatmulProblem(weight.dtype, *sizes, tf32, (True, False))
        config, splits = choice = choose_config(plan, problem)
        kernel, blocks = kernels.correlate, tile_count(problem, config)
    count = len(pieces) * splits
    direct = not thin and count == 1 and shape == out.shape and is_contiguous(out.layout)
    parts = out if direct else plan.scratch((count, *shape), weight.dtype._compute)
    for piece, share in zip(pieces, _shares(parts, len(pieces))):
        if thin:
            arguments = _thin_arguments(piece, tile, weight, share)
        else:
            steps = ceil_div(piece.pixels, splits * config.k)
            arguments = _product_arguments(piece, problem, config, weight, share)
            arguments["clocks"] = launch_clocks(
                plan.gpu, [problem._replace(k=piece.pixels)], choice
            )
        arguments["features"] = image_argument(reads(piece.result))
        plan.launch(kernel, splits * blocks, out=writes(share), steps=steps, **arguments)
    if not direct:
        plan_sum_of_parts(plan, without_padding(parts, out.shape), out)


def _shares(parts: Operand, count: int) -> list[Operand]:
    length = parts.shape[0] // count
    return [parts.viewed(narrow(parts.layout, 0, i * length, length)) for i in range(count)]


def _product_arguments(
    windows: ImageWindows,
    problem: MatmulProblem,
    config: MatmulConfig,
    weight: Operand,
    stored: Operand,
    beyond: int = 0,
) -> dict[str, Any]:
    """`stored` holds the weight, or its parts, as the kernel sees them."""
    groups, filters, *_, channels = weight.shape
    block, ins = max(config[:3]), windows.source.shape[-1]
    beyond = max(beyond, block * (windows.taps + block) * ins)
    return {
        "warps": config.warps,
        "stages": config.stages,
        "multiply_adds": windows.pairs * groups * filters * channels,
        "groups": groups,
        "ins": channel_count(weight, ins),
        "outs": channel_count(weight, windows.result.shape[-1]),
        "filters": filters,
        "PRECISION": "tf32" if problem.tf32 else "ieee",
        "COMPUTE": triton_type(problem.compute),
        "BLOCK_M": config.m,
        "BLOCK_N": config.n,
        "BLOCK_K": config.k,
        **windows.arguments((block, ceil_div(block, ins)), stored, beyond),
    }


def _is_thin(weight: Operand) -> bool:
    return weight.shape[1] * weight.shape[-1] < _THIN_PAIRS


def _thin_tile(weight: Operand) -> tuple[Tile, int]:
    """A tile of channels by pixels, and how many of them lie across the channels."""
    channels = weight.shape[0] * weight.shape[1]
    width = next((width for width in _THIN_WIDTHS if channels <= width), _THIN_WIDTHS[-1])
    return Tile(width, _THIN_TILE_ELEMENTS // width, 0, 8), ceil_div(channels, width)


def _thin_arguments(
    windows: ImageWindows, tile: Tile, weight: Operand, stored: Operand, beyond: int = 0
) -> dict[str, Any]:
    groups, filters, *_, ins = weight.shape
    return {
        "warps": tile.warps,
        "stages": 1,
        "multiply_adds": windows.pairs * groups * filters * ins,
        "channels": channel_count(weight, groups * filters),
        "widths": None if ins == filters == 1 else (ins, filters),
        "COMPUTE": triton_type(weight.dtype._compute),
        "PIXELS": tile.columns,
        "CHANNELS": tile.rows,
        **windows.arguments((max(tile.rows, tile.columns), 0), stored, beyond),
    }
