"""What a device must provide: running one primitive, or a prepared series of calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from gputensor.core.dtypes import AnyDType, Bytes, Scalar
from gputensor.core.layout import Layout, TensorSpec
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


# Storage and TensorImpl. They hold a device, which holds a backend, so they are parameters here.
S_contra = TypeVar("S_contra", contravariant=True)
T_contra = TypeVar("T_contra", contravariant=True)
Places: TypeAlias = Sequence[tuple[S_contra, int]]


class PreparedCalls(Protocol[S_contra]):
    """`places` has one entry for each buffer, and `scratch` one for each call."""

    scratch_bytes: Sequence[int]  # what each call needs while it runs

    def run(self, places: Places[S_contra], scratch: Places[S_contra]) -> None: ...

    def capture(self, places: Places[S_contra], scratch: Places[S_contra]) -> Callable[[], None]:
        """A faster `run` for these places. It runs nothing yet, and keeps no storage alive."""

    def summaries(self) -> Sequence[Sequence[LaunchSummary]]:
        """The launches of each call."""


# Waits for some work, and gives the seconds that it took the device.
Reading: TypeAlias = Callable[[], float]


class Backend(Protocol[S_contra, T_contra]):
    """Holds bytes and computes primitives. It sees only arguments that an op has checked."""

    def allocate(self, nbytes: int, form: TensorSpec | None) -> tuple[Any, int]:
        """What holds some uninitialized memory, and the address that kernels know it by.

        It is for a tensor of this `form`, if that is known. Raises MemoryError if there is no room.
        """

    def upload(self, storage: S_contra, data: Bytes) -> None:
        """Fill the whole storage. The caller may reuse `data` at once."""

    def download(self, storage: S_contra, start: int, nbytes: int) -> Bytes:
        """A copy of some bytes, once earlier work is done. Raises what that work ran into."""

    def supports(self, primitive: Primitive) -> bool:
        """Whether `run` has a kernel for this fused primitive."""

    def run(
        self,
        primitive: Primitive,
        inputs: Sequence[T_contra],
        outputs: Sequence[T_contra],
        scalars: Sequence[Scalar],
    ) -> None: ...

    def prepare(self, calls: Sequence[Call]) -> PreparedCalls[S_contra]: ...

    def estimate(self, call: Call) -> float:
        """The seconds that a call may take, for choosing between rewrites. The CPU gives 0."""

    def timed(self, work: Callable[[], object]) -> Reading | None:
        """Call `work`, which runs ops. A stand-in for a GPU has no clock, and gives None."""

    def synchronize(self) -> None:
        """Wait for all work, and raise what it ran into."""

    def cached_bytes(self) -> int:
        """Memory that is taken from the system and that no tensor holds."""

    def empty_cache(self) -> None: ...


@runtime_checkable
class ArrayBackend(Protocol[T_contra]):
    """A backend whose storage is NumPy arrays, so that a specialized op can bypass `run`."""

    def is_plain_array(self, form: TensorSpec) -> bool:
        """Whether `allocate` would only call `np.empty`."""

    def routine(self, primitive: Primitive, tensors: Sequence[T_contra]) -> tuple[Any, ...]:
        """A context, and the arguments for a copy's `run` that precede the arrays and scalars.

        They serve for any inputs and outputs with the shapes and dtypes of these `tensors`.
        """
