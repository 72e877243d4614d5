"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gputensor.core import layout as layouts
from gputensor.core import primitives as prims
from gputensor.core.dtypes import AnyDType, Kind, Scalar, bool_, f64
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.graph import tracked
from gputensor.core.layout import Layout, Shape, TensorSpec, dense_spec, rounded_up, spec_of
from gputensor.core.primitives import WORDS_PER_BLOCK, AttentionForm, Primitive
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.generator import Generator, as_generator
from gputensor.ops.indexing.joining import positions
from gputensor.ops.indexing.views import narrow, reshape, transpose
from gputensor.ops.matmul import matmul_for, product
from gputensor.ops.nn.dropout import Rate, as_rate, draw_rng_key, dropped, kept_mask
from gputensor.ops.op import Op, Operands, tensors_in
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import apply, cast, copy, detach, upcast
from gputensor.ops.pointwise.expression import Expr, add, eq, mul, pick
from gputensor.ops.reductions import reduce

_OP = "scaled_dot_product_attention"
_WIDEST_WINDOW = 2**62  # so that adding a position to it cannot overflow
_LEAST_CAP, _GREATEST_CAP = 1e-20, 1e20  # so that f32 holds a score over the cap


class AttentionProblem(NamedTuple):
    """Checked arguments. `offset` is None unless it is causal, and `rng_key` unless it drops.

    With a soft cap, a score is `tanh(product * slope) * scale`, so the cap is in `scale`.
    """

    query: TensorImpl
    key: TensorImpl
    value: TensorImpl
    mask: TensorImpl | None
    offset: TensorImpl | int | None
    rng_key: TensorImpl | None
    starts: TensorImpl | None
    slope: float | None
    scale: float
    rate: Rate
    window: int | None

    @property
    def scores_shape(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])


def attention(
    query: TensorImpl,
    key: TensorImpl,
    value: TensorImpl,
    mask: TensorImpl | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    query_offset: TensorImpl | int,
    window: int | None,
    softcap: float | None,
    document_starts: TensorImpl | None,
    generator: Generator | None,
) -> Any:
    _check_operands(query, key, value, grouped)
    if mask is not None:
        _check_mask(query, key, mask)
    offset = _as_offset(query, query_offset, causal)
    window = None if window is None else _as_window(window, causal)
    if isinstance(offset, int):
        offset, window = _within_the_keys(offset, window, query.shape[2], key.shape[2])
    if document_starts is not None:
        _check_starts(query, document_starts, causal)
    rate, generator = as_rate(_OP, "dropout_p", dropout_p), as_generator(_OP, generator)
    scale = (query.shape[3] or 1) ** -0.5 if scale is None else checks.as_scalar(_OP, f64, scale)
    if not math.isfinite(scale):
        raise ArgumentError(f"{_OP}: scale must be finite, not {scale}")
    if scale <= 0:  # the kernels find a row's greatest score before they scale it
        query, scale = apply(mul, query, -1.0 if scale else 0.0), -scale or 1.0
    slope = None
    if softcap is not None:
        cap = _as_softcap(softcap)
        slope, scale = scale / cap, cap
    rng_key = draw_rng_key(generator, query) if rate.threshold else None
    if isinstance(offset, TensorImpl) and tracked(*tensors_in((query, key, value, mask))):
        offset = copy(offset)  # a cache moves its position on in place
    op = Attention(matmul_for(query.dtype).allow_tf32, window)
    return bind(op, query, key, value, mask, offset, rng_key, document_starts, slope, scale, *rate)


class Attention(Op):
    """Its inputs are the fields of an `AttentionProblem` up to the rate, which is two numbers."""

    name = _OP
    has_residuals = True
    allow_tf32: bool
    window: int | None

    def infer(
        self, query: TensorImpl, key: TensorImpl, value: TensorImpl, mask: Any, *_: Any
    ) -> tuple[TensorSpec, TensorSpec]:
        checks.check_same_dtype(_OP, query, key)
        checks.check_same_dtype(_OP, query, value)
        if checks.is_float_tensor(mask) and mask.dtype is not query.dtype._compute:
            checks.check_same_dtype(_OP, query, mask)
        statistics = spec_of((2, *query.shape[:3]), query.dtype._compute)
        return _heads_inside((*query.shape[:3], value.shape[3]), query.dtype), statistics

    def primitive(self, *inputs: Any) -> Primitive:
        return prims.Attention(_form(_problem(inputs, self.window), self.allow_tf32))

    def operands(self, out: Sequence[TensorImpl], *inputs: Any) -> Operands:
        problem = _problem(inputs, self.window)
        return _tensors(problem), out, _scalars(problem)

    def decompose(self, *inputs: Any) -> TensorImpl:
        return _attend(_problem(inputs, self.window))

    def save(self, out: Sequence[TensorImpl], *inputs: Any) -> Sequence[Any]:
        return *out, *inputs

    def vjp(self, grad: TensorImpl, needed: Sequence[bool], *saved: Any) -> Any:
        return bind(AttentionBackward(self.allow_tf32, self.window, needed[3]), grad, *saved)


class AttentionBackward(Op):
    """Its inputs are the gradient, then the results and the inputs of `Attention`."""

    name = _OP
    allow_tf32: bool
    window: int | None
    wants_mask: bool  # which the kernel does not give

    def infer(self, grad: TensorImpl, *saved: Any) -> tuple[TensorSpec, ...]:
        return tuple(_heads_inside(x.shape, x.dtype) for x in saved[2:5])

    def primitive(self, grad: TensorImpl, *saved: Any) -> Primitive | None:
        form = _form(_problem(saved[2:], self.window), self.allow_tf32)
        return None if self.wants_mask else prims.AttentionBackward(form)

    def operands(self, out: Sequence[TensorImpl], grad: TensorImpl, *saved: Any) -> Operands:
        problem = _problem(saved[2:], self.window)
        return (*_tensors(problem), *saved[:2], grad), out, _scalars(problem)

    def decompose(self, grad: TensorImpl, *saved: Any) -> Sequence[TensorImpl]:
        return _gradients(_problem(saved[2:], self.window), grad)


def _problem(inputs: Sequence[Any], window: int | None) -> AttentionProblem:
    return AttentionProblem._make((*inputs[:-2], Rate(*inputs[-2:]), window))


def _form(problem: AttentionProblem, allow_tf32: bool) -> AttentionForm:
    return AttentionForm(
        masked=problem.mask is not None,
        offset_on_device=isinstance(problem.offset, TensorImpl),
        drops=problem.rng_key is not None,
        causal=problem.offset is not None,
        allow_tf32=allow_tf32,
        documents=problem.starts is not None,
        capped=problem.slope is not None,
        window=problem.window,
    )


def _tensors(problem: AttentionProblem) -> list[TensorImpl]:
    mask, starts = problem.mask, problem.starts
    if mask is not None:
        mask = alias(mask, layouts.broadcast(mask._layout, problem.scores_shape))
    if starts is not None:
        starts = alias(starts, layouts.broadcast(starts._layout, problem.scores_shape[::2]))
    return tensors_in((*problem[:3], mask, problem.offset, problem.rng_key, starts))


def _scalars(problem: AttentionProblem) -> tuple[Scalar, ...]:
    offset = problem.offset
    return (
        problem.scale,
        0 if offset is None or isinstance(offset, TensorImpl) else offset,
        *problem.rate,
        *([] if problem.slope is None else [problem.slope]),
    )


def _heads_inside(shape: Shape, dtype: AnyDType) -> TensorSpec:
    """A result that lies as (batch, length, heads, width), as projections do."""
    _, heads, length, width = shape
    return dense_spec(Layout(shape, (length * heads * width, width, heads * width, 1), 0), dtype)


def _check_operands(query: TensorImpl, key: TensorImpl, value: TensorImpl, grouped: bool) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        checks.check_tensor(_OP, x, Kind.FLOAT, name)
        checks.check_same_device(_OP, query, x)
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


def _check_mask(query: TensorImpl, key: TensorImpl, mask: TensorImpl) -> None:
    checks.check_tensor(_OP, mask, what="attn_mask")
    checks.check_same_device(_OP, query, mask)
    if mask.dtype.kind is Kind.INT:
        raise KindError(
            f"{_OP}: attn_mask must be Bool (true where a key is seen) or Float (added to the "
            f"scores), not {checks.describe(mask)}; for ones and zeros, pass attn_mask != 0"
        )
    shape = (*query.shape[:3], key.shape[2])
    if layouts.common_shape(mask.shape, shape) != shape:
        raise ShapeError(
            f"{_OP}: attn_mask has shape {mask.shape}, and must broadcast to (batch, heads, "
            f"queries, keys), which is {shape}; for a mask of padding, use mask[:, None, None, :]"
        )


def _as_offset(query: TensorImpl, offset: object, causal: bool) -> TensorImpl | int | None:
    if isinstance(offset, TensorImpl):
        checks.check_tensor(_OP, offset, Kind.INT, "query_offset")
        checks.check_same_device(_OP, query, offset)
        if offset.shape:
            raise ShapeError(
                f"{_OP}: query_offset must have rank 0, not shape {offset.shape}; "
                "for rows of different lengths, pass attn_mask"
            )
    else:
        offset = checks.as_int(_OP, "query_offset", offset)
    if causal:
        return offset
    if isinstance(offset, TensorImpl) or offset:
        raise ArgumentError(
            f"{_OP}: query_offset moves the causal diagonal; pass is_causal=True too"
        )
    return None


def _as_window(window: object, causal: bool) -> int:
    size = checks.as_int(_OP, "window", window)
    if size < 1:
        raise ArgumentError(f"{_OP}: window must be at least 1, or None for no limit, not {size}")
    if not causal:
        raise ArgumentError(f"{_OP}: window looks back from each query; pass is_causal=True too")
    return min(size, _WIDEST_WINDOW)


def _within_the_keys(
    offset: int, window: int | None, queries: int, keys: int
) -> tuple[int, int | None]:
    """An offset from -queries to keys, and a window, that show each query the same keys."""
    near = max(-queries, min(offset, keys))
    if window is None or window >= queries + offset:
        return near, None
    return near, max(window - (offset - near), 0)


def _check_starts(query: TensorImpl, starts: TensorImpl, causal: bool) -> None:
    checks.check_tensor(_OP, starts, Kind.INT, "document_starts")
    checks.check_same_device(_OP, query, starts)
    batch, _, queries, _ = query.shape
    if starts.shape not in ((batch, queries), (1, queries)):
        raise ShapeError(
            f"{_OP}: document_starts has shape {starts.shape}, and must be (batch or 1, queries), "
            f"which is {(batch, queries)}: for each query, the index of the first key that it sees"
        )
    if not causal:
        raise ArgumentError(
            f"{_OP}: document_starts hides only earlier documents; pass is_causal=True too"
        )


def _as_softcap(softcap: object) -> float:
    cap = checks.as_scalar(_OP, f64, softcap)
    if not _LEAST_CAP <= cap <= _GREATEST_CAP:
        raise ArgumentError(
            f"{_OP}: softcap must be from {_LEAST_CAP} to {_GREATEST_CAP}, or None for no cap, "
            f"not {cap}"
        )
    return cap


def _attend(problem: AttentionProblem) -> TensorImpl:
    """From plain primitives, which hold all the scores."""
    query, key, value = _upcast_operands(problem)
    weights = _drop(problem, _weights(problem, _products(problem, query, key)))
    out: TensorImpl = cast(_by_head(problem, product(weights, value)), problem.query.dtype)
    return out


def _gradients(problem: AttentionProblem, grad: TensorImpl) -> list[TensorImpl]:
    """Those of the query, the key, the value and the scores, which is an additive mask's."""
    query, key, value = _upcast_operands(problem)
    products = _products(problem, query, key)
    grad, weights = _by_group(problem, upcast(grad)), _weights(problem, products)
    weights_grad = _drop(problem, product(grad, transpose(value)))
    along = reduce("sum", apply(mul, weights, weights_grad), -1, keepdim=True)
    scores_grad = apply(_scores_gradient, weights, weights_grad, along)
    scaled = apply(mul, scores_grad, problem.scale)
    if problem.slope is not None:
        scaled = apply(_through_cap, scaled, products, problem.slope)
    return [
        _by_head(problem, product(scaled, key)),
        product(transpose(scaled), query),
        product(transpose(_drop(problem, weights)), grad),
        _by_head(problem, scores_grad),
    ]


def _by_group(problem: AttentionProblem, x: TensorImpl) -> TensorImpl:
    """With the rows of the heads that share a key head stacked into one matrix."""
    (batch, heads, queries, width), groups = x.shape, problem.key.shape[1]
    return reshape(x, (batch, groups, heads // (groups or 1) * queries, width))


def _by_head(problem: AttentionProblem, x: TensorImpl) -> TensorImpl:
    return reshape(x, (*problem.query.shape[:3], x.shape[3]))


def _upcast_operands(problem: AttentionProblem) -> tuple[TensorImpl, TensorImpl, TensorImpl]:
    query, key, value = map(upcast, problem[:3])
    if problem.offset is not None:
        # A cache may hold NaN past the offset, which a weight of 0 would not hide.
        places = positions((key.shape[2], 1), key)
        filled = apply(_is_seen, places, query.shape[2] - 1, problem.offset)
        key, value = apply(pick, filled, key, 0), apply(pick, filled, value, 0)
    return _by_group(problem, query), key, value


def _products(problem: AttentionProblem, query: TensorImpl, key: TensorImpl) -> TensorImpl:
    products: TensorImpl = product(query, transpose(key))
    return products if problem.slope is None else apply(_capped, products, problem.slope)


def _weights(problem: AttentionProblem, products: TensorImpl) -> TensorImpl:
    scores = apply(mul, _by_head(problem, products), problem.scale)
    queries, keys = scores.shape[2:]
    if problem.mask is not None and problem.mask.dtype is bool_:
        scores = apply(pick, problem.mask, scores, -math.inf)
    elif problem.mask is not None:
        scores = apply(add, scores, problem.mask)
    if problem.offset is not None:
        places = positions((keys,), scores), positions((queries, 1), scores)
        scores = apply(pick, apply(_is_seen, *places, problem.offset), scores, -math.inf)
        if problem.window is not None:
            near = apply(_is_in_window, *places, problem.offset, problem.window)
            scores = apply(pick, near, scores, -math.inf)
        if problem.starts is not None:
            starts = reshape(problem.starts, (problem.starts.shape[0], 1, queries, 1))
            scores = apply(pick, apply(_is_from, places[0], starts), scores, -math.inf)
    if keys:
        powers = apply(_power, scores, reduce("max", detach(scores), -1, keepdim=True))
        scores = apply(_share, powers, reduce("sum", powers, -1, keepdim=True))
    return _by_group(problem, scores)


def _drop(problem: AttentionProblem, weights: TensorImpl) -> TensorImpl:
    if problem.rng_key is None:
        return weights
    *rows, keys = weights.shape
    kept = kept_mask(problem.rng_key, (*rows, rounded_up(keys, WORDS_PER_BLOCK)), problem.rate)
    return apply(dropped, weights, narrow(kept, -1, 0, keys), problem.rate.gain)


def _is_seen(key: Expr, query: Expr, offset: Expr) -> Expr:
    return key - query <= offset


def _is_in_window(key: Expr, query: Expr, offset: Expr, window: Expr) -> Expr:
    return key - query + window > offset


def _is_from(key: Expr, start: Expr) -> Expr:
    return key >= start


def _capped(product: Expr, slope: Expr) -> Expr:
    return functions.tanh(product * slope)


def _through_cap(grad: Expr, capped: Expr, slope: Expr) -> Expr:
    return grad * slope * (1 - capped * capped)


def _power(score: Expr, peak: Expr) -> Expr:
    return functions.exp(score - pick(eq(peak, -math.inf), 0, peak))


def _share(power: Expr, total: Expr) -> Expr:
    return power / pick(eq(total, 0), 1, total)


def _scores_gradient(weight: Expr, weight_grad: Expr, along: Expr) -> Expr:
    return weight * (weight_grad - along)
