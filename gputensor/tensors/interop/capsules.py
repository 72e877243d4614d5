"""The C structures inside a DLPack capsule. NumPy's own reader knows neither bf16 nor GPUs."""

import ctypes
from typing import Any

from gputensor.core.dtypes import ALL_DTYPES, AnyDType

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
VERSION = (1, 0)

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4, "bool": 6}
_DTYPES = {(_TYPE_CODES[d.name.rstrip("0123456789")], 8 * d.size_in_bytes): d for d in ALL_DTYPES}
_READ_ONLY, _IS_COPIED = 1, 2

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(ctypes.Structure):
    """DLTensor. It is valid while its capsule lives."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype(self) -> AnyDType | None:
        return _DTYPES.get((self.code, self.bits)) if self.lanes == 1 else None

    def mark_as_bf16(self) -> None:
        self.code = _TYPE_CODES["bf"]


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", Description),
    )


def look_inside(capsule: Any) -> tuple[Description, bool]:
    """The description, and whether the memory is read-only.

    The capsule is not marked as used, so it still owns the memory and frees it when it dies.
    """
    if _is_named(capsule, b"dltensor"):
        return Description.from_address(_address_in(capsule, b"dltensor")), False
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ gave {capsule!r}, not an unused DLPack capsule")
    whole = _Versioned.from_address(_address_in(capsule, b"dltensor_versioned"))
    if whole.major != VERSION[0]:
        raise BufferError(f"__dlpack__ gave DLPack {whole.major}, and {VERSION[0]} was asked for")
    return whole.description, bool(whole.flags & _READ_ONLY)


def mark_as_copied(capsule: Any) -> None:
    """So that its consumer need not copy again. Only a versioned capsule has room to say it."""
    if _is_named(capsule, b"dltensor_versioned"):
        _Versioned.from_address(_address_in(capsule, b"dltensor_versioned")).flags |= _IS_COPIED
