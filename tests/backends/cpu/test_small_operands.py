"""The CPU's short cuts for tiny operands, at the edges of where they apply."""

import itertools

import numpy as np
import pytest

import gputensor as gt


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "row", [[59.9, 0], [-59.9, 0], [-42, -42], [42, -42], [100, 99], [-200, -201], [0, -np.inf]]
)
def test_softmax_is_accurate_with_and_without_a_shift(row, dtype):
    values = np.array(row, dtype)
    powers = np.exp(values.astype(np.float64) - values.max())
    got = gt.tensor(values, device="cpu").softmax(0).numpy()
    np.testing.assert_allclose(got, powers / powers.sum(), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("m", "k", "n"), list(itertools.product((1, 3), repeat=3)))
def test_zero_times_nan_is_nan_in_a_product(m, k, n):
    for left, right in ((0.0, np.nan), (np.nan, 0.0)):
        a, b = gt.full((m, k), left, device="cpu"), gt.full((k, n), right, device="cpu")
        assert np.isnan((a @ b).numpy()).all()
