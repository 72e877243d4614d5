"""Plans for softmax, cross-entropy and their gradients."""

from collections.abc import Sequence
from typing import Any

from gputensor.backends.cuda.launch import CallScalar, Operand, Pointer
from gputensor.backends.cuda.plan import Plan, plans, reads, writes
from gputensor.backends.cuda.planners import tiling
from gputensor.core import primitives as prims
from gputensor.core.dtypes import f32
from gputensor.core.layout import ceil_div
from gputensor.triton_kernels import softmax as kernels
from gputensor.triton_kernels.rows import Tile


@plans(prims.Softmax)
def plan_softmax(plan: Plan, primitive: prims.Softmax, x: Operand, out: Operand) -> None:
    pair = kernels.softmax, kernels.softmax_wide
    tiling.launch_rows(plan, pair, {"x": x}, out, statistics=2, LOG=primitive.log)


@plans(prims.SoftmaxBackward)
def plan_softmax_backward(
    plan: Plan, primitive: prims.SoftmaxBackward, grad: Operand, y: Operand, out: Operand
) -> None:
    pair = kernels.softmax_backward, kernels.softmax_backward_wide
    tiling.launch_rows(plan, pair, {"y": y, "grad": grad}, out, statistics=1, LOG=primitive.log)


# Few programs to a multiprocessor keep few rows between their two reads: two rows of 50257 bf16
# for each of an H100's are 27 MB, which its L2 cache can hold.
_REREADING_TILE = Tile(1, 8192, 1, 16)


@plans(prims.CrossEntropy)
def plan_cross_entropy(plan: Plan, primitive: prims.CrossEntropy, *operands: Operand) -> None:
    x, labels, *weight, losses, peaks, scales = operands
    _LossLaunches(plan, primitive, labels, weight, x).losses(losses, peaks, scales)


@plans(prims.CrossEntropyBackward)
def plan_backward(plan: Plan, primitive: prims.CrossEntropyBackward, *operands: Operand) -> None:
    grad, x, labels, peaks, scales, *weight, grad_x = operands
    _LossLaunches(plan, primitive, labels, weight, x, grad_x).gradient(grad, peaks, scales, grad_x)


@plans(prims.CrossEntropyWithGradient)
def plan_with_gradient(
    plan: Plan, primitive: prims.CrossEntropyWithGradient, *operands: Operand
) -> None:
    grad, x, labels, *weight, losses, grad_x = operands
    walk = _LossLaunches(plan, primitive, labels, weight, x, grad_x)
    if walk.splits == 1:
        walk.both(grad, losses, grad_x)
        return
    peaks, scales = (plan.scratch(losses.shape, losses.dtype) for _ in range(2))
    walk.losses(losses, peaks, scales)
    walk.gradient(grad, peaks, scales, grad_x)


class _LossLaunches:
    """The launches over one tensor of logits."""

    def __init__(
        self,
        plan: Plan,
        primitive: prims.ClassLoss,
        labels: Operand,
        weight: Sequence[Operand],
        x: Operand,
        *grad_x: Operand,
    ) -> None:
        self.plan, self.x, self.smoothed = plan, x, primitive.smoothed
        self.rows = rows = tiling.Rows(x, *grad_x)
        # Nothing is held from tile to tile, so tiles need be no larger than streaming ones.
        self.tile = tile = rows.whole_tile(held=8) or rows.streaming_tile()
        self.splits, self.steps = tiling.split_rows(
            plan.gpu, tile, rows.blocks(tile), rows.columns, most=tile.columns
        )
        self.common: dict[str, Any] = {
            "x": rows.tensor(reads(x)),
            "labels": self._per_row(reads(labels)),
            "weight": tiling.per_column(weight[0]) if weight else None,
            "keep": CallScalar(0, rows.compute),
            "share": CallScalar(1, rows.compute) if primitive.smoothed else None,
            "classes": rows.columns - primitive.padding if primitive.padding else None,
        }

    def losses(self, losses: Operand, peaks: Operand, scales: Operand) -> None:
        named = {"losses": losses, "peaks": peaks, "scales": scales}
        outputs = {name: self._per_row(writes(operand)) for name, operand in named.items()}
        if self.splits == 1:
            self._launch_loss(self.tile, 1, **outputs)
            return
        shape, count = (self.rows.count, self.splits), 4 if self.smoothed else 2
        tables = [self.plan.scratch(shape, self.rows.compute) for _ in range(count)]
        left = tuple((writes(table), self.splits) for table in tables)
        found = tuple((reads(table), self.splits) for table in tables)
        self._launch_loss(self.tile, self.splits, partials=left)
        self._launch_loss(self.tile, 1, partials=found, SCAN=False, **outputs)

    def both(self, grad: Operand, losses: Operand, grad_x: Operand) -> None:
        rows = self.rows
        rereads = rows.axis and rows.compute is f32 and rows.columns > 2 * _REREADING_TILE.columns
        tensors = {
            "losses": self._per_row(writes(losses)),
            "grad": self._per_row(reads(grad)),
            "grad_x": rows.tensor(writes(grad_x)),
        }
        tile, classes = _REREADING_TILE, self.common["classes"] or rows.columns
        is_plain = not (self.smoothed or self.common["weight"]) and rows.are_vectorized
        pads_one_tile = rows.columns - classes // tile.columns * tile.columns <= tile.columns
        if not (rereads and is_plain and pads_one_tile):
            self._launch_loss(tile if rereads else self.tile, 1, **tensors)
            return
        self.plan.launch(
            kernels.cross_entropy_long_rows,
            rows.count,
            classes=classes,
            STAGES=rows.stages(self.plan.gpu, tile, loads=1),
            **rows.arguments(tile),
            **{name: self.common[name] for name in ("x", "labels")},
            **tensors,
        )

    def gradient(self, grad: Operand, peaks: Operand, scales: Operand, grad_x: Operand) -> None:
        rows, tile = self.rows, self.tile
        self.plan.launch(
            kernels.cross_entropy_backward,
            rows.blocks(tile) * ceil_div(rows.columns, tile.columns),
            peaks=self._per_row(reads(peaks)),
            scales=self._per_row(reads(scales)),
            grad=self._per_row(reads(grad)),
            grad_x=rows.tensor(writes(grad_x)),
            **self.common,
            **rows.arguments(tile),
        )

    def _launch_loss(self, tile: Tile, splits: int, **given: Any) -> None:
        optional = "losses", "peaks", "scales", "grad", "grad_x", "partials"
        defaults: dict[str, Any] = {**dict.fromkeys(optional), "SCAN": True}
        self.plan.launch(
            kernels.cross_entropy,
            self.rows.blocks(tile) * splits,
            steps=self.steps if splits > 1 else ceil_div(self.rows.columns, tile.columns),
            **defaults | given,
            **self.common,
            **self.rows.arguments(tile),
        )

    def _per_row(self, pointer: Pointer) -> Any:
        shape, order = self.x.shape[:-1], self.x.strides[:-1]
        sizes, (_, strides) = tiling.memory_order(shape, order, pointer.operand.strides)
        return pointer, sizes, strides
