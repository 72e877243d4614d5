"""Starts the devices that run Triton kernels."""

from importlib.util import find_spec

from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.backend import Backend
from gputensor.core.device import Device
from gputensor.core.errors import DeviceError


def start_emulated(device: Device) -> Backend:
    if find_spec("triton") is None:
        raise DeviceError('the emulated device needs Triton: pip install "triton>=3.6,<3.10"')
    from gputensor.backends.cuda.backend import CudaBackend
    from gputensor.backends.cuda.runtimes.emulated.runtime import EmulatedRuntime

    return CudaBackend(device, EmulatedRuntime(KNOWN_GPUS["h100"]))


def start_cuda(device: Device) -> Backend:
    raise DeviceError(f"{device} is not usable: this machine has no NVIDIA GPU")


def find_gpu() -> int | None:
    return None
