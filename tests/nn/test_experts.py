"""`nn.Experts` against transformers' experts in float64, and what a layer costs in a dry run."""

import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

import gputensor as gt
from gputensor import nn
from gputensor.core.primitives import SortByExpert
from gputensor.ops.nn.experts import experts
from tests.backends.cuda.planners.harness import TOLERANCES, place, run


def routed(leading, count, k, seed=0):
    return np.random.default_rng(seed).random((*leading, count)).argsort(-1)[..., :k]


def inputs_for(layer, ids, weight_dtype=None):
    rng, dtype = np.random.default_rng(1), layer.down_proj.dtype
    x = gt.tensor(rng.standard_normal((*ids.shape[:-1], layer.hidden_size)), dtype=dtype)
    weights = gt.tensor(rng.random(ids.shape), dtype=weight_dtype or dtype)
    return x.requires_grad_(), gt.tensor(ids), weights.requires_grad_()


def results(layer, x, ids, weights):
    """The output, and the gradients of its product with the input."""
    out = layer(x, ids, weights)
    grads = out.backward(x.detach())
    return [out.detach(), *(grads[each] for each in (x, weights, *layer.parameters()))]


def doubled(x):
    return torch.tensor(x.detach().cast(gt.f64).numpy())


def check(layer, ids, weight_dtype=None):
    x, ids, weights = inputs_for(layer, ids, weight_dtype)
    config = MixtralConfig(
        num_local_experts=layer.num_experts,
        hidden_size=layer.hidden_size,
        intermediate_size=layer.intermediate_size,
        experts_implementation="eager",
    )
    twin = MixtralExperts(config).double()
    twin.load_state_dict({name: doubled(value) for name, value in layer.state_dict().items()})
    their_x, their_weights = (doubled(each).requires_grad_() for each in (x, weights))
    rows = [t.reshape(-1, t.shape[-1]) for t in (their_x, doubled(ids).long(), their_weights)]
    out = twin(*rows).reshape(x.shape)
    grads = torch.autograd.grad(out, [their_x, their_weights, *twin.parameters()], their_x.detach())
    ours = results(layer, x, ids, weights)
    for got, wanted in zip(ours, [out.detach(), *grads], strict=True):
        error = 2 * max(TOLERANCES[x.dtype], TOLERANCES[got.dtype]) * wanted.abs().max().item()
        torch.testing.assert_close(doubled(got), wanted, rtol=0, atol=error)
    return ours


@pytest.fixture(autouse=True)
def seeded():
    gt.manual_seed(0)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(gt.bf16, gt.bf16), (gt.bf16, gt.f32), (gt.f16, gt.f16), (gt.f32, gt.f32), (gt.f64, gt.f64)],
    ids=str,
)
def test_values_and_gradients(device, dtype, weight_dtype):
    check(nn.Experts(4, 24, 16, dtype=dtype), routed((2, 11), 4, 2), weight_dtype)


@pytest.mark.parametrize(
    ("sizes", "leading", "k"),
    [((3, 7, 259), (5,), 2), ((4, 8, 8), (), 1), ((12, 8, 8), (2,), 9), ((1, 1, 1), (3,), 1)],
    ids=str,
)
def test_odd_sizes(device, sizes, leading, k):
    check(nn.Experts(*sizes), routed(leading, sizes[0], k))


def test_128_experts_of_which_8_are_chosen(device):
    check(nn.Experts(128, 8, 8, dtype=gt.bf16), routed((3,), 128, 8))


def test_with_all_tokens_on_one_expert_the_others_are_not_read_and_get_zeros(device):
    layer, ids = nn.Experts(3, 8, 8), np.ones((40, 2), np.int32)
    expected = check(layer, ids)
    assert not any(grad.numpy()[[0, 2]].any() for grad in expected[-2:])
    for weight in layer.parameters():
        weight.detach()[::2] = float("nan")
    for got, wanted in zip(results(layer, *inputs_for(layer, ids)), expected):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())


def test_no_tokens(device):
    layer = nn.Experts(3, 8, 4)
    out, *_, gate_up, down = results(layer, *inputs_for(layer, routed((2, 0), 3, 2)))
    assert out.shape == (2, 0, 8)
    assert gate_up.shape == (3, 8, 8) and not (gate_up.numpy().any() or down.numpy().any())


@pytest.mark.parametrize(("count", "dtype"), [(1, "i8"), (4096, "i4"), (8195, "u1")])
def test_the_sort_is_stable(device, count, dtype):
    ids = np.random.default_rng(0).choice([0, 1, 3], count).astype(dtype)
    outputs = ((count,), gt.i64), ((5,), gt.i64)
    order, ends = run(SortByExpert(""), [place(ids, device, "stepped")], outputs)
    np.testing.assert_array_equal(order, np.argsort(ids, stable=True))
    assert ends.tolist() == [(ids <= expert).sum() for expert in range(5)]


def test_second_derivatives():
    layer = nn.Experts(3, 3, 2, dtype=gt.f64)
    x, ids, weights = inputs_for(layer, routed((3,), 3, 2))

    def loss(*floats):
        return experts(floats[0], ids, *floats[1:]).sin().sum()

    floats = [each.detach() for each in (x, weights, *layer.parameters())]
    assert all(gt.gradcheck(gt.grad(loss, number), *floats) for number in range(4))


def test_one_compiled_step_serves_any_routing(device):
    layer = nn.Experts(3, 16, 8, dtype=gt.bf16)
    step = gt.compile(lambda *inputs: results(layer, *inputs))
    for ids in routed((9,), 3, 2), routed((9,), 2, 2), np.full((9, 2), 2), routed((9,), 3, 2, 1):
        inputs = inputs_for(layer, ids)
        for got, wanted in zip(step(*inputs), results(layer, *inputs), strict=True):
            assert got.to_bytes() == wanted.to_bytes()
    assert step.explain(*inputs).why_python is None


def test_a_recomputed_layer_gives_the_same_bits(device):
    layer = nn.Experts(3, 8, 8)
    x, ids, weights = inputs = inputs_for(layer, routed((5,), 3, 2))
    grads = gt.checkpoint(layer, x, ids, weights).backward(x.detach())
    for leaf, wanted in zip((x, weights, *layer.parameters()), results(layer, *inputs)[1:]):
        assert grads[leaf].to_bytes() == wanted.to_bytes()


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1])
def test_a_bad_id_is_named_and_trains_nothing(device, bad):
    layer = nn.Experts(3, 8, 8)
    optimizer, before = gt.optim.SGD(layer.parameters(), 1.0), layer.down_proj.tolist()
    with pytest.raises(gt.IndexRangeError, match=f"Experts: expert id {bad} .* for 3 experts"):
        optimizer.step(layer(*inputs_for(layer, np.array([[0, 1], [bad, 2]]))).sum().backward())
        gt.synchronize()
    assert layer.down_proj.tolist() == before


@pytest.mark.parametrize(
    ("x", "ids", "weights"),
    [
        ((5, 7), (5, 2), (5, 2)),
        ((5, 8), (4, 2), (4, 2)),
        ((5, 8), (5, 2), (5, 1)),
        ((5, 8), (5, 0), (5, 0)),
        ((8,), (), ()),
    ],
)
def test_bad_shapes(x, ids, weights):
    with pytest.raises(gt.ShapeError, match=r"Experts: .* input"):
        nn.Experts(3, 8, 4)(gt.ones(x), gt.zeros(ids, dtype=gt.i64), gt.ones(weights))


def test_ids_and_weights_in_the_wrong_order():
    with pytest.raises(gt.KindError, match="expert_ids"):
        nn.Experts(3, 8, 4)(gt.ones((5, 8)), gt.ones((5, 2)), gt.zeros((5, 2), dtype=gt.i64))


LAYERS = pytest.mark.parametrize(
    ("count", "hidden", "inner", "k"),
    [(8, 4096, 14336, 2), (128, 2048, 768, 8)],
    ids=["Mixtral-8x7B", "Qwen3-30B-A3B"],
)


def dry_inputs(tokens, hidden, k):
    x, weights = (gt.zeros((tokens, n), dtype=gt.bf16, requires_grad=True) for n in (hidden, k))
    return x, gt.zeros((tokens, k), dtype=gt.i64), weights


@LAYERS
@pytest.mark.parametrize("trained", [True, False])
def test_the_cost_of_backward(count, hidden, inner, k, trained):
    with gt.dry_run("h100") as report:
        layer = nn.Experts(count, hidden, inner, dtype=gt.bf16).requires_grad_(trained)
        inputs = dry_inputs(8192, hidden, k)
        report.reset()
        before = report.peak_bytes
        out = layer(*inputs)
        report.reset()
        saved = report.peak_bytes - before - 2 * 8192 * hidden
        _ = out.backward(inputs[0].detach())
    # The gate and what it gates, and their product only if down_proj needs a gradient.
    assert saved == pytest.approx(2 * 8192 * k * inner * (2 + trained), rel=0.01)
    assert report.launches == (8 if trained else 4)
    assert ("ragged_inner_matmul" in report.kernels) == trained
    assert report.flops == (1 + trained) * 2 * 8192 * k * 3 * hidden * inner
    assert 300e12 < report.flops / report.estimated_seconds < 800e12


@LAYERS
def test_decoding_reads_only_the_chosen_experts(count, hidden, inner, k):
    with gt.dry_run("h100") as report, gt.no_grad():
        layer, inputs = nn.Experts(count, hidden, inner, dtype=gt.bf16), dry_inputs(1, hidden, k)
        report.reset()
        layer(*inputs)
    assert (report.launches, report.flops) == (5, 2 * k * 3 * hidden * inner)
    assert report.bytes_moved == pytest.approx(2 * k * 3 * hidden * inner, rel=0.01)


@pytest.mark.parametrize("k", [1, 2])
def test_4_bit_experts_are_plain_ones_with_the_expanded_weights(device, k):
    plain = nn.Experts(3, 24, 10)
    small, before = nn.NF4Experts(plain), plain.down_proj.numpy()
    plain.load_state_dict({name: weight.dequantize() for name, weight in small.named_children()})
    assert 0 < np.abs(plain.down_proj.numpy() - before).max() < 0.16 * np.abs(before).max()
    ids = routed((2, 5), 3, k)
    expected, got = check(plain, ids), results(small, *inputs_for(plain, ids))
    assert [x.tolist() for x in got] == [x.tolist() for x in expected[:3]]
    with pytest.raises(gt.DTypeError):
        small.to(gt.bf16)(*inputs_for(plain, ids))


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_4_bit_experts_are_expanded_for_one_product_only(wrap):
    with gt.dry_run("h100") as report:
        layers = [nn.NF4Experts(nn.Experts(8, 1024, 1024, dtype=gt.bf16)) for _ in range(4)]
        x, ids = gt.zeros((16, 1024), dtype=gt.bf16), gt.zeros((16, 2), dtype=gt.i64)

        @wrap
        def step(x):
            out = x
            for layer in layers:
                out = layer(out, ids, out[:, :2])
            return out.sum().backward()[x]

        held, gate_up = gt.memory_stats().allocated_bytes, 8 * 2048 * 1024 * 2
        report.reset()
        for _ in range(3):
            step(x.requires_grad_())
    assert gate_up <= report.peak_bytes - held < 1.2 * gate_up
