"""Which storage each piece of shared memory belongs to.

Ops tell that two tensors overlap, and backward that one has changed, by their Storage. So no two
storages may cover the same byte, however often it passes between libraries.
"""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from gputensor.core.concurrency import new_lock
from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType
from gputensor.core.tensor import Storage


class Claim(NamedTuple):
    addresses: range
    origin: int  # of the storage's first byte
    dtype: AnyDType  # offsets count elements, so a storage has only one
    storage: Callable[[], Storage | None]


_START, _STOP = attrgetter("addresses.start"), attrgetter("addresses.stop")

# A storage may die in the middle of a search, so the dead are removed only here, under the lock.
lock = new_lock()
_claims: defaultdict[Device, list[Claim]] = defaultdict(list)  # in order, and disjoint
_sweep_at: dict[Device, int] = {}


def claims_on(device: Device, addresses: range) -> list[tuple[Claim, Storage]]:
    met = _claims[device][_meeting(device, addresses)]
    return [(each, storage) for each in met if (storage := each.storage()) is not None]


def claim(storage: Storage, dtype: AnyDType, origin: int, addresses: range) -> None:
    """No other live storage may have a claim on these addresses."""
    device = storage.device
    claims = _claims[device]
    claims[_meeting(device, addresses)] = [Claim(addresses, origin, dtype, weakref.ref(storage))]
    if len(claims) > _sweep_at.get(device, 0):
        claims[:] = [each for each in claims if each.storage() is not None]
        _sweep_at[device] = 2 * len(claims)


def covers(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _meeting(device: Device, addresses: range) -> slice:
    claims = _claims[device]
    first = bisect.bisect_right(claims, addresses.start, key=_STOP)
    return slice(first, bisect.bisect_left(claims, addresses.stop, key=_START))
