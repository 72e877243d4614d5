"""Whether this thread records a graph."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, Self, TypeVar

from gputensor.core.errors import AutogradError

P = ParamSpec("P")
T = TypeVar("T")


class _Mode(threading.local):
    evaluating = False  # every module acts as if in eval mode
    enabled = True
    outer: tuple[bool, ...] = ()
    hooked = False  # something watches or changes ops, so `bind` must take no shortcut


mode = _Mode()


@contextmanager
def hooking(state: threading.local, **values: object) -> Iterator[None]:
    """Set some thread-local attributes that change how ops run."""
    was_hooked, outer = mode.hooked, {name: getattr(state, name) for name in values}
    try:
        mode.hooked = True
        vars(state).update(values)
        yield
    finally:
        vars(state).update(outer)
        mode.hooked = was_hooked


def is_grad_enabled() -> bool:
    """Whether ops in this thread are recorded for `backward`."""
    return mode.enabled


def unrecorded(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Unlike a `with` block, this has no moment at which Ctrl-C leaves recording off."""
    was_enabled = mode.enabled
    try:
        mode.enabled = False
        return work(*args, **kwargs)
    finally:
        mode.enabled = was_enabled


class no_grad:
    """Stops recording in this thread, inside a `with` block or a decorated function."""

    def __new__(cls, function: Callable[..., Any] | None = None) -> Self:
        """As a decorator it works with or without parentheses."""
        instance = super().__new__(cls)
        return instance if function is None else instance(function)  # type: ignore[return-value]

    def __enter__(self) -> None:
        mode.outer += (mode.enabled,)
        mode.enabled = False

    def __exit__(self, *exception: object) -> None:
        mode.enabled, mode.outer = mode.outer[-1], mode.outer[:-1]

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise AutogradError(
                f"no_grad: other tasks share this thread while {function.__name__} waits; "
                "put `with gt.no_grad():` inside it, between its awaits"
            )

        def unrecorded_call(*args: Any, **kwargs: Any) -> Any:
            return unrecorded(function, *args, **kwargs)

        def unrecorded_steps(*args: Any, **kwargs: Any) -> Any:
            """A generator's body runs between its caller's statements, which stay recorded."""
            steps: Any = function(*args, **kwargs)
            resume, message = steps.send, None
            while True:
                try:
                    value = unrecorded(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = steps.send, (yield value)
                except BaseException as error:
                    resume, message = steps.throw, error

        is_generator = inspect.isgeneratorfunction(function)
        return functools.wraps(function)(unrecorded_steps if is_generator else unrecorded_call)


class set_grad_enabled:
    """Turns recording on or off in this thread at once. A `with` block puts it back afterwards."""

    def __init__(self, mode: bool) -> None:
        self._before = is_grad_enabled()
        _switch(bool(mode))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)


def _switch(enabled: bool) -> None:
    mode.enabled = enabled
