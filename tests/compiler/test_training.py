"""Whole training steps, compiled and not."""

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F
from tests.compiler.test_guards import counting


def uncompiled(function):
    return function


def network(dtype=gt.f32):
    layers = nn.Linear(6, 16), nn.GELU(), nn.Dropout(0.2), nn.LayerNorm(16), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(dtype)


def batch(dtype=gt.f32):
    return gt.randn((8, 6), dtype=dtype), gt.randint(0, 3, 8)


def flat(model):
    return np.concatenate([p.cast(gt.f64).numpy().ravel() for p in model.parameters()])


@pytest.mark.parametrize(("dtype", "tolerance"), [(gt.f32, 1e-5), (gt.bf16, 2e-2)])
def test_twenty_steps_with_dropout_a_schedule_clipping_and_accumulation(device, dtype, tolerance):
    def train(wrap):
        gt.manual_seed(0)
        model = network(dtype)
        optimizer = gt.optim.AdamW(model.parameters(), lr=0.02)
        schedule = gt.optim.CosineSchedule(optimizer, 20, warmup_steps=3)

        @wrap
        def step(inputs, targets):
            grads, losses = gt.GradStore(gt.f32), []
            for x, y in zip(inputs.chunk(2), targets.chunk(2)):
                losses.append(F.cross_entropy(model(x), y) / 2)
                losses[-1].backward_into(grads)
            norm = grads.clip_grad_norm(0.5)
            optimizer.step(grads)
            schedule.step()
            return {"loss": sum(losses), "norm": norm}

        kept = [step(*batch(dtype)) for _ in range(20)]
        return [[value.item() for value in each.values()] for each in kept], flat(model)

    for got, expected in zip(train(gt.compile), train(uncompiled)):
        np.testing.assert_allclose(got, expected, tolerance, tolerance)


def test_the_learning_rate_advances_on_replay_without_a_new_trace(device):
    p = gt.ones(1, requires_grad=True)
    optimizer = gt.optim.SGD([p], lr=0.1)
    step, traces = counting(lambda: optimizer.step(p.sum().backward()))
    for lr in (0.1, 0.01, 0.001):
        optimizer.lr = lr
        step()
    assert p.item() == pytest.approx(0.889) and len(traces) == 2


def test_a_learning_rate_that_is_read_as_a_number_is_guarded():
    p = gt.ones(1, requires_grad=True)
    optimizer = gt.optim.SGD([p], lr=0.5)
    scaled = gt.compile(lambda: p.detach() * optimizer.lr)
    assert [scaled().item() for _ in range(3)] == [0.5] * 3
    optimizer.lr = 0.25
    assert scaled().item() == 0.25


def test_dropout_draws_eagers_masks(device):
    def masks(wrap):
        gt.manual_seed(3)
        drop = wrap(lambda x: F.dropout(x * 2, 0.5) + 1)
        return [tuple(drop(gt.ones(64)).tolist()) for _ in range(4)]

    assert masks(gt.compile) == masks(uncompiled) and len(set(masks(gt.compile))) == 4


def test_master_weights_follow_a_write_between_replays(device):
    p = gt.ones(2, dtype=gt.bf16, requires_grad=True)
    optimizer = gt.optim.SGD([p], lr=2**-10)
    step = gt.compile(lambda: optimizer.step(p.sum().backward()))
    for _ in range(3):
        step()
    with gt.no_grad():
        p[1] = 4.0
    step()
    assert optimizer.state_dict()["state.0.master"].tolist() == [1 - 4 * 2**-10, 4 - 2**-10]


def test_loss_scaling_skips_an_overflow_on_replay(device):
    p = gt.ones(1, dtype=gt.f16, requires_grad=True)
    optimizer, scaler = gt.optim.SGD([p], lr=0.125), gt.optim.LossScaler(1024.0)
    step = gt.compile(lambda x: scaler.step(optimizer, scaler.backward((p * x).cast_float())))
    for value in (1, 1, 1000, 1):
        step(gt.full(1, value, dtype=gt.f16))
    assert (p.item(), scaler.scale.item()) == (0.625, 512)


def test_a_bad_index_in_a_replayed_step_leaves_the_weights_alone(device):
    table = nn.Embedding(3, 4)
    optimizer = gt.optim.Adam(table.parameters())
    step = gt.compile(lambda ids: optimizer.step(table(ids).sqr().sum().backward()))
    for _ in range(3):
        step(gt.tensor([0, 2]))
    before = flat(table)
    with pytest.raises(gt.IndexRangeError, match="index 3"):
        step(gt.tensor([0, 3]))
        gt.synchronize()
    assert (flat(table) == before).all()
    step(gt.tensor([0, 1]))
    assert (flat(table) != before).any()


def test_a_compiled_model_trains_in_an_eager_loop(device):
    def train(wrap):
        gt.manual_seed(0)
        model = wrap(network())
        optimizer = gt.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            model.train(step != 3)
            (x1, y1), (x2, y2) = batch(), batch()
            optimizer.step(
                (F.cross_entropy(model(x1), y1) + F.cross_entropy(model(x2), y2)).backward()
            )
        return flat(model)

    np.testing.assert_allclose(train(gt.compile), train(uncompiled), 1e-5, 1e-6)


def test_a_compiled_result_is_one_node_that_notices_writes():
    model, x = nn.Linear(2, 2), gt.ones((1, 2), requires_grad=True)
    compiled = gt.compile(model)
    for spoiled in (model.weight, x, model.weight):
        y = compiled(x)
        assert [node.name for node in y.sorted_nodes()] == ["Linear", "leaf", "leaf", "leaf"]
        with gt.no_grad():
            spoiled *= 2
        with pytest.raises(gt.AutogradError, match="written in place"):
            y.backward()
    with pytest.raises(gt.AutogradError, match="second derivative"):
        compiled(x).backward(create_graph=True)


def test_a_compiled_module_that_would_hide_its_parameters_is_refused():
    model = nn.Sequential(nn.Linear(2, 2))
    model.fast = gt.compile(model[0])
    assert len(list(model.parameters())) == 2
    model.lost = gt.compile(nn.Linear(2, 2))
    with pytest.raises(gt.KindError, match="neither trained nor saved"):
        list(model.parameters())


def test_the_loss_of_a_whole_step_cannot_be_differentiated_again():
    w = gt.ones(1, requires_grad=True)

    @gt.compile
    def step():
        loss = w.exp()
        return loss, loss.backward()

    for _ in range(3):
        loss, grads = step()
        assert grads[w].allclose(loss.detach())
        with pytest.raises(gt.AutogradError, match="retain_graph"):
            (loss + w).backward()


def test_backward_inside_cannot_silently_stop_at_an_argument():
    w = gt.ones(1, requires_grad=True)
    with pytest.raises(gt.TraceError, match="computed outside"):
        gt.compile(lambda h: h.sum().backward())(w * 2)


@pytest.mark.parametrize("order", ["checkpoint inside", "checkpoint outside"])
def test_checkpoints_and_the_compiler_nest(device, order):
    def gradients(wrap):
        gt.manual_seed(0)
        model = network()
        inside = wrap(lambda x: gt.checkpoint(model, x))
        inner = wrap(model)
        forward = inside if order == "checkpoint inside" else lambda x: gt.checkpoint(inner, x)
        return [forward(batch()[0]).sqr().backward()[model[0].weight].numpy() for _ in range(4)]

    np.testing.assert_allclose(gradients(gt.compile), gradients(uncompiled), 1e-4, 1e-5)


def test_a_checkpoint_still_saves_memory_when_it_is_compiled():
    w = gt.randn((32, 32), requires_grad=True)

    def block(x):
        for _ in range(4):
            x = (x @ w).tanh()
        return x

    def step(x, call):
        for _ in range(8):
            x = call(block, x)
        return x.backward()

    x, step = gt.ones((512, 32)), gt.compile(step)
    plain = step.explain(x, lambda function, x: function(x))
    assert step.explain(x, gt.checkpoint).peak_bytes < plain.peak_bytes / 2


def test_a_result_that_is_not_used_cannot_spoil_the_gradient(device):
    x = gt.tensor([0.0, 4.0], requires_grad=True)
    compiled = gt.compile(lambda x: (x * 3, x.sqrt()[[0, 1]], x.log()[:1]))
    for _ in range(3):
        assert compiled(x)[0].sum().backward()[x].tolist() == [3, 3]
        tripled, roots, _ = compiled(x)
        total = (tripled + roots).sum()
        for retain_graph in (True, False):
            assert total.backward(retain_graph=retain_graph)[x].tolist() == [gt.inf, 3.25]


@pytest.mark.parametrize("used", [0, 1])
def test_what_reaches_only_an_unused_result_gets_no_gradient(device, used):
    def weights_after_steps(wrap):
        weights = [gt.ones(2, requires_grad=True) for _ in range(4)]
        shared, *own, earlier = weights
        optimizer = gt.optim.AdamW(weights, lr=0.1, weight_decay=0.5)
        heads = wrap(lambda y: ((shared * own[0]).sum(), (shared * own[1] * y).sum()))
        for _ in range(4):
            optimizer.step(heads(earlier.exp() * 2)[used].backward())
        return gt.stack(weights, 0).detach()

    compiled = weights_after_steps(gt.compile)
    assert compiled.allclose(weights_after_steps(lambda f: f))
    assert compiled[2 - used].tolist() == [1, 1]


@pytest.mark.parametrize("direction", ["out", "in and out"])
def test_a_grad_store_keeps_its_f32_sums_across_the_boundary(device, direction):
    w = gt.ones(2, dtype=gt.bf16, requires_grad=True)

    def added(grads, *terms):
        for term in terms:
            (w * term).sum().backward_into(grads)
        return grads

    begin = gt.compile(lambda: added(gt.GradStore(), 256, 1))
    passed_on = gt.compile(lambda grads: (grads, grads.global_norm()))
    for _ in range(4):
        grads = begin() if direction == "out" else passed_on(added(gt.GradStore(), 256, 1))[0]
        assert added(grads, 1)[w].tolist() == [258, 258]
