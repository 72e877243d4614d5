"""A linear layer and its cross-entropy, a chunk of rows at a time.

Each chunk's logits are computed, overwritten by their gradient, and multiplied into the gradients
of the input and the weight, all in the forward pass. Backward only scales those, so a step takes
the same three matmuls as it would with all the logits in memory.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

from gputensor.core import layout as layouts
from gputensor.core.batched import is_batched
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, f16, f64
from gputensor.core.errors import ArgumentError, ShapeError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import tracked
from gputensor.core.layout import TensorSpec, ceil_div, rounded_up, spec_of
from gputensor.core.primitives import (
    CrossEntropy,
    CrossEntropyWithGradient,
    Matmul,
    PaddedMatmul,
    Primitive,
)
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.indexing import views
from gputensor.ops.indexing.writes import store
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.nn import cross_entropy
from gputensor.ops.nn.cross_entropy import check_reduction
from gputensor.ops.op import Op, has_kernel
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, filled
from gputensor.ops.pointwise.expression import Expr, add
from gputensor.ops.reductions import reduce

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

    x: TensorImpl
    weight: TensorImpl
    bias: TensorImpl | None

    @property
    def tensors(self) -> list[TensorImpl]:
        return [tensor for tensor in self if tensor is not None]

    def logits(self) -> TensorImpl:
        logits = product(self.x, views.transpose(self.weight))
        return logits if self.bias is None else apply(add, logits, self.bias)


def _capped(x: Expr, cap: Expr) -> Expr:
    return cap * functions.tanh(x / cap)


def _capped_backward(grad: Expr, x: Expr, cap: Expr) -> Expr:
    return grad * (1 - functions.sqr(functions.tanh(x / cap)))


def soft_capped(logits: R, cap: float | None) -> R:
    return logits if cap is None else apply(_capped, logits, cap)


def linear_cross_entropy(
    x: R,
    weight: TensorImpl,
    target: TensorImpl,
    bias: TensorImpl | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    softcap: float | None = None,
) -> R:
    _check(x, weight, target, bias)
    check_reduction(_OP, reduction)
    smoothing = cross_entropy.as_smoothing(_OP, smoothing)
    if softcap is not None and not 0 < (softcap := checks.as_scalar(_OP, f64, softcap)) < inf:
        raise ArgumentError(f"{_OP}: softcap must be a positive number or None, not {softcap}")
    checked = cross_entropy.labels_of(_OP, target, weight.shape[0], ignore_index)
    labels = cross_entropy.Labels(*map(views.flatten, checked))
    layer = _Layer(views.reshape(x, (prod(target.shape), x.shape[-1])), weight, bias)
    summed = reduction != "none"
    early = summed and tracked(*layer.tensors)
    out = bind(LinearCrossEntropy(smoothing, softcap, summed, early), *layer, *labels)
    if reduction == "none":
        out = views.reshape(out, target.shape)
    result: R = cross_entropy.mean_over(_OP, out, labels) if reduction == "mean" else out
    return result


def _check(x: TensorImpl, weight: TensorImpl, target: TensorImpl, bias: TensorImpl | None) -> None:
    checks.check_tensor(_OP, x, Kind.FLOAT)
    checks.check_tensor(_OP, weight, Kind.FLOAT, "the weight")
    checks.check_tensor(_OP, target, Kind.INT, "the target")
    checks.check_same_device(_OP, x, weight)
    checks.check_same_device(_OP, x, target)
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
        checks.check_tensor(_OP, bias, Kind.FLOAT, "the bias")
        if bias.shape != weight.shape[:1]:
            raise ShapeError(
                f"{_OP}: a weight of shape {weight.shape} needs a bias of shape "
                f"{weight.shape[:1]}, not {bias.shape}"
            )


class LinearCrossEntropy(Op):
    """The sum of the losses, or each of them. The residuals are the `early` gradients.

    Each loss may get its own gradient, which the weight's cannot be scaled by afterwards. So
    unless they are summed, backward computes the logits again.
    """

    name = _OP
    has_residuals = is_composite = True
    smoothing: float
    softcap: float | None
    summed: bool
    early: bool

    def infer(self, *inputs: Any) -> tuple[TensorSpec | None, ...]:
        x, compute = inputs[0], inputs[0].dtype._compute
        checks.check_same_dtype(_OP, x, inputs[1])
        if inputs[2] is not None:
            checks.check_companion(_OP, x, inputs[2], "the bias")
        grads = [
            spec_of(tensor.shape, compute) if wanted else None
            for tensor, wanted in zip(inputs, self._wanted(inputs))
        ]
        return spec_of(() if self.summed else x.shape[:1], compute), *grads

    def _wanted(self, inputs: Sequence[Any]) -> list[bool]:
        return [self.early and x is not None and x._requires_grad for x in inputs[:3]]

    def primitive(self, *_: Any) -> Primitive:
        return CrossEntropyWithGradient(False, self.smoothing > 0)

    def forward(self, *inputs: Any) -> tuple[TensorImpl | None, ...]:
        layer, wanted, x = _Layer(*inputs[:3]), self._wanted(inputs), inputs[0]
        grad = filled(x, _gain(x), (), x.dtype._compute) if any(wanted) else None
        losses, grads = _in_chunks(layer, inputs[3], self.smoothing, self.softcap, grad, wanted)
        return reduce("sum", losses) if self.summed else losses, *grads

    def decompose(self, *inputs: Any) -> TensorImpl:
        logits = soft_capped(_Layer(*inputs[:3]).logits(), self.softcap)
        labels = cross_entropy.Labels(*inputs[3:])
        losses = cross_entropy.row_losses(logits, labels, None, self.smoothing)
        return reduce("sum", losses) if self.summed else losses

    def save(self, out: Sequence[Any], *inputs: Any) -> Sequence[Any]:
        return *inputs, *out[1:]

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *saved: Any) -> Any:
        layer, labels, early = _Layer(*saved[:3]), cross_entropy.Labels(*saved[3:5]), saved[5:]
        x = layer.x
        if mode.enabled or is_batched(grad) or not has_kernel(self.primitive(), x):
            each = views.broadcast_as(grad, labels.indices.shape)
            raw = layer.logits()
            logits = soft_capped(raw, self.softcap)
            wide = cross_entropy.logits_gradient(each, logits, labels, None, self.smoothing)
            if self.softcap:
                wide = apply(_capped_backward, wide, raw, self.softcap)
            rounded = cast(wide, x.dtype)
            return (
                product(rounded, layer.weight) if needed[0] else None,
                product(views.transpose(rounded), x) if needed[1] else None,
                reduce("sum", wide, 0) if needed[2] else None,
            )
        if not self.summed:
            op = LinearCrossEntropyBackward(self.smoothing, self.softcap, tuple(needed[:3]))
            return bind(op, grad, *layer, labels.indices)[1:]
        return [
            apply(_rescaled, unscaled, grad, 1 / _gain(x), dtype=tensor.dtype) if need else None
            for need, unscaled, tensor in zip(needed, early, saved)
        ]


class LinearCrossEntropyBackward(Op):
    """Each loss again, and the unrounded gradients of the tensors `wanted`."""

    name = _OP
    smoothing: float
    softcap: float | None
    wanted: tuple[bool, ...]

    def infer(self, grad: TensorImpl, *inputs: Any) -> tuple[TensorSpec | None, ...]:
        grads = [spec_of(x.shape, grad.dtype) if w else None for x, w in zip(inputs, self.wanted)]
        return spec_of(grad.shape, grad.dtype), *grads

    def forward(self, grad: TensorImpl, *inputs: Any) -> tuple[TensorImpl | None, ...]:
        losses, grads = _in_chunks(
            _Layer(*inputs[:3]), inputs[3], self.smoothing, self.softcap, grad, self.wanted
        )
        return losses, *grads


def _gain(x: TensorImpl) -> float:
    return _F16_GAIN if x.dtype is f16 else 1.0


def _rescaled(early: Expr, grad: Expr, inverse_gain: Expr) -> Expr:
    return early * inverse_gain * grad


def _in_chunks(
    layer: _Layer,
    labels: TensorImpl,
    smoothing: float,
    softcap: float | None,
    grad: TensorImpl | None,
    wanted: Sequence[bool],
) -> tuple[TensorImpl, list[TensorImpl | None]]:
    """The losses and, given their `grad`, the unrounded gradients of the tensors `wanted`."""
    x, (rows, width), classes = alias(layer.x), layer.x.shape, layer.weight.shape[0]
    sources = (*layer.tensors, labels, *(() if grad is None else (grad,)))
    columns = _padded_classes(x, classes)
    weight = alias(layer.weight)
    bias = None if layer.bias is None else _padded(layer.bias, columns)
    compute, mix = x.dtype._compute, cross_entropy.keep_and_share(smoothing, classes)
    settings = False, smoothing > 0, columns - classes
    matmul = matmul_for(x.dtype) if columns == classes else PaddedMatmul(matmul_for(x.dtype))

    length = _chunk_length(x, columns)
    buffer = checks.result_of(_OP, (length, columns), x.dtype, *sources)
    # The cap's derivative needs the logits from before it, after the gradient has replaced them.
    keeps_raw = softcap and grad is not None
    raw_buffer = checks.result_of(_OP, buffer.shape, x.dtype, *sources) if keeps_raw else buffer
    losses = checks.result_of(_OP, (rows,), compute, *sources)
    grad_x = checks.result_of(_OP, (rows, width), compute, *sources) if wanted[0] else None
    grad_weight = grad_bias = None
    for start in range(0, rows, length):
        count = min(length, rows - start)
        logits, chunk = _rows(buffer, 0, count), _rows(x, start, count)
        chunk_labels, chunk_losses = _rows(labels, start, count), _rows(losses, start, count)
        raw = _rows(raw_buffer, 0, count)
        dispatch(matmul, (chunk, views.transpose(weight)), (raw,))
        if bias is not None:
            store(_OP, add, (raw,), raw, bias)
        if softcap:
            store(_OP, _capped, (logits,), raw, softcap)
        if grad is None:
            unused = [checks.result_of(_OP, (count,), compute, logits) for _ in range(2)]
            dispatch(CrossEntropy(*settings), (logits, chunk_labels), (chunk_losses, *unused), mix)
            continue
        chunk_grad = _rows(views.broadcast_as(alias(grad), (rows,)), start, count)
        inputs = chunk_grad, logits, chunk_labels
        dispatch(CrossEntropyWithGradient(*settings), inputs, (chunk_losses, logits), mix)
        if softcap:
            store(_OP, _capped_backward, (logits,), logits, raw, softcap)
        if grad_x is not None:
            dispatch(matmul, (logits, weight), (_rows(grad_x, start, count),))
        if wanted[1]:
            grad_weight = _added(grad_weight, product(views.transpose(logits), chunk, wide=True))
        if any(wanted[2:]):
            grad_bias = _added(grad_bias, reduce("sum", logits, 0, wide=True))
    unpadded = [None if g is None else _rows(g, 0, classes) for g in (grad_weight, grad_bias)]
    return losses, [grad_x, *unpadded]


def _chunk_length(x: TensorImpl, columns: int) -> int:
    rows, width = x.shape
    logits_bytes = rows * columns * x.dtype.size_in_bytes
    # A second chunk needs room for its share of the weight's gradient, so it must save that much.
    least_bytes = max(columns * width * x.dtype._compute.size_in_bytes, _LEAST_CHUNK_BYTES)
    usual = min(logits_bytes // least_bytes, _USUAL_CHUNKS)
    chunks = max(usual, ceil_div(logits_bytes, _MOST_CHUNK_BYTES))
    return min(rounded_up(ceil_div(rows, chunks), _ROW_MULTIPLE), rows)


def _padded_classes(x: TensorImpl, classes: int) -> int:
    size = x.dtype.size_in_bytes
    if classes * size % _VECTOR_BYTES == 0 or not has_kernel(PaddedMatmul(Matmul(False)), x):
        return classes
    return rounded_up(classes, _LINE_BYTES // size)


def _padded(x: TensorImpl, rows: int) -> TensorImpl:
    """With rows of zeros added, unseen by the graph."""
    given = x.shape[0]
    out: TensorImpl = (
        alias(x) if rows == given else checks.result_of(_OP, (rows, *x.shape[1:]), x.dtype, x)
    )
    if rows > given:
        store(_OP, functions.copy, (_rows(out, 0, given),), x)
        store(_OP, functions.copy, (_rows(out, given, rows - given),), 0)
    return out


def _rows(x: TensorImpl, start: int, count: int) -> TensorImpl:
    out: TensorImpl = alias(x, layouts.narrow(x._layout, 0, start, count))
    return out


def _added(total: TensorImpl | None, part: TensorImpl) -> TensorImpl:
    if total is None:
        return part
    store(_OP, add, (total,), total, part)
    return total
