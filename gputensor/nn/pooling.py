"""The pooling and upsampling of `nn.functional`, as modules."""

from collections.abc import Sequence
from typing import ClassVar

from gputensor.nn import functional as F
from gputensor.nn.functional import pooling
from gputensor.nn.functional.pooling import Maxima, OutputSizes
from gputensor.nn.functional.resizing import check_resizing
from gputensor.nn.functional.windows import Sizes
from gputensor.nn.module import Module
from gputensor.nn.stateless import Stateless
from gputensor.tensors import FloatTensor, IntTensor


class _Pool(Module):
    _dims: ClassVar[int]

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxPool(_Pool):
    return_indices = False  # for pickles that lack it

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def forward(self, input: FloatTensor) -> Maxima:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return pooling.max_pool(self._dims, input, *window, self.ceil_mode, self.return_indices)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}, ceil_mode={self.ceil_mode}"


class MaxPool1d(_MaxPool):
    """`F.max_pool1d`."""

    _dims = 1


class MaxPool2d(_MaxPool):
    """`F.max_pool2d`."""

    _dims = 2


class MaxPool3d(_MaxPool):
    """`F.max_pool3d`."""

    _dims = 3


class _MaxUnpool(_Pool):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size, stride, padding, False)

    def forward(
        self, input: FloatTensor, indices: IntTensor, output_size: Sequence[int] | None = None
    ) -> FloatTensor:
        window = self.kernel_size, self.stride, self.padding
        return pooling.max_unpool(self._dims, input, indices, *window, output_size)


class MaxUnpool1d(_MaxUnpool):
    """`F.max_unpool1d`."""

    _dims = 1


class MaxUnpool2d(_MaxUnpool):
    """`F.max_unpool2d`."""

    _dims = 2


class MaxUnpool3d(_MaxUnpool):
    """`F.max_unpool3d`."""

    _dims = 3


class AvgPool1d(_Pool):
    """`F.avg_pool1d`."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, input: FloatTensor) -> FloatTensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return F.avg_pool1d(input, *window, self.count_include_pad)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: FloatTensor) -> FloatTensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return pooling.avg_pool(
            self._dims, input, *window, self.count_include_pad, self.divisor_override
        )


class AvgPool2d(_AvgPool):
    """`F.avg_pool2d`."""

    _dims = 2


class AvgPool3d(_AvgPool):
    """`F.avg_pool3d`."""

    _dims = 3


class _LPPool(Stateless):
    _dims: ClassVar[int]

    def __init__(
        self,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def forward(self, input: FloatTensor) -> FloatTensor:
        window = self.kernel_size, self.stride, self.ceil_mode
        return pooling.lp_pool(self._dims, input, self.norm_type, *window)


class LPPool1d(_LPPool):
    """`F.lp_pool1d`."""

    _dims = 1


class LPPool2d(_LPPool):
    """`F.lp_pool2d`."""

    _dims = 2


class LPPool3d(_LPPool):
    """`F.lp_pool3d`."""

    _dims = 3


class _AdaptiveAvgPool(Stateless):
    _dims: ClassVar[int]

    def __init__(self, output_size: OutputSizes) -> None:
        self.output_size = output_size

    def forward(self, input: FloatTensor) -> FloatTensor:
        return pooling.adaptive_avg_pool(self._dims, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool1d`."""

    _dims = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool2d`."""

    _dims = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`F.adaptive_avg_pool3d`."""

    _dims = 3


class _AdaptiveMaxPool(Stateless):
    _dims: ClassVar[int]

    def __init__(self, output_size: OutputSizes, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: FloatTensor) -> Maxima:
        return pooling.adaptive_max_pool(self._dims, input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool1d`."""

    _dims = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool2d`."""

    _dims = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`F.adaptive_max_pool3d`."""

    _dims = 3


class Upsample(Stateless):
    """`F.interpolate`."""

    # For pickles that lack them.
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        check_resizing("Upsample", size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: FloatTensor) -> FloatTensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)


class UpsamplingNearest2d(Upsample):
    """`F.upsample_nearest`."""

    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """`F.upsample_bilinear`."""

    def __init__(
        self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None
    ) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
