"""Layers that pad an image or rearrange its pixels."""

from typing import ClassVar

from gputensor.nn import functional as F
from gputensor.nn.functional.windows import Sizes
from gputensor.nn.stateless import Stateless
from gputensor.ops.checks import as_ints
from gputensor.tensors import FloatTensor


class _Pad(Stateless):
    _dims: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        widths = as_ints(type(self).__name__, "padding", padding)
        self.padding = widths if isinstance(padding, tuple | list) else widths * (2 * self._dims)

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """`F.pad` of the last dim with zeros."""

    _dims = 1


class ZeroPad2d(_Pad):
    """`F.pad` of the last two dims with zeros."""

    _dims = 2


class ZeroPad3d(_Pad):
    """`F.pad` of the last three dims with zeros."""

    _dims = 3


class ConstantPad1d(_ConstantPad):
    """`F.pad` of the last dim with `value`."""

    _dims = 1


class ConstantPad2d(_ConstantPad):
    """`F.pad` of the last two dims with `value`."""

    _dims = 2


class ConstantPad3d(_ConstantPad):
    """`F.pad` of the last three dims with `value`."""

    _dims = 3


class ReflectionPad1d(_Pad):
    """`F.pad` of the last dim in mode "reflect"."""

    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """`F.pad` of the last two dims in mode "reflect"."""

    _dims, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """`F.pad` of the last three dims in mode "reflect"."""

    _dims, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """`F.pad` of the last dim in mode "replicate"."""

    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """`F.pad` of the last two dims in mode "replicate"."""

    _dims, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """`F.pad` of the last three dims in mode "replicate"."""

    _dims, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """`F.pad` of the last dim in mode "circular"."""

    _dims, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """`F.pad` of the last two dims in mode "circular"."""

    _dims, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """`F.pad` of the last three dims in mode "circular"."""

    _dims, _mode = 3, "circular"


class PixelShuffle(Stateless):
    """`F.pixel_shuffle`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Stateless):
    """`F.pixel_unshuffle`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Stateless):
    """`F.channel_shuffle`."""

    def __init__(self, groups: int) -> None:
        self.groups = groups

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.channel_shuffle(input, self.groups)


class Unfold(Stateless):
    """`F.unfold`."""

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        self.kernel_size, self.dilation, self.padding = kernel_size, dilation, padding
        self.stride = stride

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Stateless):
    """`F.fold`."""

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.fold(
            input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        )
