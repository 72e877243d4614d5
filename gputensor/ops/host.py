"""Moving values to the host, and between devices."""

from gputensor.core.backend import Array
from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.errors import MetaTensorError
from gputensor.core.record import Record, alias
from gputensor.core.transfer import download, upload
from gputensor.ops.checks import R
from gputensor.ops.elementwise import contiguous


def to_numpy(op: str, x: Record) -> Array:
    if x.is_meta:
        raise MetaTensorError(
            f"{op}: a meta tensor (shape {x.shape}) has no values; give it some with copy_"
        )
    return download(contiguous(alias(x)))


def to_device(x: R, device: DeviceLike) -> R:
    target = usable_device(device)
    if target is x.device and not x.is_meta:
        return x
    out: R = upload(to_numpy("to_device", x), target)
    out._requires_grad = x._requires_grad
    return out
