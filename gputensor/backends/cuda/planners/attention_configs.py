"""The blocks that attention's kernels may use on each architecture.

All fit the shared memory, and the first of each list also fits the registers. None has been timed.
"""

from typing import NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.core.dtypes import AnyDType, f64


class Config(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Candidates(NamedTuple):
    """For each kernel, the blocks that are worth trying. The first is the default."""

    forward: list[Config]
    query_gradient: list[Config]
    key_gradients: list[Config]

    @property
    def decoding(self) -> list[Config]:
        """For the forward kernel, where one small block holds all the queries."""
        keys, stages = min(self.forward[0].keys, 64), self.forward[0].stages
        return [Config(FEW_QUERIES, keys, warps, stages) for warps in (4, 2)]


FEW_QUERIES = 16


def _only(*configs: Config) -> Candidates:
    return Candidates(*([config] for config in configs))


_WIDEST_HALF = _only(Config(64, 32, 8, 2), Config(32, 32, 8, 2), Config(32, 32, 8, 2))

# Each table is keyed by the widest tile of a head that a row serves. Wider heads are sliced.
# With heads of 64, several programs share a multiprocessor, so that one's exponentials overlap
# another's products. With heads of 128 the products dominate, and larger blocks feed them.
_HOPPER_HALF = {
    64: Candidates(
        [
            Config(128, 64, 8, 3),
            Config(128, 64, 4, 3),
            Config(64, 64, 4, 3),
            Config(64, 128, 4, 3),
            Config(128, 128, 8, 3),
        ],
        [Config(64, 64, 4, 3), Config(128, 64, 8, 3), Config(128, 32, 4, 5)],
        [Config(64, 64, 4, 3), Config(64, 128, 8, 3), Config(32, 128, 4, 5)],
    ),
    128: Candidates(
        [Config(128, 128, 8, 3), Config(128, 64, 8, 3), Config(64, 64, 4, 3)],
        [Config(128, 64, 8, 3), Config(64, 64, 4, 2)],
        [Config(32, 128, 8, 3), Config(64, 128, 8, 3), Config(32, 64, 4, 3)],
    ),
    256: _WIDEST_HALF,
}
_AMPERE_HALF = {
    64: Candidates(
        [Config(128, 64, 8, 3), Config(128, 64, 4, 3), Config(64, 64, 4, 3)],
        [Config(128, 64, 8, 3), Config(64, 64, 4, 2)],
        [Config(32, 128, 8, 3), Config(64, 64, 4, 2)],
    ),
    128: Candidates(
        [Config(128, 32, 8, 3), Config(128, 64, 8, 2), Config(64, 64, 4, 2)],
        [Config(128, 32, 8, 2), Config(64, 32, 4, 2)],
        [Config(32, 64, 8, 2), Config(32, 64, 4, 2)],
    ),
    256: _WIDEST_HALF,
}
# A mask, dropout or narrow loads each take registers, and a mask takes shared memory too.
_BURDENED_HALF = {
    64: _only(Config(128, 32, 8, 2), Config(128, 32, 8, 2), Config(32, 64, 8, 2)),
    128: _only(Config(128, 32, 8, 2), Config(64, 32, 8, 2), Config(32, 64, 8, 2)),
}
_SINGLE = {
    64: _only(Config(64, 32, 8, 2), Config(64, 32, 8, 2), Config(32, 32, 8, 2)),
    128: _only(Config(32, 32, 8, 2), Config(32, 16, 8, 2), Config(16, 32, 8, 2)),
}
# For f64, and for GPUs before sm_80, on which Triton uses no tensor cores.
_SMALL = {64: _only(Config(32, 16, 8, 1), Config(32, 16, 8, 1), Config(16, 32, 8, 1))}


def candidates(gpu: Gpu, dtype: AnyDType, width: int, burdened: bool) -> tuple[int, Candidates]:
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
