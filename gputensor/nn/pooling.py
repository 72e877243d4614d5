"""The pooling and upsampling of `nn.functional`, as modules."""

from collections.abc import Sequence

from gputensor.nn import functional as F
from gputensor.nn.functional.pooling import Sizes, check_resizing
from gputensor.nn.module import Module
from gputensor.tensors import FloatTensor


class _Pool(Module):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxPool(_Pool):
    # PyTorch has return_indices before ceil_mode, so a fifth argument by position is refused.
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = dilation

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}, ceil_mode={self.ceil_mode}"


class MaxPool1d(_MaxPool):
    """`F.max_pool1d`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool1d(input, *window, self.dilation, self.ceil_mode)


class MaxPool2d(_MaxPool):
    """`F.max_pool2d`."""

    def forward(self, input: FloatTensor) -> FloatTensor:
        window = self.kernel_size, self.stride, self.padding
        return F.max_pool2d(input, *window, self.dilation, self.ceil_mode)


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


class AvgPool2d(_Pool):
    """`F.avg_pool2d`."""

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
        return F.avg_pool2d(input, *window, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool1d(Module):
    """`F.adaptive_avg_pool1d`."""

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = output_size

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.adaptive_avg_pool1d(input, self.output_size)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}"


class AdaptiveAvgPool2d(Module):
    """`F.adaptive_avg_pool2d`."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.adaptive_avg_pool2d(input, self.output_size)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}"


class Upsample(Module):
    """`F.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
    ) -> None:
        check_resizing("Upsample", size, scale_factor, mode)
        self.size, self.scale_factor, self.mode = size, scale_factor, mode

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.interpolate(input, self.size, self.scale_factor, self.mode)

    def extra_repr(self) -> str:
        target = f"scale_factor={self.scale_factor}" if self.size is None else f"size={self.size}"
        return f"{target}, mode={self.mode!r}"
