"""A real GPU, as a dry run that is to speak for it needs to know it."""

from typing import Any, NamedTuple

from gputensor.backends.cuda.driver import find_driver
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.device import Device


class Card(NamedTuple):
    like: str  # the known GPU whose kernels and workspaces are most like this one's
    free_bytes: int  # what neither this process nor another is using


def card_of(device: Device) -> Card:
    backend: Any = device._backend
    runtime = backend.runtime
    own, free = runtime.gpu, runtime.context.call(find_driver().free_bytes)
    like = min(
        KNOWN_GPUS.values(),
        key=lambda gpu: (abs(gpu.arch - own.arch), abs(gpu.multiprocessors - own.multiprocessors)),
    )
    return Card(like.name, free + runtime.cached_bytes())
