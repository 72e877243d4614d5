"""What planners need to know about a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    arch: int  # the compute capability times ten
    multiprocessors: int
    shared_memory: int  # the most that one program may use, in bytes


KB = 1024
MB = 1024 * KB

# Each with its memory. Where there are several boards of one name, this is the SXM one.
_MODELS = (
    (Gpu("t4", 75, 40, 64 * KB), 15_360 * MB),
    (Gpu("a100-40gb", 80, 108, 163 * KB), 40_960 * MB),
    (Gpu("a100", 80, 108, 163 * KB), 81_920 * MB),
    (Gpu("a10", 86, 72, 99 * KB), 23_028 * MB),
    (Gpu("l4", 89, 58, 99 * KB), 23_034 * MB),
    (Gpu("rtx4090", 89, 128, 99 * KB), 24_564 * MB),
    (Gpu("h100", 90, 132, 227 * KB), 81_559 * MB),
    (Gpu("h200", 90, 132, 227 * KB), 143_771 * MB),
    (Gpu("b200", 100, 148, 227 * KB), 183_359 * MB),
    (Gpu("rtx5090", 120, 170, 99 * KB), 32_607 * MB),
)

KNOWN_GPUS = {gpu.name: gpu for gpu, _ in _MODELS}
MEMORY_BYTES = {gpu.name: memory for gpu, memory in _MODELS}
