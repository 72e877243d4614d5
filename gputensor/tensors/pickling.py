"""Pickling. Stored pickles name `restore` by this module's path, so neither may ever move."""

from typing import Any

from gputensor.core.device import Device
from gputensor.core.dtypes import as_dtype
from gputensor.core.errors import FormatError
from gputensor.core.tensor import empty
from gputensor.ops.checks import as_shape
from gputensor.tensors.host_data import decode_bytes

FORMAT_VERSION = 1


def reduce(x: Any) -> tuple[Any, ...]:
    fields = {
        "dtype": x.dtype.name,
        "shape": x.shape,
        "device": str(x.device),
        "requires_grad": x.requires_grad,
        "data": None if x.is_meta else x.to_bytes(),
    }
    return restore, (FORMAT_VERSION, fields)


def restore(version: int, fields: dict[str, Any]) -> Any:
    if version != FORMAT_VERSION:
        raise FormatError(f"this tensor was pickled in format {version}; upgrade gputensor")
    dtype, shape, device = as_dtype(fields["dtype"]), fields["shape"], Device(fields["device"])
    tensor: Any
    if fields["data"] is None:
        tensor = empty(as_shape("unpickling", shape), dtype, device, meta=True)
    else:
        tensor = decode_bytes(fields["data"], dtype, shape, device)
    tensor._requires_grad = fields["requires_grad"]
    return tensor
