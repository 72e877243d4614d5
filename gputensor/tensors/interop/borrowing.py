"""Makes a tensor of another library's memory: over it where that is safe, else as a copy."""

from typing import Any

import numpy as np

from gputensor.core.backend import Array
from gputensor.core.dtypes import u8
from gputensor.core.layout import Layout, row_major
from gputensor.core.record import Record, empty, new_record
from gputensor.core.storage import Storage
from gputensor.ops.elementwise import contiguous
from gputensor.ops.gathering import flip
from gputensor.tensors.interop import registry
from gputensor.tensors.interop.foreign import Foreign, exchange_with, host_bytes

_ALIGNMENT = 16  # compiled code takes every storage to start at a multiple of this


def obstacle(found: Foreign) -> str | None:
    """Why no tensor can lie where this array does."""
    if 0 in found.shape:
        return None
    if found.is_read_only:
        return "it is read-only"
    if any(stride < 0 for stride in found.strides):
        return "it has a negative stride"
    return None if _is_aligned(found) else "its elements are misaligned"


def shared(found: Foreign) -> Record | None:
    """None if a tensor that is in use has some of these bytes, in a storage that cannot serve."""
    if 0 in found.shape:
        nothing: Record = empty(found.shape, found.dtype, found.device)
        return nothing
    wanted, around = found.addresses, found.surroundings
    with registry.lock:
        if rivals := registry.claims_on(found.device, wanted):
            claim, storage = rivals[0]
            fits = claim.dtype is found.dtype and registry.covers(claim.addresses, wanted)
            return _placed(found, storage, claim.origin) if fits else None
        # With the whole of the viewed array, the storage can serve its other views too.
        if registry.covers(around, wanted) and not registry.claims_on(found.device, around):
            wanted = around
        storage = _storage_over(found, wanted)
        registry.claim(storage, found.dtype, storage._address, wanted)
    return _placed(found, storage, storage._address)


def host_view(found: Foreign) -> Array:
    if 0 in found.shape:
        return np.empty(found.shape, found.dtype._numpy)
    start = found.addresses.start
    data = host_bytes(start, len(found.addresses), found.owner)
    return np.ndarray(found.shape, found.dtype._numpy, data, found.address - start, found.strides)


def gpu_copy(found: Foreign) -> Any:
    """A contiguous copy by our own kernels, whatever the array's strides and alignment."""
    shape, dtype, addresses = found.shape, found.dtype, found.addresses
    if 0 in shape:
        return empty(shape, dtype, found.device)
    source = found._replace(address=addresses.start, strides=tuple(map(abs, found.strides)))
    if not _is_aligned(found):
        sizes, strides = (*shape, dtype.size_in_bytes), (*source.strides, 1)
        source = source._replace(dtype=u8, shape=sizes, strides=strides)
    storage = _storage_over(found, addresses)
    x = _placed(source, storage, storage._address)
    backwards = [dim for dim, stride in enumerate(found.strides) if stride < 0]
    copied = contiguous(flip(x, backwards))
    exchange_with(found.device).hold_up(found.stream)  # its library may refill the array at once
    return new_record(copied._storage, row_major(shape), dtype)


def _is_aligned(found: Foreign) -> bool:
    return not any(n % found.dtype.size_in_bytes for n in (found.address, *found.strides))


def _storage_over(found: Foreign, addresses: range) -> Storage:
    origin = addresses.start - addresses.start % _ALIGNMENT
    nbytes = addresses.stop - origin
    if found.device.type == "cpu":
        return Storage.borrow(found.device, host_bytes(origin, nbytes, found.owner), origin, nbytes)
    return exchange_with(found.device).borrow(origin, nbytes, found.owner)


def _placed(found: Foreign, storage: Storage, origin: int) -> Record:
    size = found.dtype.size_in_bytes
    strides = tuple(stride // size for stride in found.strides)
    layout = Layout(found.shape, strides, (found.address - origin) // size)
    x: Record = new_record(storage, layout, found.dtype)
    return x
