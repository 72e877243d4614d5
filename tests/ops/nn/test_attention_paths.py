"""The shortcuts in attention's kernels, on either side of where each stops being taken."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.plan import Plan
from gputensor.backends.cuda.planners.attention import candidates
from gputensor.nn.functional.transformer import scaled_dot_product_attention as attention
from tests.backends.cuda.planners.harness import argument, emulated_gpu, fetch, place, random_array
from tests.compile_check import collecting_launches
from tests.ops.nn.attention_reference import changed, check_attention, qkv, to_torch

HALVES = pytest.mark.parametrize("dtype", [gt.bf16, gt.f16], ids=str)


def with_levels(device, dtype, levels, keys=70):
    """Inputs whose scaled scores are about `levels`, one for each query."""
    q, k, v = qkv(device, dtype, len(levels), keys, heads=(2, 1))
    q = changed(q, lambda values: np.copyto(values[..., 0], 4 * np.array(levels)))
    # dq's first column is a sum that cancels, and dk's has each level as a factor.
    return q, changed(k, lambda values: np.copyto(values[..., 0], 1)), v


def results(q, k, v, *arguments, **options):
    out = attention(q, k, v, *arguments, enable_gqa=True, generator=gt.Generator(5), **options)
    grads = out.backward(gt.ones_like(out))
    return [fetch(x).astype(np.float64) for x in (out, grads[q], grads[k], grads[v])]


@HALVES
@pytest.mark.parametrize("level", [-3000, -720, -700, -95, -85, -45, -38, 75, 82, 90, 700, 720])
def test_rows_far_from_zero(device, dtype, level):
    check_attention(*with_levels(device, dtype, [level] * 20), offset=45)


@HALVES
@pytest.mark.parametrize("row", [0, 127, 128, 139])
@pytest.mark.parametrize("level", [-2000, 100])
def test_one_far_row_among_ordinary_ones(device, dtype, row, level):
    levels = np.zeros(140)
    levels[row] = level
    check_attention(*with_levels(device, dtype, levels), offset=3, p=0.2 * (row % 2))


@pytest.mark.parametrize(("level", "size"), [(-35, 1e-30), (0, 1e-30), (70, 1e20), (0, 1e36)])
def test_values_whose_sums_would_leave_the_range(device, level, size):
    q, k, v = with_levels(device, gt.bf16, [level] * 20)
    v = changed(v, lambda values: np.multiply(values, size, values))
    weights = (to_torch(q) @ to_torch(k).mT / 4).softmax(-1)
    expected = (weights @ to_torch(v)).detach().numpy()
    out = fetch(attention(q, k, v)).astype(np.float64)
    np.testing.assert_allclose(out / size, expected / size, 0, 1e-2)


@HALVES
def test_a_lone_key_gives_its_value_exactly(device, dtype):
    q, k, v = qkv(device, dtype, 40, 1, heads=(1, 1))
    out = fetch(attention(q * 8, k, v))
    np.testing.assert_array_equal(out, np.broadcast_to(fetch(v), out.shape))


@HALVES
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_poison_reaches_only_the_rows_that_meet_it(device, dtype, poison):
    q, k, v = qkv(device, dtype, 70, 70, heads=(1, 1))
    clean = results(q, k, v, is_causal=True)[0]
    q = changed(q, lambda values: values[0, 0, 5].fill(poison))
    k = changed(k, lambda values: values[0, 0, 60].fill(poison))
    out, q_grad, _, v_grad = results(q, k, v, is_causal=True)
    met = (np.arange(70) == 5) | (np.arange(70) >= 60)
    assert np.isnan(out[0, 0, met]).all()
    assert np.isnan(q_grad[0, 0, met]).all()
    assert np.isnan(v_grad[0, 0, :61]).all()
    np.testing.assert_allclose(out[0, 0, ~met], clean[0, 0, ~met], 0, 2e-2)


@HALVES
@pytest.mark.parametrize("offset", [None, 0])
@pytest.mark.parametrize(
    "hidden",
    [slice(0), slice(None), slice(65), slice(63, 64), slice(64, 65), slice(128, None), [0, 129]],
    ids=str,
)
def test_padding(device, dtype, offset, hidden):
    mask = np.ones((2, 1, 1, 130), bool)
    mask[1, ..., hidden] = False
    inputs = qkv(device, dtype, 20 if offset is None else 130, 130, batch=2, heads=(1, 1))
    check_attention(*inputs, place(mask, device), offset=offset)


@pytest.mark.parametrize("hidden", [[1023], [1024], [3, 1029]], ids=str)
def test_padding_past_one_step_of_the_search(device, hidden):
    mask = np.ones(1030, bool)
    mask[hidden] = False
    q, k, v = qkv(device, gt.bf16, 17, 1030, heads=(1, 1))
    v = changed(v, lambda values: values.__setitem__((0, 0, hidden), 1e6))
    check_attention(q, k, v, place(mask, device, "stepped"))


def test_a_padded_key_of_huge_scores_gets_no_gradient(device):
    q, k, v = qkv(device, gt.bf16, 20, 40)
    k = changed(k, lambda values: values[0, 0, 7].fill(1e4))
    check_attention(q, k, v, place(np.arange(40) != 7, device), p=0.1)


@pytest.mark.parametrize("dtype", [gt.bf16, gt.f32], ids=str)
@pytest.mark.parametrize("shape", [(70, 80), (2, 2, 1, 80), (2, 1, 70, 80)], ids=str)
def test_masks_that_load_in_whole_vectors(device, dtype, shape):
    inputs = qkv(device, dtype, 70, 80, batch=2)
    seen = random_array(shape, gt.bool)
    seen[..., -1, :] &= shape[-2] == 1  # a query that sees no key
    check_attention(*inputs, place(seen, device), offset=12)
    bias = np.where(seen, random_array(shape, gt.f32), -np.inf).astype(dtype._numpy)
    check_attention(*inputs, place(bias, device), p=0.2)


@HALVES
@pytest.mark.parametrize("shape", [(48,), (20, 48)], ids=str)
@pytest.mark.parametrize("least", [-1e4, np.finfo(np.float32).min], ids=str)
def test_a_finite_mask_over_whole_rows(device, dtype, shape, least):
    mask = np.zeros((2, 1, *(1, *shape)[-2:]), np.float32)
    mask[0, ..., 30:], mask[1] = least, least
    check_attention(*qkv(device, dtype, 20, 48, batch=2), place(mask, device))


@pytest.mark.parametrize("offset", [None, -70, -1, 15, 16, 17, 100])
@pytest.mark.parametrize(("width", "stored"), [(16, True), (1, False)])
def test_dropout_flags_are_stored_where_they_are_small(device, width, stored, offset):
    inputs = qkv(device, gt.bf16, 81, 130, width)
    with collecting_launches("h100") as launches:
        check_attention(*inputs, offset=offset, p=0.3)
    [launch] = [x for x in launches if x.kernel.__name__ == "attention_key_gradients"]
    assert isinstance(argument(launch, "flags"), tuple) == stored


def test_results_repeat_bit_for_bit(device):
    inputs = with_levels(device, gt.bf16, [0] * 130 + [200])
    mask = place(np.arange(70) > 2, device)
    first, second = (results(*inputs, mask, 0.1, is_causal=True) for _ in range(2))
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=KNOWN_GPUS)
def test_any_two_backward_blocks_go_together(gpu):
    for dtype in gt.bf16, gt.f32, gt.f64:
        for width in 64, 128, 256, 512:
            for burdens in np.ndindex(2, 2):
                _, found = candidates(gpu, dtype, width, *burdens)
                fewest = min(config.queries for config in found.query_gradient)
                assert all(fewest % config.queries == 0 for config in found.key_gradients)


@pytest.mark.parametrize(
    ("gpu", "width", "masked", "place_in_list"),
    [
        (gpu, width, masked, index)
        for gpu in ("h100", "a100")
        for width in (64, 128)
        for masked in (False, True)
        for index in range(
            max(map(len, candidates(KNOWN_GPUS[gpu], gt.bf16, width, False, masked)[1]))
        )
    ],
)
def test_every_candidate(monkeypatch, gpu, width, masked, place_in_list):
    def choose(_plan, problem, configs):
        wanted = place_in_list if problem.startswith("attention") else 0
        return configs[wanted % len(configs)]

    monkeypatch.setattr(Plan, "choose", choose)
    device = emulated_gpu(gpu, 100 + place_in_list)  # of its own, since a device keeps its plans
    mask = place(np.arange(150) < 140, device) if masked else None
    check_attention(*qkv(device, gt.bf16, 131, 150, width), mask, offset=17, p=0.2 * masked)


def test_a_far_row_leaves_the_bits_of_the_others(device):
    levels = np.zeros(64)
    plain = results(*with_levels(device, gt.bf16, levels), is_causal=True)[0]
    levels[63] = 500
    beside = results(*with_levels(device, gt.bf16, levels), is_causal=True)[0]
    np.testing.assert_array_equal(plain[:, :, :63], beside[:, :, :63])
