"""Norms by channel, with PyTorch's arguments, buffers and initial values."""

from typing import ClassVar

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, Kind, f32, i64
from gputensor.core.errors import ShapeError
from gputensor.core.layout import MAX_RANK
from gputensor.nn import functional as F
from gputensor.nn.functional.channel_norms import as_groups, counted_batch_norm
from gputensor.nn.functional.windows import check_planes
from gputensor.nn.layers import _Normalization
from gputensor.nn.stateless import Stateless
from gputensor.ops.checks import as_size, check_tensor, dtype_of_kind
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.tensors.creation import zeros


class _ChannelNorm(_Normalization):
    bias: FloatTensor | None

    def _check_input(self, x: FloatTensor, channels: int, ranks: range) -> None:
        op = type(self).__name__
        check_tensor(op, x, Kind.FLOAT)
        if x.rank not in ranks or x.shape[1] != channels:
            rank = " or ".join(map(str, ranks)) if len(ranks) < 3 else "2 or more"
            raise ShapeError(
                f"{op}: needs an input of rank {rank} with {channels} channels in dim 1, "
                f"not shape {x.shape}"
            )


class _RunningNorm(_ChannelNorm):
    running_mean: FloatTensor | None
    running_var: FloatTensor | None
    num_batches_tracked: IntTensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        op = type(self).__name__
        self.num_features = channels = as_size(op, "num_features", num_features)
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.track_running_stats = track_running_stats
        self._add_parameters((channels,), device, dtype, weight=affine, bias=affine and bias)
        floats = dtype_of_kind(op, f32 if dtype is None else dtype, Kind.FLOAT)
        for name, shape, held in (
            ("running_mean", (channels,), floats),
            ("running_var", (channels,), floats),
            ("num_batches_tracked", (), i64),
        ):
            buffer = zeros(shape, dtype=held, device=device) if track_running_stats else None
            self.register_buffer(name, buffer)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the variance to 1, and the count of batches to 0."""
        buffers = self.running_mean, self.running_var, self.num_batches_tracked
        for buffer, value in zip(buffers, (0, 1, 0)):
            if buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0, and reset the running statistics."""
        self.reset_running_stats()
        super().reset_parameters()

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, momentum={self.momentum}, affine={self.affine}"
        return f"{self.num_features}, {options}, track_running_stats={self.track_running_stats}"


class _BatchNorm(_RunningNorm):
    _ranks: ClassVar[range]

    def forward(self, input: FloatTensor) -> FloatTensor:
        self._check_input(input, self.num_features, self._ranks)
        tracks = self.training and self.track_running_stats
        return counted_batch_norm(
            type(self).__name__,
            input,
            (self.running_mean, self.running_var) if tracks or not self.training else (None, None),
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            self.momentum,
            self.eps,
            self.num_batches_tracked if tracks else None,
        )


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for (batch, channels) or (batch, channels, length)."""

    _ranks = range(2, 4)


class BatchNorm2d(_BatchNorm):
    """`F.batch_norm` of (batch, channels, height, width).

    Training updates the buffers `running_mean`, `running_var` and `num_batches_tracked`, and eval
    mode uses the first two. A `momentum` of None weighs all batches alike. Without
    `track_running_stats` there are no buffers, and both modes use the batch's statistics.
    """

    _ranks = range(4, 5)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for (batch, channels, depth, height, width)."""

    _ranks = range(5, 6)


class _InstanceNorm(_RunningNorm):
    _dims: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias)

    def forward(self, input: FloatTensor) -> FloatTensor:
        check_planes(type(self).__name__, self._dims, input)
        if input.rank == self._dims + 1:
            return self._normalized(input.unsqueeze(0)).squeeze(0)
        return self._normalized(input)

    def _normalized(self, x: FloatTensor) -> FloatTensor:
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        own = self.training or not self.track_running_stats
        return F.instance_norm(x, *vectors, own, self.momentum or 0.0, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """`F.instance_norm` of ([batch,] channels, ...), with 1 spatial dim."""

    _dims = 1


class InstanceNorm2d(_InstanceNorm):
    """`F.instance_norm` of ([batch,] channels, ...), with 2 spatial dims."""

    _dims = 2


class InstanceNorm3d(_InstanceNorm):
    """`F.instance_norm` of ([batch,] channels, ...), with 3 spatial dims."""

    _dims = 3


class LocalResponseNorm(Stateless):
    """`F.local_response_norm`."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta = size, alpha, beta
        self.k = k

    def forward(self, input: FloatTensor) -> FloatTensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class GroupNorm(_ChannelNorm):
    """`F.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_channels = as_size("GroupNorm", "num_channels", num_channels)
        self.num_groups = as_groups("GroupNorm", num_groups, self.num_channels)
        self.eps, self.affine = eps, affine
        self._add_parameters(
            (self.num_channels,), device, dtype, weight=affine, bias=affine and bias
        )
        self.reset_parameters()

    def forward(self, input: FloatTensor) -> FloatTensor:
        self._check_input(input, self.num_channels, range(2, MAX_RANK + 1))
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
