"""Turns `attention_mask` and `position_ids` into what attention needs, on the device."""

from gputensor.core.dtypes import Kind, i32, i64
from gputensor.core.errors import KindError, ShapeError
from gputensor.models.attention import Context
from gputensor.ops.checks import check_same_device, check_tensor
from gputensor.ops.nn.rope import checked_positions
from gputensor.tensors import BoolTensor, IntTensor
from gputensor.tensors.creation import zeros
from gputensor.tensors.ranges import arange

IGNORED = -100


def positions_and_context(
    op: str,
    ids: IntTensor,
    attention_mask: BoolTensor | IntTensor | None,
    position_ids: IntTensor | None,
    max_positions: int,
) -> tuple[IntTensor, Context]:
    """For ids that are (batch, length) or (length,). The positions are (batch or 1, length)."""
    length, mask = ids.shape[-1], None
    if attention_mask is not None:
        mask = _checked_mask(op, ids, attention_mask).reshape(-1, length)
    if position_ids is None:
        return arange(length, device=ids.device).unsqueeze(0), Context(mask)
    check_tensor(op, position_ids, Kind.INT, "position_ids")
    check_same_device(op, ids, position_ids)
    if position_ids.shape not in (ids.shape, (1, length), (length,)):
        raise ShapeError(
            f"{op}: position_ids need the ids' shape {ids.shape}, or one row for all, "
            f"not {position_ids.shape}"
        )
    positions = checked_positions(op, position_ids.reshape(-1, length), max_positions)
    begins = positions == 0
    if mask is not None:
        begins = begins & mask  # padding is often given position 0, also within a document
    return positions, Context(mask, _document_starts(begins))


def without_padding(targets: IntTensor, context: Context) -> BoolTensor:
    """The mask; or with none, each document's tokens up to the last that is a target."""
    if context.mask is not None:
        return context.mask
    scored = (targets.cast(i64) != IGNORED).cast(i32)
    starts = scored.zeros_like()
    if context.document_starts is not None:
        starts = context.document_starts.expand(scored.shape)
    earlier = scored.cumsum(-1).cast(i32) - scored
    ends = scored.zeros_like().scatter_add(starts, scored, -1) + earlier
    # A token is the target of the one before it.
    previous = (arange(scored.shape[1], dtype=i32, device=scored.device) - 1).broadcast_maximum(
        starts
    )
    unpadded: BoolTensor = ends.gather(starts, -1) > earlier.gather(previous, -1)
    return unpadded


def _checked_mask(op: str, ids: IntTensor, mask: BoolTensor | IntTensor) -> BoolTensor:
    check_tensor(op, mask, what="attention_mask")
    if mask.dtype.kind is Kind.FLOAT:
        raise KindError(
            f"{op}: attention_mask must be Int or Bool, with 1 at tokens and 0 at padding, "
            f"not {mask.dtype}; use attention_mask != 0"
        )
    check_same_device(op, ids, mask)
    if mask.shape != ids.shape:
        raise ShapeError(f"{op}: attention_mask needs the ids' shape {ids.shape}, not {mask.shape}")
    return mask if isinstance(mask, BoolTensor) else mask != 0


def _document_starts(begins: BoolTensor) -> IntTensor:
    """For each token, the index of the latest one that begins a document; 0 before the first."""
    rows, length = begins.shape
    marks = begins.cast(i32)
    documents = marks.cumsum(-1)
    own_index = marks * arange(length, dtype=i32, device=begins.device)
    starts: IntTensor = zeros((rows, length + 1), dtype=i32, device=begins.device)
    return starts.scatter_add(documents, own_index, -1).gather(documents, -1)
