"""Convolution layers, with PyTorch's arguments, weight layouts and initial values."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.nn import functional as F
from gputensor.nn.functional.channel_norms import as_groups
from gputensor.nn.functional.windows import Sizes, as_sizes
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
        modes = ("zeros",) if self._transposed else ("zeros", "reflect", "replicate", "circular")
        check_choice(op, "padding_mode", padding_mode, modes)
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
        shown += ["bias=False"] * (self.bias is None)
        shown += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join(shown)

    def _arguments(self, x: FloatTensor) -> tuple[Any, ...]:
        """Those of the function. The kernels pad with zeros, so any other padding is done here."""
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            if padding == "same":
                totals = [(k - 1) * step for k, step in zip(self.kernel_size, self.dilation)]
            else:
                totals = [2 * width for width in padding]
            widths = [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
            x, padding = F.pad(x, widths, self.padding_mode), 0
        return x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups


class Conv1d(_Convolution):
    """`F.conv1d`, with `weight` of shape (out_channels, in_channels / groups, kernel_size)."""

    _dims = 1

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.conv1d(*self._arguments(input))


class Conv2d(_Convolution):
    """`F.conv2d`, with `weight` of shape (out_channels, in_channels / groups, *kernel_size)."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.conv2d(*self._arguments(input))


class Conv3d(_Convolution):
    """`F.conv3d`, with `weight` of shape (out_channels, in_channels / groups, *kernel_size)."""

    _dims = 3

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.conv3d(*self._arguments(input))


class _TransposedConvolution(_Convolution):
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
        op = type(self).__name__
        self.output_padding = as_sizes(op, "output_padding", output_padding, self._dims, 0)
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(*sizes, groups, bias, padding_mode, device, dtype)

    def _arguments(self, x: FloatTensor, size: Sequence[int] | None = None) -> tuple[Any, ...]:
        """Those of the function. An output `size` takes the place of `output_padding`."""
        op, dims, extras = type(self).__name__, self._dims, self.output_padding
        if size is not None:
            wanted = as_sizes(
                op, "output_size", size[-dims:] if len(size) == x.rank else size, dims
            )
            settings = self.kernel_size, self.stride, self.padding, self.dilation
            least = [
                (count - 1) * stride - 2 * padding + dilation * (taps - 1) + 1
                for count, taps, stride, padding, dilation in zip(x.shape[-dims:], *settings)
            ]
            extras = tuple(new - old for new, old in zip(wanted, least))
            if not all(0 <= extra < stride for extra, stride in zip(extras, self.stride)):
                raise ShapeError(
                    f"{op}: output_size {wanted} must be {tuple(least)}, or more by less than "
                    f"the stride {self.stride}"
                )
        options = self.stride, self.padding, extras, self.groups, self.dilation
        return x, self.weight, self.bias, *options


class ConvTranspose1d(_TransposedConvolution):
    """`F.conv_transpose1d`, with `weight` (in_channels, out_channels / groups, *kernel_size)."""

    _dims = 1

    def forward(self, input: FloatTensor, output_size: Sequence[int] | None = None) -> FloatTensor:
        return F.conv_transpose1d(*self._arguments(input, output_size))


class ConvTranspose2d(_TransposedConvolution):
    """`F.conv_transpose2d`, with `weight` (in_channels, out_channels / groups, *kernel_size)."""

    _dims = 2

    def forward(self, input: FloatTensor, output_size: Sequence[int] | None = None) -> FloatTensor:
        return F.conv_transpose2d(*self._arguments(input, output_size))


class ConvTranspose3d(_TransposedConvolution):
    """`F.conv_transpose3d`, with `weight` (in_channels, out_channels / groups, *kernel_size)."""

    _dims = 3

    def forward(self, input: FloatTensor, output_size: Sequence[int] | None = None) -> FloatTensor:
        return F.conv_transpose3d(*self._arguments(input, output_size))
