"""A series of primitives as data, which a backend prepares once and runs many times."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.layout import Layout
from gputensor.core.primitives import Primitive
from gputensor.core.storage import Storage

# Every buffer starts at a multiple of this many bytes within its storage, or of 16 at the least.
BUFFER_ALIGNMENT = 256


class Ref(NamedTuple):
    """A tensor within a numbered buffer."""

    buffer: int
    dtype: AnyDType
    layout: Layout


class Call(NamedTuple):
    primitive: Primitive
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    scalars: tuple[Scalar, ...] = ()


class LaunchSummary(NamedTuple):
    """One kernel launch, or on the CPU one routine. `source` is its Triton code, if it has any."""

    name: str
    bytes_moved: int
    flops: int
    source: str


# Where a buffer is: a storage, and a number of bytes into it.
Place: TypeAlias = tuple[Storage, int]


class PreparedCalls(Protocol):
    """`places` has one entry for each buffer, and `scratch` one for each call."""

    scratch_bytes: Sequence[int]  # what each call needs while it runs

    def run(self, places: Sequence[Place], scratch: Sequence[Place]) -> None: ...

    def capture(self, places: Sequence[Place], scratch: Sequence[Place]) -> Callable[[], None]:
        """A faster `run` for these places. It runs nothing yet, and keeps no storage alive."""

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        """The launches of each call."""
