"""What a device must provide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gputensor.core.calls import Call, PreparedCalls
    from gputensor.core.dtypes import Scalar
    from gputensor.core.primitives import Primitive
    from gputensor.core.record import Record
    from gputensor.core.storage import Form, Storage

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]

# Waits for some work, and gives the seconds that it took the device.
Reading: TypeAlias = Callable[[], float]


class Backend(Protocol):
    """Holds bytes and computes primitives. It sees only arguments that an op has checked."""

    def allocate(self, nbytes: int, form: Form | None) -> tuple[Any, int]:
        """What holds some uninitialized memory, and the address that kernels know it by.

        It is for a tensor of this `form`, if that is known. Raises MemoryError if there is no room.
        """

    def upload(self, storage: Storage, data: Bytes) -> None:
        """Fill the whole storage. The caller may reuse `data` at once."""

    def download(self, storage: Storage, start: int, nbytes: int) -> Bytes:
        """A copy of some bytes, once earlier work is done. Raises what that work ran into."""

    def supports(self, primitive: Primitive) -> bool:
        """Whether `run` has a fast form of this fused primitive."""

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None: ...

    def prepare(self, calls: Sequence[Call]) -> PreparedCalls: ...

    def timed(self, work: Callable[[], object]) -> Reading | None:
        """Call `work`, which runs ops. A stand-in for a GPU has no clock, and gives None."""

    def synchronize(self) -> None:
        """Wait for all work, and raise what it ran into."""

    def cached_bytes(self) -> int:
        """Memory that is taken from the system and that no tensor holds."""

    def empty_cache(self) -> None: ...
