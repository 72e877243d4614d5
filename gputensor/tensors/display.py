"""A tensor as text. Only the elements that are shown leave the device."""

from math import prod

import numpy as np

from gputensor.core.backend import Array
from gputensor.core.device import StandIn
from gputensor.core.dtypes import bf16
from gputensor.core.record import Record, alias
from gputensor.core.transfer import upload
from gputensor.ops.host import to_numpy
from gputensor.ops.take_put import Axis, take

_SHOWN_WHOLE = 1000
_SHOWN_AT_MOST = 20_000
_EDGE = 3
_OPENING = "tensor("


def show(x: Record) -> str:
    count = prod(x.shape)
    abridged = count > _SHOWN_WHOLE
    details = [f"dtype={x.dtype}", f"device={x.device}"]
    if x.is_meta or abridged or not count:
        details.insert(0, f"shape={x.shape}")
    return f"{_OPENING}{_values(x, abridged)}, {', '.join(details + grad_state(x))})"


def has_values(x: Record) -> bool:
    return not x.is_meta and not isinstance(x.device, StandIn)


def grad_state(x: Record) -> list[str]:
    if x._node is not None:
        return [f"op={x._node.name}"]
    return ["requires_grad=True"] if x._requires_grad else []


def _values(x: Record, abridged: bool) -> str:
    if x.is_meta:
        return "meta"
    # One element more than is shown along a dim makes NumPy print its "..." there.
    shown_shape = [min(size, 2 * _EDGE + 1) for size in x.shape]
    if prod(shown_shape) > _SHOWN_AT_MOST:
        return "..."
    array = _edges(x).reshape(shown_shape) if abridged else to_numpy("repr", x)
    return np.array2string(
        array.astype(np.float32) if x.dtype is bf16 else array,
        precision=4,
        separator=", ",
        prefix=_OPENING,
        threshold=0 if abridged else _SHOWN_WHOLE,
        edgeitems=_EDGE,
    )


def _edges(x: Record) -> Array:
    rows = np.zeros(1, np.int64)
    for size in x.shape:
        kept = np.r_[: _EDGE + 1, size - _EDGE : size] if size > 2 * _EDGE else np.arange(size)
        rows = np.add.outer(rows * size, kept).reshape(-1)
    return to_numpy("repr", take(Axis("repr", 0, len(x.shape)), alias(x), upload(rows, x.device)))
