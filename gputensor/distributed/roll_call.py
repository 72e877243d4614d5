"""What the ranks tell each other before they average: a weight, and a sample of the parameters.

It is all checked on the device, by every rank alike. So no optimizer takes a step that another
skips, and ranks that have drifted apart are found whatever the cause.
"""

from collections.abc import Sequence
from math import inf

from gputensor.core.collectives import DistributedError
from gputensor.core.dtypes import f64
from gputensor.core.layout import Layout
from gputensor.core.ranks import Ranks
from gputensor.core.record import Record, alias
from gputensor.core.rounding import ceil_div
from gputensor.ops import collectives, functions
from gputensor.ops.elementwise import apply, generate
from gputensor.ops.expression import Expr, checked, eq, pick, position
from gputensor.ops.reductions import reduce
from gputensor.ops.tensor_lists import store_each
from gputensor.ops.writes import store

AVERAGE = "average_gradients"

_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 64, 16
# Equal machines keep equal bits. Unequal ones may round a step differently, which is no drift.
_TOLERANCE = 1e-4


def own_share(
    ranks: Ranks, purpose: str, weight: float | Record, parameters: Sequence[Record]
) -> Record:
    """This rank's part of the whole weight. An error that waits on one GPU now waits on all."""
    samples = _samples(parameters)
    count = sum(sample.shape[0] for sample in samples)
    own: Record = generate(functions.copy, (1 + count,), f64, parameters[0].device, -1.0)
    store(AVERAGE, functions.copy, (_part(own, (), (), 0),), weight, guarded=True)
    rows, start = [], 1
    for sample in samples:
        rows.append((sample, _part(own, sample.shape, (1,), start)))
        start += sample.shape[0]
    store_each(functions.copy, rows, working=f64, written=1)

    every, size = collectives.all_gather(own, purpose), ranks.size
    theirs, first = (_part(every, (size, count), (stride, 1), 1) for stride in (1 + count, 0))
    drift = reduce("sum", apply(_excess, theirs, first), 1)
    weights = apply(_sound_weight, _part(every, (size,), (1 + count,), 0), drift)
    return apply(_share, _part(weights, (), (), ranks.rank), reduce("sum", weights))


def _samples(parameters: Sequence[Record]) -> list[Record]:
    """The start of the first row, of parameters from all through the model."""
    samples = []
    for parameter in parameters[:: ceil_div(len(parameters), _SAMPLED_PARAMETERS)]:
        shape, strides, offset = parameter._layout
        if 0 not in shape:
            length, stride = (min(shape[-1], _SAMPLED_ELEMENTS), strides[-1]) if shape else (1, 1)
            samples.append(_part(parameter, (length,), (stride,), offset))
    return samples


def _part(x: Record, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Record:
    part: Record = alias(x, Layout(shape, strides, offset))
    return part


def _excess(theirs: Expr, first: Expr) -> Expr:
    """Never NaN, which would hide every other difference in the sum."""
    excess = functions.abs_(theirs - first) - _TOLERANCE * functions.abs_(first)
    alike = eq(theirs, first) | (functions.isnan(theirs) & functions.isnan(first))
    return pick(functions.isfinite(excess), excess, pick(alike, 0, inf))


def _has_error(_op: str, rank: int, _: int) -> DistributedError:
    return DistributedError(
        f"{AVERAGE}: rank {rank} ran into an error, such as a bad index, or its weight is negative"
    )


def _has_drifted(_op: str, rank: int, _: int) -> DistributedError:
    return DistributedError(
        f"{AVERAGE}: the parameters of rank {rank} are no longer those of rank 0. Every rank must "
        "take the same steps, at the same learning rate and from the same optimizer state; after "
        "changing parameters on one rank, call gt.distributed.replicate(model) again"
    )


def _sound_weight(weight: Expr, drift: Expr) -> Expr:
    weight = checked(weight, ~(weight >= 0), _has_error, position, position)
    return checked(weight, drift > 0, _has_drifted, position, position)


def _share(weight: Expr, total: Expr) -> Expr:
    return pick(eq(weight, 0), 0, weight / total)
