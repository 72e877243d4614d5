"""One model on every rank, kept alike by averaging its gradients."""

import zlib
from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

from gputensor.autograd.grad_store import GradStore
from gputensor.core.collectives import DistributedError
from gputensor.core.device import Device
from gputensor.core.dtypes import f64
from gputensor.core.errors import AutogradError, KindError, MetaTensorError, ShapeError, TraceError
from gputensor.core.layout import Layout
from gputensor.core.ranks import Ranks, current_ranks
from gputensor.core.record import Record, alias, empty
from gputensor.core.rounding import ceil_div
from gputensor.core.tracing import tracing
from gputensor.nn import Module
from gputensor.ops import collectives, functions
from gputensor.ops.buckets import copy_each, in_buckets, room_for, slots_in
from gputensor.ops.checks import check_same_device, describe
from gputensor.ops.elementwise import apply, cast, filled, generate
from gputensor.ops.expression import Expr, checked, eq, pick, position
from gputensor.ops.reductions import reduce
from gputensor.ops.tensor_lists import store_each
from gputensor.ops.writes import check_writable, store
from gputensor.optim.checks import as_setting
from gputensor.tensors import Tensor

M = TypeVar("M", bound=Module)

_AVERAGE = "average_gradients"


def replicate(model: M) -> M:
    """Give every rank the parameters and buffers of rank 0's model, in place. Gives the model.

    Models that differ in a name, shape, dtype or what is frozen are refused on every rank. From
    now on, clipping and optimizers refuse its gradients until `average_gradients` has had them.
    """
    op = "replicate"
    if not isinstance(model, Module):
        raise KindError(f"{op}: needs an nn.Module, not {describe(model)}")
    if tracing.tracer is not None:
        raise TraceError("gt.compile: replicate the model once, outside the compiled function")
    ranks = current_ranks(op)
    named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    ranks.agree(op, "models", [_described(*each) for each in named])
    for name, tensor in named:
        if tensor.is_meta:
            raise MetaTensorError(f"{op}: {name} is a meta tensor; fill the model on every rank")
    if ranks.size > 1:
        _broadcast_into(ranks, op, [tensor for _, tensor in named])
    ranks.add_replicas(model, list(model.parameters()))
    return model


def _described(name: str, tensor: Tensor) -> str:
    trained = ", trained" if tensor._requires_grad else ""
    return f"{name} ({tensor.dtype} {tensor.shape} on {tensor.device.type}{trained})"


def _broadcast_into(ranks: Ranks, op: str, tensors: Sequence[Record]) -> None:
    for tensor in tensors:
        check_writable(op, tensor)
    for bucket in in_buckets(tensors, lambda x: (x.device, x.dtype), room_for):
        flat = empty((room_for(*bucket),), bucket[0].dtype, bucket[0].device)
        slots = slots_in(flat, bucket)
        if ranks.rank == 0:
            copy_each(bucket, slots)
        collectives.exchange(ranks, "broadcast", f"{op} from rank 0", flat, flat)
        if ranks.rank:
            copy_each(slots, bucket)


def average_gradients(grads: GradStore, *, weight: float | Tensor = 1.0) -> GradStore:
    """Replace the replicated models' gradients with their mean over the ranks, in place.

    Call it once for each step, after the last backward and before clipping. It gives `grads`, and
    does not wait for the GPU. Where the ranks' losses are means over different numbers of tokens
    or examples, pass that number as `weight`. Every rank also takes rank 0's persistent buffers.
    """
    if not isinstance(grads, GradStore):
        raise KindError(f"{_AVERAGE}: needs the GradStore of a backward, not {describe(grads)}")
    if not isinstance(weight, Record):
        weight = as_setting(_AVERAGE, "weight", weight)
    elif weight.shape:
        raise ShapeError(f"{_AVERAGE}: weight must be one number, not shape {weight.shape}")
    ranks = current_ranks(_AVERAGE)
    models = _replicated_models(ranks)
    numbers = _with_gradients(ranks, grads)
    if numbers and ranks.size > 1:
        parameters: list[Any] = [ranks.replicas[number] for number in numbers]
        for parameter in parameters:
            _prepare(grads, parameter, parameters[0])
        if isinstance(weight, Record):
            check_same_device(_AVERAGE, parameters[0], weight)
        # A replay cannot ask which gradients the other ranks have, but it does compare this text.
        which = f"{len(numbers)} parameters (set {zlib.crc32(repr(numbers).encode()):x})"
        share = _own_share(ranks, f"{_AVERAGE} of {which}", weight, parameters[0].device)
        _add_up(ranks, [grads[parameter] for parameter in parameters], share)
        _broadcast_into(ranks, _AVERAGE, _buffers(models, {p._id for p in parameters}))
    grads._averaged = True
    return grads


def _replicated_models(ranks: Ranks) -> list[Module]:
    if not ranks.numbers:
        raise DistributedError(f"{_AVERAGE}: call gt.distributed.replicate(model) first")
    models: list[Module] = list(ranks.models.values())
    for model in models:
        for name, parameter in model.named_parameters():
            if parameter._id not in ranks.numbers:
                raise DistributedError(
                    f"{_AVERAGE}: {name} is newer than its model's replicate(); call that again"
                )
    return models


def _with_gradients(ranks: Ranks, grads: GradStore) -> list[int]:
    """The numbers of the replicas that have a gradient on any rank; in a trace, on this one."""
    own = sorted(ranks.numbers[x._id] for x in grads if x._id in ranks.numbers)
    if tracing.tracer is not None:
        return own
    return sorted(set().union(*ranks.share(_AVERAGE, own)))


def _prepare(grads: GradStore, parameter: Any, first: Record) -> None:
    check_same_device(_AVERAGE, first, parameter)
    if parameter not in grads:
        grads._put(parameter, filled(parameter, 0.0, dtype=grads._dtype_for(parameter)))
    elif grads[parameter]._requires_grad:
        raise AutogradError(
            f"{_AVERAGE}: works in place, which create_graph=True cannot follow; use all_reduce"
        )


def _rank_has_error(_op: str, rank: int, _: int) -> DistributedError:
    return DistributedError(
        f"{_AVERAGE}: rank {rank} ran into an error, such as a bad index, or its weight is negative"
    )


def _sound_weight(weight: Expr) -> Expr:
    return checked(weight, ~(weight >= 0), _rank_has_error, position, position)


def _share(weight: Expr, total: Expr) -> Expr:
    return pick(eq(weight, 0), 0, weight / total)


def _own_share(ranks: Ranks, purpose: str, weight: float | Record, device: Device) -> Record:
    """This rank's part of the whole weight. An error that waits on one GPU now waits on all.

    So no rank's optimizer takes a step that another's skips.
    """
    own: Record = generate(functions.copy, (1,), f64, device, -1.0)
    store(_AVERAGE, functions.copy, (own,), weight, guarded=True)
    weights = apply(_sound_weight, collectives.all_gather(own, purpose))
    return apply(_share, alias(weights, Layout((), (), ranks.rank)), reduce("sum", weights))


def _weighted(grad: Expr, share: Expr) -> Expr:
    return pick(eq(share, 0), 0, grad * share)  # the mean loss of no tokens may be NaN


def _add_up(ranks: Ranks, grads: Sequence[Record], share: Record) -> None:
    occupied = [grad for grad in grads if prod(grad.shape)]
    for bucket in in_buckets(occupied, lambda grad: grad.dtype, room_for):
        dtype, each = bucket[0].dtype, ceil_div(room_for(*bucket), ranks.size)
        flat = empty((each * ranks.size,), dtype._compute, share.device)
        rows = list(zip(bucket, slots_in(flat, bucket)))
        store_each(_weighted, rows, share, working=flat.dtype, written=1)
        if dtype is flat.dtype:
            collectives.exchange(ranks, "all_reduce", _AVERAGE, flat, flat)
        else:  # halves are added in f32, but their rounded sums come back in half the bytes
            own = empty((each,), flat.dtype, flat.device)
            collectives.exchange(ranks, "reduce_scatter", _AVERAGE, flat, own)
            flat = collectives.all_gather(cast(own, dtype), _AVERAGE)
        copy_each(slots_in(flat, bucket), bucket)


def _buffers(models: Sequence[Module], trained: set[int]) -> list[Record]:
    """The persistent ones, of the models that are being trained."""
    stepped = [m for m in models if any(p._id in trained for p in m.parameters())]
    return list({x._id: x for model in stepped for _, x in model._tensors("buffer")}.values())
