"""Multi-head attention, with PyTorch's arguments, parameter names and initial values."""

import math
from typing import Any

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, Kind, bool_, f32
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.nn import functional as F
from gputensor.nn import init
from gputensor.nn.layers import Linear
from gputensor.nn.module import Module
from gputensor.nn.parameter import unwritten
from gputensor.ops import checks
from gputensor.ops.indexing.joining import band, cat
from gputensor.ops.pointwise.elementwise import cast, filled, upcast
from gputensor.tensors import BoolTensor, FloatTensor

Mask = BoolTensor | FloatTensor | None
_OP = "MultiheadAttention"


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    `kdim` and `vdim` are the widths of the keys and values. `add_bias_kv` appends a learned key and
    value, and `add_zero_attn` one of zeros.
    """

    in_proj_weight: FloatTensor | None
    q_proj_weight: FloatTensor | None
    k_proj_weight: FloatTensor | None
    v_proj_weight: FloatTensor | None
    in_proj_bias: FloatTensor | None
    bias_k: FloatTensor | None
    bias_v: FloatTensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed_dim = width = checks.as_size(_OP, "embed_dim", embed_dim, 1)
        self.num_heads = checks.as_size(_OP, "num_heads", num_heads, 1)
        if width % num_heads:
            raise ShapeError(f"{_OP}: embed_dim {width} does not divide into {num_heads} heads")
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"{_OP}: dropout must be from 0 to 1, not {dropout}")
        self.head_dim, self.dropout = width // num_heads, float(dropout)
        self.kdim, self.vdim = width if kdim is None else kdim, width if vdim is None else vdim
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        joined = self.kdim == self.vdim == width
        for name, shape, wanted in (
            ("in_proj_weight", (3 * width, width), joined),
            ("q_proj_weight", (width, width), not joined),
            ("k_proj_weight", (width, self.kdim), not joined),
            ("v_proj_weight", (width, self.vdim), not joined),
            ("in_proj_bias", (3 * width,), bias),
            ("bias_k", (1, 1, width), add_bias_kv),
            ("bias_v", (1, 1, width), add_bias_kv),
        ):
            self.register_parameter(name, unwritten(_OP, shape, device, dtype) if wanted else None)
        self.out_proj = Linear(width, width, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the input projections, `bias_k` and `bias_v` by Xavier's rule. Zero the biases."""
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, *separate)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: FloatTensor,
        key: FloatTensor,
        value: FloatTensor,
        key_padding_mask: Mask = None,
        need_weights: bool = True,
        attn_mask: Mask = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[FloatTensor, FloatTensor | None]:
        """The output, and the attention weights or None. Without them it uses the fused kernels.

        Inputs are (length, batch, width), with batch first if `batch_first`, or without a batch.
        A Bool mask is true where a key is hidden, and a Float one is added to the scores.

        Args:
            key_padding_mask: (batch, keys).
            attn_mask: (queries, keys) or (batch · heads, queries, keys).
            average_attn_weights: gives (batch, queries, keys), the mean over the heads.
            is_causal: query i sees only the keys up to i. Beside an `attn_mask`, it is a promise
                that the mask says just that.
        """
        self._check_inputs(query, key, value)
        q, k, v = map(self._heads, self._projected(query, key, value))
        if q.shape[0] != k.shape[0] or k.shape != v.shape:
            raise ShapeError(
                f"{_OP}: needs one batch size, and a value for each key, not shapes {query.shape}, "
                f"{key.shape} and {value.shape} with batch_first={self.batch_first}"
            )
        batch, heads, queries, _ = q.shape
        keys, batched = k.shape[2], query.rank == 3
        shapes: Any = {(batch, keys) if batched else (keys,): (batch, 1, 1, keys)}
        padding = _as_mask("key_padding_mask", key_padding_mask, q, shapes)
        shapes = {(queries, keys): (1, 1, queries, keys)}
        shapes[batch * heads, queries, keys] = batch, heads, queries, keys
        mask = _as_mask("attn_mask", attn_mask, q, shapes)
        causal = is_causal and (mask is None or (padding is None and not need_weights))
        mask = _both(None if causal else mask, padding)
        if self.bias_k is not None and self.bias_v is not None:
            k, v, mask = _appended(k, v, mask, self._heads(self.bias_k), self._heads(self.bias_v))
        if self.add_zero_attn:
            k, v, mask = _appended(k, v, mask, filled(k, 0, ()), filled(v, 0, ()))

        rate, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(_weights(q, k, mask, causal), rate)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            out = F.scaled_dot_product_attention(q, k, v, mask, rate, causal)
        out = out.permute(0, 2, 1, 3) if self.batch_first else out.permute(2, 0, 1, 3)
        return self.out_proj(out.reshape(query.shape)), weights

    def _check_inputs(self, *inputs: FloatTensor) -> None:
        widths = self.embed_dim, self.kdim, self.vdim
        for name, x, width in zip(("the query", "the key", "the value"), inputs, widths):
            checks.check_tensor(_OP, x, Kind.FLOAT, name)
            if x.rank not in (2, 3) or x.rank != inputs[0].rank or x.shape[-1] != width:
                raise ShapeError(
                    f"{_OP}: {name} has shape {x.shape}, but needs a last dim of {width}, and all "
                    "three inputs need rank 3, or all rank 2"
                )

    def _projected(self, query: FloatTensor, key: FloatTensor, value: FloatTensor) -> Any:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and query is key and key is value:
            return F.linear(query, joined, bias).chunk(3, -1)
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights: Any = separate if joined is None else joined.chunk(3, 0)
        biases = (None,) * 3 if bias is None else bias.chunk(3, 0)
        return map(F.linear, (query, key, value), weights, biases)

    def _heads(self, x: FloatTensor) -> FloatTensor:
        """As (batch, heads, length, head_dim)."""
        x = x[None] if x.rank == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.reshape((*x.shape[:2], self.num_heads, self.head_dim)).transpose(1, 2)


def _as_mask(name: str, mask: Any, q: FloatTensor, shapes: dict[Any, Any]) -> Any:
    """In the form that the fused attention takes. `shapes` gives each allowed shape its new one."""
    if mask is None:
        return None
    checks.check_tensor(_OP, mask, what=name)
    if mask.dtype.kind is Kind.INT:
        raise KindError(
            f"{_OP}: {name} must be Bool, and true where a key is hidden, or Float, "
            f"not {checks.describe(mask)}"
        )
    if mask.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ShapeError(f"{_OP}: {name} must have shape {allowed}, not {mask.shape}")
    mask = mask.reshape(shapes[mask.shape])
    if mask.dtype is bool_:
        return ~mask
    if mask.dtype is not f32:
        checks.check_same_or_autocast(_OP, q, mask)
    return cast(mask, q.dtype._compute)


def _both(a: Any, b: Any) -> Any:
    """Two masks as one, or scores under a mask."""
    if a is None or b is None:
        return b if a is None else a
    if a.dtype is bool_:
        return a & b if b.dtype is bool_ else a.pick(b, -math.inf)
    return b.pick(a, -math.inf) if b.dtype is bool_ else a + b


def _appended(
    k: FloatTensor, v: FloatTensor, mask: Any, key: FloatTensor, value: FloatTensor
) -> tuple[FloatTensor, FloatTensor, Any]:
    """With one more key, which every query sees."""
    shape = *k.shape[:2], 1, k.shape[3]
    if mask is not None:
        mask = cat([mask, filled(mask, mask.dtype is bool_, (*mask.shape[:3], 1))], 3)
    return cat([k, key.broadcast_as(shape)], 2), cat([v, value.broadcast_as(shape)], 2), mask


def _weights(q: FloatTensor, k: FloatTensor, mask: Any, causal: bool) -> FloatTensor:
    scores = _both(upcast((q * q.shape[3] ** -0.5) @ k.transpose(2, 3)), mask)
    if causal:
        scores = _both(scores, band(scores.shape[2:], -math.inf, 0, bool_, q.device, q.is_meta))
    weights: FloatTensor = cast(scores.softmax(-1), q.dtype)
    return weights
