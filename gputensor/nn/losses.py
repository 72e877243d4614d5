"""The losses of `nn.functional`, as modules. Their weights are buffers."""

from typing import Literal

from gputensor.nn import functional as F
from gputensor.nn.functional.losses import Reduction
from gputensor.nn.module import Module
from gputensor.tensors import FloatTensor, IntTensor


class _Loss(Module):
    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self.reduction = reduction


class _WeightedLoss(Module):
    weight: FloatTensor | None

    def __init__(self, weight: FloatTensor | None = None, *, reduction: Reduction = "mean") -> None:
        self.register_buffer("weight", weight)
        self.reduction = reduction


class CrossEntropyLoss(_WeightedLoss):
    """`F.cross_entropy`."""

    def __init__(
        self,
        weight: FloatTensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: FloatTensor, target: IntTensor | FloatTensor) -> FloatTensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_WeightedLoss):
    """`F.nll_loss`."""

    def __init__(
        self,
        weight: FloatTensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: FloatTensor, target: IntTensor) -> FloatTensor:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class MSELoss(_Loss):
    """`F.mse_loss`."""

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """`F.l1_loss`."""

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Module):
    """`F.smooth_l1_loss`."""

    def __init__(self, *, reduction: Reduction = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(Module):
    """`F.huber_loss`."""

    def __init__(self, reduction: Reduction = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.huber_loss(input, target, reduction=self.reduction, delta=self.delta)


class BCELoss(_WeightedLoss):
    """`F.binary_cross_entropy`."""

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """`F.binary_cross_entropy_with_logits`."""

    pos_weight: FloatTensor | None

    def __init__(
        self,
        weight: FloatTensor | None = None,
        *,
        reduction: Reduction = "mean",
        pos_weight: FloatTensor | None = None,
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(Module):
    """`F.kl_div`."""

    def __init__(
        self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
