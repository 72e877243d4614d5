"""Moving values to the host, and between devices."""

import weakref
from collections.abc import Sequence
from typing import Any

from gputensor.core.batched import is_batched, refuse_read
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dispatch import download, upload
from gputensor.core.dtypes import Array
from gputensor.core.errors import MetaTensorError
from gputensor.core.grad_mode import mode, unrecorded
from gputensor.core.tensor import KIND_CLASSES, MovedFrom, TensorImpl
from gputensor.ops.bind import bind
from gputensor.ops.checks import R
from gputensor.ops.op import ShapePreserving
from gputensor.ops.pointwise.elementwise import contiguous, detach


def to_numpy(op: str, x: TensorImpl) -> Array:
    if x.is_meta:
        raise MetaTensorError(
            f"{op}: a meta tensor (shape {x.shape}) has no values; give it some with copy_"
        )
    if is_batched(x):
        refuse_read(op)
    return download(contiguous(detach(x)))


class Transfer(ShapePreserving):
    """A copy on the device that is its second input."""

    name: str

    def forward(self, x: TensorImpl, device: Device) -> Any:
        return upload(to_numpy(self.name, x), device)

    def save(self, out: TensorImpl, x: TensorImpl, device: Device) -> tuple[Device]:
        return (x.device,)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], home: Device) -> tuple[TensorImpl]:
        return (move(grad, home),)


def to_device(x: R, device: DeviceLike) -> R:
    """The copy is a leaf. It remembers its origin, so that backward can refuse to stop there."""
    out = unrecorded(move, x, device, "to_device")
    if out is not x and x._requires_grad:
        out._requires_grad = True
        out._moved_from = _origin(x) if mode.enabled else None
    return out


def move(x: R, device: DeviceLike, op: str = "to") -> R:
    """`to_device`, with a gradient that moves back."""
    target = usable_device(device)
    return x if target is x.device and not x.is_meta else bind(Transfer(op), x, target)


def _origin(x: TensorImpl) -> MovedFrom:
    if x._node is not None:
        return MovedFrom(f"the result of {x._node.name}", ())
    if type(x) is not KIND_CLASSES[x._dtype.kind]:
        return MovedFrom("a Parameter", ())
    earlier = x._moved_from or MovedFrom(None, ())
    return earlier._replace(originals=tuple(map(weakref.ref, [*earlier.living(), x])))
