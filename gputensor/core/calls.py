"""A series of primitives as data, which a backend prepares once and runs many times."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from gputensor.core.dtypes import AnyDType, Scalar
from gputensor.core.layout import Layout
from gputensor.core.primitives import Primitive

# Every buffer starts at a multiple of this many bytes within its storage, or of 16 at the least.
BUFFER_ALIGNMENT = 256


class BufferView(NamedTuple):
    """A tensor within a numbered buffer."""

    buffer: int
    dtype: AnyDType
    layout: Layout


class Call(NamedTuple):
    primitive: Primitive
    inputs: tuple[BufferView, ...]
    outputs: tuple[BufferView, ...]
    scalars: tuple[Scalar, ...] = ()


class LaunchSummary(NamedTuple):
    """One kernel launch, or on the CPU one routine. `source` is its Triton code, if it has any.

    `seconds` is an estimate for a GPU, and 0 on the CPU.
    """

    name: str
    bytes_moved: int
    flops: int
    source: str
    seconds: float = 0


S_contra = TypeVar("S_contra", contravariant=True)  # Storage, which is built on this module
Places: TypeAlias = Sequence[tuple[S_contra, int]]


class PreparedCalls(Protocol[S_contra]):
    """`places` has one entry for each buffer, and `scratch` one for each call."""

    scratch_bytes: Sequence[int]  # what each call needs while it runs

    def run(self, places: Places[S_contra], scratch: Places[S_contra]) -> None: ...

    def capture(self, places: Places[S_contra], scratch: Places[S_contra]) -> Callable[[], None]:
        """A faster `run` for these places. It runs nothing yet, and keeps no storage alive."""

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        """The launches of each call."""
