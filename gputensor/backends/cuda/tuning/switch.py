"""Whether GPUs time their kernels' blocks. This loads neither Triton nor CuPy."""

from typing import Protocol
from weakref import WeakSet

from gputensor.core.errors import DTypeError


class Planning(Protocol):
    def forget_plans(self) -> None: ...


BACKENDS: WeakSet[Planning] = WeakSet()
_enabled = False


def set_tuning(enabled: bool) -> None:
    """Let GPUs time the blocks that matmul, attention and convolution can use, and keep the best.

    Each new size then takes some seconds once, and its choice is cached on disk. It is off by
    default, and changes nothing on other devices.
    """
    global _enabled
    if not isinstance(enabled, bool):
        raise DTypeError(f"set_tuning: use True or False, not {enabled!r}")
    if enabled != _enabled:
        _enabled = enabled
        for backend in list(BACKENDS):
            backend.forget_plans()


def is_tuning() -> bool:
    return _enabled
