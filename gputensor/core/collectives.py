"""The primitive that joins processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import Error
from gputensor.core.primitives import Primitive

Pattern: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "broadcast"]

# Queues a collective behind the device's other work, given its input's and its output's address.
Carrier: TypeAlias = Callable[["Collective", int, int], None]


class DistributedError(Error, RuntimeError):
    """The ranks cannot start, differ where they must agree, or one of them has failed."""


class Collective(Primitive):
    """x -> out, both contiguous, on every rank at once. x holds `count` elements of `dtype`.

    A reduction is a sum of f32, f64 or i64, and the others move bytes. x may be out itself where
    they have one size. `purpose` is text that must be the same on every rank.

    The other ranks wait for it, so it is never dropped, merged or moved past another. Nor is it
    captured in a CUDA graph: NCCL would need all ranks to capture at once, and one may be tracing.
    """

    pattern: Pattern
    dtype: AnyDType
    count: int
    purpose: str
    carrier: Carrier
    root: int = 0

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.size_in_bytes

    def launch(self, addresses: Sequence[int], _scalars: object) -> None:
        self.carrier(self, addresses[0], addresses[1])
