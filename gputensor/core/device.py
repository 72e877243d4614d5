"""Devices, and which of them is the default."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from gputensor.core.backend import Backend
from gputensor.core.errors import DeviceError
from gputensor.core.memory import Ledger


class DeviceType(NamedTuple):
    """How a backend offers its devices.

    `start` raises DeviceError if the device is unusable. A type with `find` has numbered devices,
    and `find` gives the number of the one to use by default, if any is usable.
    """

    start: Callable[[Device], Backend]
    find: Callable[[], int | None] | None = None


DEVICE_TYPES: dict[str, DeviceType] = {}


class Device:
    """A place for tensors: `"cpu"`, `"cuda"`, `"cuda:N"` or `"emulated"`.

    It has a `type` and an `index` (None but for GPUs), and equals its name. `"cuda"` is `"cuda:0"`.
    Inside `with gt.Device(name):` it is this thread's default.
    """

    _instances: ClassVar[dict[str, Device]] = {}
    _start_lock: ClassVar[threading.RLock] = threading.RLock()

    type: str
    index: int | None
    _ledger: Ledger
    _started: Backend | None

    def __new__(cls, name: DeviceLike) -> Device:
        if isinstance(name, Device):
            return name
        if isinstance(name, str) and name in cls._instances:
            return cls._instances[name]
        device = super().__new__(cls)
        device.type, device.index = _parse(name)
        device._ledger, device._started = Ledger(), None
        cls._instances[name] = cls._instances.setdefault(str(device), device)
        return cls._instances[name]

    @property
    def _backend(self) -> Backend:
        if self._started is None:
            with self._start_lock:
                if self._started is None:
                    self._started = DEVICE_TYPES[self.type].start(self)
        return self._started

    def __enter__(self) -> Self:
        _scopes.devices += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.devices = _scopes.devices[:-1]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self) or (other == self.type and self.index == 0)
        return self is other

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"gt.Device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


DeviceLike: TypeAlias = Device | str


def _parse(name: object) -> tuple[str, int | None]:
    if isinstance(name, str):
        type_name, colon, number = name.partition(":")
        if type_name in DEVICE_TYPES:
            if DEVICE_TYPES[type_name].find is None:
                if not colon:
                    return type_name, None
            elif not colon or number.isdecimal():
                return type_name, int(number or 0)
    raise DeviceError(f"{name!r} is not a device; use 'cuda', 'cuda:N', 'cpu' or 'emulated'")


class _Scopes(threading.local):
    devices: tuple[Device, ...] = ()


_scopes = _Scopes()
_chosen: Device | None = None


def default_device() -> Device:
    """The device that new tensors go to.

    That is the innermost `with gt.Device(...)`, else the one given to `set_default_device`, else
    the variable GPUTENSOR_DEVICE, else the first usable GPU, else the CPU.
    """
    if _scopes.devices:
        return _scopes.devices[-1]
    return _chosen or _discover_default()


def set_default_device(device: DeviceLike | None) -> None:
    """Send new tensors to `device`, in every thread. None restores the automatic choice."""
    global _chosen
    _chosen = None if device is None else usable_device(device)


def usable_device(device: DeviceLike | None) -> Device:
    """The named device, or the default for None. Raises DeviceError if it cannot be started."""
    device = default_device() if device is None else Device(device)
    _ = device._backend
    return device


def started_devices() -> list[Device]:
    return [device for device in dict.fromkeys(Device._instances.values()) if device._started]


@cache
def _discover_default() -> Device:
    if name := os.environ.get("GPUTENSOR_DEVICE", "").strip():
        try:
            return Device(name)
        except DeviceError as error:
            raise DeviceError(f"GPUTENSOR_DEVICE: {error}") from None
    for type_name, device_type in DEVICE_TYPES.items():
        if device_type.find and (index := device_type.find()) is not None:
            return Device(f"{type_name}:{index}")
    return Device("cpu")
