"""The blocks that a convolution may use on each architecture, and the choice among them.

A convolution is described as the matrix product that it amounts to. Its rows are pixels and its
columns filters, except in a weight's gradient: there the rows are filters, the sum runs over
pixels, and the first operand is `transposed`.
"""

from functools import partial

from gputensor.backends.cuda.gpus import Gpu
from gputensor.backends.cuda.plan import Plan
from gputensor.backends.cuda.planners.matmul_choice import (
    Choice,
    Problem,
    choose_among,
    estimated_clocks,
    with_splits,
)
from gputensor.backends.cuda.planners.matmul_configs import Config
from gputensor.core.dtypes import f64

# Layers of 64 filters are common, so there is a tall block for their results and a wide one for
# their weights. Rates are those of the matmul's nearest blocks, less a tenth for finding windows.
_AMPERE = (
    Config(128, 256, 32, 8, 4, 760),
    Config(128, 128, 32, 4, 4, 700),
    Config(256, 64, 32, 8, 4, 600),
    Config(64, 64, 64, 4, 4, 450),
    Config(128, 16, 32, 4, 4, 200),
)
_AMPERE_WEIGHTS = (
    Config(128, 128, 32, 4, 4, 700),
    Config(64, 128, 32, 4, 4, 550),
    Config(64, 64, 64, 4, 4, 450),
    Config(16, 64, 64, 4, 4, 170),
)
_HOPPER = (
    Config(128, 256, 64, 8, 3, 1350),
    Config(128, 128, 64, 8, 3, 1130),
    Config(128, 64, 64, 4, 3, 850),
    Config(64, 64, 64, 4, 4, 630),
    Config(128, 16, 32, 4, 4, 280),
)
_HOPPER_WEIGHTS = (
    Config(128, 256, 64, 8, 3, 1350),
    Config(128, 128, 64, 8, 3, 1130),
    Config(64, 128, 64, 4, 4, 850),
    Config(64, 64, 64, 4, 4, 630),
    Config(16, 64, 64, 4, 4, 170),
)
_TF32 = (Config(128, 128, 32, 8, 3, 360), Config(64, 64, 32, 4, 3, 220))
_F32 = (Config(128, 64, 16, 8, 3, 48), Config(64, 64, 16, 8, 3, 40))
_F32_WEIGHTS = (Config(128, 128, 16, 8, 3, 55), _F32[1])
_F64 = (Config(64, 64, 16, 8, 3, 30),)
_TURING = (Config(64, 64, 16, 8, 2, 30),)

# For halves: (blocks for images, blocks for weights), from each architecture up to the next one.
_HALVES = {
    80: (_AMPERE, _AMPERE_WEIGHTS),
    90: (_HOPPER, _HOPPER_WEIGHTS),
    120: (_AMPERE, _AMPERE_WEIGHTS),
}


def choose_config(plan: Plan, problem: Problem) -> Choice:
    """The one place where the choice is made. Any of the candidates gives a right result."""
    choices = sorted(candidates(plan.gpu, problem), key=partial(_clocks, plan.gpu, problem))
    return choose_among(plan, "convolution", problem, choices)


def candidates(gpu: Gpu, problem: Problem) -> list[Choice]:
    table = configs(gpu, problem)
    if problem.transposed[0]:
        return with_splits(gpu, problem, table)
    return [Choice(config, 1) for config in table]


def configs(gpu: Gpu, problem: Problem) -> tuple[Config, ...]:
    if problem.dtype is f64:
        return _F64
    if gpu.arch < 80:
        return _TURING
    if problem.dtype.size_in_bytes == 4:
        return _TF32 if problem.tf32 else (_F32, _F32_WEIGHTS)[problem.transposed[0]]
    tables = next(tables for arch, tables in reversed(_HALVES.items()) if arch <= gpu.arch)
    return tables[problem.transposed[0]]


def _clocks(gpu: Gpu, problem: Problem, choice: Choice) -> int:
    """Programs of four warps reach their rate in pairs: one finds windows, the other multiplies."""
    config, splits = choice
    if config.warps == 4:
        gpu = gpu._replace(multiprocessors=2 * gpu.multiprocessors)
        config = config._replace(rate=config.rate // 2)
    return estimated_clocks(gpu, problem, Choice(config, splits))
