"""Initializers, as in `torch.nn.init`.

Each writes to a tensor in place, outside the graph, and gives it back. A meta tensor stays meta
and costs no draws.
"""

import math
from typing import Literal

from gputensor.core.dtypes import Kind, f64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.linalg import qr
from gputensor.ops.checks import as_count, check_choice, check_tensor
from gputensor.ops.generator import Generator
from gputensor.ops.indexing.joining import band
from gputensor.ops.pointwise.elementwise import apply, filled, upcast
from gputensor.ops.pointwise.special import ndtri
from gputensor.tensors import FloatTensor

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), 1.0),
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


def trunc_normal_(
    tensor: FloatTensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> FloatTensor:
    """Fill with normal draws that lie from a to b. Those are values, not multiples of `std`."""
    target = _target("trunc_normal_", tensor)
    if not (std > 0 and a < b):
        raise ArgumentError(f"trunc_normal_: needs std > 0 and a < b, not {std=}, {a=} and {b=}")
    if a - mean > mean - b:  # floats are densest near 0, so work in the lower tail
        std = -std
    low, high = sorted(math.erfc((mean - x) / std / math.sqrt(2)) / 2 for x in (a, b))
    if low == high:
        raise ArgumentError(f"trunc_normal_: draws around {mean} never lie from {a} to {b}")
    if (outside := low + (1 - high)) > 0.1:
        quantiles = filled(target, 0, dtype=f64).rand_like(low, high, generator=generator)
        values = apply(ndtri, quantiles) * std + mean
    else:
        # On a CPU, drawing again is much the quicker. These rounds leave one in 2⁴⁰ to the clamp.
        values = upcast(target).randn_like(mean, abs(std), generator=generator)
        for _ in range(int(-40 / math.log2(outside)) if outside else 0):
            again = values.randn_like(mean, abs(std), generator=generator)
            values = ((values < a) | (values > b)).pick(again, values)
    target.copy_(values.clamp(a, b).cast(target.dtype))
    return tensor


def orthogonal_(
    tensor: FloatTensor, gain: float = 1.0, generator: Generator | None = None
) -> FloatTensor:
    """Fill with `gain` times random orthonormal rows, or columns if those are fewer.

    The dims after the first count as one.
    """
    _fans("orthogonal_", tensor)
    if tensor.is_meta or not tensor.numel():
        return tensor
    draws = upcast(tensor.detach()).randn_like(generator=generator).flatten(1)
    is_wide = draws.shape[0] < draws.shape[1]
    q, r = qr(draws.T if is_wide else draws)
    # Without the signs of R's diagonal, some orthogonal matrices would be likelier than others.
    diagonal = r.flatten()[:: len(r) + 1]
    q = (diagonal < 0).pick(-q, q) * gain
    tensor.detach().copy_((q.T if is_wide else q).reshape(tensor.shape).cast(tensor.dtype))
    return tensor


def _of_rank(op: str, tensor: FloatTensor, *ranks: int) -> FloatTensor:
    target = _target(op, tensor)
    if target.rank not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise ShapeError(f"{op}: needs a weight of rank {allowed}, not shape {tensor.shape}")
    return target


def eye_(tensor: FloatTensor) -> FloatTensor:
    """Fill a matrix with 1 on its diagonal and 0 elsewhere."""
    target = _of_rank("eye_", tensor, 2)
    rows, columns = target.shape
    target.copy_(band((rows, columns), 0, 0, target.dtype, target.device, target.is_meta))
    return tensor


def dirac_(tensor: FloatTensor, groups: int = 1) -> FloatTensor:
    """Fill a convolution's weight so that each group passes as many channels on as it can."""
    target = _of_rank("dirac_", tensor, 3, 4, 5)
    if len(target) % as_count("dirac_", "groups", groups, 1):
        raise ShapeError(f"dirac_: {len(target)} output channels do not make {groups} groups")
    if not target.is_meta:
        centres = zeros_(target)[(..., *(size // 2 for size in target.shape[2:]))]
        for group in centres.chunk(groups, 0):
            eye_(group)
    return tensor


def sparse_(
    tensor: FloatTensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> FloatTensor:
    """Fill a matrix with normal draws, but for zeros in this fraction of each column."""
    target = _of_rank("sparse_", tensor, 2)
    if not 0 <= sparsity <= 1:
        raise ArgumentError(f"sparse_: sparsity must be from 0 to 1, not {sparsity}")
    shuffled = upcast(target).rand_like(generator=generator).argsort(0)
    values = target.randn_like(0.0, std, generator=generator)
    target.copy_(values.masked_fill(shuffled < math.ceil(sparsity * len(target)), 0.0))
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


def _calculate_fan_in_and_fan_out(tensor: FloatTensor) -> tuple[int, int]:
    """Private in PyTorch too, but models' own initializers call it."""
    return _fans("_calculate_fan_in_and_fan_out", tensor)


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
