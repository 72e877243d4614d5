"""Convolution layers, with PyTorch's arguments, weight layouts and initial values."""

from typing import Any, ClassVar

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike
from gputensor.core.errors import ArgumentError
from gputensor.nn import functional as F
from gputensor.nn.functional.channel_norms import as_groups
from gputensor.nn.functional.pooling import Sizes, as_sizes
from gputensor.nn.layers import _Affine
from gputensor.nn.parameter import unwritten
from gputensor.ops.checks import as_size, check_choice
from gputensor.tensors import FloatTensor


class _Convolution(_Affine):
    padding: Any  # sizes, or "same" or "valid"

    _dims: ClassVar[int] = 2
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        op, dims = type(self).__name__, self._dims
        check_choice(op, "padding_mode", padding_mode, ("zeros",))
        self.in_channels = as_size(op, "in_channels", in_channels)
        self.out_channels = as_size(op, "out_channels", out_channels)
        self.kernel_size = as_sizes(op, "kernel_size", kernel_size, dims)
        self.stride = as_sizes(op, "stride", stride, dims)
        self.dilation = as_sizes(op, "dilation", dilation, dims)
        if isinstance(padding, str) and not self._transposed:
            check_choice(op, "padding", padding, ("same", "valid"))
            if padding == "same" and max(self.stride) > 1:
                raise ArgumentError(f"{op}: padding 'same' needs stride 1, not {stride}")
            self.padding = padding
        else:
            self.padding = as_sizes(op, "padding", padding, dims, least=0)
        whole, grouped = (self.out_channels, self.in_channels)[:: -1 if self._transposed else 1]
        as_groups(op, groups, whole)
        self.groups, self.padding_mode = as_groups(op, groups, grouped), padding_mode
        shape = (whole, grouped // self.groups, *self.kernel_size)
        self.weight = unwritten(op, shape, device, dtype)
        offsets = unwritten(op, (out_channels,), device, dtype) if bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        shown = [f"{sizes}, stride={self.stride}"]
        for name, plain in (("padding", 0), ("dilation", 1), ("output_padding", 0)):
            if set(value := getattr(self, name, [plain])) != {plain}:
                shown.append(f"{name}={value}")
        shown += [f"groups={self.groups}"] * (self.groups > 1)
        return ", ".join(shown + ["bias=False"] * (self.bias is None))


class Conv1d(_Convolution):
    """`F.conv1d`, with `weight` of shape (out_channels, in_channels / groups, kernel_size)."""

    _dims = 1

    def forward(self, input: FloatTensor) -> FloatTensor:
        options = self.stride, self.padding, self.dilation, self.groups
        return F.conv1d(input, self.weight, self.bias, *options)


class Conv2d(_Convolution):
    """`F.conv2d`, with `weight` of shape (out_channels, in_channels / groups, *kernel_size)."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        options = self.stride, self.padding, self.dilation, self.groups
        return F.conv2d(input, self.weight, self.bias, *options)


class ConvTranspose2d(_Convolution):
    """`F.conv_transpose2d`, with `weight` (in_channels, out_channels / groups, *kernel_size)."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.output_padding = as_sizes("ConvTranspose2d", "output_padding", output_padding, 2, 0)
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)

    def forward(self, input: FloatTensor) -> FloatTensor:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return F.conv_transpose2d(input, self.weight, self.bias, *options)
