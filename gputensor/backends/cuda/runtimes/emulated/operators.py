"""Short cuts for the commonest tensor operators.

Triton's front end spends far longer on types and broadcasting than NumPy does on the op. These go
straight to NumPy where the result's type is beyond doubt, and leave every other case to Triton.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.runtimes.emulated import arithmetic
from gputensor.backends.cuda.runtimes.emulated.builder import advance
from gputensor.backends.cuda.runtimes.emulated.values import (
    NUMPY_TYPES,
    Array,
    Handle,
    make_tensor,
    tensor_of,
)

Method: TypeAlias = Callable[..., Any]

_FLOATS = ("fp32", "fp64")
_INTS = ("int32", "int64", "uint32", "uint64")
_NUMBERS = _FLOATS + _INTS
_BITS = (*_INTS, "int1")
_WHOLE_DIM = slice(None)


class _Operator(NamedTuple):
    function: Any
    types: tuple[str, ...]
    may_overflow: bool = False


_OPERATORS = {
    "add": _Operator(np.add, _NUMBERS, may_overflow=True),
    "sub": _Operator(np.subtract, _NUMBERS, may_overflow=True),
    "mul": _Operator(np.multiply, _NUMBERS, may_overflow=True),
    "truediv": _Operator(np.divide, _FLOATS),
    "floordiv": _Operator(arithmetic.divide, _INTS),
    "mod": _Operator(arithmetic.remainder, _INTS),
    "and": _Operator(np.bitwise_and, _BITS),
    "or": _Operator(np.bitwise_or, _BITS),
    "xor": _Operator(np.bitwise_xor, _BITS),
    "lt": _Operator(np.less, _NUMBERS),
    "le": _Operator(np.less_equal, _NUMBERS),
    "gt": _Operator(np.greater, _NUMBERS),
    "ge": _Operator(np.greater_equal, _NUMBERS),
    "eq": _Operator(np.equal, _NUMBERS),
    "ne": _Operator(np.not_equal, _NUMBERS),
}


def short_cuts(general: dict[str, Method]) -> dict[str, Method]:
    """Faster forms of some of `tl.tensor`'s methods, given the general ones."""
    methods = {}
    for name, operator in _OPERATORS.items():
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if method in general:
                methods[method] = _binary(operator, reflected, general[method])
    methods["__add__"] = _pointer_sum(methods["__add__"])
    methods["__getitem__"] = _subscript(general["__getitem__"])
    methods["to"] = _conversion(general["to"])
    return methods


@lru_cache(maxsize=1024, typed=True)
def _constant(value: float, type_name: str) -> Array | None:
    """A Python number as an operand of this type, if every op and version reads it that way."""
    if type_name in _FLOATS:
        # Zero has two signs, and some ops round a constant to f32 first.
        clear = 1e-30 < abs(value) < 2**24 and (type_name == "fp32" or type(value) is int)
        clear |= value == 0 and type(value) is int
    else:
        lowest = -(2**31) if type_name in ("int32", "int64") else 0
        clear = type_name in _INTS and type(value) is int and lowest <= value < 2**31
    return np.array([value], NUMPY_TYPES[type_name]) if clear else None


def _binary(operator: _Operator, reflected: bool, general: Method) -> Method:
    functions = dict.fromkeys(operator.types, operator.function)
    if operator.may_overflow:
        checked = partial(arithmetic.check_overflow, operator.function)
        functions |= {"int32": checked, "uint32": checked}

    def method(x: tl.tensor, y: Any) -> Any:
        type_name, is_block = x.dtype.name, x._dims
        if type(y) is tl.tensor:
            other, is_block = y.handle.data, is_block or y._dims
            if y.dtype.name != type_name:
                if {type_name, y.dtype.name} != {"int32", "int64"}:
                    return general(x, y)
                type_name = "int64"  # as NumPy promotes
        else:
            other = _constant(y, type_name) if type(y) in (int, float) else None
        if other is None or type_name not in functions:
            return general(x, y)
        a, b = (other, x.handle.data) if reflected else (x.handle.data, other)
        result = functions[type_name](a, b)
        return tensor_of(result, result.shape if is_block else ())

    return method


def _pointer_sum(general: Method) -> Method:
    def method(x: tl.tensor, y: Any) -> Any:
        if not (x.dtype.is_ptr() and type(y) is tl.tensor and y.dtype.name in _INTS):
            return general(x, y)
        addresses = advance(x.handle, y.handle.data)
        shape = addresses.shape if x._dims or y._dims else ()
        return make_tensor(Handle(addresses, x.handle.dtype), x.dtype, shape)

    return method


def _subscript(general: Method) -> Method:
    def method(x: tl.tensor, index: Any) -> Any:
        if len(x._dims) != 1 or index not in ((None, _WHOLE_DIM), (_WHOLE_DIM, None)):
            return general(x, index)
        data = x.handle.data[index]
        return make_tensor(Handle(data, x.handle.dtype), x.dtype, data.shape)

    return method


def _conversion(general: Method) -> Method:
    def method(x: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and x.dtype.name in _NUMBERS:
            type_name = getattr(args[0], "name", None)
            if type_name in _NUMBERS:
                return tensor_of(arithmetic.convert(x.handle.data, NUMPY_TYPES[type_name]), x._dims)
        return general(x, *args, **kwargs)

    return method
