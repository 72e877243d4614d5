"""Reductions, sorting, products and the fused row ops."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import gputensor as gt
from tests.ops.table.op import (
    BOOLS,
    FLOATS,
    NUMBERS,
    Given,
    Values,
    X,
    always,
    calling,
    op,
    op_with,
    row,
)

SUMS = {"ulps": 4, "floor": 2, "accumulates": True, "signed_zero": False}
RELATIVE = {**SUMS, "ulps": 8, "floor": 0}
TO_I64 = always(gt.i64)


def int_to_i64(dtype):
    return dtype if dtype in FLOATS else gt.i64


def over(function, dim, keepdim=False):
    """NumPy's reduction. A rank-0 tensor has dims 0 and -1, as in PyTorch."""
    return lambda x: function(x, axis=dim if x.ndim else None, keepdims=keepdim)


def count(x, axis, keepdims):
    return np.ones_like(x).sum(axis, keepdims=keepdims)


def mean(x, axis, keepdims):
    return np.sum(x, axis, keepdims=keepdims) / count(x, axis, keepdims)


def variance(x, axis, keepdims, correction=0):
    squares = np.sum((x - mean(x, axis, True)) ** 2, axis, keepdims=keepdims)
    return squares / np.maximum(count(x, axis, keepdims) - correction, 0)


def deviation(x, axis, keepdims, correction=0):
    return np.sqrt(variance(x, axis, keepdims, correction))


def logsumexp(x, axis, keepdims):
    dims = tuple(range(x.ndim)) if axis is None else axis
    return torch.logsumexp(torch.tensor(x), dims, keepdims).numpy() if x.ndim else x


def norm(p):
    def reference(x, axis, keepdims):
        if p == np.inf:
            return np.max(abs(x), axis, keepdims=keepdims)
        return np.sum(abs(x) ** p, axis, keepdims=keepdims) ** (1 / p)

    return reference


def family(name, function, operand=X, dtypes=NUMBERS, many_dims=True, **details):
    def called(method, arguments, dim, keepdim=False, **more):
        reference = over(function, dim, keepdim)
        return op_with(method, arguments, reference, (operand,), dtypes, **details, **more)

    yield called(name, (-1,), -1)
    yield called(name, (0, True), 0, True, is_form=True)
    yield called(name, (), None, is_form=True)
    yield called(f"{name}_keepdim", (1,), 1, True, min_rank=2, is_form=True)
    if many_dims:
        yield called(name, ((-1, 0),), (0, -1), min_rank=2, is_form=True)
        yield called(f"{name}_all", (), None, is_form=True)


def reductions():
    near_one = Values(floats=(0.95, 1.05), ints=(-1, 2), is_divisor=True)
    extreme = {"may_refuse": True, "signed_zero": False, "smooth_at_ties": False}
    yield from family("sum", np.sum, gives=int_to_i64, **SUMS)
    yield from family("prod", np.prod, near_one, gives=int_to_i64, **RELATIVE)
    yield from family("max", np.max, **extreme)
    yield from family("min", np.min, **extreme)
    yield from family("argmax", np.argmax, many_dims=False, gives=TO_I64, **extreme)
    yield from family("argmin", np.argmin, many_dims=False, gives=TO_I64, **extreme)
    yield from family("mean", mean, X, FLOATS, **SUMS)
    yield from family("var", variance, X, FLOATS, **SUMS)
    yield from family("var_unbiased", partial(variance, correction=1), X, FLOATS, **SUMS)
    yield from family("std", deviation, X, FLOATS, smooth_at_ties=False, **SUMS)
    yield from family("logsumexp", logsumexp, X, FLOATS, **SUMS)
    for name, function in (("var", variance), ("std", deviation)):
        reference = over(partial(function, correction=0.5), 0)
        call = calling(name, 0, correction=0.5)
        plain = op(name, reference, (X,), FLOATS, smooth_at_ties=name == "var", **SUMS)
        yield plain.form(name, call, note="correction")
    for dims, keepdim in (([], False), ([0, 1], True)):
        reference = over(np.sum, tuple(dims), keepdim)
        summed = op_with("sum_dims", (dims, keepdim), reference, (X,), NUMBERS, **SUMS)
        yield replace(summed, gives=int_to_i64, min_rank=len(dims), is_form=True)
    yield op("norm", over(norm(2), None), (X,), FLOATS, is_form=True, **RELATIVE)
    for p in (1, 2, 3, np.inf):
        reference = over(norm(p), -1, keepdim=p == 1)
        yield op_with("norm", (p, -1, p == 1), reference, (X,), FLOATS, may_refuse=True, **RELATIVE)


def truths():
    for name, function in (("all", np.all), ("any", np.any)):
        for dim, keepdim in ((-1, False), (0, True), (None, False)):
            yield op_with(name, (dim, keepdim), over(function, dim, keepdim), (X,), BOOLS)
    for name, reference, kind in (
        ("all_all", np.all, bool),
        ("any_all", np.any, bool),
        ("true_count", np.count_nonzero, int),
        ("false_count", lambda x: np.count_nonzero(~x), int),
    ):
        yield op(name, reference, (X,), BOOLS, gives=always(kind), reads_values=True)
    yield op("nonzero", np.argwhere, gives=TO_I64, reads_values=True)


def sorted_by_torch(x, dim, descending):
    values = torch.tensor(x.astype(np.int64) if x.dtype == object else x)
    return tuple(part.numpy() for part in values.sort(dim=dim, descending=descending, stable=True))


def top(x, k, dim, largest):
    return tuple(part.take(range(k), dim) for part in sorted_by_torch(x, dim, largest))


def orderings():
    def ranked(dtype):
        return dtype, gt.i64

    for dim, descending in ((-1, False), (0, True)):
        details = {"dtypes": NUMBERS, "is_form": descending, "smooth_at_ties": False}
        reference = partial(sorted_by_torch, dim=dim, descending=descending)
        yield op_with("sort", (dim, descending), reference, gives=ranked, **details)
        yield op_with(
            "argsort", (dim, descending), lambda x, f=reference: f(x)[1], gives=TO_I64, **details
        )
        half = Given(lambda shape, _, dim=dim: (shape[dim] + 1) // 2)
        reference = partial(top, dim=dim, largest=not descending)
        arguments = (dim, False) if descending else ()
        yield op_with("topk", arguments, reference, (X, half), gives=ranked, min_rank=1, **details)
        yield op_with(
            "cumsum",
            (dim,),
            lambda x, dim=dim: np.cumsum(x, dim).reshape(x.shape),
            gives=int_to_i64,
            dtypes=NUMBERS,
            is_form=descending,
            **SUMS,
        )


def products():
    details = {**SUMS, "floor": 6}
    matrix, vector = Values(lambda shape: (shape[-1], 3)), Values(row)
    plain = op("matmul", np.matmul, (X, matrix), NUMBERS, min_rank=1, **details)
    yield from (plain, plain.form("gt.matmul"), plain.form("__matmul__", operator.matmul))
    yield plain.form("__rmatmul__", lambda a, b: b.__rmatmul__(a))
    batched = Values(lambda shape: (*shape[:-2], shape[-1], 2))
    yield plain.form("matmul", operands=(X, batched), note="batches", min_rank=3, is_form=False)
    crossed = Values(lambda shape: (2, 1, shape[-1], 2))
    yield plain.form("matmul", operands=(X, crossed), note="broadcast batches")
    yield plain.form("matmul", operands=(X, vector), note="vector last")
    first = Values(lambda shape: shape[-2:-1])
    yield plain.form("matmul", operands=(first, X), note="vector first", min_rank=2)

    square = Values(lambda shape: (min(shape[0], 5), 2, min(shape[0], 5)))
    for spec, operands, min_rank in (
        ("...i,ij->...j", (X, matrix), 1),
        ("...i,...i", (X, X), 1),
        ("...,...->...", (X, Values(row)), 0),
        ("...ij->j...", (X,), 2),
        ("...ba", (X,), 2),
        ("iji->ji", (square,), 1),
        ("iji", (square,), 1),
        ("...i,ij,k->k...j", (X, matrix, Values(always((2,)))), 1),
    ):
        call, reference = partial(gt.einsum, spec), partial(np.einsum, spec)
        yield plain.form(
            "gt.einsum",
            call,
            reference=reference,
            operands=operands,
            note=spec,
            min_rank=min_rank,
            floor=6 * len(operands),
            is_form=len(operands) < 3,
        )
    # NumPy multiplies before it sums these, which turns some infinities into NaN.
    yield plain.form(
        "gt.einsum",
        partial(gt.einsum, "...i,jk->...k"),
        reference=lambda x, y: x.sum(-1, keepdims=True) * y.sum(0),
        note="unshared labels",
    )


def rms_norm(x, weight):
    return x / np.sqrt(mean(x * x, -1, True) + 2**-10) * weight


def fused():
    for name, details in (("softmax", RELATIVE), ("log_softmax", SUMS)):
        for dim in (-1, 0):

            def reference(x, name=name, dim=dim):
                return getattr(torch, name)(torch.tensor(x), dim).numpy()

            plain = op_with(name, (dim,), reference, (X,), FLOATS, **details)
            yield plain
        yield plain.form(f"gt.{name}", calling(f"gt.{name}", dim))
    plain = op_with("rms_norm", (2**-10,), rms_norm, (X, Values(row)), FLOATS, **RELATIVE)
    yield replace(plain, min_rank=1)
    wide = X, Values(row, always(gt.f32))
    yield replace(plain, operands=wide, dtypes=(gt.bf16, gt.f16), note="f32 weight", min_rank=1)


FUSED = list(fused())
OPS = [*reductions(), *truths(), *orderings(), *products(), *FUSED]
