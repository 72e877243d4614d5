"""A layer that is linear in each of two inputs."""

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike
from gputensor.nn import functional as F
from gputensor.nn import init
from gputensor.nn.parameter import unwritten
from gputensor.nn.stateless import Stateless
from gputensor.tensors import FloatTensor


class Bilinear(Stateless):
    """`F.bilinear`, with `weight` of shape (out_features, in1_features, in2_features)."""

    bias: FloatTensor | None

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        shape = out_features, in1_features, in2_features
        self.weight = unwritten("Bilinear", shape, device, dtype)
        offsets = unwritten("Bilinear", (out_features,), device, dtype) if bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ±1 / √in1_features."""
        bound = max(self.in1_features, 1) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                init.uniform_(parameter, -bound, bound)

    def forward(self, input1: FloatTensor, input2: FloatTensor) -> FloatTensor:
        return F.bilinear(input1, input2, self.weight, self.bias)
