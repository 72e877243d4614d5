"""Waiting for devices, and looking after their memory."""

from gputensor.core.device import Device, DeviceLike, MemoryStats, started_devices, usable_device
from gputensor.core.tracing import tracing


def _require_python(op: str) -> None:
    if tracing.tracer is not None:
        tracing.tracer.require_python(f"it calls gt.{op}")


def _chosen(device: DeviceLike | None) -> list[Device]:
    return started_devices() if device is None else [usable_device(device)]


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for the work on one device, or on all, and raise any error that it ran into."""
    _require_python("synchronize")
    for each in _chosen(device):
        each._backend.synchronize()


def empty_cache(device: DeviceLike | None = None) -> None:
    """Give freed memory back to the driver, on one device or on all."""
    _require_python("empty_cache")
    for each in _chosen(device):
        each._backend.empty_cache()


def memory_stats(device: DeviceLike | None = None) -> MemoryStats:
    """The memory of one device, by default the default one."""
    _require_python("memory_stats")
    device = usable_device(device)
    held = device._memory.held()
    return MemoryStats(
        allocated_bytes=held,
        peak_bytes=device._memory.peak,
        reserved_bytes=held + device._backend.cached_bytes(),
    )
