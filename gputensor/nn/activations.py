"""The activations of `nn.functional`, as modules."""

from typing import Literal

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike
from gputensor.core.errors import ShapeError
from gputensor.nn import functional as F
from gputensor.nn.init import constant_
from gputensor.nn.parameter import unwritten
from gputensor.nn.stateless import Stateless
from gputensor.tensors import FloatTensor


class _InPlace(Stateless):
    inplace = False  # for pickles that lack it

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class _AlongDim(Stateless):
    def __init__(self, dim: int) -> None:
        self.dim = dim


class ReLU(_InPlace):
    """`F.relu`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.relu(input, self.inplace)


class ReLU6(_InPlace):
    """`F.relu6`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.relu6(input, self.inplace)


class SiLU(_InPlace):
    """`F.silu`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.silu(input, self.inplace)


class SELU(_InPlace):
    """`F.selu`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.selu(input, self.inplace)


class Mish(_InPlace):
    """`F.mish`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.mish(input, self.inplace)


class Hardsigmoid(_InPlace):
    """`F.hardsigmoid`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.hardsigmoid(input, self.inplace)


class Hardswish(_InPlace):
    """`F.hardswish`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.hardswish(input, self.inplace)


class LeakyReLU(_InPlace):
    """`F.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class ELU(_InPlace):
    """`F.elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.elu(input, self.alpha, self.inplace)


class CELU(_InPlace):
    """`F.celu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.celu(input, self.alpha, self.inplace)


class Hardtanh(_InPlace):
    """`F.hardtanh`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Threshold(_InPlace):
    """`F.threshold`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


class RReLU(_InPlace):
    """`F.rrelu`."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class PReLU(Stateless):
    """`F.prelu`, with a `weight` of `num_parameters` slopes that start at `init`."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = unwritten("PReLU", (num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        constant_(self.weight, self.init)

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.prelu(input, self.weight)


class GELU(Stateless):
    """`F.gelu`: exact unless `approximate="tanh"`."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.gelu(input, self.approximate)


class GLU(Stateless):
    """`F.glu`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.glu(input, self.dim)


class Softplus(Stateless):
    """`F.softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softplus(input, self.beta, self.threshold)


class Hardshrink(Stateless):
    """`F.hardshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(Stateless):
    """`F.softshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softshrink(input, self.lambd)


class Sigmoid(Stateless):
    """`F.sigmoid`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.sigmoid(input)


class LogSigmoid(Stateless):
    """`F.logsigmoid`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.logsigmoid(input)


class Tanh(Stateless):
    """`F.tanh`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.tanh(input)


class Tanhshrink(Stateless):
    """`F.tanhshrink`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.tanhshrink(input)


class Softsign(Stateless):
    """`F.softsign`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softsign(input)


class Softmax(_AlongDim):
    """`F.softmax`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongDim):
    """`F.log_softmax`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.log_softmax(input, self.dim)


class Softmin(_AlongDim):
    """`F.softmin`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softmin(input, self.dim)


class Softmax2d(Stateless):
    """`F.softmax` over the channels of ([batch,] channels, height, width)."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        if input.rank not in (3, 4):
            raise ShapeError(f"Softmax2d: needs an input of rank 3 or 4, not shape {input.shape}")
        return F.softmax(input, -3)
