"""The blocks that a matrix product may use on each architecture, and the choice among them."""

from typing import NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.planners.tiling import ceil_div
from gputensor.core.dtypes import AnyDType, Kind, f64


class Config(NamedTuple):
    """`rate` is an estimate, not a measurement: multiply-adds a clock on one multiprocessor."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    rate: int


# Each table goes from large blocks, which reuse their loads best, to one for a few rows.
_HOPPER_HALF = (
    Config(128, 256, 64, 8, 3, 2900),
    Config(128, 128, 64, 8, 3, 2400),
    Config(64, 64, 64, 4, 4, 1200),
    Config(16, 32, 128, 4, 5, 250),
)
_AMPERE_HALF = (
    Config(128, 256, 32, 8, 4, 850),
    Config(128, 128, 32, 4, 4, 780),
    Config(64, 64, 64, 4, 4, 500),
    Config(16, 32, 128, 4, 5, 150),
)
# Loads that are not 16 bytes wide pass through registers, which large blocks have none left for.
_UNALIGNED_HALF = (Config(128, 128, 32, 8, 2, 400), Config(64, 64, 32, 4, 2, 250))
_TF32 = (Config(128, 128, 32, 8, 3, 400), Config(64, 64, 32, 4, 3, 250))
_F32 = (Config(128, 128, 16, 8, 3, 60), Config(64, 64, 16, 8, 3, 45), Config(16, 64, 32, 4, 3, 20))
_F64 = (Config(64, 64, 16, 8, 3, 30),)
_INT = (Config(64, 64, 1, 8, 1, 8),)
_TURING = (Config(64, 64, 16, 8, 2, 30),)  # Triton uses no tensor cores before sm_80

_LAUNCH_CLOCKS = 5000
_TILE_CLOCKS = 1500  # filling the pipeline, and storing the tile
_BYTES_PER_CLOCK = 16  # one multiprocessor's share of the memory's bandwidth
_SHORTEST_SPLIT = 256


def multiplies_from_shared(gpu: Gpu) -> bool:
    """sm_120 has the matrix instructions and the shared memory of sm_86, not those of sm_100."""
    return 90 <= gpu.arch < 120


def configs(
    gpu: Gpu, dtype: AnyDType, tf32: bool, wide_loads: bool, wide_stores: bool
) -> tuple[Config, ...]:
    """The blocks that fit, given whether loads and stores can be 16 bytes wide."""
    if dtype.kind is Kind.INT:
        return _INT
    if dtype is f64:
        return _F64
    if gpu.arch < 80:
        return _TURING
    if dtype.size_in_bytes == 4:
        singles = _TF32 if tf32 else _F32
        return singles if wide_loads and wide_stores else singles[1:]
    if not wide_loads:
        return _UNALIGNED_HALF
    halves = _HOPPER_HALF if multiplies_from_shared(gpu) else _AMPERE_HALF
    # A narrow store needs an address for each element, and 64 to a thread are all that fit.
    return halves if wide_stores else (halves[1]._replace(warps=8), *halves[2:])


def choose_config(
    gpu: Gpu, table: tuple[Config, ...], sum_bytes: int, batches: int, m: int, n: int, k: int
) -> tuple[Config, int]:
    """The blocks and the number of splits along K that should finish first.

    Programs run in waves of one to a multiprocessor, so a few large tiles leave most of the GPU
    idle. Splitting K fills it, at the cost of writing and reading partial sums.
    """
    choices = []
    for config in table:
        tiles = batches * ceil_div(m, config.m) * ceil_div(n, config.n)
        blocks = ceil_div(k, config.k)
        most_splits = max(min(4 * gpu.multiprocessors // tiles, k // _SHORTEST_SPLIT), 1)
        for steps in {ceil_div(blocks, splits) for splits in range(1, most_splits + 1)}:
            splits = ceil_div(blocks, steps)
            waves = ceil_div(tiles * splits, gpu.multiprocessors)
            clocks = waves * (_TILE_CLOCKS + config.m * config.n * config.k * steps // config.rate)
            if splits > 1:
                partial_bytes = 2 * splits * batches * m * n * sum_bytes
                clocks += _LAUNCH_CLOCKS + partial_bytes // (_BYTES_PER_CLOCK * gpu.multiprocessors)
            choices.append((clocks, splits, config))
    _, splits, config = min(choices)
    return config, splits
