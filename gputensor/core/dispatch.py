"""The one place where ops reach backends."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from gputensor.core.dtypes import Scalar
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record
from gputensor.core.tracing import tracing

Observer: TypeAlias = Callable[
    [Primitive, Sequence[Record], Sequence[Record], Sequence[Scalar]], None
]


class _Observers(threading.local):
    active: tuple[Observer, ...] = ()


_observers = _Observers()


def dispatch(
    primitive: Primitive,
    inputs: Sequence[Record],
    outputs: Sequence[Record],
    scalars: Sequence[Scalar] = (),
) -> None:
    """Compute `outputs` on their device. Meta outputs and empty ones need no work."""
    storage = outputs[0]._storage
    if storage._array is None:
        return
    for output in outputs:
        if 0 not in output._layout.shape:
            break
    else:
        return
    for observer in _observers.active:
        observer(primitive, inputs, outputs, scalars)
    if tracing.tracer is None:
        device = storage.device
        (device._started or device._backend).run(primitive, inputs, outputs, scalars)
    else:
        tracing.tracer.record(primitive, inputs, outputs, scalars)


def is_observed() -> bool:
    return bool(_observers.active)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` each primitive that this thread is about to run."""
    outer = _observers.active
    _observers.active = (*outer, observer)
    try:
        yield
    finally:
        _observers.active = outer
