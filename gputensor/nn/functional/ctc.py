"""Connectionist temporal classification."""

import math
from collections.abc import Sequence
from typing import Any

from gputensor.core.dtypes import Kind, i64
from gputensor.core.errors import Error, IndexRangeError, ShapeError
from gputensor.nn.functional.losses import Reduction
from gputensor.nn.functional.padding import pad
from gputensor.nn.functional.windows import counting
from gputensor.ops.checks import as_int, check_tensor
from gputensor.ops.indexing.joining import stack
from gputensor.ops.nn.cross_entropy import check_reduction, reduced
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, filled, upcast
from gputensor.ops.pointwise.expression import Expr, checked, eq, pick
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.tensors.creation import tensor


def _out_of_range(op: str, value: int, most: int) -> Error:
    return IndexRangeError(f"ctc_loss: a length or a label is {value}, outside 0 to {most}")


def _within(value: Expr, most: Expr) -> Expr:
    bad = (value < 0) | (value > most)
    return checked(pick(bad, 0, value), bad, _out_of_range, value, most)


def _lengths(given: Any, most: int, batch: int, like: FloatTensor) -> IntTensor:
    lengths = (
        given if isinstance(given, IntTensor) else tensor(given, dtype=i64, device=like.device)
    )
    if lengths.flatten().shape != (batch,):
        raise ShapeError(f"ctc_loss: needs {batch} lengths, not shape {lengths.shape}")
    return apply(_within, lengths.flatten(), most, working=i64)


def _step(stay: Expr, advance: Expr, skip: Expr, may_skip: Expr, emitted: Expr) -> Expr:
    """ln of the sum of three exps, whose gradient is 0 and not NaN where all are impossible."""
    skip = pick(may_skip, skip, -math.inf)
    most = fn.maximum(fn.maximum(stay, advance), skip)
    impossible = eq(most, -math.inf)
    shift = pick(impossible, 0, most)
    total = fn.exp(stay - shift) + fn.exp(advance - shift) + fn.exp(skip - shift)
    return pick(impossible, -math.inf, shift + fn.ln(pick(impossible, 1, total)) + emitted)


def ctc_loss(
    log_probs: FloatTensor,
    targets: IntTensor,
    input_lengths: IntTensor | Sequence[int],
    target_lengths: IntTensor | Sequence[int],
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> FloatTensor:
    """-ln of the probability of all the paths that spell each target, less repeats and blanks.

    `log_probs` is (frames, [batch,] classes), from `log_softmax`. `targets` is (batch, longest), or
    all of them end to end. "mean" first divides each loss by its target's length. A target that no
    path spells costs inf, or 0 with `zero_infinity`. This takes a few launches for each frame.

    As in PyTorch, the gradient of `log_probs` is already the one that its logits get.
    """
    op = "ctc_loss"
    check_tensor(op, log_probs, Kind.FLOAT)
    check_tensor(op, targets, Kind.INT, "targets")
    check_reduction(op, reduction)
    x = upcast(log_probs.unsqueeze(1) if log_probs.rank == 2 else log_probs)
    if x.rank != 3 or not targets.rank or targets.shape[:-1] not in ((), x.shape[1:2]):
        raise ShapeError(
            f"{op}: needs log_probs (frames, [batch,] classes) and targets (batch, longest) or "
            f"(total,), not {log_probs.shape} and {targets.shape}"
        )
    frames, batch, classes = x.shape
    if not 0 <= as_int(op, "blank", blank) < classes:
        raise IndexRangeError(f"{op}: blank {blank} is out of range for {classes} classes")
    heard = _lengths(input_lengths, frames, batch, x)
    spelled = _lengths(target_lengths, targets.shape[-1], batch, x)
    longest = min(targets.shape[-1], frames)

    # The states are a blank, the first label, a blank, and so on.
    samples = counting((batch,), x)
    starts = samples * targets.shape[1] if targets.rank == 2 else spelled.cumsum(0) - spelled
    state = counting((2 * longest + 1,), x)
    is_label = (state % 2 == 1) & (state // 2 < spelled[:, None])
    listed = pad(targets.cast(i64).flatten(), (1, 0), value=blank)
    labels = listed[is_label.pick(starts[:, None] + state // 2 + 1, 0)]
    labels = apply(_within, labels, classes - 1)
    may_skip: Any = is_label & (labels != pad(labels, (2, 0), value=blank)[:, :-2])

    x = (counting((frames, 1, 1), x) < heard[:, None]).pick(x, -math.inf)
    paths = [(state == 0).pick(filled(x, 0, labels.shape), -math.inf)]
    for emitted in x.gather(labels.broadcast_as((frames, *labels.shape)), 2).unbind(0):
        last = pad(paths[-1], (2, 0), value=-math.inf)
        paths.append(apply(_step, paths[-1], last[:, 1:-1], last[:, :-2], may_skip, emitted))
    ends = pad(stack(paths)[heard, samples], (1, 0), value=-math.inf)
    final = 2 * spelled.clamp(0, longest)[:, None]
    on_label, on_blank = ends.gather(final, 1)[:, 0], ends.gather(final + 1, 1)[:, 0]
    fits = spelled <= longest
    never: Any = spelled < 0
    losses = fits.pick(-apply(_step, on_label, on_blank, on_blank, never, 0.0), math.inf)
    # This adds 0, and its gradient is the term that PyTorch's has for log_softmax.
    total = x.exp().sum((0, 2))
    losses = losses + (total - total.detach())
    if zero_infinity:
        losses = (losses == math.inf).pick(0.0, losses)
    if reduction == "mean":
        losses = losses / spelled.clamp(1).cast_float(losses.dtype)
    return reduced(losses.reshape(log_probs.shape[1:-1]), reduction)
