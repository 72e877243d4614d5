"""The blocks that a matrix product may use on each architecture."""

from typing import NamedTuple

from gputensor.backends.cuda.gpus import Gpu
from gputensor.core.dtypes import AnyDType, Kind, f64


class Config(NamedTuple):
    """`rate` is an estimate, not a measurement: multiply-adds a clock on one multiprocessor.

    `resident` is 0 for the pointer kernel. Otherwise the blocks are for the persistent kernel, with
    that many programs to a multiprocessor.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    rate: int
    resident: int = 0


# Each table goes from large blocks, which reuse their loads best, to one for a few rows. At their
# peak, the tensor cores of sm_80 take 1024 multiply-adds of halves a clock, and sm_90's twice that.
_AMPERE_HALF = (
    Config(128, 256, 32, 8, 4, 850),
    Config(128, 128, 32, 4, 4, 780),
    Config(64, 64, 64, 4, 4, 500),
    Config(16, 32, 128, 4, 5, 150),
)
_HOPPER_HALF = (
    Config(128, 256, 64, 8, 3, 1500),
    Config(128, 128, 64, 8, 3, 1250),
    Config(64, 64, 64, 4, 4, 700),
    Config(16, 32, 128, 4, 5, 150),
)
_HOPPER_PERSISTENT = (
    Config(128, 256, 64, 8, 4, 1700, resident=1),
    Config(128, 256, 64, 8, 3, 1650, resident=1),
    Config(128, 128, 64, 4, 3, 1500, resident=2),  # one multiplies during the other's epilogue
    Config(128, 128, 64, 8, 4, 1400, resident=1),
)
_BLACKWELL_HALF = tuple(config._replace(rate=2 * config.rate) for config in _HOPPER_HALF)
_BLACKWELL_PERSISTENT = (
    Config(128, 256, 64, 8, 4, 3400, resident=1),
    Config(128, 256, 64, 8, 3, 3300, resident=1),
    Config(128, 128, 64, 8, 4, 2800, resident=1),
)

# For halves with 16-byte loads, from each architecture up to the next one that is listed. sm_120
# has the matrix instructions and the shared memory of sm_86, not those of sm_100.
_HALVES = {
    80: _AMPERE_HALF,
    90: _HOPPER_HALF + _HOPPER_PERSISTENT,
    100: _BLACKWELL_HALF + _BLACKWELL_PERSISTENT,
    120: (*_AMPERE_HALF, Config(128, 128, 32, 8, 4, 780, resident=1)),
}

# Loads that are not 16 bytes wide pass through registers, which large blocks have none left for.
_UNALIGNED_HALF = (Config(128, 128, 32, 8, 2, 400), Config(64, 64, 32, 4, 2, 250))
_TF32 = (Config(128, 128, 32, 8, 3, 400), Config(64, 64, 32, 4, 3, 250))
_F32 = (Config(128, 128, 16, 8, 3, 60), Config(64, 64, 16, 8, 3, 45), Config(16, 64, 32, 4, 3, 20))
_F64 = (Config(64, 64, 16, 8, 3, 30),)
_INT = (Config(64, 64, 1, 8, 1, 8),)
_TURING = (Config(64, 64, 16, 8, 2, 30),)  # Triton uses no tensor cores before sm_80


def multiplies_from_shared(gpu: Gpu) -> bool:
    return 90 <= gpu.arch < 120


def configs(
    gpu: Gpu, dtype: AnyDType, tf32: bool, wide_loads: bool, wide_stores: bool
) -> tuple[Config, ...]:
    """The pointer kernel's blocks, given whether loads and stores can be 16 bytes wide."""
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
    halves = tuple(config for config in _halves(gpu) if not config.resident)
    # A narrow store needs an address for each element, and 64 to a thread are all that fit.
    return halves if wide_stores else (halves[1]._replace(warps=8), *halves[2:])


def persistent_configs(gpu: Gpu, dtype: AnyDType) -> tuple[Config, ...]:
    is_half = dtype.kind is Kind.FLOAT and dtype.size_in_bytes == 2
    return tuple(config for config in _halves(gpu) if config.resident and is_half)


def _halves(gpu: Gpu) -> tuple[Config, ...]:
    return next((table for arch, table in reversed(_HALVES.items()) if arch <= gpu.arch), ())
