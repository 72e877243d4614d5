"""Devices, and which of them is the default."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any, ClassVar, NamedTuple, TypeAlias

from gputensor.core.backend import Backend
from gputensor.core.concurrency import new_lock, setting
from gputensor.core.errors import DeviceError

_MOST_UNREAD = 64


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """Bytes on one device: held by tensors now, the most they ever held, and taken from the system.

    `reserved_bytes` includes the freed blocks that a GPU keeps for reuse.
    """

    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int


class MemoryCounter:
    """Counts bytes from when they are taken until they are given back."""

    __slots__ = ("_freed", "_held", "_note_freed", "peak")

    def __init__(self) -> None:
        self.peak = 0
        self._held = 0
        self._freed: list[int] = []
        self._note_freed = self._freed.append

    def take(self, nbytes: int) -> Callable[[], None]:
        """Gives a finalizer that returns them. One written in Python could swallow a Ctrl-C."""
        self._held += nbytes
        # Until `held` takes off what was freed, `_held` is an upper bound.
        if (self._held > self.peak or len(self._freed) > _MOST_UNREAD) and self.held() > self.peak:
            self.peak = self._held
        return MethodType(self._note_freed, nbytes)

    def held(self) -> int:
        while self._freed:
            try:
                freed = self._freed.pop()
            except IndexError:  # another thread took the last one
                break
            self._held -= freed
        return self._held


class DeviceType(NamedTuple):
    """How a backend offers its devices.

    `start` raises DeviceError if the device is unusable. A type with `find` has numbered devices,
    and `find` gives the number of the one to use by default, if any is usable.
    """

    start: Callable[[Device], Backend[Any, Any]]
    find: Callable[[], int | None] | None = None


DEVICE_TYPES: dict[str, DeviceType] = {}


class Device:
    """A place for tensors: `"cpu"`, `"cuda"`, `"cuda:N"` or `"emulated"`.

    It has a `type` and an `index` (None but for GPUs), and equals its name. `"cuda"` is `"cuda:0"`,
    or after `gt.distributed.init()` the rank's own GPU. Inside `with gt.Device(name):` it is this
    thread's default.
    """

    _instances: ClassVar[dict[str, Device]] = {}
    _start_lock: ClassVar[threading.RLock] = new_lock()

    type: str
    index: int | None
    _memory: MemoryCounter
    _started: Backend[Any, Any] | None

    def __new__(cls, name: DeviceLike) -> Device:
        if _scopes.stand_in is not None and _scopes.stand_in._replaces(name):
            return _scopes.stand_in
        if isinstance(name, Device):
            return name
        if isinstance(name, str) and name in cls._instances:
            return cls._instances[name]
        device = super().__new__(cls)
        device.type, device.index = _parse(name)
        device._memory, device._started = MemoryCounter(), None
        cls._instances[name] = cls._instances.setdefault(str(device), device)
        return cls._instances[name]

    @property
    def _backend(self) -> Backend[Any, Any]:
        if self._started is None:
            with self._start_lock:
                if self._started is None:
                    self._started = DEVICE_TYPES[self.type].start(self)
        return self._started

    def __enter__(self) -> Device:
        _scopes.devices += (Device(self),)
        return _scopes.devices[-1]

    def __exit__(self, *exception: object) -> None:
        _scopes.devices = _scopes.devices[:-1]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self) or (other == self.type and self is self._plain())
        return self is other

    def _plain(self) -> Device | None:
        """The device that this one's type names without a number."""
        return self._instances.get(self.type) or self._instances.get(f"{self.type}:0")

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"gt.Device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


DeviceLike: TypeAlias = Device | str


class StandIn(Device):
    """Takes the place of a type's device 0 within `standing_in`. Its maker starts it."""

    _label: str

    def __new__(cls, type_name: str, label: str) -> StandIn:
        device = object.__new__(cls)
        device.type, device.index, device._label = type_name, 0, label
        device._memory, device._started = MemoryCounter(), None
        return device

    def _replaces(self, name: DeviceLike) -> bool:
        if isinstance(name, StandIn):
            return False
        if isinstance(name, str) and name == str(self):
            return True
        type_name, index = (name.type, name.index) if isinstance(name, Device) else _parse(name)
        if type_name == self.type and index:
            raise DeviceError(f"a dry run has one GPU, so there is no {name}; use {self.type!r}")
        return type_name == self.type

    def __eq__(self, other: object) -> bool:
        names = (str(self), self.type, f"{self.type}:0")
        return other in names if isinstance(other, str) else self is other

    __hash__ = Device.__hash__

    def __str__(self) -> str:
        return f"{self.type}:0 ({self._label})"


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
    stand_in: StandIn | None = None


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
    chosen = None if device is None else usable_device(device)
    if not isinstance(chosen, StandIn):  # which is the default within its block, and never beyond
        _chosen = chosen


def requested_device() -> DeviceLike | None:
    """The default device if someone has chosen it. No GPU is looked for."""
    if _scopes.devices:
        return _scopes.devices[-1]
    return _chosen or os.environ.get("GPUTENSOR_DEVICE", "").strip() or None


def use_gpu(index: int) -> None:
    """From now on, plain `"cuda"` means this GPU, and so does the automatic choice."""
    Device._instances["cuda"] = Device(f"cuda:{index}")
    DEVICE_TYPES["cuda"] = DEVICE_TYPES["cuda"]._replace(find=lambda: index)
    _discover_default.cache_clear()


def standing_in(device: StandIn) -> AbstractContextManager[None]:
    """In this thread, make `device` the default and the only device of its type."""
    return setting(_scopes, stand_in=device, devices=(*_scopes.devices, device))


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
