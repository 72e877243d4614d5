"""Runs CUDA calls on one GPU, whichever GPU the calling thread has selected."""

import atexit
from collections.abc import Callable
from typing import Any, TypeVar

from cupy.cuda import driver, runtime

from gputensor.backends.cuda.libcuda import FORK_ADVICE, Libcuda
from gputensor.core.errors import DeviceError, Error, OutOfMemoryError

T = TypeVar("T")

# The driver and the runtime number these alike.
_OUT_OF_MEMORY = 2
_KERNEL_CRASHES = (700, 702, 710, 714, 715, 716, 717, 718, 719)


class Context:
    """A GPU's primary context.

    Switching contexts in the driver, unlike `cudaSetDevice`, binds one on a new thread, and can
    return to none. So a process that uses only cuda:1 takes no memory on cuda:0.
    """

    def __init__(self, libcuda: Libcuda, index: int) -> None:
        self._libcuda = libcuda
        self._index = index
        self._handle = libcuda.primary_context(index)
        atexit.register(self._select_for_good)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with this GPU selected, and raise CUDA's errors as ours."""
        if self._libcuda.forked:
            raise DeviceError(FORK_ADVICE)
        try:
            previous = driver.ctxGetCurrent()
            if previous == self._handle:
                return function(*arguments)
            try:
                driver.ctxSetCurrent(self._handle)
                return function(*arguments)
            finally:
                # To CUDA a thread without a context is on GPU 0, so that one may stay selected.
                if previous or self._index:
                    driver.ctxSetCurrent(previous)
        except (driver.CUDADriverError, runtime.CUDARuntimeError) as error:
            raise self._translated(error) from error

    def _select_for_good(self) -> None:
        """Python's shutdown frees CuPy's objects, which with no GPU selected would open GPU 0."""
        if not self._libcuda.forked and not driver.ctxGetCurrent():
            driver.ctxSetCurrent(self._handle)

    def _translated(self, error: Any) -> Error:
        message = f"cuda:{self._index}: {error}"
        if error.status == _OUT_OF_MEMORY:
            return OutOfMemoryError(f"{message}; free some tensors, then call gt.empty_cache()")
        if error.status in _KERNEL_CRASHES:
            message += (
                "; a kernel crashed, and this process cannot use the GPU again. "
                'The device "emulated" names the kernel that is at fault'
            )
        return DeviceError(message)
