"""Chooses a matrix product's kernel, its blocks, and how far to split K."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gputensor.backends.cuda.gpus import KB, Gpu
from gputensor.backends.cuda.plan import Plan, size_class
from gputensor.backends.cuda.planners.matmul_configs import Config, configs, persistent_configs
from gputensor.core.dtypes import AnyDType, Kind, i64
from gputensor.core.rounding import ceil_div


class Epilogue(NamedTuple):
    """What becomes of a sum. Sizes are bytes for each element of the result."""

    steps: int = 0  # of its elementwise program
    stored: int = 2  # one of each dtype among the outputs, since those share their shared memory
    loaded: int = 0  # of the extras that vary along both dims
    has_extras: bool = False


class Problem(NamedTuple):
    """All that the choice may depend on, besides the GPU."""

    dtype: AnyDType
    batches: int
    m: int
    n: int
    k: int
    tf32: bool = False
    transposed: tuple[bool, bool] = (False, False)  # whether memory runs down a's columns, and b's
    wide_loads: bool = True
    wide_stores: bool = True
    describable: bool = False  # whether the operands and the outputs all meet the TMA's rules
    row_sums: bool = False
    epilogue: Epilogue = Epilogue()

    @property
    def compute(self) -> AnyDType:
        return sum_dtype(self.dtype)


class Choice(NamedTuple):
    config: Config
    splits: int


_LAUNCH_CLOCKS = 5000
_TILE_CLOCKS = 1500  # filling the pipeline, and storing the tile
_DESCRIBING_CLOCKS = 3000  # making the descriptors, and filling the pipeline once
_PERSISTENT_TILE_CLOCKS = 500
_STEPS_PER_CLOCK = 40  # of an epilogue: 128 lanes, and about three instructions to a step
_BYTES_PER_CLOCK = 16  # one multiprocessor's share of the memory's bandwidth
_SHORTEST_SPLIT = 256
_SPLITS_TO_TIME = 3  # for each config

_SHORT_EPILOGUE_STEPS = 24
_NARROWEST_SLICE = 32
_MOST_STAGED_BYTES = 32 * KB
_ROW_SUM_BYTES = 2 * KB  # the block of ones
_PARTIAL_SUMS = Epilogue(stored=4)


def sum_dtype(dtype: AnyDType) -> AnyDType:
    return dtype._compute if dtype.kind is Kind.FLOAT else i64


def choose_config(plan: Plan, problem: Problem) -> Choice:
    choices = candidates(plan.gpu, problem)
    return choose_among(plan, "matmul", problem, ranked(plan.gpu, problem, choices))


def choose_among(plan: Plan, op: str, problem: Problem, choices: Iterable[Choice]) -> Choice:
    """The first, unless it was timed against the earliest few splits of each config, and lost."""
    offered, counts = [], Counter[Config]()
    for choice in choices:
        counts[choice.config] += 1
        if counts[choice.config] <= _SPLITS_TO_TIME:
            offered.append(choice)
    batches, m, n, k = map(size_class, (problem.batches, problem.m, problem.n, problem.k))
    return plan.choose(f"{op} {problem._replace(batches=batches, m=m, n=n, k=k)}", offered)


def candidates(gpu: Gpu, problem: Problem) -> list[Choice]:
    table = configs(gpu, problem.dtype, problem.tf32, problem.wide_loads, problem.wide_stores)
    if problem.describable:
        table += persistent_configs(gpu, problem.dtype)
    choices = with_splits(gpu, problem, table)
    return [choice for choice in choices if slice_width(gpu, problem, choice)]


def with_splits(gpu: Gpu, problem: Problem, table: Iterable[Config]) -> list[Choice]:
    """Each config with each number of splits that leaves none empty, up to a few waves."""
    choices = []
    for config in table:
        blocks = ceil_div(problem.k, config.k)
        to_fill_gpu = 4 * gpu.multiprocessors // tile_count(problem, config)
        most = max(min(to_fill_gpu, problem.k // _SHORTEST_SPLIT), 1)
        counts = {ceil_div(blocks, ceil_div(blocks, splits)) for splits in range(1, most + 1)}
        choices += [Choice(config, splits) for splits in sorted(counts)]
    return choices


def ranked(gpu: Gpu, problem: Problem, choices: Iterable[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda each: (estimated_clocks(gpu, problem, each), each.splits))


def estimated_clocks(gpu: Gpu, problem: Problem, choice: Choice) -> int:
    """Tiles run in waves, so a few large ones leave most of the GPU idle.

    Splitting K fills it, at the cost of writing and reading partial sums.
    """
    config, splits = choice
    side_by_side, area = config.resident or 1, config.m * config.n
    waves = ceil_div(tile_count(problem, config) * splits, side_by_side * gpu.multiprocessors)
    multiplying = area * config.k * ceil_div(problem.k, splits * config.k) // config.rate
    epilogue = _epilogue(problem, choice)
    finishing = area * epilogue.steps // _STEPS_PER_CLOCK
    finishing += area * epilogue.loaded // _BYTES_PER_CLOCK
    finishing += _PERSISTENT_TILE_CLOCKS if config.resident else _TILE_CLOCKS
    clocks = waves * (side_by_side * multiplying + finishing)
    if config.resident:
        clocks += _DESCRIBING_CLOCKS
    if splits > 1:
        elements = problem.batches * problem.m * problem.n
        moved = elements * (2 * splits * problem.compute.size_in_bytes + problem.epilogue.loaded)
        adding = moved // _BYTES_PER_CLOCK + elements * problem.epilogue.steps // _STEPS_PER_CLOCK
        clocks += _LAUNCH_CLOCKS + adding // gpu.multiprocessors
    return clocks


def tile_count(problem: Problem, config: Config) -> int:
    return problem.batches * ceil_div(problem.m, config.m) * ceil_div(problem.n, config.n)


def slice_width(gpu: Gpu, problem: Problem, choice: Choice) -> int:
    """The columns that go through the epilogue at once, or 0 if it leaves these blocks no room."""
    config, epilogue = choice.config, _epilogue(problem, choice)
    sums_to_a_thread = 16 if epilogue.steps > _SHORT_EPILOGUE_STEPS else 32  # more would spill
    width = sums_to_a_thread * 32 * config.warps // config.m
    if not config.resident:
        return width
    # The persistent kernel's stages stay in use meanwhile, and a slice passes through the rest.
    stages = config.stages * (config.m + config.n) * config.k * problem.dtype.size_in_bytes
    room = (gpu.shared_memory + KB) // config.resident - KB - stages  # the GPU keeps 1 KB of each
    room -= _ROW_SUM_BYTES * problem.row_sums
    # The compiler moves extras and row sums between threads through as much as it sees fit.
    spare = _MOST_STAGED_BYTES if epilogue.has_extras or problem.row_sums else 0
    room = min(room, _MOST_STAGED_BYTES, gpu.shared_memory - KB - stages - spare)
    width = width if epilogue.steps else config.n
    column_bytes = config.m * (epilogue.stored + epilogue.loaded)
    while width >= _NARROWEST_SLICE and width * column_bytes > room:
        width //= 2
    return width if width >= _NARROWEST_SLICE else 0


def _epilogue(problem: Problem, choice: Choice) -> Epilogue:
    return problem.epilogue if choice.splits == 1 else _PARTIAL_SUMS
