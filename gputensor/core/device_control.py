"""Waiting for devices, and looking after their memory."""

from gputensor.core.device import Device, DeviceLike, MemoryStats, started_devices, usable_device
from gputensor.core.tracing import tracing


def _chosen(op: str, device: DeviceLike | None) -> list[Device]:
    if tracing.tracer is not None:
        tracing.tracer.require_python(f"it calls gt.{op}")
    return started_devices() if device is None else [usable_device(device)]


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for the work on one device, or on all, and raise any error that it ran into."""
    for each in _chosen("synchronize", device):
        each._backend.synchronize()


def empty_cache(device: DeviceLike | None = None) -> None:
    """Give freed memory back to the driver, on one device or on all."""
    for each in _chosen("empty_cache", device):
        each._backend.empty_cache()


def memory_stats(device: DeviceLike | None = None) -> MemoryStats:
    """The memory of one device, by default the default one."""
    (device,) = _chosen("memory_stats", usable_device(device))
    held = device._memory.held()
    return MemoryStats(
        allocated_bytes=held,
        peak_bytes=device._memory.peak,
        reserved_bytes=held + device._backend.cached_bytes(),
    )
