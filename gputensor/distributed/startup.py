"""Joins the processes that a launcher has started, and gives each its device."""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial
from typing import TYPE_CHECKING

from gputensor.backends.cuda.driver import NoGpuError, find_driver
from gputensor.backends.cuda.runtimes import nccl
from gputensor.core.collectives import DistributedError
from gputensor.core.device import (
    Device,
    DeviceLike,
    requested_device,
    set_default_device,
    usable_device,
    use_gpu,
)
from gputensor.core.ranks import job, launched_size

if TYPE_CHECKING:
    from gputensor.distributed.mpi import MpiProcessGroup


def init(*, device: DeviceLike | None = None) -> None:
    """Join the other ranks. Call it before making any tensor; a single process needs no MPI.

    Each rank of a machine takes one of its GPUs, which plain `"cuda"` means from then on. That
    becomes the default device, unless another is given or has been asked for. An uncaught exception
    on one rank then ends them all. Calling it again only sets the default `device`.
    """
    if device is not None:
        Device(device)  # a wrong name must not leave the ranks half joined
    if job.ranks is None and (ranks := launched_ranks("init")):
        join(ranks, device)
    if device is not None:
        set_default_device(device)


def join(ranks: MpiProcessGroup, device: DeviceLike | None) -> None:
    """Make these the job's ranks, and give each its device."""
    job.ranks = ranks
    atexit.register(ranks.leave)
    sys.excepthook = partial(ranks.on_uncaught, sys.excepthook)
    _share_cores(ranks)
    chosen = _own_device(ranks, device or requested_device())
    ranks.agree("init", "devices", [chosen.type])
    set_default_device(chosen)
    if chosen.type == "cuda":
        _link_gpus(ranks, chosen)


def launched_ranks(op: str) -> MpiProcessGroup | None:
    """None for a single process. Raises if there are others that it cannot reach."""
    size, setting = launched_size()
    # These give no size: a launcher that speaks only PMIx, and a script that has started MPI.
    if size == 1 and (setting or not ("PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules)):
        return None
    started = f"{op}: this process is one of {size if setting else 'several'}"
    started += f" ({setting or 'PMIX_RANK is set'})"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"{started}, and MPI did not load ({str(error).partition(chr(10))[0]}); run "
            "`pip install mpi4py`, and `pip install mpich` if this machine has no MPI"
        ) from None
    found = MPI.COMM_WORLD.Get_size()
    if found != size if setting else found == 1 and os.environ.get("PMIX_RANK", "0") != "0":
        raise DistributedError(
            f"{started}, but mpi4py's {MPI.get_vendor()[0]} sees {found}, so each would run on its "
            "own; start them with that MPI's mpiexec, or give srun the --mpi that suits it"
        )
    if found == 1:
        return None
    from gputensor.distributed.mpi import MpiProcessGroup

    return MpiProcessGroup()


def _share_cores(ranks: MpiProcessGroup) -> None:
    """Ranks that may all use the same cores would each start a thread on every one."""
    from gputensor.backends.cpu.threads import thread_count

    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    rivals = ranks.share("init", (ranks.machine, cores)).count((ranks.machine, cores))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(thread_count() // rivals, 1)))
    thread_count.cache_clear()


def _own_device(ranks: MpiProcessGroup, asked: DeviceLike | None) -> Device:
    """No other rank's GPU is opened. One that is there but broken is an error, not the CPU."""
    if asked is None or (isinstance(asked, str) and asked == "cuda"):
        try:
            # A launcher may show each rank only its own GPU.
            use_gpu(ranks.local_rank % max(find_driver().gpu_count, 1))
            asked = "cuda"
        except NoGpuError:
            asked = asked or "cpu"
    device = usable_device(asked)
    if device.index is not None:
        use_gpu(device.index)
    return device


def _link_gpus(ranks: MpiProcessGroup, device: Device) -> None:
    nccl.load_nccl()
    places = ranks.share("init", (ranks.machine, nccl.bus_id(device)))
    for rank, place in enumerate(places):
        if (first := places.index(place)) != rank:
            raise DistributedError(
                f"init: ranks {first} and {rank} would share a GPU, and NCCL needs one for each; "
                "start no more ranks on a machine than it has GPUs, and ask for plain 'cuda', "
                "no earlier than in init()"
            )
    unique = ranks.share("init", None if ranks.rank else nccl.new_id(device))[0]
    assert unique is not None
    ranks.gpu_link = nccl.NcclLink(device, unique, ranks.rank, ranks.size, ranks.abort_for)
