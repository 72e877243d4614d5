"""When a fused op may use its backend's fast form in place of its decomposition."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gputensor.core.grad_mode import mode
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record


class _Fusion(threading.local):
    allowed = True


_fusion = _Fusion()


def has_fast_form(primitive: Primitive, x: Record) -> bool:
    """Empty inputs always decompose, which spares every fast form that case."""
    if not _fusion.allowed or 0 in x._layout.shape:
        return False
    storage = x._storage
    return storage._array is None or storage.device._backend.supports(primitive)


def has_fast_gradient(primitive: Primitive, x: Record) -> bool:
    """A backward pass that is itself recorded takes the decomposition, which has gradients."""
    return not mode.enabled and has_fast_form(primitive, x)


@contextmanager
def decomposed() -> Iterator[None]:
    """Use only plain primitives in this thread, to check the fast forms against."""
    before, _fusion.allowed = _fusion.allowed, False
    try:
        yield
    finally:
        _fusion.allowed = before
