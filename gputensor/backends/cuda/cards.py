"""A real GPU, as a dry run that is to speak for it needs to know it."""

from ctypes import byref, c_size_t
from typing import Any, NamedTuple

from gputensor.backends.cuda.driver import find_driver
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.device import Device


class Card(NamedTuple):
    like: str  # the known GPU whose kernels and workspaces are most like this one's
    free_bytes: int  # what neither this process nor another is using


def card_of(device: Device) -> Card:
    backend: Any = device._backend
    runtime, free, total = backend.runtime, c_size_t(), c_size_t()
    runtime.context.call(find_driver()._call, "cuMemGetInfo_v2", byref(free), byref(total))
    own = runtime.gpu
    like = min(
        KNOWN_GPUS.values(),
        key=lambda gpu: (abs(gpu.arch - own.arch), abs(gpu.multiprocessors - own.multiprocessors)),
    )
    return Card(like.name, free.value + runtime.cached_bytes())
