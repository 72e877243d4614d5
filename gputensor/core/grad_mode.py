"""Whether this thread records a graph, and what else changes how its ops run."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, Protocol, Self, TypeVar

from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import AutogradError

P = ParamSpec("P")
T = TypeVar("T")


class Casting(Protocol):
    """The state of an autocast block, which `bind` hands each op to before any transform."""

    dtype: AnyDType
    casts: Any  # of weights, by their storage

    def bind(self, op: Any, inputs: tuple[Any, ...]) -> Any: ...


class _Mode(threading.local):
    evaluating = False  # every module acts as if in eval mode
    enabled = True
    outer: tuple[bool, ...] = ()
    hooked = False  # something watches or changes ops, so `bind` must take no shortcut
    watched = False  # by something other than autocast
    autocast: Casting | None = None
    outermost_autocast: Casting | None = None  # which keeps the casts of all the blocks within
    outer_autocasts: tuple[tuple[Casting | None, Casting | None], ...] = ()


mode = _Mode()


@contextmanager
def hooking(state: threading.local, **values: object) -> Iterator[None]:
    """Set some thread-local attributes that change how ops run."""
    was_watched, outer = mode.watched, {name: getattr(state, name) for name in values}
    try:
        mode.hooked = mode.watched = True
        vars(state).update(values)
        yield
    finally:
        vars(state).update(outer)
        mode.watched, mode.hooked = was_watched, was_watched or mode.autocast is not None


def switch_autocast(state: Casting | None) -> None:
    mode.autocast, mode.hooked = state, mode.watched or state is not None


def autocast_dtype() -> AnyDType | None:
    return None if mode.autocast is None else mode.autocast.dtype


def uncast(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that computes in its tensors' own dtypes, even under autocast."""

    @functools.wraps(function)
    def uncast_call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (state := mode.autocast) is None:
            return function(*args, **kwargs)
        try:
            switch_autocast(None)
            return function(*args, **kwargs)
        finally:
            switch_autocast(state)

    return uncast_call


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
