"""Functions that make a tensor from its shape, on the device."""

from dataclasses import replace
from math import prod

import numpy as np

import gputensor as gt
from tests.ops.table.op import (
    ALL,
    BOOLS,
    FLOATS,
    NUMBER,
    NUMBERS,
    Given,
    Values,
    number,
    op,
)

SHAPE = Given(lambda shape, _: shape)
COUNT = Given(lambda shape, _: prod(shape))
SIDE = Given(lambda shape, _: min(prod(shape), 33))


def making(name, reference, operands, dtypes=ALL, **details):
    """A function that is given the case's dtype as a keyword."""
    function = getattr(gt, name)
    return op(
        f"gt.{name}",
        lambda _, *arguments: reference(*arguments),
        (Given(lambda _, dtype: dtype), *operands),
        dtypes,
        call=lambda dtype, *arguments: function(*arguments, dtype=dtype),
        **details,
    )


def fixed(value):
    return Given(lambda *_: value)


def constants():
    yield making("full", np.full, (SHAPE, NUMBER))
    yield making("scalar", lambda value: np.array([value]), (NUMBER,), is_form=True)
    for name, value, mask in (("zeros", 0, "falses"), ("ones", 1, "trues")):

        def reference(shape, value=value):
            return np.full(shape, value)

        yield making(name, reference, (SHAPE,), is_form=True)
        yield op(f"gt.{mask}", reference, (SHAPE,), BOOLS, is_form=True)
        like = op(f"{name}_like", getattr(np, f"{name}_like"), differentiable=False, is_form=True)
        yield from (like, like.form(f"gt.{name}_like"))


def ranges():
    end = Given(lambda shape, dtype: prod(shape) if dtype in FLOATS else min(prod(shape), 128))
    yield making("arange", np.arange, (end,), NUMBERS)
    downwards = number(2.5, 127), number(-3, -1), number(-0.1, -7)
    cancels = {"ulps": 8, "floor": 8, "signed_zero": False}
    yield making("arange", np.arange, downwards, NUMBERS, note="down", is_form=True, **cancels)
    yield making("linspace", np.linspace, (fixed(0.7), fixed(-2.1), COUNT), FLOATS, **cancels)


def squares():
    yield making("eye", lambda n: np.eye(n, dtype=int), (SIDE,))
    for diagonal in (True, False):

        def lower(n, diagonal):
            return np.tri(n, k=0 if diagonal else -1, dtype=int)

        operands, details = (SIDE, fixed(diagonal)), {"note": str(diagonal), "is_form": True}
        yield making("tril", lower, operands, **details)
        yield making("triu", lambda *arguments: lower(*arguments).T, operands, **details)
    diagonal = op("gt.diag", np.diag, (Values(lambda shape: (min(prod(shape), 33),)),))
    yield diagonal
    listed = Given(lambda _, dtype: [True, False] if dtype is gt.bool else [3, 0, 5])
    yield replace(making("diag", np.diag, (listed,)), note="list", is_form=True)


OPS = [*constants(), *ranges(), *squares()]
