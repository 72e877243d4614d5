"""The fused ops of a transformer block."""

from gputensor.ops.generator import Generator
from gputensor.ops.nn import attention as attention_op
from gputensor.ops.nn import dropout as dropout_op
from gputensor.ops.nn import linear as linear_ops
from gputensor.ops.nn import rope as rope_op
from gputensor.tensors.kinds import BoolTensor, FloatTensor, IntTensor


def scaled_dot_product_attention(
    query: FloatTensor,
    key: FloatTensor,
    value: FloatTensor,
    attn_mask: BoolTensor | FloatTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    query_offset: int | IntTensor = 0,
    generator: Generator | None = None,
    window: int | None = None,
    softcap: float | None = None,
    document_starts: IntTensor | None = None,
) -> FloatTensor:
    """`dropout(softmax(query @ key.T * scale + mask)) @ value`, in memory linear in the length.

    A query that sees no key gives 0. Only second derivatives, and the gradient of a mask that
    requires one, hold all the scores at once.

    Args:
        query: (batch, heads, queries, head_dim). All tensors may have any strides, and the three
            may all lack the batch.
        key: (batch, key_heads, keys, head_dim).
        value: (batch, key_heads, keys, value_dim).
        attn_mask: broadcasts to (batch, heads, queries, keys). A Bool mask is true where a key is
            seen. A Float one is added to the scores, and may be f32 beside a half.
        dropout_p: the probability of dropping each weight, as in `dropout`. Pass 0 to evaluate.
        is_causal: query i sees only the keys up to `i + query_offset` that the mask allows too.
        scale: by default `1 / sqrt(head_dim)`.
        enable_gqa: lets each run of `heads / key_heads` heads share a key head, without a copy.
        query_offset: the number of keys before the first query's own, as an int or a rank-0 tensor
            on the device. Keys and values from `queries + query_offset` on are never read, so they
            may be the unfilled part of a cache.
        generator: the source of dropout's mask, in place of the default stream.
        window: a query sees only its own key and the `window - 1` before it. Needs `is_causal`.
        softcap: each scaled score s becomes `softcap * tanh(s / softcap)`, before any mask.
        document_starts: (batch or 1, queries), the index of the first key that each query sees,
            which keeps packed documents apart. Any values are valid. Needs `is_causal`.

    Returns:
        (batch, heads, queries, value_dim), laid out so that `transpose(1, 2)` is contiguous.
    """
    tensors = query, key, value
    lone = all(isinstance(x, FloatTensor) and x.rank == 3 for x in tensors)
    if lone:
        query, key, value = (x.unsqueeze(0) for x in tensors)
    out: FloatTensor = attention_op.attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        query_offset,
        window,
        softcap,
        document_starts,
        generator,
    )
    return out.squeeze(0) if lone else out


def rope(input: FloatTensor, cos: FloatTensor, sin: FloatTensor) -> FloatTensor:
    """Rotary position embedding: `cat([a * cos - b * sin, b * cos + a * sin], -1)`.

    `a` and `b` are the halves of the last dim of `input`, (..., length, head_dim). `cos` and `sin`
    broadcast to (..., length, head_dim / 2), and may be f32 beside a half. The result's dims lie in
    memory in the same order as the input's.
    """
    return rope_op.rope(input, cos, sin)


def swiglu(gate: FloatTensor, up: FloatTensor) -> FloatTensor:
    """`gate * sigmoid(gate) * up`, for tensors of one shape. It keeps only them for backward."""
    return linear_ops.swiglu(gate, up)


def dropout(
    input: FloatTensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> FloatTensor:
    """Set each element to 0 with probability `p`, and divide the others by `1 - p`.

    The probability is met to within 2⁻¹⁷. A seed gives the same mask on every device, and backward
    makes the mask again instead of keeping it. Unless `training`, the input itself is returned.
    """
    out = dropout_op.dropout(input, p, training, generator)
    return input.copy_(out) if inplace and out is not input else out
