"""A size that just fits an i32 no longer does once a kernel rounds it up to whole blocks.

Only a launch's first program runs here, so the tensors need no more memory than it touches.
"""

from dataclasses import replace

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.emulator.runtime import interpret
from gputensor.core.layout import Layout
from gputensor.core.primitives import Axis, Convolution, Geometry, pointwise_of
from gputensor.core.program import Load
from tests.backends.cuda.planners.harness import plan_for, signature
from tests.compile_check import check_compiles

SIZES = pytest.mark.parametrize("size", [2**31 - 2**20, 2**31 - 60, 2**31 - 1, 2**31])


def run_first_program(launch, *arrays):
    interpret(replace(launch, programs=1), [array.ctypes.data for array in arrays], ())


@SIZES
def test_a_transposing_copy(size):
    shape, copy = (size, 2), pointwise_of("copy", (Load(0, gt.f32),), (0,))
    overlapping = signature(shape, gt.f32, Layout(shape, (1, 3), 0))
    (launch,) = plan_for("h100", copy, overlapping, signature(shape, gt.f32)).launches
    x, out = np.arange(1027, dtype=np.float32), np.zeros((1024, 2), np.float32)
    run_first_program(launch, x, out)
    np.testing.assert_equal(out, np.stack([x[:-3], x[3:]], 1))
    check_compiles([launch], "h100")


@SIZES
def test_a_depthwise_convolution(size):
    convolution = Convolution(Geometry((Axis(1, 1, 0),) * 2, size, False))
    image, weight = signature((1, size, 1, 1), gt.f32), signature((size, 1, 1, 1), gt.f32)
    (launch,) = plan_for("h100", convolution, image, weight, image).launches
    x, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    run_first_program(launch, x, x, out)
    np.testing.assert_equal(out, x * x)
