"""The activations of `nn.functional`, as modules."""

from typing import Literal

from gputensor.nn import functional as F
from gputensor.nn.module import Module
from gputensor.tensors import FloatTensor


class ReLU(Module):
    """`F.relu`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.relu(input)


class LeakyReLU(Module):
    """`F.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.leaky_relu(input, self.negative_slope)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class ELU(Module):
    """`F.elu`."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.elu(input, self.alpha)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class GELU(Module):
    """`F.gelu`: exact unless `approximate="tanh"`."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class SiLU(Module):
    """`F.silu`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.silu(input)


class Sigmoid(Module):
    """`F.sigmoid`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.sigmoid(input)


class Tanh(Module):
    """`F.tanh`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.tanh(input)


class Softplus(Module):
    """`F.softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softplus(input, self.beta, self.threshold)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, threshold={self.threshold}"


class _AlongDim(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Softmax(_AlongDim):
    """`F.softmax`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.softmax(input, self.dim)


class LogSoftmax(_AlongDim):
    """`F.log_softmax`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.log_softmax(input, self.dim)
