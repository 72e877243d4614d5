"""Dropout of whole channels, and for self-normalizing networks."""

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ShapeError
from gputensor.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from gputensor.ops.checks import check_tensor
from gputensor.ops.nn.dropout import as_rate, dropout
from gputensor.ops.pointwise.elementwise import apply, filled
from gputensor.ops.pointwise.expression import Expr, eq, pick
from gputensor.tensors import FloatTensor


def _kept(x: Expr, gain: Expr, scale: Expr, shift: Expr, dropped: Expr) -> Expr:
    return pick(eq(gain, 0), dropped, x * scale + shift)


def _drop(
    op: str, x: FloatTensor, p: float, training: bool, inplace: bool, dims: int, alpha: bool = False
) -> FloatTensor:
    """One draw decides for each index of the first `dims` dims."""
    rate = as_rate(op, "p", p)
    if not training or not rate.threshold:
        return x
    shape = (*x.shape[:dims], *[1] * (x.rank - dims))
    gains = dropout(filled(x, 1, shape, x.dtype._compute), p, True, None)
    numbers = rate.gain, 0.0, 0.0
    if alpha and p < 1:
        floor = SELU_ALPHA * SELU_SCALE
        scale = ((floor * floor * p + 1) * (1 - p)) ** -0.5
        numbers = scale, floor * scale * p, floor * scale * (p - 1)
    out = apply(_kept, x, gains, *numbers)
    return x.copy_(out) if inplace else out


def drop_channels(
    dims: int, x: FloatTensor, p: float, training: bool, inplace: bool
) -> FloatTensor:
    op = f"dropout{dims}d"
    check_tensor(op, x, Kind.FLOAT)
    if x.rank < 2 or (dims == 1 and x.rank > 3):
        raise ShapeError(f"{op}: needs channels and {dims} spatial dims, not shape {x.shape}")
    return _drop(op, x, p, training, inplace, 2 if dims == 2 or x.rank == dims + 2 else 1)


def dropout1d(
    input: FloatTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> FloatTensor:
    """`dropout` of whole channels of ([batch,] channels, length)."""
    return drop_channels(1, input, p, training, inplace)


def dropout2d(
    input: FloatTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> FloatTensor:
    """`dropout` of whole channels of (batch, channels, ...). As in PyTorch, it needs the batch."""
    return drop_channels(2, input, p, training, inplace)


def dropout3d(
    input: FloatTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> FloatTensor:
    """`dropout` of whole channels of ([batch,] channels, depth, height, width)."""
    return drop_channels(3, input, p, training, inplace)


def alpha_dropout(
    input: FloatTensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> FloatTensor:
    """Dropout to the least value of `selu`, rescaled to keep a mean of 0 and a variance of 1."""
    check_tensor("alpha_dropout", input, Kind.FLOAT)
    return _drop("alpha_dropout", input, p, training, inplace, input.rank, alpha=True)


def feature_alpha_dropout(
    input: FloatTensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> FloatTensor:
    """`alpha_dropout` of whole channels of (batch, channels, ...)."""
    check_tensor("feature_alpha_dropout", input, Kind.FLOAT)
    return _drop("feature_alpha_dropout", input, p, training, inplace, 2, alpha=True)
