"""Registers the devices. A backend and its libraries load only when its device is first used."""

from gputensor.core.backend import Backend
from gputensor.core.device import DEVICE_TYPES, Device, DeviceType
from gputensor.core.tensor import Storage, TensorImpl


def _start_cpu(device: Device) -> Backend[Storage, TensorImpl]:
    from gputensor.backends.cpu.backend import CpuBackend

    return CpuBackend()


def _start_cuda(device: Device) -> Backend[Storage, TensorImpl]:
    from gputensor.backends.cuda.startup import start_cuda

    return start_cuda(device)


def _start_emulated(device: Device) -> Backend[Storage, TensorImpl]:
    from gputensor.backends.cuda.startup import start_emulated

    return start_emulated(device)


def _find_gpu() -> int | None:
    from gputensor.backends.cuda.startup import find_gpu

    return find_gpu()


DEVICE_TYPES["cpu"] = DeviceType(_start_cpu)
DEVICE_TYPES["cuda"] = DeviceType(_start_cuda, _find_gpu)
DEVICE_TYPES["emulated"] = DeviceType(_start_emulated)
