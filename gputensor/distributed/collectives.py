"""The public collectives. Every rank makes the same calls in the same order, on tensors alike."""

from typing import Literal, TypeVar, overload

from gputensor.core.device_control import synchronize
from gputensor.core.errors import TraceError, warn_if_dropped
from gputensor.core.ranks import current_ranks
from gputensor.core.tracing import tracing
from gputensor.ops import collectives
from gputensor.tensors import BoolTensor, FloatTensor, IntTensor, Tensor

T = TypeVar("T", bound=Tensor)


@overload
def all_reduce(x: FloatTensor, op: Literal["sum", "mean"] = "sum") -> FloatTensor: ...
@overload
def all_reduce(x: IntTensor | BoolTensor, op: Literal["sum"] = "sum") -> IntTensor: ...
@overload
def all_reduce(x: T, op: Literal["max", "min"]) -> T: ...
def all_reduce(x: Tensor, op: str = "sum") -> Tensor:
    """A new tensor: the `"sum"`, `"mean"`, `"max"` or `"min"` of all ranks' x, element by element.

    Halves are added in f32 and rounded once. A sum of Ints or Bools is i64. `"max"` and `"min"`
    pass on NaN, and for a moment hold every rank's x.
    """
    result: Tensor = collectives.all_reduce(x, op)
    warn_if_dropped("all_reduce", "it gives a new tensor, so write x = all_reduce(x)")
    return result


@overload
def reduce_scatter(x: FloatTensor, op: Literal["sum", "mean"] = "sum") -> FloatTensor: ...
@overload
def reduce_scatter(x: IntTensor | BoolTensor, op: Literal["sum"] = "sum") -> IntTensor: ...
def reduce_scatter(x: Tensor, op: str = "sum") -> Tensor:
    """This rank's part of `all_reduce(x, op)`, cut into `world_size` equal parts along dim 0."""
    result: Tensor = collectives.reduce_scatter(x, op)
    warn_if_dropped("reduce_scatter", "it gives a new tensor, so write part = reduce_scatter(x)")
    return result


def all_gather(x: T) -> T:
    """All ranks' x in their order, joined along dim 0. Single numbers give a vector."""
    result = collectives.all_gather(x)
    warn_if_dropped("all_gather", "it gives a new tensor, so write whole = all_gather(x)")
    return result


def broadcast(x: T, root: int = 0) -> T:
    """A new tensor with the values of rank `root`'s x. The others' x gives the shape and dtype."""
    result = collectives.broadcast(x, root)
    warn_if_dropped("broadcast", "it gives a new tensor, so write x = broadcast(x)")
    return result


def barrier() -> None:
    """Wait until every rank has come here and its devices have finished their work."""
    if tracing.tracer is not None:
        raise TraceError("gt.compile: a replay cannot wait at a barrier; call it outside")
    ranks = current_ranks("barrier")
    synchronize()
    ranks.share("barrier", None)
