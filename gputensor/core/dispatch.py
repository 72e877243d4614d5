"""Where a primitive reaches its backend, or the tracer."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from gputensor.core.dtypes import Scalar
from gputensor.core.grad_mode import hooking
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl
from gputensor.core.tracing import tracing

Observer: TypeAlias = Callable[
    [Primitive, Sequence[TensorImpl], Sequence[TensorImpl], Sequence[Scalar]], None
]


class _Observers(threading.local):
    active: tuple[Observer, ...] = ()
    must_see_all = False


_observers = _Observers()


def dispatch(
    primitive: Primitive,
    inputs: Sequence[TensorImpl],
    outputs: Sequence[TensorImpl],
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
    """Whether an observer must see each primitive, which a replay would hide."""
    return _observers.must_see_all


def observing(observer: Observer, must_see_all: bool = True) -> AbstractContextManager[None]:
    """Show `observer` each primitive that this thread is about to run."""
    active = (*_observers.active, observer)
    return hooking(_observers, active=active, must_see_all=is_observed() or must_see_all)
