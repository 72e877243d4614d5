"""NumPy stand-ins for the functions of NVIDIA's libdevice."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.runtimes.emulated import arithmetic
from gputensor.backends.cuda.runtimes.emulated.builder import SEMANTIC
from gputensor.backends.cuda.runtimes.emulated.errors import Violation
from gputensor.backends.cuda.runtimes.emulated.values import Array, tensor_of

_AS_IN_NUMPY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt hypot pow sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh"
)
_EXACT_IN_NUMPY = "abs rint floor ceil trunc fmod copysign nextafter isnan isinf"


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ROUNDED: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "tan")},
    "fast_dividef": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10.0**x,
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: arithmetic.in_f64(function) for name, function in _ROUNDED.items()},
    **{name: getattr(np, name) for name in _EXACT_IN_NUMPY.split()},
    "erf": arithmetic.erf,
    "fma": arithmetic.fused_multiply_add,
    "nearbyint": np.rint,
    "llrint": lambda x: arithmetic.convert(np.rint(x), np.dtype(np.int64)),
    "round": _round_half_away,
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "rcp_rn": np.reciprocal,
}


def stand_in(name: str) -> Callable[..., tl.tensor]:
    def call(*arguments: Any) -> tl.tensor:
        if name not in _FUNCTIONS:
            raise Violation(f"libdevice.{name} is not emulated, so this kernel runs only on a GPU")
        tensors = [SEMANTIC.to_tensor(argument) for argument in arguments]
        types = [tensor.dtype.name for tensor in tensors]
        int_power = name == "pow" and types in (["fp32", "int32"], ["fp64", "int32"])
        if set(types) not in ({"fp32"}, {"fp64"}) and not int_power:
            raise Violation(f"libdevice.{name} takes all fp32 or all fp64, not {', '.join(types)}")
        result = _FUNCTIONS[name](*(tensor.handle.data for tensor in tensors))
        return tensor_of(result, result.shape if any(tensor._dims for tensor in tensors) else ())

    return call
