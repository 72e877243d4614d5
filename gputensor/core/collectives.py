"""The primitive that joins processes, and what it needs to know of them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, TypeVar

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType
from gputensor.core.errors import Error
from gputensor.core.primitives import Primitive
from gputensor.core.record import Record
from gputensor.core.tracing import tracing

T = TypeVar("T")

Pattern: TypeAlias = Literal["all_reduce", "reduce_scatter", "all_gather", "broadcast"]
Combination: TypeAlias = Literal["sum", "max", "min"]

# Queues a collective behind the device's other work, given its input's and its output's address.
Carrier: TypeAlias = Callable[["Collective", int, int], None]

# How many processes were started: by Open MPI, by MPICH and its kin, and by srun. The first that
# is set counts, since mpiexec may itself use srun to reach each machine.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class DistributedError(Error, RuntimeError):
    """The ranks cannot start, differ where they must agree, or one of them has failed."""


@dataclass(frozen=True)
class Collective(Primitive):
    """x -> out, both contiguous, on every rank at once. x holds `count` elements of `dtype`.

    A reduction takes f32, f64, or an Int of 1, 4 or 8 bytes, and its `max` and `min` may lose a
    NaN. The others move bytes. `purpose` is text that must be the same on every rank.

    The other ranks wait for it, so it is never dropped, merged or moved past another. Nor is it
    captured in a CUDA graph: NCCL would need all ranks to capture at once, and one may be tracing.
    """

    pattern: Pattern
    dtype: AnyDType
    count: int
    purpose: str
    carrier: Carrier
    reduction: Combination | None = None
    root: int = 0

    def launch(self, addresses: Sequence[int], _scalars: object) -> None:
        self.carrier(self, addresses[0], addresses[1])


class Ranks:
    """The processes of a job. This base is one process on its own."""

    rank, size = 0, 1

    def __init__(self) -> None:
        # The tensors that every rank has a copy of, numbered alike on all.
        self.replicas: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
        self.numbers: dict[int, int] = {}  # by the tensor's id

    def carrier(self, op: str, device: Device) -> Carrier | None:
        """What carries this device's tensors. None means that there is nobody to carry them to."""
        return None

    def share(self, purpose: str, value: T) -> list[T]:
        """Every rank's Python value. It waits for the other hosts, and for no GPU."""
        return [value] * self.size

    def agree(self, op: str, what: str, facts: list[str]) -> None:
        """Raise on every rank unless all have the same facts."""
        first, *others = self.share(op, [*facts, "nothing more"])
        for rank, theirs in enumerate(others, 1):
            for ours, other in zip(first, theirs):
                if ours != other:
                    raise DistributedError(
                        f"{op}: the ranks' {what} differ: rank 0 has {ours} where rank {rank} has "
                        f"{other}"
                    )

    def fail(self, message: str, status: int) -> bool:
        """Say that this process is about to end in an error. Gives whether to print `message`."""
        return True


class _Job:
    ranks = Ranks()
    joined = False
    changes = 0  # of `ranks` and its replicas


job = _Job()


def launched_size() -> tuple[int, str]:
    """How many processes a launcher has started, and the setting that says so."""
    torchrun = ("WORLD_SIZE",) if "TORCHELASTIC_RUN_ID" in os.environ else ()
    for name in (*torchrun, *_SIZE_VARIABLES):
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value), f"{name}={value}"
    return 1, ""


def known_ranks() -> Ranks:
    """The ranks as far as they have been joined."""
    if tracing.tracer is not None:
        tracing.tracer.depend_on_value("the ranks", partial(getattr, job, "changes"))
    return job.ranks


def current_ranks(op: str) -> Ranks:
    """As `known_ranks`, but a process that is one of many never passes for the only one."""
    if not job.joined and (size := launched_size()[0]) > 1:
        raise DistributedError(
            f"{op}: this process is one of {size}, and has not joined the others; call "
            "gt.distributed.init() first"
        )
    return known_ranks()
