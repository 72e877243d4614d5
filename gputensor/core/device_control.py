"""Waiting for devices, and looking after their memory."""

from gputensor.core.device import Device, DeviceLike, started_devices, usable_device
from gputensor.core.memory import MemoryStats


def _chosen(device: DeviceLike | None) -> list[Device]:
    return started_devices() if device is None else [usable_device(device)]


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for the work on one device, or on all, and raise any error that it ran into."""
    for each in _chosen(device):
        each._backend.synchronize()


def empty_cache(device: DeviceLike | None = None) -> None:
    """Give freed memory back to the driver, on one device or on all."""
    for each in _chosen(device):
        each._backend.empty_cache()


def memory_stats(device: DeviceLike | None = None) -> MemoryStats:
    """The memory of one device, by default the default one."""
    device = usable_device(device)
    held = device._ledger.held()
    return MemoryStats(
        allocated_bytes=held,
        peak_bytes=device._ledger.peak,
        reserved_bytes=held + device._backend.cached_bytes(),
    )
