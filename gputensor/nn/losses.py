"""The losses and distances of `nn.functional`, as modules. Their weights are buffers."""

from collections.abc import Callable, Sequence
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


class PoissonNLLLoss(Module):
    """`F.poisson_nll_loss`."""

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        *,
        eps: float = 1e-8,
        reduction: Reduction = "mean",
    ) -> None:
        self.log_input, self.full, self.eps = log_input, full, eps
        self.reduction = reduction

    def forward(self, log_input: FloatTensor, target: FloatTensor) -> FloatTensor:
        return F.poisson_nll_loss(
            log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction
        )


class GaussianNLLLoss(Module):
    """`F.gaussian_nll_loss`."""

    def __init__(
        self, *, full: bool = False, eps: float = 1e-6, reduction: Reduction = "mean"
    ) -> None:
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(
        self, input: FloatTensor, target: FloatTensor, var: FloatTensor | float
    ) -> FloatTensor:
        return F.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class CTCLoss(Module):
    """`F.ctc_loss`."""

    def __init__(
        self, blank: int = 0, reduction: Reduction = "mean", zero_infinity: bool = False
    ) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def forward(
        self,
        log_probs: FloatTensor,
        targets: IntTensor,
        input_lengths: IntTensor | Sequence[int],
        target_lengths: IntTensor | Sequence[int],
    ) -> FloatTensor:
        return F.ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
        )


class MarginRankingLoss(Module):
    """`F.margin_ranking_loss`."""

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        self.margin, self.reduction = margin, reduction

    def forward(
        self, input1: FloatTensor, input2: FloatTensor, target: FloatTensor | IntTensor
    ) -> FloatTensor:
        return F.margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(Module):
    """`F.cosine_embedding_loss`."""

    def __init__(self, margin: float = 0.0, *, reduction: Reduction = "mean") -> None:
        self.margin, self.reduction = margin, reduction

    def forward(
        self, input1: FloatTensor, input2: FloatTensor, target: FloatTensor | IntTensor
    ) -> FloatTensor:
        return F.cosine_embedding_loss(
            input1, input2, target, self.margin, reduction=self.reduction
        )


class HingeEmbeddingLoss(Module):
    """`F.hinge_embedding_loss`."""

    def __init__(self, margin: float = 1.0, *, reduction: Reduction = "mean") -> None:
        self.margin, self.reduction = margin, reduction

    def forward(self, input: FloatTensor, target: FloatTensor | IntTensor) -> FloatTensor:
        return F.hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class SoftMarginLoss(_Loss):
    """`F.soft_margin_loss`."""

    def forward(self, input: FloatTensor, target: FloatTensor | IntTensor) -> FloatTensor:
        return F.soft_margin_loss(input, target, reduction=self.reduction)


class MultiLabelMarginLoss(_Loss):
    """`F.multilabel_margin_loss`."""

    def forward(self, input: FloatTensor, target: IntTensor) -> FloatTensor:
        return F.multilabel_margin_loss(input, target, reduction=self.reduction)


class MultiLabelSoftMarginLoss(_WeightedLoss):
    """`F.multilabel_soft_margin_loss`."""

    def forward(self, input: FloatTensor, target: FloatTensor | IntTensor) -> FloatTensor:
        return F.multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class MultiMarginLoss(_WeightedLoss):
    """`F.multi_margin_loss`."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: FloatTensor | None = None,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.p, self.margin = p, margin

    def forward(self, input: FloatTensor, target: IntTensor) -> FloatTensor:
        return F.multi_margin_loss(
            input, target, self.p, self.margin, self.weight, reduction=self.reduction
        )


class TripletMarginLoss(Module):
    """`F.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: Reduction = "mean",
    ) -> None:
        self.margin, self.p, self.eps = margin, p, eps
        self.swap, self.reduction = swap, reduction

    def forward(
        self, anchor: FloatTensor, positive: FloatTensor, negative: FloatTensor
    ) -> FloatTensor:
        return F.triplet_margin_loss(
            anchor,
            positive,
            negative,
            self.margin,
            self.p,
            self.eps,
            self.swap,
            reduction=self.reduction,
        )


class TripletMarginWithDistanceLoss(Module):
    """`F.triplet_margin_with_distance_loss`."""

    def __init__(
        self,
        *,
        distance_function: Callable[[FloatTensor, FloatTensor], FloatTensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        self.distance_function, self.margin, self.swap = distance_function, margin, swap
        self.reduction = reduction

    def forward(
        self, anchor: FloatTensor, positive: FloatTensor, negative: FloatTensor
    ) -> FloatTensor:
        return F.triplet_margin_with_distance_loss(
            anchor,
            positive,
            negative,
            distance_function=self.distance_function,
            margin=self.margin,
            swap=self.swap,
            reduction=self.reduction,
        )


class CosineSimilarity(Module):
    """`F.cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: FloatTensor, x2: FloatTensor) -> FloatTensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """`F.pairwise_distance`."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.p, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: FloatTensor, x2: FloatTensor) -> FloatTensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
