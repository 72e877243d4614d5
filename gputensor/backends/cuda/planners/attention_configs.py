"""The blocks of attention's kernels on each architecture.

They are chosen to fit the shared memory and the registers, and have not been timed.
"""

from typing import NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.core.dtypes import AnyDType, f64


class Config(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Configs(NamedTuple):
    forward: Config
    query_gradient: Config
    key_gradients: Config


# Each table is keyed by the widest tile of a head that a row serves. Wider heads are sliced.
_HOPPER_HALF = {
    64: Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 3), Config(64, 128, 8, 3)),
    128: Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 3), Config(32, 128, 8, 3)),
    256: Configs(Config(64, 32, 8, 2), Config(32, 32, 8, 2), Config(32, 32, 8, 2)),
}
_AMPERE_HALF = {
    64: Configs(Config(128, 64, 8, 3), Config(128, 64, 8, 3), Config(32, 128, 8, 3)),
    128: Configs(Config(128, 32, 8, 3), Config(128, 32, 8, 2), Config(32, 64, 8, 2)),
    256: Configs(Config(64, 32, 8, 2), Config(32, 32, 8, 2), Config(32, 32, 8, 2)),
}
# A mask, dropout or narrow loads each take registers, and a mask takes shared memory too.
_BURDENED_HALF = {
    64: Configs(Config(128, 32, 8, 2), Config(128, 32, 8, 2), Config(32, 64, 8, 2)),
    128: Configs(Config(128, 32, 8, 2), Config(64, 32, 8, 2), Config(32, 64, 8, 2)),
}
_SINGLE = {
    64: Configs(Config(64, 32, 8, 2), Config(64, 32, 8, 2), Config(32, 32, 8, 2)),
    128: Configs(Config(32, 32, 8, 2), Config(32, 16, 8, 2), Config(16, 32, 8, 2)),
}
# For f64, and for GPUs before sm_80, on which Triton uses no tensor cores.
_SMALL = {64: Configs(Config(32, 16, 8, 1), Config(32, 16, 8, 1), Config(16, 32, 8, 1))}

FEW_QUERIES = 16


def choose_configs(gpu: Gpu, dtype: AnyDType, width: int, burdened: bool) -> tuple[int, Configs]:
    """The widest tile, and the blocks, for heads of this width."""
    if dtype is f64 or gpu.arch < 80:
        table = _SMALL
    elif dtype.size_in_bytes == 4:
        table = _SINGLE
    elif burdened:
        table = _BURDENED_HALF
    else:  # sm_120 has the matrix instructions and the shared memory of sm_86
        table = _HOPPER_HALF if 90 <= gpu.arch < 120 else _AMPERE_HALF
    # A slice is loaded beside the tile that the program holds, so it must be a narrow one.
    widest = min((most for most in table if width <= most), default=min(table))
    return widest, table[widest]


def for_few_queries(config: Config) -> Config:
    return config._replace(queries=FEW_QUERIES, warps=4)
