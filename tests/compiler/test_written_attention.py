"""Attention that a user writes out, which the compiler gives to the fused kernels."""

import math

import pytest

import gputensor as gt
from benchmarks import reference_step
from gputensor.models import gpt2
from gputensor.nn import functional as F
from tests.compiler.rewrites import assert_close, ops_of

SHAPE = (2, 2, 16, 8)


def scores(q, k):
    return q @ k.transpose(-2, -1)


def causal(length):
    return gt.ones((length, length)).tril() != 0


def by_mask(fill):
    return lambda q, k, v, seen, _: (scores(q, k) * 0.3).masked_fill(~seen, fill).softmax(-1) @ v


def as_stacks(q, k, v, seen, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    masked = scores(q, k).reshape(2, 2, 16, 16).masked_fill(~seen, -math.inf)
    return masked.reshape(4, 16, 16).softmax(-1) @ v


def in_f32(q, k, v, seen, bias):
    weights = (scores(q, k) / math.sqrt(8) + bias).cast(gt.f32).softmax(-1)
    return weights.cast(v.dtype) @ v


RECOGNIZED = {
    "plain": lambda q, k, v, *_: scores(q, k).softmax(-1) @ v,
    "einsum": lambda q, k, v, *_: gt.einsum(
        "bhqk,bhkd->bhqd", gt.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v
    ),
    "causal": lambda q, k, v, *_: causal(16).pick(scores(q, k) / 3, -math.inf).softmax(-1) @ v,
    "not quite causal": lambda q, k, v, *_: (
        scores(q, k).masked_fill(~causal(16).T, -math.inf).softmax(-1) @ v
    ),
    "a mask of -inf": by_mask(-math.inf),
    "a finite mask": by_mask(-1e9),
    "two masks": lambda q, k, v, seen, _: (
        causal(16).pick(scores(q, k), -math.inf).masked_fill(~seen, -math.inf).softmax(-1) @ v
    ),
    "dropout": lambda q, k, v, seen, _: (
        F.dropout(scores(q, k).masked_fill(~seen, -1e9).softmax(-1), 0.25) @ v
    ),
    "stacks": as_stacks,
    "softmax in f32": in_f32,
}


def reused(q, k, v, *_):
    weights = scores(q, k).softmax(-1)
    return weights @ v + weights.sqr().sum(-1, True)


def overwritten(q, k, v, *_):
    key = k.detach().copy()
    weights = scores(q.detach(), key).softmax(-1)
    key *= 2
    return weights @ v.detach() + q + k + v


LEFT_ALONE = {
    "a mild fill": by_mask(-2.0),
    "softmax over the queries": lambda q, k, v, *_: scores(q, k).softmax(-2) @ v,
    "transposed weights": lambda q, k, v, *_: scores(q, k).softmax(-1).transpose(2, 3) @ v,
    "a negative scale": lambda q, k, v, *_: (scores(q, k) * -1).softmax(-1) @ v,
    "scaled weights": lambda q, k, v, *_: (scores(q, k).softmax(-1) * 2) @ v,
    "a scaled bias": lambda q, k, v, _, bias: ((scores(q, k) + bias) * 2).softmax(-1) @ v,
    "a learned bias": lambda q, k, v, *_: (scores(q, k) + q[..., :1]).softmax(-1) @ v,
    "weights that are used again": reused,
    "a key that is overwritten": overwritten,
    "a bias under a fill": lambda q, k, v, seen, bias: (
        (scores(q, k) + bias).masked_fill(~seen, -math.inf).softmax(-1) @ v
    ),
}


def inputs(dtype=gt.f32, blind=False):
    gt.manual_seed(0)
    seen = (gt.rand((2, 1, 16, 16)) < 0.6) | (gt.eye(16) != 0)
    if blind:
        seen[1, 0, 3] = False
    return [*(gt.randn(SHAPE).cast(dtype) for _ in range(3)), seen, gt.randn((16, 16)).cast(dtype)]


def with_gradients(attention):
    def step(*arguments):
        leaves = [x.detach().requires_grad_() for x in arguments[:3]]
        out = attention(*leaves, *arguments[3:])
        grads = out.sin().sum_all().backward()
        return out.detach(), *(grads[leaf] for leaf in leaves)

    return step


def compared(function, arguments):
    compiled, results = gt.compile(function), []
    for each in (compiled, function):
        gt.manual_seed(1)
        results.append(each(*arguments))
    assert_close(*results, arguments[0].dtype)
    return ops_of(compiled, *arguments)


@pytest.mark.parametrize("attention", RECOGNIZED.values(), ids=RECOGNIZED)
def test_values_and_gradients_are_those_of_eager_code(device, attention):
    ops = compared(with_gradients(attention), inputs())
    assert {"Attention", "AttentionBackward"} <= set(ops)
    assert not any(op.startswith(("Softmax", "Matmul")) for op in ops)


@pytest.mark.parametrize("attention", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_is_not_attention_is_left_alone(attention):
    assert "Attention" not in compared(with_gradients(attention), inputs())


def test_halves(device):
    assert "AttentionBackward" in compared(with_gradients(in_f32), inputs(gt.bf16))


@pytest.mark.parametrize("name", ["a finite mask", "dropout"])
def test_a_query_that_sees_only_finite_fills_weighs_all_keys_alike(device, name):
    assert "Attention" in compared(with_gradients(RECOGNIZED[name]), inputs(blind=True))


@pytest.mark.parametrize("name", ["a mask of -inf", "two masks"])
def test_a_query_that_sees_nothing_still_gives_nan(device, name):
    arguments = inputs(blind=True)
    assert "Attention" in compared(lambda *x: [RECOGNIZED[name](*x)], arguments)
    assert gt.compile(RECOGNIZED[name])(*arguments)[1, 0, 3].isnan().all_all()


def test_a_mask_from_outside_is_never_taken_for_a_constant():
    q, k, v, *_ = inputs()
    seen = causal(16)
    compiled = gt.compile(lambda: by_mask(-math.inf)(q, k, v, seen, None))
    for _ in range(3):
        assert_close([compiled()], [by_mask(-math.inf)(q, k, v, seen, None)], gt.f32)
        seen[2, 9] = ~seen[2, 9]


def test_returned_weights_keep_it_written_out():
    def both(q, k, v, *_):
        weights = scores(q, k).softmax(-1)
        return weights @ v, weights

    assert "Attention" not in compared(both, inputs())


@pytest.mark.parametrize("written", [False, True])
def test_a_gradient_of_the_scores_that_is_stored_outside(written):
    q, k, v, *_ = inputs()
    bias, box = gt.randn((2, 2, 16, 16), requires_grad=True), {"grad": gt.zeros((2, 2, 16, 16))}

    def step(q):
        leaf = q.detach().requires_grad_()
        grads = ((scores(leaf, k) * 0.3 + bias).softmax(-1) @ v).sqr().sum_all().backward()
        box["grad"] = box["grad"].copy_(grads[bias]) if written else grads[bias]
        return grads[leaf]

    gt.compile(step)(q)
    stored = box["grad"].copy()
    step(q)
    assert_close([stored], [box["grad"]], gt.f32)


def test_what_eager_code_does_not_save_may_be_overwritten_before_backward():
    def attention(q, k, v, bias):
        return (scores(q, k) + bias).softmax(-1) @ v

    def gradient(function):
        q, k, v, _, bias = inputs()
        out = function(q.requires_grad_(), k, v, bias)
        out += 1
        bias *= 0
        return [out.sqr().sum_all().backward()[q]]

    compiled, (q, k, v, _, bias) = gt.compile(attention), inputs()
    assert_close(gradient(compiled), gradient(attention), gt.f32)
    assert "AttentionBackward" in ops_of(compiled, q.requires_grad_(), k, v, bias)


@pytest.mark.parametrize("wrap", [gt.compile, lambda f: lambda *x: gt.checkpoint(f, *x)])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_as_a_node_of_a_graph_or_a_checkpoint(wrap, frozen):
    def gradients(attention, *arguments):
        leaves = [x.detach().requires_grad_(n != frozen) for n, x in enumerate(arguments[:3])]
        grads = attention(*leaves, *arguments[3:]).sin().sum_all().backward()
        return [grads[leaf] for leaf in leaves if leaf.requires_grad]

    attention, arguments = RECOGNIZED["causal"], inputs()
    wrapped = wrap(attention)
    if wrap is gt.compile:
        assert_close(gradients(wrapped, *arguments), gradients(attention, *arguments), gt.f32)
        ops = ops_of(wrapped, *(x.detach().requires_grad_() for x in arguments[:3]), *arguments[3:])
    else:
        ops = compared(lambda *x: gradients(wrapped, *x), arguments)
    assert "AttentionBackward" in ops and "Softmax" not in ops


def test_the_reference_step_written_out_moves_hardly_more(monkeypatch):
    def planned():
        with gt.dry_run("h100"):
            step, batch = reference_step.build(layers=2)
            return gt.compile(step).explain(*batch)

    def attend(q, k, v, cache, layer, dropout_p, scale):
        masked = (scores(q, k) * scale).masked_fill(~causal(1024), -math.inf)
        return (masked.softmax(-1) @ v).transpose(1, 2).flatten(2)

    fused = planned()
    monkeypatch.setattr(gpt2, "attend", attend)
    written = planned()
    # Its own copies that merge the heads, and their gradients, remain.
    assert written.bytes_moved < 1.03 * fused.bytes_moved
    assert written.flops == fused.flops  # so the mask was seen to be causal


def test_scores_too_large_to_store_are_fused_even_in_f32():
    with gt.dry_run("h100"):
        heads = [gt.zeros((1, 12, 32768, 64)) for _ in range(3)]
        assert gt.compile(with_gradients(RECOGNIZED["plain"])).explain(*heads).peak_bytes < 2e9
