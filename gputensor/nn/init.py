"""Initializers, as in `torch.nn.init`.

Each writes to a tensor in place, outside the graph, and gives it back. A meta tensor stays meta
and costs no draws.
"""

import math
from typing import Literal

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.ops.checks import check_choice, check_tensor
from gputensor.ops.generator import Generator
from gputensor.tensors import FloatTensor

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def _target(op: str, tensor: FloatTensor) -> FloatTensor:
    check_tensor(op, tensor, Kind.FLOAT, "tensor")
    return tensor.detach()


def constant_(tensor: FloatTensor, val: float) -> FloatTensor:
    """Fill with one number."""
    _target("constant_", tensor).fill_(val)
    return tensor


def zeros_(tensor: FloatTensor) -> FloatTensor:
    """Fill with 0."""
    return constant_(tensor, 0.0)


def ones_(tensor: FloatTensor) -> FloatTensor:
    """Fill with 1."""
    return constant_(tensor, 1.0)


def uniform_(
    tensor: FloatTensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> FloatTensor:
    """Fill with uniform draws from [a, b)."""
    if a == b:
        return constant_(tensor, a)
    _target("uniform_", tensor).copy_(tensor.rand_like(a, b, generator=generator))
    return tensor


def normal_(
    tensor: FloatTensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> FloatTensor:
    """Fill with normal draws."""
    _target("normal_", tensor).copy_(tensor.randn_like(mean, std, generator=generator))
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's std that suits an activation. `param` is leaky_relu's slope."""
    check_choice("calculate_gain", "nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return _GAINS[nonlinearity]


def _fans(op: str, tensor: FloatTensor) -> tuple[int, int]:
    """The fan-in and fan-out of a weight of shape (out, in, *kernel)."""
    check_tensor(op, tensor, Kind.FLOAT, "tensor")
    if tensor.rank < 2:
        raise ShapeError(f"{op}: needs a weight of rank 2 or more, not shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return max(inputs * math.prod(kernel), 1), max(outputs * math.prod(kernel), 1)


def xavier_uniform_(
    tensor: FloatTensor, gain: float = 1.0, generator: Generator | None = None
) -> FloatTensor:
    """Uniform draws with std = gain · √(2 / (fan_in + fan_out))."""
    bound = gain * math.sqrt(6 / sum(_fans("xavier_uniform_", tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(
    tensor: FloatTensor, gain: float = 1.0, generator: Generator | None = None
) -> FloatTensor:
    """Normal draws with std = gain · √(2 / (fan_in + fan_out))."""
    std = gain * math.sqrt(2 / sum(_fans("xavier_normal_", tensor)))
    return normal_(tensor, 0.0, std, generator)


def _kaiming_std(op: str, tensor: FloatTensor, a: float, mode: str, nonlinearity: str) -> float:
    check_choice(op, "mode", mode, ("fan_in", "fan_out"))
    fan_in, fan_out = _fans(op, tensor)
    return calculate_gain(nonlinearity, a) / math.sqrt(fan_in if mode == "fan_in" else fan_out)


def kaiming_uniform_(
    tensor: FloatTensor,
    a: float = 0.0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> FloatTensor:
    """Uniform draws with std = calculate_gain(nonlinearity, a) / √fan."""
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: FloatTensor,
    a: float = 0.0,
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> FloatTensor:
    """Normal draws with std = calculate_gain(nonlinearity, a) / √fan."""
    std = _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity)
    return normal_(tensor, 0.0, std, generator)
