"""Faults of rounding, special values and size that other frameworks have shipped."""

import gc
import math
import weakref
from math import inf, nan

import numpy as np
import pytest
import triton.language as tl

import gputensor as gt
from gputensor.backends.cuda.launch import Const
from gputensor.core.tensor import empty
from tests.compile_check import collecting_launches
from tests.ops.table.op import FLOATS, INTS

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]

halves = pytest.mark.parametrize("dtype", [gt.bf16, gt.f16], ids=str)
floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
ints = pytest.mark.parametrize("dtype", INTS, ids=str)


@pytest.fixture
def big(device, request):
    """Whether the device can afford sizes that take the emulator many seconds."""
    return device.type != "emulated" or request.config.getoption("--full")


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(np.array(tensor.tolist()), np.array(expected))
    assert tensor.shape == np.shape(expected)


def assert_near(tensor, expected, rtol=1e-6):
    np.testing.assert_allclose(tensor.tolist(), expected, rtol=rtol)


def gradient(function, values, dtype=gt.f32, seed=None):
    x = gt.tensor(values, dtype=dtype, requires_grad=True)
    return function(x).backward(None if seed is None else gt.tensor(seed, dtype=dtype))[x]


class TestHalvesAreRoundedOnce:
    def test_long_sums(self):
        assert gt.ones(1000, dtype=gt.bf16).sum().item() == 1000
        assert gt.ones(70000, dtype=gt.f16).mean().item() == 1
        assert gt.full(65536, 0.5, dtype=gt.f16).sum().item() == 32768
        assert gt.ones(1000, dtype=gt.bf16).cumsum(0)[-1].item() == 1000

    @halves
    def test_sums_inside_other_ops(self, dtype):
        ones, first = gt.ones(4096, dtype=dtype), gt.zeros(4096, dtype=gt.i32)
        assert (ones @ ones).item() == 4096
        assert gt.zeros(1, dtype=dtype).index_add(first, ones, 0).item() == 4096
        assert ones.softmax(0)[7].item() == 1 / 4096

    def test_partial_results_may_exceed_f16(self):
        x = gt.tensor([300, 400], dtype=gt.f16)
        assert_near(x.rms_norm(x.ones_like(), 1e-6), [0.8486, 1.1318], rtol=1e-4)
        assert x.norm().item() == 500
        assert gt.tensor([-300, 300], dtype=gt.f16).std().item() == 300
        assert x.logsumexp().item() == 400
        assert_equal(x.affine(256, -76800), [0, 25600])
        assert gt.tensor([256, 256, 2**-10], dtype=gt.f16).prod().item() == 64
        small = gt.tensor([2**-10], dtype=gt.f16)
        assert gt.einsum("i,i,j->", x, x, small).item() == np.float16(250000 / 1024)
        assert gt.einsum("i,j->", gt.full(4, 2**15, dtype=gt.f16), small).item() == 128

    @halves
    def test_gradient_sums(self, dtype):
        ones = gt.ones((4096, 1), dtype=dtype)
        for spread in (
            lambda x: x + ones,
            lambda x: x * ones,
            lambda x: x.expand(4096, 1),
            lambda x: x[gt.zeros(4096, dtype=gt.i64)],
            lambda x: ones.view(8, 512, 1) @ x.view(1, 1, 1),
        ):
            assert gradient(spread, [1], dtype).item() == 4096

    def test_gradients_from_many_uses(self):
        def uses(x):
            return gt.cat([x * 1 for _ in range(12)] + [x * 512])

        # Each 1 alone would be lost beside 512, where bf16 counts in fours.
        assert gradient(uses, [1], gt.bf16).item() == 524

    @pytest.mark.parametrize("transposed", [False, True])
    def test_the_gradient_of_a_matrix_shared_by_a_batch(self, transposed):
        # The first batch's share is 257, which bf16 would round to 256.
        batch = gt.tensor([[[256, 1]] * 2, [[-256, 0]] * 2], dtype=gt.bf16)
        grad = gradient(lambda x: (x.T if transposed else x) @ batch, np.ones((2, 2)), gt.bf16)
        assert_equal(grad, np.ones((2, 2)))

    def test_a_scalar_keeps_f32_precision(self):
        assert (gt.tensor([1], dtype=gt.bf16) - 1.001).item() == pytest.approx(-0.001, rel=2**-8)
        assert (gt.tensor([2**-10], dtype=gt.f16) * 2**20).item() == 1024
        assert (gt.tensor([2048], dtype=gt.f16) < 2049).item() is True


class TestPrecision:
    def test_f32_matmul_is_not_tf32(self):
        product = (gt.eye(16) * (1 + 2**-12)) @ gt.eye(16)
        assert_equal(product, np.eye(16) * 1.000244140625)

    def test_f64_scalars_and_constants_are_f64(self):
        one = gt.ones(1, dtype=gt.f64)
        assert (one * 0.1).item() == one.clamp(max=0.1).item() == 0.1
        assert (one * 0.1 == 0.1).item() is True
        assert (-one).leaky_relu().item() == -0.01
        assert (one < 0).pick(one, 0.1).item() == one.pad(1, 0.1)[0].item() == 0.1
        assert gt.arange(0, 1, 0.1, dtype=gt.f64)[3].item() == 3 * 0.1
        assert_near(one.rms_norm(one, 0.1), [1.1**-0.5], rtol=1e-15)
        assert_near(gradient(gt.erf, [0], gt.f64), [2 / math.sqrt(math.pi)], rtol=1e-15)
        assert_near(gradient(lambda x: x.mean(), [1, 2, 3], gt.f64), [1 / 3] * 3, rtol=1e-15)

    def test_f32_sum_of_a_million_rows(self, big):
        rows = 1_000_000 if big else 100_000
        x = gt.full((rows, 2), 0.1)
        assert_near(x.sum(0), [rows / 10] * 2, rtol=1e-5)
        assert_near(x.T.mean(1), [0.1] * 2, rtol=1e-5)
        assert_near(x.sum(), rows / 5, rtol=1e-5)
        assert_near(x.cumsum(0)[-1], [rows / 10] * 2, rtol=1e-5)

    def test_f32_rows_a_million_wide(self, big):
        width = 1_000_000 if big else 100_000
        x = gt.full(width, 0.1)
        assert_near(x.softmax(0)[0], 1 / width, rtol=1e-5)
        assert_near(x.rms_norm(x, 0)[0], 0.1, rtol=1e-5)

    def test_variance_does_not_cancel(self):
        assert_near(gt.tensor([10000.0, 10001, 10002]).var(), 2 / 3)

    def test_f32_division_and_square_root_are_correctly_rounded(self):
        x = gt.arange(1.0, 1000)
        assert (x / x == 1).all_all()
        assert_equal((x * x).sqrt(), x.tolist())


class TestSpecialValues:
    @floats
    def test_nan_propagates(self, dtype):
        x, one = gt.tensor([nan, inf], dtype=dtype), gt.ones(2, dtype=dtype)
        for ordered in (x, x.flip(0)):
            assert_equal(gt.stack([ordered.max(), ordered.min()]), [nan, nan])
        for result in (x.maximum(one), one.maximum(x), x.relu(), x.clamp(min=0), x**one):
            assert_equal(result, [nan, inf])
        for result in (x.minimum(one), one.minimum(x), x.clamp(0, 1), x.clamp(max=1)):
            assert_equal(result, [nan, 1])
        assert_equal(one.clamp(max=nan), [nan, nan])

    @floats
    def test_argmax_points_at_the_first_nan_or_tie(self, dtype):
        assert gt.tensor([nan, inf], dtype=dtype).argmax().item() == 0
        x = gt.tensor([[inf, nan, nan], [-inf, 1, nan], [2, 2, 2], [-inf] * 3], dtype=dtype)
        assert x.argmax(1).tolist() == x.argmin(1).tolist() == [1, 2, 0, 0]

    @floats
    def test_no_finite_number_stands_in_for_infinity(self, dtype):
        low = gt.full(3, -inf, dtype=dtype)
        assert (low.max().item(), (-low).min().item()) == (-inf, inf)
        assert gt.tensor([-inf, -inf], dtype=dtype).logsumexp().item() == -inf
        assert gt.tensor([inf, 2], dtype=dtype).logsumexp().item() == inf
        assert_equal(gt.tensor([-inf, 0], dtype=dtype).log_softmax(0), [-inf, 0])

    @pytest.mark.parametrize("dtype", [gt.f32, gt.bf16, gt.f16], ids=str)
    def test_a_scalar_beyond_f32_is_infinite(self, dtype):
        one = gt.ones(1, dtype=dtype)
        assert ((one * 1e300).item(), gt.full(1, -1e300, dtype=dtype).item()) == (inf, -inf)

    def test_softmax_of_masked_rows(self):
        assert_equal(gt.tensor([-inf] * 4096 + [0]).softmax(0), [0] * 4096 + [1])
        assert gt.tensor([-inf] * 70000 + [0]).softmax(0)[-1].item() == 1
        for width in (1, 5, 4096, 70000):
            assert gt.full(width, -inf).softmax(0).isnan().all_all()

    def test_a_repeated_exponent_of_a_half_is_still_a_power(self):
        for exponent in (gt.tensor(0.5), gt.full(2, 0.5)):
            powers = (gt.tensor([-inf, -0.0]) ** exponent).numpy()
            assert powers.tolist() == [inf, 0]
            assert not np.signbit(powers).any()

    @floats
    def test_round_takes_halves_to_even_and_zero_has_no_sign(self, dtype):
        x = gt.tensor([-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5], dtype=dtype)
        assert_equal(x.round(), [-2, -2, 0, 0, 0, 2, 2])
        assert_equal(x.sign(), [-1, -1, -1, 0, 1, 1, 1])

    def test_float_floor_division_is_pythons(self):
        assert (gt.tensor([1], dtype=gt.f64) // 0.1).item() == 1 // 0.1 == 9
        signs = np.signbit((gt.tensor([-1.0, 1.0, -0.0]) // gt.tensor([-3.0, 3.0, 3.0])).numpy())
        assert signs.tolist() == [False, False, True]


class TestInts:
    @ints
    def test_floats_truncate_and_saturate(self, dtype):
        least, most = dtype._int_range[0], dtype._int_range[-1]
        x = gt.tensor([nan, inf, -inf, 1e30, -1e30, 2.9, -0.9, -2.9, most + 1.0])
        assert x.cast(dtype).tolist() == [0, most, least, most, least, 2, 0, max(least, -2), most]

    @ints
    def test_arithmetic_wraps(self, dtype):
        least, most = dtype._int_range[0], dtype._int_range[-1]
        x = gt.tensor([most, least], dtype=dtype)
        assert (x + 1).tolist() == [least, least + 1]
        assert (x - 1).tolist() == [most - 1, most]
        assert (x * x).tolist() == [1, 0]
        if least:
            assert (x // -1).tolist() == x.div_scalar(-1).tolist() == [-most, least]
            assert (x % -1).tolist() == [0, 0]

    def test_a_python_int_never_passes_through_a_float(self):
        odd, zero = 2**53 + 1, gt.tensor([0])
        for result in (
            zero + odd,
            zero.clamp(min=odd),
            zero.affine(1, odd),
            zero.masked_fill(zero == 0, odd),
            zero.pad((1, 0), odd)[:1],
            gt.full(1, odd),
            gt.arange(odd, odd + 1),
            gt.tensor([[odd]]) @ gt.tensor([1]),
            gt.tensor([odd - 1, odd]).sort(descending=True).values[:1],
        ):
            assert result.tolist() == [9007199254740993]
        assert (gt.tensor([odd - 1]) < odd).item() is True
        assert (gt.tensor([3]) ** 39).item() == 3**39

    def test_an_int_out_of_range_compares_exactly_and_raises_in_arithmetic(self):
        one = gt.tensor([1], dtype=gt.i8)
        assert [(one < 256).item(), (one == 257).item(), (one > -(2**70)).item()] == [1, 0, 1]
        assert (gt.tensor([255], dtype=gt.u8) != -1).item() is True
        with pytest.raises(gt.Error, match="256"):
            one + 256

    def test_division(self):
        x = gt.tensor([-7])
        assert [(x // 2).item(), (x % 2).item(), x.div_scalar(2).item()] == [-4, 1, -3]

    @pytest.mark.parametrize("name", ["div", "__floordiv__", "__mod__"])
    def test_division_by_zero_raises_and_the_next_op_works(self, name):
        x = gt.tensor([6, 7])
        with pytest.raises(gt.DivisionError):
            getattr(x, name)(gt.tensor([2, 0])).tolist()
        assert (x // 2).tolist() == [3, 3]


class TestGradients:
    @floats
    def test_tied_extremes_share(self, dtype):
        assert_equal(gradient(lambda x: x.max(), [2, 2, 1], dtype), [0.5, 0.5, 0])
        assert_equal(gradient(lambda x: x.min(0), [[1, 1, 1, 1]] * 4, dtype), [[0.25] * 4] * 4)
        assert_equal(gradient(lambda x: x[0].maximum(x[1]), [3, 3], dtype), [0.5, 0.5])
        assert_equal(gradient(lambda x: x.minimum_scalar(3), [2, 3, 4], dtype), [1, 0.5, 0])

    def test_an_extreme_that_is_nan_came_from_the_nans(self):
        for extreme in (lambda x: x.max(), lambda x: x.min()):
            assert_equal(gradient(extreme, [nan, inf, nan, -inf]), [0.5, 0, 0.5, 0])

    def test_on_a_bound_the_gradient_goes_to_the_bound(self):
        x = gt.tensor([1.0, 1, 1])
        assert_equal(gradient(lambda low: x.clamp(min=low), [0, 1, 2]), [0, 1, 1])
        assert_equal(gradient(lambda high: x.clamp(max=high), [0, 1, 2]), [1, 1, 0])

    def test_sorting_sends_tied_gradients_by_position(self):
        assert_equal(gradient(lambda x: x.sort().values, [2, 2, 1], seed=[1, 2, 4]), [2, 4, 1])

    def test_prod_with_zeros(self):
        assert_equal(gradient(lambda x: x.prod(), [2, 0, 4]), [0, 8, 0])
        assert_equal(gradient(lambda x: x.prod(), [2, 0, 0]), [0, 0, 0])

    def test_kinks_and_steps_give_zero(self):
        assert_equal(gradient(gt.relu, [-1, 0, 1]), [0, 0, 1])
        assert_equal(gradient(gt.abs, [-1, 0, 1]), [-1, 0, 1])
        assert_equal(gradient(lambda x: x.clamp(0, 2), [-1, 0, 1, 2, 3]), [0, 0, 1, 0, 0])
        for step in (gt.floor, gt.ceil, gt.sign, lambda x: x.round()):
            assert_equal(gradient(step, [0, 0.5, 1], seed=[1, inf, nan]), [0, 0, 0])
        for size in (lambda x: x.norm(), lambda x: x.norm(3), lambda x: x.std()):
            assert_equal(gradient(size, [0, 0]), [0, 0])

    @floats
    def test_powers_at_zero(self, dtype):
        for exponent, slope in ((0, 0), (1, 1), (2, 0), (3, 0), (4, 0)):
            for given in (exponent, gt.tensor([exponent], dtype=dtype)):
                assert_equal(gradient(lambda x, e=given: x**e, [0], dtype), [slope])
        assert_equal(gradient(lambda e: 0**e, [2, 0], dtype), [0, 0])

    def test_a_number_on_the_left(self):
        assert_equal(gradient(lambda x: 1 - x, [2]), [-1])
        assert_equal(gradient(lambda x: 1 / x, [2]), [-0.25])

    @floats
    def test_activations_saturate_without_nan(self, dtype):
        for name in ("silu", "gelu", "gelu_erf", "softplus"):
            activation = getattr(gt.FloatTensor, name)
            assert_equal(gradient(activation, [-60000, -1000, 1000, 60000], dtype), [0, 0, 1, 1])
        for squash in (gt.sigmoid, gt.tanh, gt.erf):
            assert_equal(gradient(squash, [-inf, -1000, 1000, inf], dtype), [0, 0, 0, 0])

    def test_masked_logits_get_no_gradient(self):
        assert_equal(gradient(lambda x: x.logsumexp(), [-inf, 0]), [0, 1])
        assert_equal(gradient(lambda x: x.softmax(0)[1], [-inf, 0, 0]), [0, 0.25, -0.25])
        assert_near(gradient(lambda x: x.log_softmax(0)[1], [-inf, 0, 0]), [0, 0.5, -0.5])

    def test_pick_routes_and_does_not_multiply(self):
        mask = gt.tensor([True, False])
        assert_equal(gradient(lambda x: mask.pick(x, 0), [1, 2], seed=[3, inf]), [3, 0])
        assert_equal(gradient(lambda x: x.relu(), [1, -1], seed=[3, nan]), [3, 0])

    def test_a_discarded_branchs_own_nan_flows_unless_its_input_is_masked(self):
        assert_equal(gradient(lambda x: (x > 0).pick(x.sqrt(), 0), [4, -1]), [0.25, nan])
        masked = gradient(lambda x: (x > 0).pick((x > 0).pick(x, 1).sqrt(), 0), [4, -1])
        assert_equal(masked, [0.25, 0])

    def test_repeated_indices_add_up(self):
        assert_equal(gradient(lambda x: x[[0, 0, 1]], [5, 6], seed=[1, 2, 4]), [3, 4])

    def test_a_changed_result_is_noticed(self):
        y = gt.ones(2, requires_grad=True).exp()
        y.add_scalar_(1)
        with pytest.raises(gt.AutogradError, match="exp"):
            y.backward()

    def test_a_fused_backward_leaves_the_incoming_gradient_alone(self):
        found = gradient(lambda x: (x + x.rms_norm(gt.ones(2), 0))[0], [3, 4])
        assert_near(found, [1.1810193, -0.1357645])

    def test_a_deep_graph_needs_neither_recursion_nor_the_garbage_collector(self, big):
        leaf = gt.zeros(1, requires_grad=True)
        depth = 100_000 if big else 1500
        gc.disable()
        try:
            x = leaf + 1
            first = weakref.ref(x.op)
            for _ in range(depth - 1):
                x = x + 1
            assert (x.item(), x.backward()[leaf].item()) == (depth, 1)
            del x
            assert first() is None
        finally:
            gc.enable()


class TestLayouts:
    def test_a_write_that_overlaps_its_input(self):
        a = gt.tensor([[0, 1], [2, 3]])
        a += a.T
        assert a.tolist() == [[0, 3], [3, 6]]
        x = gt.arange(3000)
        x[1:] += x[:-1]
        assert x.tolist() == [0, *range(1, 5999, 2)]

    def test_a_write_to_a_broadcast_view_raises(self):
        x = gt.zeros(2)
        with pytest.raises(gt.ShapeError, match="add_"):
            x.broadcast_as((3, 2)).add_(gt.ones((3, 2)))
        assert x.tolist() == [0, 0]

    def test_empty_tensors(self):
        w = gt.ones(1, requires_grad=True)
        total = (w * gt.zeros(0)).sum()
        assert (total.item(), total.backward()[w].tolist()) == (0, [0])
        with pytest.raises(gt.ShapeError, match="max"):
            gt.zeros((2, 0)).max(1)

    def test_rank_0_stays_rank_0(self, device):
        x = gt.tensor(2.5, device="cpu").to_device(device)
        for kept in (x, x.contiguous(), x.cpu(), gt.tensor(np.array(2.5)), x.numpy()):
            assert (kept.shape, kept.item()) == ((), 2.5)

    def test_bytes_of_one_row(self):
        x = gt.arange(6, dtype=gt.u8).view(3, 2)
        assert (x[1].to_bytes(), x.T[1].to_bytes()) == (b"\2\3", b"\1\3\5")

    @pytest.mark.parametrize("name", ["index_select", "gather"])
    @pytest.mark.parametrize("index", [3, -4])
    def test_a_bad_index_is_named_and_the_next_op_works(self, name, index):
        x = gt.tensor([1.0, 2.0, 3.0])
        with pytest.raises(gt.IndexRangeError, match=f"{name}.* {index} "):
            getattr(x, name)(gt.tensor([0, index]), 0).tolist()
        assert getattr(x, name)(gt.tensor([2, -3]), 0).tolist() == [3, 1]

    def test_bf16_draws_stay_below_one(self):
        assert gt.rand(0, 1, (100_000,), dtype=gt.bf16).max().item() < 1

    def test_matmul_over_a_batch_of_65536(self, big):
        # The CPU stands in for the emulator. A launch has only grid axis 0, which has room.
        with gt.Device(gt.default_device() if big else "cpu"), collecting_launches("h100") as made:
            x = gt.arange(65536.0).view(-1, 1, 1).expand(-1, 2, 2)
            assert_equal((x @ gt.ones((65536, 2, 2)))[:, 1, 1], np.arange(65536) * 2)
        assert max(launch.programs for launch in made) >= 65536

    def test_offsets_do_not_wrap_at_2_to_the_31(self, big):
        with gt.Device(gt.default_device() if big else "cpu"), collecting_launches("h100") as made:
            x = empty((32769, 65536), gt.u8, gt.default_device())  # unwritten, so nearly free
            far = x[::16384, :4]
            far.copy_(gt.tensor(np.arange(12, dtype=np.uint8).reshape(3, 4)))
            assert (far + 1)[2].tolist() == [9, 10, 11, 12]
            assert far.sum(1).tolist() == [6, 22, 38]
            assert x[:, :4].index_select(gt.tensor([32768]), 0).tolist() == [[8, 9, 10, 11]]
            assert x[32768, :4].tolist() == [8, 9, 10, 11]
        assert len(made) >= 4
        assert all(Const(tl.int64) in launch.arguments for launch in made)
