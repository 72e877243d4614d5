import numpy as np
import pytest

from gputensor.backends.cuda.planners.random import BLOCK, PHILOX_BYTES
from gputensor.core.dtypes import f32, f64, i64
from gputensor.core.primitives import Random
from tests.backends.cuda.planners.exact import (
    PRODUCTION_GPUS,
    assert_same,
    audits,
    fills_the_gpu,
    launches,
    variants,
)
from tests.backends.cuda.planners.harness import place, run, signature

FORMS = pytest.mark.parametrize(
    ("distribution", "dtype"),
    [("bits", i64), ("uniform", f32), ("uniform", f64), ("normal", f32), ("normal", f64)],
    ids=str,
)


def check(device, distribution, out, seed=7, call=3, layouts=("contiguous",) * 2):
    state = place(np.array([seed, call], np.uint64).view(np.int64), device, layouts[0])
    drawn = run(Random(distribution), [state], [place(out, device, layouts[1])])[0].ravel()
    stream = np.random.Philox(counter=np.array([0, call, 0, 0], np.uint64), key=seed)
    words = stream.random_raw(out.size + out.size % 2)
    if distribution == "bits":
        assert_same(drawn, words.view(np.int64)[: out.size])
        return
    single = out.dtype == np.float32
    uniform = (words.view(np.uint32) >> 8) / 2**24 if single else (words >> 11) / 2**53
    if distribution == "uniform":
        assert_same(drawn, uniform[: out.size].astype(out.dtype))
        return
    pairs = np.sqrt(-2 * np.log1p(-uniform[::2])) * np.exp(2j * np.pi * uniform[1::2])
    tolerance = 32 * np.finfo(out.dtype).eps
    np.testing.assert_allclose(drawn, pairs.view(np.float64)[: out.size], 0, tolerance)


@FORMS
def test_the_stream_matches_numpy_at_any_length(kernel_device, distribution, dtype):
    block = BLOCK * PHILOX_BYTES // dtype.size_in_bytes
    for shape in [(), (3, 5), (block - 1,), (block,), (2 * block + 1,)]:
        check(kernel_device, distribution, np.ones(shape, dtype._numpy))


@pytest.mark.parametrize(("seed", "call"), [(0, 0), (2**64 - 1, 2**40), (2**63, 2**63 + 5)])
def test_all_64_bits_of_the_state_count(kernel_device, seed, call):
    check(kernel_device, "bits", np.ones(9, np.int64), seed, call)


def test_a_strided_state_and_an_unaligned_output(kernel_device):
    check(kernel_device, "uniform", np.ones(5000, np.float32), layouts=("stepped", "offset"))


@FORMS
@pytest.mark.parametrize("gpu", PRODUCTION_GPUS)
def test_stores_are_16_bytes_even_at_an_odd_length(gpu, distribution, dtype):
    (found,) = audits(
        gpu, Random(distribution), signature((2,), i64), signature((10**6 + 1,), dtype)
    )
    assert found.widest_store == 16


def test_64_mb_fill_the_gpu():
    (launch,) = launches(Random("uniform"), signature((2,), i64), signature((2**24,), f32))
    assert fills_the_gpu(launch)


def test_a_new_length_compiles_nothing():
    small, large = (
        variants(Random("normal"), signature((2,), i64), signature((count,), f32))
        for count in (1, 2**20)
    )
    assert small == large
