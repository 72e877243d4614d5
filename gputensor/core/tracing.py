"""Where a tracer stands. While one is active, this thread's work is written down and not done."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, Protocol

if TYPE_CHECKING:
    from gputensor.core.backend import Bytes
    from gputensor.core.dtypes import Scalar
    from gputensor.core.primitives import Primitive
    from gputensor.core.record import Record
    from gputensor.core.storage import Storage


class Tracer(Protocol):
    def adopt(self, storage: Storage) -> None:
        """Stand in for the allocation of a new storage."""

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar],
    ) -> None: ...

    def upload(self, target: Record, data: Bytes) -> None: ...

    def refuse_read(self) -> NoReturn: ...

    def depend_on_object(self, owner: object) -> None:
        """The trace holds only while this object's attributes stay as they are."""

    def depend_on_value(self, label: str, read: Callable[[], object]) -> None:
        """The trace holds only while `read()` gives what it gives now."""

    def depend_on_tensor(self, tensor: Record) -> None:
        """It matters whether an argument is this tensor, even if no work has touched it."""

    def begin_recomputation(self) -> None:
        """What follows repeats earlier work on purpose, to save memory."""


class _Tracing(threading.local):
    tracer: Tracer | None = None


tracing = _Tracing()


@contextmanager
def traced_by(tracer: Tracer | None) -> Iterator[None]:
    """With None, work is done at once: for what must outlive the trace, or stays on the host."""
    outer, tracing.tracer = tracing.tracer, tracer
    try:
        yield
    finally:
        tracing.tracer = outer
