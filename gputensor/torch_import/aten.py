"""What each ATen op is in our ops. The converter decomposes any op that is not here.

An entry takes the arguments of ATen's schema, less those for devices and memory formats. The
converter has promoted the operands of the ops in `PROMOTING`, and the runner casts a result to the
dtype that PyTorch gives.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gputensor import linalg
from gputensor.core.dtypes import AnyDType, Kind, bool_
from gputensor.core.errors import ArgumentError
from gputensor.core.grad_mode import no_grad
from gputensor.nn import functional as F
from gputensor.tensors import (
    Tensor,
    creation,
    joining,
    math_forms,
    math_functions,
    ranges,
    sampling,
)
from gputensor.tensors import function_forms as forms
from gputensor.torch_import import recurrent

Entry = Callable[..., Any]

_REDUCTIONS: Any = "none", "mean", "sum"


def _named(modules: Sequence[Any], names: str) -> dict[str, Entry]:
    """For ops whose function here has the same name and takes the same arguments."""
    ops = [name if "." in name else f"{name}.default" for name in names.split()]
    found = {name: value for module in modules for name, value in vars(module).items()}
    return {op: found[op.partition(".")[0]] for op in ops}


def _overloads(table: dict[str, Entry]) -> dict[str, Entry]:
    """A key lists the ops that share an entry. One without a dot is the default overload."""
    return {
        name if "." in name else f"{name}.default": entry
        for names, entry in table.items()
        for name in names.split()
    }


def _number(value: Any, dtype: AnyDType) -> Any:
    """PyTorch fills a tensor with a number of any kind."""
    if isinstance(value, Tensor):
        return value.to(dtype)
    return {Kind.FLOAT: float, Kind.INT: int, Kind.BOOL: bool}[dtype.kind](value)


def _like(x: Any, value: Any) -> Any:
    """A number or a tensor, as a tensor of x's dtype."""
    value = _number(value, x.dtype)
    return value if isinstance(value, Tensor) else x.new_full((), value)


def _full(size: Any, value: Any, *, dtype: AnyDType, device: Any) -> Any:
    return creation.full(size, _number(value, dtype), dtype=dtype, device=device)


def _arange(*bounds: Any, dtype: AnyDType, device: Any) -> Any:
    if dtype.kind is Kind.INT and all(bound == int(bound) for bound in bounds):
        bounds = tuple(map(int, bounds))
    return ranges.arange(*bounds, dtype=dtype, device=device)


def _of_floats(function: Entry, x: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch also rounds Ints, and asks if they are finite."""
    if x.dtype.kind is Kind.FLOAT:
        return function(x, *args, **kwargs)
    return function(x.float()) if function.__name__.startswith("is") else x.clone()


def _safe_softmax(x: Any, dim: int) -> Any:
    is_hidden = (x == -math.inf).all(dim, keepdim=True)
    return x.masked_fill(is_hidden, 0).softmax(dim).masked_fill(is_hidden, 0)


def _copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    source = _like(x, source)
    source = source.reshape(source.shape[max(source.rank - x.rank, 0) :])
    return source.expand(x.shape).clone()


def _where(mask: Any, a: Any, b: Any, *, dtype: AnyDType) -> Any:
    a = _number(a, dtype)
    a = a if isinstance(a, Tensor) else creation.full((), a, dtype=dtype, device=mask.device)
    return forms.where(mask, a, _number(b, dtype))


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """A value on a bound keeps its gradient, unlike in our `clamp`."""
    for bound, is_past in (low, forms.lt), (high, forms.gt):
        if bound is not None:
            past = is_past(x, bound)
            past = past | (bound != bound) if isinstance(bound, Tensor) else past
            x = forms.where(past, _number(bound, x.dtype), x)
    return x


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return forms.where(x > 0, x, F.elu(x * input_scale, alpha)) * scale


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[(slice(None),) * (dim % x.rank) + (slice(start, end, step),)]


def _as_index(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    values, mask = _like(x, values), indices[-1]
    is_mask = mask is not None and mask.dtype is bool_ and all(i is None for i in indices[:-1])
    if is_mask and values.numel() == 1:  # `x[mask] = 0` need not count the mask, so it compiles
        mask = mask.reshape(mask.shape + (1,) * (x.rank - mask.rank - len(indices) + 1))
        return forms.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    index = _as_index(indices)
    if accumulate:
        places = ranges.arange(x.numel(), device=x.device).reshape(x.shape)[index]
        return x.flatten().index_put((places,), values, True).reshape(x.shape)
    out = x.clone()
    out[index] = values
    return out


def _strided(x: Any, order: Any, size: Any, stride: Any, offset: int | None = None) -> Any:
    """`as_strided` as a copy, where PyTorch's memory has the dims of x in this order."""
    places = creation.full((), offset or 0, device=x.device)
    for length, step in zip(size, stride):
        places = places.unsqueeze(-1) + ranges.arange(length, device=x.device) * step
    return x.permute(order).flatten()[places]


def _cat(xs: Sequence[Any], dim: int = 0) -> Any:
    """PyTorch passes over a tensor of shape (0,), whatever the rank of the others."""
    kept = [x for x in xs if x.shape != (0,)]
    return joining.cat(kept, dim) if kept else xs[0].clone()


def _addmm(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and bias.shape == b.shape[1:] and bias.dtype.kind is Kind.FLOAT:
        return F.linear(a, b.T, bias)
    return math_forms.addmm(bias, a, b, beta=beta, alpha=alpha)


def _convolution(
    x: Any, w: Any, b: Any, stride: Any, pad: Any, dilation: Any, transposed: bool, *more: Any
) -> Any:
    rank, (extra, groups) = w.rank - 2, more
    run: Entry
    if transposed:
        run = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        return _spatial(run)(x, w, b, stride, pad, extra, groups, dilation)
    run = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return _spatial(run)(x, w, b, stride, pad, dilation, groups)


def _spatial(function: Entry) -> Entry:
    """In ATen, a list of one size stands for every dim, and an empty one for the default."""

    def plain(value: Any) -> Any:
        return next(iter(value), None) if type(value) is list and len(value) < 2 else value

    return lambda *args, **kwargs: function(*map(plain, args), **kwargs)


def _unpool(function: Entry, x: Any, places: Any, size: list[int], *_: Any) -> Any:
    """ATen has only the result's size. This window, with a stride of 1, gives that."""
    return function(x, places, [a - b + 1 for a, b in zip(size, x.shape[-len(size) :])], 1)


def _resize(how: str, x: Any, size: Any, corners: Any, scales: Any, antialias: bool = False) -> Any:
    return F.interpolate(x, size, scales, how, corners, antialias=antialias)


def _grid_sample(x: Any, grid: Any, how: int, padding: int, corners: bool) -> Any:
    kinds, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, kinds[how], paddings[padding], corners)


def _pad(x: Any, widths: Any, mode: str = "constant", value: Any = None) -> Any:
    return F.pad(x, widths, mode, _number(value or 0, x.dtype) if mode == "constant" else None)


def _class_loss(loss: Entry, x: Any, target: Any, weight: Any = None, *more: Any) -> Any:
    options = dict(zip(("reduction", "ignore_index", "label_smoothing"), more))
    return loss(x, target, weight, **options | {"reduction": _REDUCTIONS[more[0] if more else 1]})


def _linear_loss(x: Any, weight: Any, bias: Any, target: Any, *more: Any) -> Any:
    def loss(x: Any, target: Any, _: None, **options: Any) -> Any:
        rows = x.reshape(-1, x.shape[-1])
        return F.linear_cross_entropy(rows, weight, target, bias, **options)

    return _class_loss(loss, x, target, *more)


class Mask(NamedTuple):
    """An attention mask, with the parts that the kernels can skip tiles for taken out."""

    rest: Any = None
    is_causal: bool = False
    window: int | None = None


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, p: float = 0.0, causal: bool = False, **options: Any
) -> Any:
    mask, is_causal, window = mask if isinstance(mask, Mask) else Mask(mask)
    options |= {"enable_gqa": True, "window": window}
    if {q.rank, k.rank, v.rank} == {4} and q.shape[0] == k.shape[0] == v.shape[0]:
        heads = q.shape[1], k.shape[1], v.shape[1]
        if heads[0] >= heads[1] == heads[2]:
            return F.scaled_dot_product_attention(q, k, v, mask, p, causal or is_causal, **options)
    lead = tuple(joining.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]))
    if mask is not None:
        mask = mask.expand(*lead, q.shape[-2], k.shape[-2])

    def stacked(x: Any) -> Any:
        return x.expand(lead + x.shape[-2:]).reshape(math.prod(lead), 1, *x.shape[-2:])

    rest = Mask(None if mask is None else stacked(mask), is_causal, window)
    out = _attention(stacked(q), stacked(k), stacked(v), rest, p, causal, **options)
    return out.reshape(lead + out.shape[-2:])


def _norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim)


def _over(reduce: Entry) -> Entry:
    """In ATen, an empty list of dims means all of them."""
    return lambda x, dim=None, keepdim=False: reduce(x, dim or None, keepdim)


def _scatter_view(x: Any, values: Any, steps: Sequence[Any], tracked: bool) -> Any:
    """A copy of x, after a write to the view that these (op, args) steps take of it."""
    if steps and steps[0][0] == "strided":
        places = ranges.arange(x.numel(), device=x.device).reshape(x.shape)
        index = _strided(places, *steps[0][1])
        written = x.flatten().index_put((index,), values.to(x.dtype)).reshape(x.shape)
        return written if tracked else _scatter_view(x, written, (), False)
    out = view = x.clone()
    for op, args in steps:
        view = TABLE[op](view, *args)
    (view.copy_ if tracked else no_grad(view.copy_))(values)
    return out


def _write(target: Any, values: Any, tracked: bool) -> None:
    (target.copy_ if tracked else no_grad(target.copy_))(values)


def _check(holds: Any, message: str) -> None:
    if not holds:
        raise ArgumentError(f"from_torch: a check in the model failed: {message}")


COMPARISONS = _named(
    [forms],
    "eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar "
    "gt.Tensor gt.Scalar ge.Tensor ge.Scalar",
)

ARITHMETIC = _named([forms], "add.Tensor sub.Tensor mul.Tensor mul.Scalar div.Tensor div.Scalar")

# Their tensors are cast to the result's dtype, but for a mask.
PROMOTING = (
    ARITHMETIC
    | _named(
        [forms, math_forms],
        "abs neg reciprocal sqrt rsqrt square exp exp2 expm1 log log2 log10 log1p sigmoid relu "
        "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv sign "
        "lgamma digamma logit maximum minimum logaddexp lerp.Scalar lerp.Tensor pow.Tensor_Scalar "
        "pow.Tensor_Tensor div.Tensor_mode div.Scalar_mode floor_divide remainder.Tensor "
        "remainder.Scalar fmod.Tensor fmod.Scalar bitwise_not bitwise_and.Tensor "
        "bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar bitwise_xor.Tensor "
        "bitwise_xor.Scalar cumsum cumprod prod prod.dim_int sum mean fmax fmin copysign.Tensor "
        "copysign.Scalar logcumsumexp round.decimals softmax.int log_softmax.int logsumexp outer "
        "hypot",
    )
    | _overloads(
        {
            "add.Scalar": lambda a, b, alpha=1: forms.add(a, b, alpha=alpha),
            "sub.Scalar": lambda a, b, alpha=1: forms.sub(a, b, alpha=alpha),
            "rsub.Scalar rsub.Tensor": lambda a, b, alpha=1: forms.rsub(a, b, alpha=alpha),
            "pow.Scalar": lambda a, b: forms.pow(_like(b, a), b),
            "max.other": forms.maximum,
            "min.other": forms.minimum,
            "__and__.Tensor __and__.Scalar": math_forms.bitwise_and,
            "__or__.Tensor __or__.Scalar": math_forms.bitwise_or,
            "__xor__.Tensor __xor__.Scalar": math_forms.bitwise_xor,
            "__lshift__.Tensor __lshift__.Scalar": math_forms.bitwise_left_shift,
            "__rshift__.Tensor __rshift__.Scalar": math_forms.bitwise_right_shift,
            "clamp clamp.Tensor clip clamp_min clamp_min.Tensor": _clamp,
            "clamp_max clamp_max.Tensor": lambda x, high: _clamp(x, None, high),
            "where.self where.Scalar where.ScalarSelf where.ScalarOther": _where,
            "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, value: forms.where(
                mask, _number(value, x.dtype), x
            ),
            "sum.dim_IntList": _over(forms.sum),
            "mean.dim": _over(forms.mean),
            "linalg_vector_norm norm.ScalarOpt_dim": _norm,
            "_softmax": lambda x, dim, widen: x.softmax(dim),
            "_log_softmax": lambda x, dim, widen: x.log_softmax(dim),
            "cat concat": _cat,
            "stack": joining.stack,
        }
    )
)


# These also get the result's `dtype` and the module's `device`.
FACTORIES = _overloads(
    {
        "full": _full,
        "arange arange.start arange.start_step": _arange,
        "linspace": ranges.linspace,
        "eye eye.m": ranges.eye,
    }
)
RANDOM_FACTORIES = _overloads(
    {
        "rand": sampling.rand,
        "randn": sampling.randn,
        "randint": lambda high, size, **options: sampling.randint(0, high, size, **options),
        "randint.low": sampling.randint,
        "randperm": sampling.randperm,
    }
)

# Numbers that come from sizes, by the names of Python's and torch's functions for them.
NUMBERS: dict[str, Entry] = {
    **{
        name: getattr(operator, name)
        for name in (
            *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"),
            *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_", "lshift", "rshift"),
        )
    },
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "log2")},
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
    "sym_sum": sum,
    "sym_not": operator.not_,
    "sym_sqrt": math.sqrt,
    "round": round,
    "sym_ite": lambda condition, a, b: a if condition else b,
}

SIZES: dict[str, Entry] = {
    "sym_size.int": lambda x, dim: x.shape[dim],
    "sym_numel.default": lambda x: x.numel(),
    "shape": lambda x: list(x.shape),
}

# What the converter and the rewrites put in.
_OUR_OWN: dict[str, Entry] = {
    "getitem": operator.getitem,
    "cast": lambda x, dtype: x.to(dtype),
    "strided": _strided,
    "scatter_view": _scatter_view,
    "linear_cross_entropy": _linear_loss,
    "swiglu": F.swiglu,
}

# The same arguments always give the same result.
PURE: dict[str, Entry] = (
    COMPARISONS
    | PROMOTING
    | FACTORIES
    | NUMBERS
    | SIZES
    | _OUR_OWN
    | _named(
        [forms, math_forms, math_functions],
        "reshape permute transpose.int t unsqueeze squeeze squeeze.dim squeeze.dims select.int "
        "flatten.using_ints unflatten.int narrow diagonal movedim.int movedim.intlist swapaxes "
        "split.Tensor split.sizes split_with_sizes chunk unbind.int flip tile detach clone "
        "signbit kthvalue logical_and logical_or logical_xor logical_not any any.dim any.dims all "
        "all.dim all.dims max max.dim min min.dim argmax argmin sort argsort topk cummax cummin "
        "var.correction std.correction var var.dim std std.dim median median.dim matmul mm bmm "
        "baddbmm gather index_select index_add index_copy scatter.src scatter_add "
        "scatter_reduce.two masked_scatter masked_select select_scatter slice_scatter diag_embed "
        "diagonal_scatter nonzero histc bincount diff searchsorted.Tensor bucketize.Tensor "
        "isin.Tensor_Tensor var_mean.correction addmv addbmm",
    )
    | {
        op: partial(_of_floats, entry)
        for op, entry in _named(
            [forms, math_forms], "floor ceil round trunc nan_to_num isnan isinf isfinite"
        ).items()
    }
    | {
        f"linalg_{name}.default": getattr(linalg, name)
        for name in ("cholesky", "det", "inv", "slogdet", "solve", "solve_triangular")
    }
    | _named(
        [F],
        "linear bilinear gelu silu mish leaky_relu softplus hardsigmoid hardswish hardtanh relu6 "
        "glu prelu pixel_shuffle pixel_unshuffle rms_norm adaptive_avg_pool1d adaptive_avg_pool2d "
        "adaptive_avg_pool3d",
    )
    | _overloads(
        {
            "alias": lambda x: x,
            "contiguous": lambda x: x.contiguous(),
            "lift_fresh_copy": forms.clone,
            "view _unsafe_view": forms.reshape,
            "expand": lambda x, size, implicit=False: x.expand(size),
            "slice.Tensor": _slice,
            "unfold": lambda x, dim, size, step: x.unfold(dim, size, step),
            "repeat": lambda x, times: x.repeat(times),
            "repeat_interleave.self_int repeat_interleave.self_Tensor": forms.repeat_interleave,
            "roll": lambda x, shifts, dims=None: x.roll(shifts, dims or None),
            "tril": lambda x, diagonal=0: x.tril(diagonal),
            "triu": lambda x, diagonal=0: x.triu(diagonal),
            "copy fill.Scalar fill.Tensor": _copy,
            "zero": lambda x: x.zeros_like(),
            "pad": _pad,
            "constant_pad_nd": lambda x, widths, value=0: _pad(x, widths, "constant", value),
            "index.Tensor _unsafe_index.Tensor": lambda x, indices: x[_as_index(indices)],
            "index_put _unsafe_index_put": _index_put,
            "scatter.value": lambda x, dim, index, value: x.scatter(
                dim, index, _number(value, x.dtype)
            ),
            "sort.stable": lambda x, *, stable, **options: forms.sort(x, **options),
            "argsort.stable": lambda x, *, stable, **options: forms.argsort(x, **options),
            "amax": _over(math_forms.amax),
            "amin": _over(math_forms.amin),
            "item _local_scalar_dense": lambda x: x.item(),
            "one_hot": F.one_hot,
            "einsum": lambda spec, xs, path=None: forms.einsum(spec, *xs),
            "addmm": _addmm,
            "_grouped_mm transformers.grouped_mm_fallback.default": lambda a, b, offs=None: (
                F.grouped_mm(a, b, offs=offs)
            ),
            "inverse": linalg.inv,
            "_is_all_true": forms.all,
            "_is_any_true": forms.any,
            "cdist": lambda a, b, p=2.0, how=None: math_functions.cdist(a, b, p),
            "_safe_softmax": _safe_softmax,
            "log_sigmoid": F.logsigmoid,
            "elu": _elu,
            "embedding": lambda weight, ids, padding=-1, *_: F.embedding(
                ids, weight, None if padding < 0 else padding
            ),
            "layer_norm": lambda *args: F.layer_norm(*args[:5]),
            "group_norm": lambda *args: F.group_norm(*args[:5]),
            "convolution": _convolution,
            "conv1d conv1d.padding": _spatial(F.conv1d),
            "conv2d conv2d.padding": _spatial(F.conv2d),
            "conv3d conv3d.padding": _spatial(F.conv3d),
            "conv_transpose1d": _spatial(F.conv_transpose1d),
            "conv_transpose2d.input": _spatial(F.conv_transpose2d),
            "conv_transpose3d.input": _spatial(F.conv_transpose3d),
            "max_pool1d": _spatial(F.max_pool1d),
            "max_pool2d": _spatial(F.max_pool2d),
            "max_pool3d": _spatial(F.max_pool3d),
            "max_pool2d_with_indices": _spatial(partial(F.max_pool2d, return_indices=True)),
            "adaptive_max_pool2d": partial(F.adaptive_max_pool2d, return_indices=True),
            "avg_pool1d": _spatial(F.avg_pool1d),
            "avg_pool2d": _spatial(F.avg_pool2d),
            "avg_pool3d": _spatial(F.avg_pool3d),
            "max_unpool2d": partial(_unpool, F.max_unpool2d),
            "max_unpool3d": partial(_unpool, F.max_unpool3d),
            "im2col": F.unfold,
            "col2im": F.fold,
            "grid_sampler grid_sampler_2d": _grid_sample,
            "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": (
                lambda x, size, scales: _resize("nearest", x, size, None, scales)
            ),
            "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec": (
                lambda x, size, scales: _resize("nearest-exact", x, size, None, scales)
            ),
            "upsample_linear1d.vec": partial(_resize, "linear"),
            "upsample_bilinear2d.vec": partial(_resize, "bilinear"),
            "upsample_trilinear3d.vec": partial(_resize, "trilinear"),
            "upsample_bicubic2d.vec": partial(_resize, "bicubic"),
            "_upsample_bilinear2d_aa.vec": partial(_resize, "bilinear", antialias=True),
            "_upsample_bicubic2d_aa.vec": partial(_resize, "bicubic", antialias=True),
            "cross_entropy_loss": partial(_class_loss, F.cross_entropy),
            "nll_loss_nd nll_loss": partial(_class_loss, F.nll_loss),
            "binary_cross_entropy_with_logits": lambda x, y, weight=None, pos=None, how=1: (
                F.binary_cross_entropy_with_logits(
                    x, y, weight, reduction=_REDUCTIONS[how], pos_weight=pos
                )
            ),
        }
    )
)

TABLE: dict[str, Entry] = (
    PURE
    | RANDOM_FACTORIES
    | dict[str, Entry](write=_write, check=_check)
    | {f"{name}.input": partial(recurrent.layers, cell) for name, cell in recurrent.CELLS.items()}
    | {
        f"{name}_cell.default": partial(recurrent.step, cell)
        for name, cell in recurrent.CELLS.items()
    }
    | _overloads(
        {
            "scaled_dot_product_attention": _attention,
            "batch_norm": lambda x, w, b, mean, var, *more: F.batch_norm(
                x, mean, var, w, b, *more[:3]
            ),
            "instance_norm": lambda x, w, b, mean, var, *more: F.instance_norm(
                x, mean, var, w, b, *more[:3]
            ),
            "dropout": F.dropout,
            "feature_dropout": lambda x, p, train: (
                x * F.dropout(x.new_ones(x.shape[:2] + (1,) * (x.rank - 2)), p, train)
            ),
            "alpha_dropout": F.alpha_dropout,
            "feature_alpha_dropout": F.feature_alpha_dropout,
            "bernoulli": forms.bernoulli,
            "bernoulli.p bernoulli.float": lambda x, p=0.5: (
                sampling.rand(x.shape, device=x.device) < p
            ),
            "uniform": lambda x, low=0.0, high=1.0: sampling.rand_like(x) * (high - low) + low,
            "normal": lambda x, mean=0.0, std=1.0: sampling.randn_like(x) * std + mean,
            "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor": sampling.normal,
            "randint_like randint_like.low_dtype": sampling.randint_like,
            "exponential": lambda x, rate=1.0: -(-sampling.rand_like(x)).log1p() / rate,
            "multinomial": sampling.multinomial,
        }
    )
)
