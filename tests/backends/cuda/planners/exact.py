"""Checks for the primitives that move, order or add elements, whose results can be exact."""

import numpy as np

from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.core.dtypes import Kind
from tests.backends.cuda.planners.harness import LAYOUTS, plan_for, random_array

WRITABLE = tuple(layout for layout in LAYOUTS if layout != "broadcast")
PRODUCTION_GPUS = ("a100", "h100")


def sample(shape, dtype, seed=0):
    """Floats are small whole numbers, so their sums are exact and many are equal."""
    values = random_array(shape, dtype, seed)
    return np.rint(4 * values).astype(values.dtype) if dtype.kind is Kind.FLOAT else values


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    wide = np.int64 if actual.dtype.kind in "iub" else np.float64
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


def launches(primitive, *signatures):
    return plan_for("h100", primitive, *signatures).launches


def variants(primitive, *signatures):
    return set(map(variant_of, launches(primitive, *signatures)))


def fills_the_gpu(launch):
    return launch.programs >= KNOWN_GPUS["h100"].multiprocessors


def audits(gpu, primitive, *signatures):
    """The audit of each launch, having checked what must hold for all of them."""
    plan = plan_for(gpu, primitive, *signatures)
    found = [audit(launch, plan.gpu) for launch in plan.launches]
    for each in found:
        assert each.spill_bytes == 0, each
        assert each.shared_memory <= KNOWN_GPUS["t4"].shared_memory, each
        assert not each.has_float_atomics, each
    return found
