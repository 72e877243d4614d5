"""Arithmetic, comparisons, logic and casts."""

import math
import operator
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

import gputensor as gt
from tests.ops.table.op import (
    ALL,
    BOOLS,
    FLOATS,
    INTS,
    MASK,
    NUMBER,
    NUMBERS,
    POSITIVE,
    Values,
    X,
    always,
    calling,
    column,
    number,
    op,
    op_with,
    row,
)

DIVISOR = Values(floats=(0.5, 3), is_divisor=True)
TO_BOOL = always(gt.bool)
# CUDA's math library is good to 4 ulps at worst, and NumPy's to about as much.
LIBRARY = {"ulps": 6}


def by_torch(function, **keywords):
    return lambda x: function(torch.tensor(x), **keywords).numpy()


def by_kind(for_floats, for_ints):
    """A reference with a NumPy function for Floats and a Python one for Ints."""

    def reference(*operands):
        if np.asarray(operands[0]).dtype.kind == "f":
            return for_floats(*operands)
        return np.frompyfunc(for_ints, len(operands), 1)(*operands)

    return reference


def flipped(function):
    return lambda a, b: function(b, a)


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def truncated_power(base, exponent):
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


divide = by_kind(np.divide, truncated_quotient)
power = by_kind(np.float_power, truncated_power)


def broadcasting(first, second):
    return replace(first, shape=column), replace(second, shape=row)


def operator_forms(plain, symbol, reflected_operand=X, writes=True):
    """An operator between tensors and with a number on each side, then its in-place form."""
    name, function = f"__{symbol}__", getattr(operator, f"__{symbol}__")
    first, second = plain.operands
    yield plain.form(name, function)
    yield plain.form(name, function, operands=broadcasting(first, second), note="broadcast")
    yield plain.form(name, function, operands=(first, NUMBER), note="number")
    if reflected_operand:
        yield plain.form(
            f"__r{symbol}__",
            flipped(function),
            reference=flipped(plain.reference),
            operands=(reflected_operand, NUMBER),
        )
    if writes:
        name, function = f"__i{symbol}__", getattr(operator, f"__i{symbol}__")
        yield plain.form_in_place(name, function, operands=(first, replace(second, shape=row)))
        yield plain.form_in_place(name, function, operands=(first, NUMBER), note="number")


def method_forms(plain, writes=True):
    with_number = plain.form(f"{plain.name}_scalar", operands=(X, NUMBER), is_form=False)
    yield from (plain, with_number)
    yield plain.form(f"broadcast_{plain.name}", operands=broadcasting(*plain.operands))
    if writes:
        yield from (plain.form_in_place(), with_number.form_in_place())


def only_operator(plain, symbol, writes=True):
    """Every form of an operator that has no method. The first stands for its kernel."""
    first, *others = operator_forms(plain, symbol, DIVISOR, writes)
    return replace(first, is_form=False), *others


def arithmetic():
    for name in ("add", "sub", "mul"):
        plain = op(name, getattr(operator, name), (X, X), NUMBERS)
        yield from method_forms(plain)
        yield from operator_forms(plain, name)
    division = op("div", divide, (X, DIVISOR), NUMBERS)
    yield from method_forms(division)
    yield from operator_forms(replace(division, dtypes=FLOATS), "truediv", DIVISOR)
    yield op("sub_scalar_lhs", flipped(operator.sub), (X, NUMBER), NUMBERS)
    yield op("div_scalar_lhs", flipped(divide), (DIVISOR, NUMBER), NUMBERS)
    for name in ("maximum", "minimum"):
        plain = op(name, getattr(np, name), (X, X), NUMBERS, signed_zero=False)
        yield from method_forms(plain)
        yield plain.form(f"gt.{name}", operands=broadcasting(X, X))
        yield plain.form(f"gt.{name}", operands=(NUMBER, X), note="number")

    exact_ratio = np.frompyfunc(operator.truediv, 2, 1)
    ratio = op("/", exact_ratio, (X, DIVISOR), INTS, gives=always(gt.f32), ulps=2)
    ratio = replace(ratio, signed_zero=False)
    yield from (
        replace(form, note=f"Int {form.note}".strip())
        for form in only_operator(ratio, "truediv", writes=False)
    )
    floored = op("//", operator.floordiv, (X, DIVISOR), NUMBERS, ulps=1)
    yield from only_operator(floored, "floordiv")
    yield from only_operator(op("%", operator.mod, (X, DIVISOR), NUMBERS), "mod")


def powers():
    plain = op("pow", power, (POSITIVE, X), NUMBERS, **LIBRARY)
    yield from (plain, plain.form_in_place())
    yield from operator_forms(plain, "pow")
    yield op_with("pow", (0.5,), np.sqrt, (POSITIVE,), FLOATS, is_form=True)
    for exponent in (0, 1, 2, 3, 5, -1, -2, 1.5, -0.5):
        whole = isinstance(exponent, int)
        yield op_with(
            "pow",
            (exponent,),
            lambda x, exponent=exponent: power(x, exponent),
            (X if whole and exponent >= 0 else POSITIVE,),
            NUMBERS if whole and exponent >= 0 else FLOATS,
            is_form=exponent not in (2, 3, 5),
            **LIBRARY,
        )


def clamps():
    low, high, unbounded = number(-1.25, 2), number(0.75, 5), number(None)
    for note, bounds in (
        ("both", (low, high)),
        ("min", (low, unbounded)),
        ("max", (unbounded, high)),
        ("tensors", (X, Values(row))),
    ):
        plain = op("clamp", np.clip, (X, *bounds), NUMBERS, signed_zero=False, note=note)
        yield from (plain, plain.form_in_place(), plain.form("gt.clamp"))


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def gelu_erf(x):
    return x / 2 * (1 + by_torch(torch.erf)(x / math.sqrt(2)))


def unary():
    def of_floats(name, reference, operand=X, **details):
        return op(name, reference, (operand,), FLOATS, **details)

    negation, magnitude = op("neg", operator.neg, (X,), NUMBERS), op("abs", abs, (X,), NUMBERS)
    yield negation.form("__neg__", operator.neg)
    yield magnitude.form("__abs__", abs)
    yield op("__pos__", operator.pos, (X,), NUMBERS, call=operator.pos, is_form=True)
    scale_and_shift = X, number(-0.75, 3), number(0.5, 100)
    writable = [
        negation,
        magnitude,
        op("sign", np.sign, (X,), NUMBERS, signed_zero=False),
        op("affine", lambda x, a, b: x * a + b, scale_and_shift, NUMBERS, ulps=1, floor=1),
        of_floats("exp", np.exp, **LIBRARY),
        of_floats("ln", np.log, POSITIVE, **LIBRARY),
        of_floats("log", np.log, POSITIVE, is_form=True, **LIBRARY),
        of_floats("sin", np.sin, **LIBRARY),
        of_floats("cos", np.cos, **LIBRARY),
        of_floats("tanh", np.tanh, **LIBRARY),
        of_floats("sqr", np.square),
        of_floats("sqrt", np.sqrt, POSITIVE),
        of_floats("rsqrt", by_torch(torch.rsqrt), POSITIVE, **LIBRARY),
        of_floats("recip", np.reciprocal, DIVISOR),
        of_floats("gelu", gelu_tanh, floor=1, **LIBRARY),
        of_floats("gelu_erf", gelu_erf, floor=1, **LIBRARY),
        of_floats("erf", by_torch(torch.erf), **LIBRARY),
        of_floats("relu", by_torch(torch.relu), signed_zero=False),
        of_floats("silu", by_torch(functional.silu), **LIBRARY),
        of_floats("sigmoid", by_torch(torch.sigmoid), **LIBRARY),
        of_floats("floor", by_torch(torch.floor)),
        of_floats("ceil", by_torch(torch.ceil)),
        of_floats("round", by_torch(torch.round)),
        of_floats("leaky_relu", by_torch(functional.leaky_relu), ulps=1, is_form=True),
        op("leaky_relu", lambda x, s: np.where(x > 0, x, x * s), (X, NUMBER), FLOATS, note="slope"),
    ]
    others = [
        of_floats("log1p", np.log1p, Values(floats=(-0.7, 3)), **LIBRARY),
        of_floats("expm1", np.expm1, **LIBRARY),
        of_floats("softplus", lambda x: np.logaddexp(x, 0), **LIBRARY),
        of_floats("isnan", np.isnan, gives=TO_BOOL),
        of_floats("isinf", np.isinf, gives=TO_BOOL),
        of_floats("isfinite", np.isfinite, gives=TO_BOOL),
    ]
    yield from (plain.form_in_place() for plain in writable)
    for plain in writable + others:
        yield plain
        if plain.name in gt.__all__:
            yield plain.form(f"gt.{plain.name}")


def comparisons():
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        dtypes = ALL if name in ("eq", "ne") else NUMBERS
        plain = op(name, getattr(operator, name), (X, X), dtypes, gives=TO_BOOL)
        yield from method_forms(plain, writes=False)
        yield from operator_forms(plain, name, reflected_operand=None, writes=False)
    yield op(
        "__contains__",
        lambda x, value: bool(np.any(x == value)),
        (X, number(math.inf, 3, True)),
        call=operator.contains,
        gives=always(bool),
        reads_values=True,
        is_form=True,
    )


def logic():
    for name, symbol in (("and_", "and"), ("or_", "or"), ("xor", "xor")):
        plain = op(name, getattr(np, f"logical_{symbol}"), (X, X), BOOLS)
        yield plain
        yield from operator_forms(plain, symbol)
    inverse = op("not_", np.logical_not, (X,), BOOLS)
    yield from (inverse, inverse.form("__invert__", operator.invert))

    pick = op("pick", np.where, (MASK, X, X))
    yield pick
    yield pick.form("pick", operands=(MASK, *broadcasting(X, X)), note="broadcast")
    yield pick.form("pick_true", operands=(MASK, NUMBER, X), is_form=False)
    yield pick.form("pick_false", operands=(MASK, X, NUMBER))
    yield pick.form("gt.where", operands=(replace(MASK, shape=row), X, X))
    numbers = MASK, NUMBER, number(-0.5, -(2**62), False)
    yield pick.form("gt.where", operands=numbers, dtypes=(gt.f32, gt.i64, gt.bool), note="numbers")
    yield op(
        "masked_fill",
        lambda x, mask, value: np.where(mask, value, x),
        (X, replace(MASK, shape=row), number(-math.inf, 3, True)),
        is_form=True,
    )


def converted(target):
    def saturated(value):
        if math.isnan(value):
            return 0
        return math.trunc(min(max(value, target._int_range[0]), target._int_range[-1]))

    if target in INTS:
        return by_kind(np.frompyfunc(saturated, 1, 1), int)
    return (lambda x: x != 0) if target is gt.bool else (lambda x: x.astype(np.float64))


SHORT_CASTS = {
    gt.f32: "float", gt.f64: "double", gt.f16: "half", gt.bf16: "bfloat16", gt.i64: "long",
    gt.i32: "int", gt.i16: "short", gt.i8: "char", gt.u8: "byte", gt.bool: "bool",
}  # fmt: skip


def casts():
    for target in ALL:
        sources = tuple(dtype for dtype in ALL if dtype is not target)
        wide = Values(floats=(-300, 300), ints=(-300, 300))
        plain = op_with("cast", (target,), converted(target), (wide,), sources)
        plain = replace(plain, gives=always(target))
        yield plain
        if target in (gt.f32, gt.i64, gt.bool):
            yield plain.form(f"cast_{target.kind}", note="")
        if target in (gt.f16, gt.u8):
            yield plain.form(f"cast_{target.kind}", calling(f"cast_{target.kind}", target))
            yield plain.form("to", calling("to", target))
            yield plain.form("type", calling("type", target))
            yield plain.form("type_as", lambda x, to=target: x.type_as(x.zeros_like().cast(to)))
        if target in SHORT_CASTS:
            yield plain.form(SHORT_CASTS[target], note="")
    yield op("cast", lambda x: x, call=lambda x: x.cast(x.dtype), views=True, note="own dtype")
    yield op("cast_bool", lambda x: x, (X,), BOOLS, views=True, note="own dtype")


def writes():
    def filled(x, value):
        return np.broadcast_to(value, x.shape)

    yield op("copy_", filled, (X, X), in_place=True)
    yield op("copy_", filled, (X, Values(row)), in_place=True, note="broadcast", is_form=True)
    yield op("fill_", filled, (X, NUMBER), in_place=True)
    yield op("zero_", np.zeros_like, in_place=True, is_form=True)


OPS = [
    *arithmetic(),
    *powers(),
    *clamps(),
    *unary(),
    *comparisons(),
    *logic(),
    *casts(),
    *writes(),
]
