"""What planners need to know about a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    arch: int  # the compute capability times ten
    multiprocessors: int
    shared_memory: int  # the most that one program may use, in bytes


KB = 1024

KNOWN_GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("t4", 75, 40, 64 * KB),
        Gpu("a100", 80, 108, 163 * KB),
        Gpu("a10", 86, 72, 99 * KB),
        Gpu("h100", 90, 132, 227 * KB),
        Gpu("b200", 100, 148, 227 * KB),
        Gpu("rtx5090", 120, 170, 99 * KB),
    )
}
