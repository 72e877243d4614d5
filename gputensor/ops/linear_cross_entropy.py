"""A linear layer and its cross-entropy, a chunk of rows at a time.

Each chunk's logits are computed, overwritten by their gradient, and multiplied into the gradients
of the input and the weight, all in the forward pass. Backward only scales those, so a step takes
the same three matmuls as it would with all the logits in memory.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, f16
from gputensor.core.errors import ShapeError
from gputensor.core.fused.cross_entropy import CrossEntropy, CrossEntropyWithGradient
from gputensor.core.graph import attach, tracked
from gputensor.core.record import Record, alias
from gputensor.core.rounding import ceil_div, rounded_up
from gputensor.ops import functions, views
from gputensor.ops.checks import (
    R,
    check_companion,
    check_same_device,
    check_same_dtype,
    check_tensor,
    result_of,
)
from gputensor.ops.cross_entropy import as_smoothing, keep_and_share, logits_gradient, row_losses
from gputensor.ops.elementwise import apply, cast, filled
from gputensor.ops.expression import Expr, add
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.labels import Labels, labels_of, mean_over
from gputensor.ops.losses import check_reduction
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.reductions import reduce
from gputensor.ops.writes import store

_OP = "linear_cross_entropy"

# Each chunk rereads the weight and its f32 gradient, so there are only as many as memory needs.
_USUAL_CHUNKS = 4
_LEAST_CHUNK_BYTES = 4 * 2**20
_MOST_CHUNK_BYTES = 512 * 2**20
_ROW_MULTIPLE = 128  # the height of the matmul's largest blocks

# Rows of logits that are not whole 16-byte vectors are padded to whole cache lines.
_VECTOR_BYTES = 16
_LINE_BYTES = 128

# The logits' gradient lies within ±1, and is stored before any loss scale is known. Without this
# factor, the probabilities of a large vocabulary would be subnormal in f16.
_F16_GAIN = 2.0**15


class _Layer(NamedTuple):
    """The differentiable inputs, with x as (rows, width)."""

    x: Record
    weight: Record
    bias: Record | None

    @property
    def tensors(self) -> list[Record]:
        return [tensor for tensor in self if tensor is not None]

    def logits(self) -> Record:
        logits = product(self.x, views.transpose(self.weight))
        return logits if self.bias is None else apply(add, logits, self.bias)


def linear_cross_entropy(
    x: R,
    weight: Record,
    target: Record,
    bias: Record | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> R:
    _check(x, weight, target, bias)
    check_reduction(_OP, reduction)
    smoothing = as_smoothing(_OP, smoothing)
    checked = labels_of(_OP, target, weight.shape[0], ignore_index)
    labels = Labels(*map(views.flatten, checked))
    layer = _Layer(views.reshape(x, (prod(target.shape), x.shape[-1])), weight, bias)
    out: Any
    if not has_fast_form(CrossEntropyWithGradient(False, smoothing > 0), x):
        losses = row_losses(layer.logits(), labels, None, smoothing)
        out = losses if reduction == "none" else reduce("sum", losses)
    else:
        out = _fused(layer, labels, smoothing, summed=reduction != "none")
    if reduction == "none":
        out = views.reshape(out, target.shape)
    loss: R = mean_over(_OP, out, labels) if reduction == "mean" else out
    return loss


def _check(x: Record, weight: Record, target: Record, bias: Record | None) -> None:
    check_tensor(_OP, x, Kind.FLOAT)
    check_tensor(_OP, weight, Kind.FLOAT, "the weight")
    check_tensor(_OP, target, Kind.INT, "the target")
    check_same_dtype(_OP, x, weight)
    check_same_device(_OP, x, weight)
    check_same_device(_OP, x, target)
    if len(weight.shape) != 2 or weight.shape[1:] != x.shape[-1:] or not weight.shape[0]:
        raise ShapeError(
            f"{_OP}: needs an input (..., width) and a weight (classes, width) with at least one "
            f"class, not shapes {x.shape} and {weight.shape}"
        )
    if target.shape != x.shape[:-1]:
        raise ShapeError(
            f"{_OP}: an input of shape {x.shape} needs a target of shape {x.shape[:-1]}, "
            f"not {target.shape}"
        )
    if bias is not None:
        check_companion(_OP, x, bias, "the bias")
        if bias.shape != weight.shape[:1]:
            raise ShapeError(
                f"{_OP}: a weight of shape {weight.shape} needs a bias of shape "
                f"{weight.shape[:1]}, not {bias.shape}"
            )


def _fused(layer: _Layer, labels: Labels, smoothing: float, summed: bool) -> Record:
    """The sum of the losses, or each of them.

    Each may then get its own gradient, which the weight's cannot be scaled by afterwards. So
    unless they are summed, backward computes the logits again.
    """
    recorded = tracked(*layer.tensors)
    wanted = [recorded and summed and tensor._requires_grad for tensor in layer.tensors]
    gain = _F16_GAIN if layer.x.dtype is f16 else 1.0
    grad = filled(layer.x, gain, (), layer.x.dtype._compute) if any(wanted) else None
    losses, grads = _in_chunks(layer, labels.indices, smoothing, grad, wanted)
    out = reduce("sum", losses) if summed else losses
    if recorded:
        early = grads if summed else ()
        attach(_OP, out, layer.tensors, _rule, *layer, *labels, smoothing, gain, *early)
    return out


def _rescaled(early: Expr, grad: Expr, inverse_gain: Expr) -> Expr:
    return early * inverse_gain * grad


def _rule(
    grad: Record,
    needed: Sequence[bool],
    x: Record,
    weight: Record,
    bias: Record | None,
    indices: Record,
    counted: Record,
    smoothing: float,
    gain: float,
    *early: Record | None,
) -> Sequence[Record | None]:
    layer = _Layer(x, weight, bias)
    if not has_fast_gradient(CrossEntropyWithGradient(False, smoothing > 0), x):
        each = views.broadcast_as(grad, indices.shape)
        wide = logits_gradient(each, layer.logits(), Labels(indices, counted), None, smoothing)
        rounded = cast(wide, x.dtype)
        return (
            product(rounded, weight) if needed[0] else None,
            product(views.transpose(rounded), x) if needed[1] else None,
            reduce("sum", wide, 0) if any(needed[2:]) else None,
        )
    if not early:
        return _in_chunks(layer, indices, smoothing, grad, needed)[1]
    return [
        apply(_rescaled, unscaled, grad, 1 / gain, dtype=tensor.dtype)
        if need and unscaled is not None
        else None
        for need, unscaled, tensor in zip(needed, early, layer.tensors)
    ]


def _in_chunks(
    layer: _Layer, labels: Record, smoothing: float, grad: Record | None, wanted: Sequence[bool]
) -> tuple[Record, list[Record | None]]:
    """The losses and, given their `grad`, the unrounded gradients of the tensors `wanted`."""
    x, (rows, width), classes = alias(layer.x), layer.x.shape, layer.weight.shape[0]
    sources = (*layer.tensors, labels, *(() if grad is None else (grad,)))
    columns = _padded_classes(x, classes)
    weight = _padded(layer.weight, columns)
    bias = None if layer.bias is None else _padded(layer.bias, columns)
    compute, mix = x.dtype._compute, keep_and_share(smoothing, classes)
    settings = False, smoothing > 0, columns - classes
    matmul = matmul_for(x.dtype)

    length = _chunk_length(x, columns)
    buffer = result_of(_OP, (length, columns), x.dtype, *sources)
    losses = result_of(_OP, (rows,), compute, *sources)
    grad_x = result_of(_OP, (rows, width), compute, *sources) if wanted[0] else None
    grad_weight = grad_bias = None
    for start in range(0, rows, length):
        count = min(length, rows - start)
        logits, chunk = _rows(buffer, 0, count), _rows(x, start, count)
        chunk_labels, chunk_losses = _rows(labels, start, count), _rows(losses, start, count)
        dispatch(matmul, (chunk, views.transpose(weight)), (logits,))
        if bias is not None:
            store(_OP, add, (logits,), logits, bias)
        if grad is None:
            unused = [result_of(_OP, (count,), compute, logits) for _ in range(2)]
            dispatch(CrossEntropy(*settings), (logits, chunk_labels), (chunk_losses, *unused), mix)
            continue
        chunk_grad = _rows(views.broadcast_as(alias(grad), (rows,)), start, count)
        inputs = chunk_grad, logits, chunk_labels
        dispatch(CrossEntropyWithGradient(*settings), inputs, (chunk_losses, logits), mix)
        if grad_x is not None:
            dispatch(matmul, (logits, weight), (_rows(grad_x, start, count),))
        if wanted[1]:
            grad_weight = _added(grad_weight, product(views.transpose(logits), chunk, wide=True))
        if any(wanted[2:]):
            grad_bias = _added(grad_bias, reduce("sum", logits, 0, wide=True))
    unpadded = [None if g is None else _rows(g, 0, classes) for g in (grad_weight, grad_bias)]
    return losses, [grad_x, *unpadded]


def _chunk_length(x: Record, columns: int) -> int:
    rows, width = x.shape
    logits_bytes = rows * columns * x.dtype.size_in_bytes
    # A second chunk needs room for its share of the weight's gradient, so it must save that much.
    least_bytes = max(columns * width * x.dtype._compute.size_in_bytes, _LEAST_CHUNK_BYTES)
    usual = min(logits_bytes // least_bytes, _USUAL_CHUNKS)
    chunks = max(usual, ceil_div(logits_bytes, _MOST_CHUNK_BYTES))
    return min(rounded_up(ceil_div(rows, chunks), _ROW_MULTIPLE), rows)


def _padded_classes(x: Record, classes: int) -> int:
    size = x.dtype.size_in_bytes
    if x.device == "cpu" or classes * size % _VECTOR_BYTES == 0:
        return classes
    return rounded_up(classes, _LINE_BYTES // size)


def _padded(x: Record, rows: int) -> Record:
    """With rows of zeros added, unseen by the graph."""
    given = x.shape[0]
    out: Record = alias(x) if rows == given else result_of(_OP, (rows, *x.shape[1:]), x.dtype, x)
    if rows > given:
        store(_OP, functions.copy, (_rows(out, 0, given),), x)
        store(_OP, functions.copy, (_rows(out, given, rows - given),), 0)
    return out


def _rows(x: Record, start: int, count: int) -> Record:
    part: Record = alias(x, layouts.narrow(x._layout, 0, start, count))
    return part


def _added(total: Record | None, part: Record) -> Record:
    if total is None:
        return part
    store(_OP, add, (total,), total, part)
    return total
