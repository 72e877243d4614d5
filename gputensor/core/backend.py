"""What a device must provide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from gputensor.core.calls import Call, PreparedCalls
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.layout import TensorSpec
from gputensor.core.primitives import Primitive

# Storage and TensorImpl. They hold a device, which holds a backend, so they are parameters here.
S_contra = TypeVar("S_contra", contravariant=True)
T_contra = TypeVar("T_contra", contravariant=True)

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
