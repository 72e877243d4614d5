"""The standard's dtypes, and how they promote."""

import builtins
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

from gputensor.core import dtypes
from gputensor.core.device import Device, DeviceLike, default_device
from gputensor.core.dtypes import AnyDType, Kind, as_dtype
from gputensor.core.errors import ArgumentError, DTypeError, KindError
from gputensor.core.layout import MAX_RANK
from gputensor.tensors import Tensor

__all__ = [
    "__array_namespace_info__", "astype", "bool", "can_cast", "finfo", "float32", "float64",
    "iinfo", "int8", "int16", "int32", "int64", "isdtype", "result_type", "uint8", "uint16",
    "uint32",
]  # fmt: skip

bool, float32, float64 = dtypes.bool_, dtypes.f32, dtypes.f64
int8, int16, int32, int64 = _SIGNED = dtypes.i8, dtypes.i16, dtypes.i32, dtypes.i64
uint8, uint16, uint32 = _UNSIGNED = dtypes.u8, dtypes.u16, dtypes.u32
_FLOATS = dtypes.f16, dtypes.bf16, float32, float64
_KINDS: dict[str, tuple[AnyDType, ...]] = {
    "bool": (bool,),
    "signed integer": _SIGNED,
    "unsigned integer": _UNSIGNED,
    "integral": _SIGNED + _UNSIGNED,
    "real floating": _FLOATS,
    "complex floating": (),
    "numeric": _SIGNED + _UNSIGNED + _FLOATS,
}


def _dtype_of(x: Any) -> AnyDType:
    return x.dtype if isinstance(x, Tensor) else as_dtype(x)


def _common(a: AnyDType, b: AnyDType) -> AnyDType:
    if a.kind is not b.kind:
        raise KindError(f"dtypes {a} and {b} are of different kinds; convert one with astype")
    if a is not b and a.kind is Kind.FLOAT:
        return float64 if float64 in (a, b) else float32
    return as_dtype(np.promote_types(a._numpy, b._numpy))


def result_type(*arrays_and_dtypes: Any) -> AnyDType:
    found = [_dtype_of(x) for x in arrays_and_dtypes if not isinstance(x, int | float)]
    if not found:
        raise ArgumentError("result_type: needs at least one tensor or dtype")
    return functools.reduce(_common, found)


def promoted(*operands: Any) -> list[Any]:
    """The tensors in their common dtype. Numbers stay as they are."""
    dtype = result_type(*(x for x in operands if isinstance(x, Tensor)))
    return [x.cast(dtype) if isinstance(x, Tensor) else x for x in operands]


def can_cast(from_: Any, to: AnyDType, /) -> builtins.bool:
    source = _dtype_of(from_)
    return source.kind is to.kind and _common(source, to) is to


def astype(
    x: Tensor, dtype: AnyDType, /, *, copy: builtins.bool = True, device: DeviceLike | None = None
) -> Any:
    out = x.to(device, dtype)
    return x.copy() if copy and out is x else out


def isdtype(dtype: AnyDType, kind: Any) -> builtins.bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ArgumentError(f"isdtype: kind must be a dtype or one of {list(_KINDS)}, not {kind!r}")
    return dtype in (_KINDS[kind] if isinstance(kind, str) else (kind,))


def _limits(op: str, of: Any, kind: Kind, number: type, *names: str) -> SimpleNamespace:
    import ml_dtypes  # which knows bf16 too

    dtype = _dtype_of(of)
    if dtype.kind is not kind:
        raise DTypeError(f"{op}: {dtype} is not of kind {kind}")
    found = getattr(ml_dtypes, op)(dtype._numpy)
    values = {name: number(getattr(found, name)) for name in ("min", "max", *names)}
    return SimpleNamespace(bits=found.bits, dtype=dtype, **values)


def finfo(type: Any, /) -> SimpleNamespace:
    return _limits("finfo", type, Kind.FLOAT, float, "eps", "smallest_normal")


def iinfo(type: Any, /) -> SimpleNamespace:
    return _limits("iinfo", type, Kind.INT, int)


class __array_namespace_info__:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> list[Device]:
        """The CPU and the default device. Other GPUs are `gt.Device("cuda:1")` and so on."""
        return list(dict.fromkeys([Device("cpu"), default_device()]))

    def default_dtypes(self, *, device: DeviceLike | None = None) -> dict[str, AnyDType]:
        return {"real floating": float32, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: DeviceLike | None = None, kind: Any = None) -> dict[str, AnyDType]:
        standard = (bool, *_SIGNED, *_UNSIGNED, float32, float64)
        return {d._long_name: d for d in standard if kind is None or isdtype(d, kind)}
