"""The forms that functions take in an epilogue, against float64."""

import math

import numpy as np
import pytest

from gputensor.core.dtypes import bf16, f32
from gputensor.core.program import ROUNDINGS
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.expression import ScalarOp, div
from tests.backends.cuda.planners.harness import place, run
from tests.backends.cuda.planners.test_chains import epilogue

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 49.0, 1e-42, 3e38, -3e38, 0.25, -0.25]
MAGNITUDES = np.geomspace(1e-12, 60, 250)
VALUES = np.resize(np.float32([*EDGES, *MAGNITUDES, *-MAGNITUDES]), (16, 40))
ROUND = ScalarOp("round", None, ROUNDINGS[bf16].triton, in_epilogue=ROUNDINGS[bf16].in_epilogue)

REFERENCES = {
    functions.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    functions.tanh: np.tanh,
    functions.log1p: np.log1p,
    functions.sqrt: np.sqrt,
    functions.softplus: lambda x: np.logaddexp(x, 0),
    functions.normal_cdf: np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    ROUND: lambda x: x.astype(bf16._numpy),
}


def in_an_epilogue(device, function, *arrays):
    """The product is stored beside the result, which is a function of the extras alone."""
    primitive = epilogue(
        lambda product, *extras: (function(*extras), product),
        bf16,
        (f32,) * len(arrays),
        (f32, f32),
    )
    factors = (np.zeros(shape, bf16._numpy) for shape in ((16, 16), (16, 40)))
    inputs = [place(array, device) for array in (*factors, *arrays)]
    return run(primitive, inputs, [(VALUES.shape, f32)] * 2)[0]


@pytest.mark.parametrize("function", REFERENCES, ids=lambda function: function.name)
@np.errstate(all="ignore")
def test_values(kernel_device, function):
    assert function.in_epilogue
    got, expected = in_an_epilogue(kernel_device, function, VALUES), REFERENCES[function]
    # An exponent's rounding grows with it. The normal tail is as coarse as 1 + erf(x) is.
    rtol = 1e-6 + 1e-7 * np.clip(np.nan_to_num(np.abs(VALUES)), 0, 90)
    atol = 1e-7 if function is functions.normal_cdf else 1e-44
    wanted = expected(VALUES.astype(np.float64)).astype(np.float32)
    assert np.isclose(got, wanted, rtol, atol, equal_nan=True).all()


@np.errstate(all="ignore")
def test_division_is_rounded_as_usual(kernel_device):
    edges = np.float32(EDGES)
    pairs = np.stack([np.repeat(edges, len(edges)), np.tile(edges, len(edges))])
    whole = np.arange(1, 400, dtype=np.float32)
    a, b = np.concatenate([pairs, [3 * whole, whole], VALUES.reshape(2, -1)], 1)[:, :640]
    a, b = a.reshape(VALUES.shape), b.reshape(VALUES.shape)
    got = in_an_epilogue(kernel_device, div, a, b)
    np.testing.assert_array_equal(got, a / b)
    assert (np.signbit(got) == np.signbit(a / b))[got == 0].all()
