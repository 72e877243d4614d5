"""Causal self-attention, with or without a key-value cache."""

from typing import NamedTuple

from gputensor.core.device import Device
from gputensor.core.dtypes import i64
from gputensor.nn import functional as F
from gputensor.ops.indexing.gathering import Axis, put_in_place
from gputensor.tensors import BoolTensor, FloatTensor, IntTensor
from gputensor.tensors.creation import tensor, zeros
from gputensor.tensors.ranges import arange

_SLOTS = Axis("generate", dim=2, unique=True)


class Cache:
    """Every layer's keys and values for the tokens so far, in slots that are allocated once.

    The number of filled slots lives on the device, so all decoding steps are the same launches.
    Row r starts with `padding[r]` slots that nothing attends to, so that the prompts end together.
    """

    def __init__(self, capacity: int, padding: list[int], device: Device) -> None:
        self.capacity = capacity
        self.filled: IntTensor = zeros((), dtype=i64, device=device)
        self.padding: IntTensor = zeros((len(padding), 1), dtype=i64, device=device)
        self._unpadded: BoolTensor = arange(capacity, device=device) >= self.padding
        self._layers: dict[int, list[FloatTensor]] = {}
        self._restart(padding)

    def _restart(self, padding: list[int]) -> None:
        """Empty it for other prompts. In place, since a compiled step holds these tensors."""
        device = self.filled.device
        self.padding.copy_(tensor(padding, dtype=i64, device=device).unsqueeze(1))
        self._unpadded.copy_(arange(self.capacity, device=device) >= self.padding)
        self.visible = self._unpadded if any(padding) else None
        self.filled.zero_()
        for pair in self._layers.values():
            for stored in pair:
                stored.zero_()  # a weight of 0 would not hide an earlier text's inf or NaN

    def _nbytes(self) -> int:
        return sum(stored._storage.nbytes for pair in self._layers.values() for stored in pair)

    def _begin(self, length: int) -> IntTensor:
        """Choose slots for `length` more tokens. Gives their positions, row by row."""
        self._slots: IntTensor = arange(length, device=self.filled.device) + self.filled
        return (self._slots - self.padding).clamp(min=0)

    def _extend(self, layer: int, key: FloatTensor, value: FloatTensor) -> list[FloatTensor]:
        """Write to the chosen slots. Gives the layer's keys and values, in all slots."""
        if layer not in self._layers:
            batch, heads, _, head_dim = key.shape
            shape = (batch, heads, self.capacity, head_dim)
            self._layers[layer] = [
                zeros(shape, dtype=new.dtype, device=new.device).into_float()
                for new in (key, value)
            ]
        for stored, new in zip(self._layers[layer], (key, value)):
            put_in_place(_SLOTS, stored, self._slots, new.cast(stored.dtype), accumulate=False)
        return self._layers[layer]

    def _end(self) -> None:
        """Count the chosen slots as filled."""
        self.filled += len(self._slots)
        del self._slots  # a compiled step may leave no tensor behind


class Context(NamedTuple):
    """What decides which keys a query sees, in every layer. A family passes it on to `attend`.

    `mask` is (batch, keys), and false at padding. `document_starts` is (batch or 1, length), the
    index at which each token's document begins. There is a `cache` while generating.
    """

    mask: BoolTensor | None = None
    document_starts: IntTensor | None = None
    cache: Cache | None = None


def split_heads(x: FloatTensor, head_dim: int) -> FloatTensor:
    """(batch, length, heads * head_dim) as (batch, heads, length, head_dim)."""
    batch, length, width = x.shape
    return x.reshape(batch, length, width // head_dim, head_dim).transpose(1, 2)


def attend(
    query: FloatTensor,
    key: FloatTensor,
    value: FloatTensor,
    context: Context,
    layer: int,
    dropout_p: float = 0.0,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
) -> FloatTensor:
    """Causal attention of split heads, as (batch, length, heads * head_dim).

    While generating, they also see the keys and values that `layer` has stored, and add to them.
    The last four arguments are those of `scaled_dot_product_attention`.
    """
    mask, document_starts, cache = context
    if cache:
        key, value = cache._extend(layer, key, value)
    heads = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if mask is None else mask[:, None, None],
        dropout_p=dropout_p,
        is_causal=True,
        scale=scale,
        enable_gqa=True,
        query_offset=cache.filled if cache else 0,
        window=window,
        softcap=softcap,
        document_starts=document_starts,
    )
    return heads.transpose(1, 2).flatten(2)
