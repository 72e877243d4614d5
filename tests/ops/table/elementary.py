"""The rarer elementwise methods. `test_compiles` compiles their functions together."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tests.ops.table.elementwise import DIVISOR, LIBRARY, TO_BOOL, by_kind, operator_forms
from tests.ops.table.op import ALL, BOOLS, FLOATS, INTS, NUMBERS, POSITIVE, Values, X, number, op

WITHIN_ONE = Values(floats=(-0.9, 0.9))
COUNTS = Values(ints=(-2, 70))
form = partial(op, is_form=True)


def by_torch(name, **keywords):
    def reference(*operands):
        tensors = (torch.tensor(x, dtype=torch.float64) for x in operands)
        return getattr(torch, name)(*tensors, **keywords).numpy()

    return reference


def of_floats(name, *operands, reference=None, **details):
    details = {**LIBRARY, "signed_zero": False, **details}
    return form(name, reference or by_torch(name), operands or (X,), FLOATS, **details)


def sinc(x):
    return by_torch("sinc")(np.where(np.isfinite(x), np.clip(x, -1e300, 1e300), x))  # πx overflows


def floats():
    exact_at_zero = {"signed_zero": True}
    for name in ("atan", "sinh", "cosh", "asinh", "exp2", "trunc", "deg2rad", "rad2deg", "erfc"):
        yield of_floats(name, **exact_at_zero)
    for name in ("tan", "asin", "acos", "atanh", "erfinv"):
        yield of_floats(name, WITHIN_ONE, **exact_at_zero)
    yield from (of_floats(name, POSITIVE) for name in ("log2", "log10"))
    yield from (of_floats(name, POSITIVE, floor=2) for name in ("lgamma", "digamma"))
    yield of_floats("acosh", Values(floats=(1.2, 4)))
    yield of_floats("frac")
    yield of_floats("sinc", reference=sinc, floor=1)
    yield of_floats("logit", Values(floats=(0.1, 0.9)), floor=1)
    yield from (of_floats(name, X, DIVISOR) for name in ("atan2", "hypot", "copysign"))
    yield from (of_floats(name, X, X, floor=1) for name in ("logaddexp", "logaddexp2"))
    yield of_floats("xlogy", X, POSITIVE)
    yield of_floats("ldexp", X, number(3.0), reference=lambda x, e: x * 2**e)
    for plain in (
        of_floats("lerp", X, X, number(0.25), reference=lambda a, b, w: a + w * (b - a), floor=2),
        of_floats("addcmul", X, X, number(0.25), reference=lambda x, a, b: x + a * b, floor=2),
        of_floats("addcdiv", X, X, number(2.0), reference=lambda x, a, b: x + a / b, floor=2),
    ):
        plain = replace(plain, accumulates=True)
        yield from (plain, plain.form_in_place())
    fills = number(1.0), number(2.0), number(-3.0)
    yield of_floats("nan_to_num", X, *fills, reference=lambda x, *n: np.nan_to_num(x, True, *n))
    for name in ("isposinf", "isneginf"):
        yield of_floats(name, gives=TO_BOOL)
    yield of_floats("signbit", gives=TO_BOOL)
    yield of_floats("isclose", X, X, gives=TO_BOOL)


def numbers():
    int_fmod = by_kind(np.fmod, lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1))
    step = by_kind(by_torch("heaviside"), lambda x, at_zero: at_zero if x == 0 else int(x > 0))
    yield form("remainder", operator.mod, (X, DIVISOR), NUMBERS)
    yield form("fmod", int_fmod, (X, DIVISOR), NUMBERS)
    yield form("heaviside", step, (X, X), NUMBERS, signed_zero=False)
    for name, of_ints in (("fmax", max), ("fmin", min)):
        reference = by_kind(getattr(np, name), of_ints)
        yield form(name, reference, (X, X), NUMBERS, signed_zero=False, smooth_at_ties=False)


def shifted(function):
    return np.frompyfunc(lambda x, count: function(x, count if 0 <= count < 64 else 64), 2, 1)


def bits():
    for name in ("and", "or", "xor"):
        plain = form(f"bitwise_{name}", getattr(operator, f"__{name}__"), (X, X), INTS + BOOLS)
        yield plain
        for each in operator_forms(replace(plain, dtypes=INTS), name):
            yield replace(each, note=f"Int {each.note}".strip())
        logical = getattr(np, f"logical_{name}")
        truths = lambda a, b, logical=logical: logical(a != 0, b != 0)  # noqa: E731
        yield form(f"logical_{name}", truths, (X, X), ALL, gives=TO_BOOL)
    yield form("logical_not", lambda x: x == 0, (X,), ALL, gives=TO_BOOL)
    yield form("bitwise_not", operator.invert, (X,), INTS + BOOLS)
    yield form("__invert__", operator.invert, (X,), INTS, call=operator.invert, note="Int")
    for side in ("left", "right"):
        symbol = f"{side[0]}shift"
        plain = form(f"bitwise_{side}_shift", shifted(getattr(operator, symbol)), (X, COUNTS), INTS)
        yield from (plain, *operator_forms(plain, symbol, COUNTS))


OPS = [*floats(), *numbers(), *bits()]
