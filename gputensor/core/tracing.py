"""Where a tracer stands. While one is active, this thread's work is written down and not done."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

from gputensor.core.backend import S_contra, T_contra
from gputensor.core.dtypes import Bytes, Scalar
from gputensor.core.grad_mode import hooking
from gputensor.core.primitives import Primitive


class Tracer(Protocol[S_contra, T_contra]):
    def adopt(self, storage: S_contra) -> None:
        """Stand in for the allocation of a new storage."""

    def record(
        self,
        primitive: Primitive,
        inputs: Sequence[T_contra],
        outputs: Sequence[T_contra],
        scalars: Sequence[Scalar],
    ) -> None: ...

    def upload(self, target: T_contra, data: Bytes) -> None: ...

    def refuse_read(self) -> NoReturn: ...

    def depend_on_object(self, owner: object) -> None:
        """Any of this object's attributes may be read or written."""

    def depend_on_value(self, label: str, read: Callable[[], object]) -> None:
        """The trace holds only while `read()` gives what it gives now. Say so before a write."""

    def require_python(self, reason: str) -> None:
        """The function does something that a replay cannot."""

    def depend_on_tensor(self, tensor: T_contra) -> None:
        """The function has got hold of this tensor, even if no work has touched it."""

    def begin_recomputation(self) -> None:
        """What follows repeats earlier work on purpose, to save memory."""


class _Tracing(threading.local):
    tracer: Tracer[Any, Any] | None = None


tracing = _Tracing()


def traced_by(tracer: Tracer[Any, Any] | None) -> AbstractContextManager[None]:
    """With None, work is done at once: for what must outlive the trace, or stays on the host."""
    return hooking(tracing, tracer=tracer)
