"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from gputensor.core import layout as layouts
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Kind, Scalar, f64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.fused.attention import Attention, AttentionBackward, AttentionForm
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Layout, Shape
from gputensor.core.record import Record, alias
from gputensor.ops import plain_attention
from gputensor.ops.checks import (
    as_int,
    as_scalar,
    check_same_device,
    check_same_dtype,
    check_tensor,
    describe,
    result_of,
)
from gputensor.ops.dropout import as_rate, draw_ticket
from gputensor.ops.elementwise import apply, copy
from gputensor.ops.expression import mul
from gputensor.ops.fusion import has_fast_form, has_fast_gradient
from gputensor.ops.generator import Generator, as_generator
from gputensor.ops.matmul import matmul_for
from gputensor.ops.plain_attention import Problem

_OP = "scaled_dot_product_attention"


def attention(
    query: Record,
    key: Record,
    value: Record,
    mask: Record | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    query_offset: Record | int,
    generator: Generator | None,
) -> Any:
    _check_operands(query, key, value, grouped)
    if mask is not None:
        _check_mask(query, key, mask)
    offset = _as_offset(query, key, query_offset, causal)
    rate, generator = as_rate(_OP, "dropout_p", dropout_p), as_generator(_OP, generator)
    scale = (query.shape[3] or 1) ** -0.5 if scale is None else as_scalar(_OP, f64, scale)
    if not math.isfinite(scale):
        raise ShapeError(f"{_OP}: scale must be finite, not {scale}")
    if scale <= 0:  # the fast forms find a row's greatest score before they scale it
        query, scale = apply(mul, query, -1.0 if scale else 0.0), -scale or 1.0
    ticket = draw_ticket(generator, query) if rate.threshold else None
    problem = Problem(query, key, value, mask, offset, ticket, scale, rate)

    primitive = Attention(_form(problem))
    if not (has_fast_form(primitive, query) and has_fast_form(primitive, value)):
        return plain_attention.attend(problem)
    inputs = _inputs(problem)
    out = _heads_inside((*query.shape[:3], value.shape[3]), inputs)
    statistics = result_of(_OP, (2, *query.shape[:3]), query.dtype._compute, out)
    dispatch(primitive, inputs, (out, statistics), _scalars(problem))
    sources = (query, key, value) if mask is None else (query, key, value, mask)
    if tracked(*sources):
        if isinstance(offset, Record):  # a cache moves its position on in place
            problem = problem._replace(offset=copy(offset))
        attach(_OP, out, sources, partial(_rule, primitive.form), out, statistics, *problem)
    return out


def _rule(
    form: AttentionForm,
    grad: Record,
    needed: Sequence[bool],
    out: Record,
    statistics: Record,
    *saved: Any,
) -> Sequence[Record]:
    problem, primitive = Problem(*saved), AttentionBackward(form)
    if any(needed[3:]) or not has_fast_gradient(primitive, out):
        return plain_attention.gradients(problem, grad)
    inputs = (*_inputs(problem), out, statistics, grad)
    grads = [_heads_inside(x.shape, inputs) for x in inputs[:3]]
    dispatch(primitive, inputs, grads, _scalars(problem))
    return grads


def _form(problem: Problem) -> AttentionForm:
    return AttentionForm(
        masked=problem.mask is not None,
        offset_on_device=isinstance(problem.offset, Record),
        drops=problem.ticket is not None,
        causal=problem.offset is not None,
        allow_tf32=matmul_for(problem.query.dtype).allow_tf32,
    )


def _inputs(problem: Problem) -> list[Record]:
    mask = problem.mask
    if mask is not None:
        mask = alias(mask, layouts.broadcast(mask._layout, problem.scores_shape))
    given = problem.query, problem.key, problem.value, mask, problem.offset, problem.ticket
    return [x for x in given if isinstance(x, Record)]


def _scalars(problem: Problem) -> tuple[Scalar, ...]:
    return problem.scale, problem.offset if isinstance(problem.offset, int) else 0, *problem.rate


def _heads_inside(shape: Shape, inputs: Sequence[Record]) -> Record:
    """An unwritten result that lies as (batch, length, heads, width), as projections do."""
    _, heads, length, width = shape
    layout = Layout(shape, (length * heads * width, width, heads * width, 1), 0)
    out: Record = alias(result_of(_OP, shape, inputs[0].dtype, *inputs), layout)
    return out


def _check_operands(query: Record, key: Record, value: Record, grouped: bool) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        check_tensor(_OP, x, Kind.FLOAT, name)
        check_same_dtype(_OP, query, x)
        check_same_device(_OP, query, x)
        if len(x.shape) != 4:
            raise ShapeError(
                f"{_OP}: {name} has shape {x.shape}, and needs the four dims (batch, heads, "
                "length, head_dim); unsqueeze adds one of size 1"
            )
    (batch, heads, _, width), groups = query.shape, key.shape[1]
    if (batch, width) != (key.shape[0], key.shape[3]):
        raise ShapeError(
            f"{_OP}: query {query.shape} and key {key.shape} must agree in batch and head_dim, "
            "the first dim and the last"
        )
    if key.shape[:3] != value.shape[:3]:
        raise ShapeError(
            f"{_OP}: key {key.shape} and value {value.shape} may differ only in the last dim"
        )
    if heads != groups and (not groups or heads % groups):
        raise ShapeError(
            f"{_OP}: the {heads} heads of query {query.shape} must be a multiple of the {groups} "
            f"of key {key.shape}; the dims are (batch, heads, length, head_dim)"
        )
    if groups not in (1, heads) and not grouped:
        raise ShapeError(
            f"{_OP}: query has {heads} heads and key has {groups}; "
            "to share each key head among several, pass enable_gqa=True"
        )


def _check_mask(query: Record, key: Record, mask: Record) -> None:
    check_tensor(_OP, mask, what="attn_mask")
    check_same_device(_OP, query, mask)
    if mask.dtype.kind is Kind.INT:
        raise KindError(
            f"{_OP}: attn_mask must be Bool (true where a key is seen) or Float (added to the "
            f"scores), not {describe(mask)}; for ones and zeros, pass attn_mask != 0"
        )
    if mask.dtype.kind is Kind.FLOAT and mask.dtype is not query.dtype._compute:
        check_same_dtype(_OP, query, mask)
    shape = (*query.shape[:3], key.shape[2])
    if layouts.common_shape(mask.shape, shape) != shape:
        raise ShapeError(
            f"{_OP}: attn_mask has shape {mask.shape}, and must broadcast to (batch, heads, "
            f"queries, keys), which is {shape}; for a mask of padding, use mask[:, None, None, :]"
        )


def _as_offset(query: Record, key: Record, offset: object, causal: bool) -> Record | int | None:
    if isinstance(offset, Record):
        check_tensor(_OP, offset, Kind.INT, "query_offset")
        check_same_device(_OP, query, offset)
        if offset.shape:
            raise ShapeError(
                f"{_OP}: query_offset must have rank 0, not shape {offset.shape}; "
                "for rows of different lengths, pass attn_mask"
            )
    else:
        offset = as_int(_OP, "query_offset", offset)
    if causal:
        if isinstance(offset, Record):
            return offset
        return max(-query.shape[2], min(offset, key.shape[2]))
    if isinstance(offset, Record) or offset:
        raise ShapeError(f"{_OP}: query_offset moves the causal diagonal; pass is_causal=True too")
    return None
