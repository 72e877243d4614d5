"""The best that a device does, measured: a large copy, and a large matrix product."""

from collections.abc import Callable
from functools import cache

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind, f32
from gputensor.core.grad_mode import no_grad
from gputensor.core.primitives import Matmul
from gputensor.ops.generator import Generator
from gputensor.ops.matmul import matmul_for
from gputensor.tensors.sampling import rand

# Both lie far outside the caches.
_COPIED_BYTES = {"cuda": 2**28, "cpu": 2**26}
_MATRIX_SIDE = {"cuda": 4096, "cpu": 1024}


def least_seconds(device: Device, dtype: AnyDType, bytes_moved: int, flops: int) -> float:
    """How long that work would take at the device's best."""
    computing = 0.0
    if flops and dtype.kind is Kind.FLOAT:
        computing = flops / _flops_per_second(device, dtype, matmul_for(dtype))
    return max(bytes_moved / _bytes_per_second(device), computing)


@cache
def _bytes_per_second(device: Device) -> float:
    nbytes = _COPIED_BYTES[device.type]
    source = rand(nbytes // f32.size_in_bytes, device=device, generator=Generator(0))
    target = source.copy()
    return 2 * nbytes / _best_seconds(device, lambda: target.copy_(source))


@cache
def _flops_per_second(device: Device, dtype: AnyDType, _precision: Matmul) -> float:
    side = _MATRIX_SIDE[device.type]
    matrix = rand((side, side), device=device, generator=Generator(0)).cast_float(dtype)
    return 2 * side**3 / _best_seconds(device, lambda: matrix @ matrix)


@no_grad()
def _best_seconds(device: Device, work: Callable[[], object]) -> float:
    readings = [device._backend.timed(work) for _ in range(6)]
    return min(reading() for reading in readings if reading)
