"""Divides parameters among the ranks, so that each keeps state for its own parts and steps them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from gputensor.core import layout as layouts
from gputensor.core.device import usable_device
from gputensor.core.errors import ShapeError
from gputensor.core.layout import Shape
from gputensor.core.ranks import Ranks
from gputensor.core.record import Record, alias, empty
from gputensor.core.transfer import download, upload
from gputensor.ops.buckets import ALIGNMENT, copy_each, in_buckets, room_for, slots_in
from gputensor.ops.collectives import exchange


class Cut(NamedTuple):
    """Rank r has the rows from `bounds[r]` to `bounds[r + 1]` of a tensor seen in `shape`."""

    shape: Shape
    bounds: tuple[int, ...]

    def part_shape(self, rank: int) -> Shape:
        return self.bounds[rank + 1] - self.bounds[rank], *self.shape[1:]

    def part(self, tensor: Record, rank: int) -> Record:
        whole = layouts.reshape(tensor._layout, self.shape)
        if whole is None:
            raise ShapeError(
                f"a parameter of shape {tensor.shape} has changed its strides since it was "
                "sharded; make the optimizer after converting the model"
            )
        part: Record = alias(
            tensor, layouts.narrow(whole, 0, self.bounds[rank], self.part_shape(rank)[0])
        )
        return part


class Shards:
    """Cuts each bucket of parameters into equal runs, or deals the parameters out `whole`."""

    def __init__(self, ranks: Ranks, parameters: Sequence[Record], whole: bool) -> None:
        self.ranks, self._parameters = ranks, parameters
        sizes = [prod(parameter.shape) for parameter in parameters]
        self._buckets = in_buckets(
            sorted(range(len(sizes)), key=lambda index: -sizes[index]),
            # Frozen ones have no state yet, so they must not count towards a rank's share.
            lambda index: (parameters[index].dtype, parameters[index]._requires_grad),
            sizes.__getitem__,
            ranks.size if whole else 1,
        )
        self.cuts: dict[int, Cut] = {}
        loads = {trained: [0] * ranks.size for trained in (False, True)}
        for bucket in self._buckets:
            chosen = [parameters[index] for index in bucket]
            load = loads[chosen[0]._requires_grad]
            cuts = _dealt(chosen, load) if whole else _cut_evenly(chosen, ranks.size)
            self.cuts |= zip(bucket, cuts)

    def share_weights(self, op: str, stepped: set[int]) -> None:
        """Give every rank the parts of these parameters that the others have stepped."""
        ranks = self.ranks
        # Parameters of one shape in another order, as a set gives them, would be mixed up.
        named = ranks.name_of_set([self._parameters[index] for index in sorted(stepped)])
        for bucket in self._buckets:
            chosen = [(self.cuts[i], self._parameters[i]) for i in bucket if i in stepped]
            parts = [
                [cut.part(x, rank) for cut, x in chosen if 0 not in cut.part_shape(rank)]
                for rank in range(ranks.size)
            ]
            if length := max(room_for(*each) for each in parts):
                like = chosen[0][1]
                own, every = (
                    empty((n * length,), like.dtype, like.device) for n in (1, ranks.size)
                )
                copy_each(parts[ranks.rank], slots_in(own, parts[ranks.rank]))
                exchange(ranks, "all_gather", f"{op} of {named}", own, every)
                others = [rank for rank in range(ranks.size) if rank != ranks.rank]
                copy_each(
                    [slot for r in others for slot in slots_in(every, parts[r], r * length)],
                    [part for r in others for part in parts[r]],
                )

    def gathered(self, index: int, own: Record, keep: bool) -> Record | None:
        """A whole state tensor from each rank's part. It goes to the CPU: the GPU has no room."""
        cut, pieces = self.cuts[index], []
        for rank in range(self.ranks.size):
            if 0 not in (shape := cut.part_shape(rank)):
                piece = own if rank == self.ranks.rank else empty(shape, own.dtype, own.device)
                purpose = f"state_dict of a sharded optimizer, from rank {rank}"
                exchange(self.ranks, "broadcast", purpose, piece, piece, rank)
                if keep:
                    pieces.append(download(piece).reshape(-1))
        if not keep:
            return None
        values = np.concatenate(pieces) if pieces else np.empty(0, own.dtype._numpy)
        whole: Record = upload(values.reshape(self._parameters[index].shape), usable_device("cpu"))
        return whole


def _dealt(parameters: Sequence[Record], load: list[int]) -> Iterator[Cut]:
    """Each goes to the rank whose `load` of elements is least so far."""
    for parameter in parameters:
        owner, rows = load.index(min(load)), parameter.shape[0]
        load[owner] += prod(parameter.shape)
        yield Cut(parameter.shape, tuple(rows * (rank > owner) for rank in range(len(load) + 1)))


def _cut_evenly(parameters: Sequence[Record], size: int) -> Iterator[Cut]:
    """One that is not contiguous has no flat view, and is cut between its rows."""
    start, total = 0, sum(prod(parameter.shape) for parameter in parameters)
    for parameter in parameters:
        count, flat = prod(parameter.shape), layouts.is_contiguous(parameter._layout)
        shape, unit = ((count,), ALIGNMENT) if flat else (parameter.shape, 1)
        step = unit * prod(shape[1:])
        ends = [max(total * rank // size - start, 0) for rank in range(size + 1)]
        bounds = [shape[0] if end >= count else round(end / step) * unit for end in ends]
        yield Cut(shape, tuple(min(bound, shape[0]) for bound in bounds))
        start += count
