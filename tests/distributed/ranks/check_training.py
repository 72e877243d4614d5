"""Each rank also trains a model of its own on the whole batch, as one process would."""

from functools import partial

import numpy as np
import pytest

import gputensor as gt
from gputensor import distributed as dist
from gputensor import nn, optim
from gputensor.core.collectives import Collective
from gputensor.core.dispatch import observing
from gputensor.nn import functional as F

OPTIMIZERS = {
    "adamw": partial(optim.AdamW, lr=0.01),
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, lr=0.001, centered=True),
}


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        gt.manual_seed(seed)
        self.embedding = nn.Embedding(11, 16)
        self.transposed = nn.Parameter((gt.randn((9, 16)) / 4).T)
        self.gain = nn.Parameter(gt.tensor(1.0))
        self.head = nn.Linear(9, 11)
        self.unused = nn.Parameter(gt.ones(3))
        self.frozen = nn.Parameter(gt.randn(16), requires_grad=False)

    def forward(self, ids, targets):
        hidden = ((self.embedding(ids) + self.frozen) @ self.transposed).tanh()
        return F.cross_entropy(self.head(hidden * self.gain), targets)


def batch(step, rows=slice(None)):
    """Some targets are ignored, so the ranks count different numbers; in step 1, rank 0 none."""
    rng = np.random.default_rng(step)
    ids, targets = rng.integers(11, size=(2, 24))
    targets[rng.random(24) < 0.4] = -100
    if step == 1:
        targets[:: dist.world_size] = -100
    return gt.tensor(ids[rows]), gt.tensor(targets[rows])


def own_rows():
    return slice(dist.rank, None, dist.world_size)


def stepper(model, optimizer, shared=True, scaler=None):
    def step(ids, targets):
        loss = model(ids, targets)
        grads = scaler.backward(loss) if scaler else loss.backward()
        if shared:
            dist.average_gradients(grads, weight=(targets != -100).cast_int().sum())
        grads.clip_grad_norm(0.5)
        scaler.step(optimizer, grads) if scaler else optimizer.step(grads)

    return step


def arrays(tensors):
    return {name: x.numpy().astype(np.float64) for name, x in tensors.items()}


def close(got, wanted, atol=1e-5):
    got, wanted = arrays(got), arrays(wanted)
    assert got.keys() == wanted.keys()
    for name in got:
        np.testing.assert_allclose(got[name], wanted[name], atol=atol, rtol=0, err_msg=name)


def check_alike_on_all_ranks(model):
    for name, x in model.state_dict().items():
        np.testing.assert_array_equal(dist.broadcast(x).numpy(), x.numpy(), err_msg=name)


def check_training(make, shard, wrap, steps):
    with gt.Device("cpu"):
        alone = dist.keep_separate(Net())
        reference = make(alone.parameters())
        for number in range(steps):
            stepper(alone, reference, shared=False)(*batch(number))
    model = dist.replicate(Net(seed=dist.rank))
    optimizer = make(model.parameters(), shard=shard)
    step = wrap(stepper(model, optimizer))
    for number in range(steps):
        step(*batch(number, own_rows()))
    close(model.state_dict(), alone.state_dict())
    close(optimizer.state_dict(), reference.state_dict())
    check_alike_on_all_ranks(model)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_training_matches_one_process(small_buckets, name, shard, wrap):
    check_training(OPTIMIZERS[name], shard, wrap, steps=5)


@pytest.mark.parametrize(
    ("shard", "wrap"), [(False, lambda f: f), (True, gt.compile)], ids=["unsharded", "sharded"]
)
def test_training_on_kernels_matches_one_process(kernel_device, shard, wrap):
    check_training(OPTIMIZERS["adamw"], shard, wrap, steps=4 if shard else 2)


def test_accumulated_gradients_may_be_averaged_in_a_compiled_update():
    alone, model = dist.keep_separate(Net()), dist.replicate(Net())
    reference, optimizer = (optim.SGD(m.parameters(), 0.1) for m in (alone, model))
    update = gt.compile(lambda grads: optimizer.step(dist.average_gradients(grads)))
    for _ in range(4):
        grads, whole = gt.GradStore(), gt.GradStore()
        for part in range(2 * dist.world_size):
            (alone(*batch(part)) / dist.world_size).backward_into(whole)
            if part // 2 == dist.rank:
                model(*batch(part)).backward_into(grads)
        update(grads)
        reference.step(whole)
    close(model.state_dict(), alone.state_dict())


@pytest.mark.parametrize("dtype", [gt.f16, gt.bf16], ids=str)
def test_half_gradients_are_added_in_f32_and_rounded_once(device, dtype):
    model = dist.replicate(nn.Linear(37, 1).to(dtype))
    each = np.random.default_rng(0).uniform(4e4, 6e4, (dist.world_size, 1, 37)).astype(dtype._numpy)
    grads = dist.average_gradients(model(gt.tensor(each[dist.rank])).sum().backward())
    wanted = each.astype(np.float64).mean(0).astype(dtype._numpy)
    np.testing.assert_array_equal(grads[model.weight].numpy(), wanted)
    assert grads[model.bias].item() == 1


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)
@pytest.mark.parametrize("make", [optim.AdamW, optim.Muon])
def test_shards_take_their_share_of_memory_and_change_no_bit(small_buckets, make, dtype):
    def trained(shard, state=None):
        gt.manual_seed(0)
        layers = [nn.Linear(64, rows, bias=False) for rows in (2, 9) * 4]
        model = dist.replicate(nn.ModuleList(layers).to(dtype))
        before = gt.memory_stats().allocated_bytes
        optimizer = make(model.parameters(), lr=0.01, shard=shard)
        held = gt.memory_stats().allocated_bytes - before
        if state:
            optimizer.load_state_dict(state)
        x = gt.randn((dist.world_size, 5, 64), dtype=dtype)[dist.rank]
        for _ in range(3):
            loss = sum(layer(x).sin().sum() for layer in model)
            optimizer.step(dist.average_gradients(loss.backward()))
        return held, model.state_dict(), optimizer.state_dict()

    (whole, weights, state), (part, *sharded) = trained(False), trained(True)
    counters = 80
    assert (part - counters) * dist.world_size == whole - counters
    close(sharded[0], weights, atol=0)
    close(sharded[1], state, atol=0)
    for got, wanted in zip(trained(True, state)[1:], trained(False, sharded[1])[1:]):
        close(got, wanted, atol=0)


def test_a_gradient_that_some_ranks_lack_is_zero_there():
    model = dist.replicate(nn.ModuleList([nn.Linear(1, 1, bias=False) for _ in range(3)]))

    def averaged(x):
        return dist.average_gradients(model[min(dist.rank, 1)](x).sum().backward())

    grads, size = averaged(gt.ones((1, 1))), dist.world_size
    assert [grads[model[n].weight].item() for n in (0, 1)] == [1 / size, (size - 1) / size]
    assert model[2].weight not in grads
    with pytest.raises(dist.DistributedError, match="gradients for the same parameters"):
        gt.compile(averaged)(gt.ones((1, 1)))


@pytest.mark.parametrize("seen_in_the_average", [True, False])
def test_an_overflow_on_one_rank_skips_the_step_on_all(seen_in_the_average):
    model = dist.replicate(nn.Linear(1, 1).to(gt.f16))
    before = {name: x.copy() for name, x in model.state_dict().items()}
    optimizer, scaler = optim.SGD(model.parameters(), 0.1), optim.LossScaler(1024.0)
    grads = scaler.backward(
        model(gt.full((1, 1), 1000.0 if dist.rank else 1.0, dtype=gt.f16)).sum()
    )
    dist.average_gradients(grads, weight=float(seen_in_the_average or not dist.rank))
    scaler.step(optimizer, grads)
    assert scaler.scale.item() == 512
    close(model.state_dict(), before, atol=0)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_a_bad_index_on_one_rank_changes_no_ranks_weights(kernel_device, wrap):
    model = dist.replicate(nn.Embedding(4, 2))
    before, optimizer = (
        model.weight.detach().numpy(),
        optim.SGD(model.parameters(), 0.5, shard=True),
    )
    step = wrap(lambda ids: optimizer.step(dist.average_gradients(model(ids).sum().backward())))
    step(gt.tensor([7 if dist.rank == 1 else 0]))
    error, message = (IndexError, "7") if dist.rank == 1 else (dist.DistributedError, "rank 1 ran")
    with pytest.raises(error, match=message):
        gt.synchronize()
    np.testing.assert_array_equal(model.weight.detach().numpy(), before)
    step(gt.tensor([0]))
    np.testing.assert_allclose(model.weight.detach().numpy()[0], before[0] - 0.5)


def check_drift_is_found(mistake, wrap):
    model = dist.replicate(nn.Linear(3, 2))
    optimizer, x = optim.SGD(model.parameters(), 0.1), gt.ones((1, 3))
    step = wrap(lambda: optimizer.step(dist.average_gradients(model(x).sum().backward())))
    if dist.rank == 1:
        mistake(model, optimizer)
    with pytest.raises(dist.DistributedError, match="rank 1 are no longer those of rank 0"):
        step(), step(), gt.synchronize()
    optimizer.lr = 0.1
    dist.replicate(model)
    step(), step()
    check_alike_on_all_ranks(model)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_ranks_that_have_drifted_apart_all_raise(wrap):
    check_drift_is_found(lambda _, optimizer: setattr(optimizer, "lr", 0.11), wrap)
    check_drift_is_found(lambda model, _: model.bias.detach().add_scalar_(0.01), wrap)


def test_drift_is_found_on_kernels(kernel_device):
    check_drift_is_found(lambda _, optimizer: setattr(optimizer, "lr", 0.0), lambda f: f)


@pytest.mark.parametrize("shared", [1.0, -gt.inf, np.nan])
@pytest.mark.parametrize("own", [2.0, gt.inf, np.nan])
def test_a_value_that_is_not_finite_hides_no_drift(shared, own):
    model = dist.replicate(nn.ParameterList([nn.Parameter(gt.tensor([shared, 1.0]))]))
    dist.average_gradients(model[0].sum().backward()), gt.synchronize()
    if dist.rank == 1:
        model[0].detach()[1] = own
    with pytest.raises(dist.DistributedError, match="rank 1 are no longer those of rank 0"):
        dist.average_gradients(model[0].sum().backward()), gt.synchronize()


def test_a_difference_in_rounding_is_no_drift():
    model = dist.replicate(nn.Linear(3, 1))
    model.weight.detach().mul_scalar_(1 + 1e-6 * dist.rank)
    grads = dist.average_gradients(model(gt.ones((1, 3))).sum().backward())
    assert grads[model.bias].item() == 1


def test_ranks_drop_out_differently_and_shuffle_alike():
    gt.manual_seed(0)
    x = gt.ones((1, 1, 16, 16))
    for dropped in F.dropout(x, 0.5), F.scaled_dot_product_attention(x, x, x, dropout_p=0.5):
        assert len({each.tobytes() for each in dist.all_gather(dropped).numpy()}) == dist.world_size
    order = gt.randperm(50)
    assert order.tolist() == dist.broadcast(order).tolist()


def test_4_bit_weights_are_sent_once_and_then_checked():
    gt.manual_seed(dist.rank)
    model = dist.replicate(nn.add_lora(nn.quantize_nf4(nn.Sequential(nn.Linear(64, 3)))))
    layer = model[0].base_layer
    assert layer.codes.tolist() == dist.broadcast(layer.codes).tolist()
    dist.average_gradients(model(gt.ones((1, 64))).sum().backward()), gt.synchronize()
    if dist.rank == 1:
        layer.load_weight(gt.randn((3, 64)))
    own = layer.codes.tolist()
    with pytest.raises(dist.DistributedError, match="rank 1 are no longer those of rank 0"):
        dist.average_gradients(model(gt.ones((1, 64))).sum().backward()), gt.synchronize()
    assert layer.codes.tolist() == own


def test_buffers_follow_rank_0():
    model = nn.BatchNorm1d(3)
    model.register_buffer("mask", gt.tensor([dist.rank == 0]), persistent=False)
    assert dist.replicate(model).mask.item()
    step = gt.compile(lambda x: dist.average_gradients(model(x).sum().backward()))
    for _ in range(4):
        step(gt.full((4, 3), dist.rank + 1.0))
    np.testing.assert_allclose(model.running_mean.numpy(), 1 - 0.9**4, rtol=1e-6)
    check_alike_on_all_ranks(model)


def test_buffers_follow_rank_0_when_expanded_or_replicated_in_a_passing_list():
    linear, norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
    linear.register_buffer("rows", (gt.arange(3) + dist.rank).expand((2, 3)))
    dist.replicate(nn.ModuleList([linear, norm]))
    dist.average_gradients(norm(linear(gt.full((4, 3), float(dist.rank)))).sum().backward())
    assert linear.rows.tolist() == [[0, 1, 2]] * 2
    check_alike_on_all_ranks(norm)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: nn.Linear(2, 4), r"weight \(f32 \(3, 2\).*rank 1 has weight \(f32 \(4, 2\)"),
        (lambda model: nn.Linear(2, 3, bias=False), "has bias .* rank 1 has nothing more"),
        (lambda model: model.to(gt.bf16), "bf16"),
        (lambda model: model.requires_grad_(False), "trained"),
    ],
)
def test_models_that_differ_are_refused_on_every_rank(change, message):
    model = nn.Linear(2, 3)
    with pytest.raises(dist.DistributedError, match=message):
        dist.replicate(change(model) if dist.rank == 1 else model)


def test_sharding_needs_a_replicated_model_and_all_ranks_to_save():
    model = nn.Linear(2, 3)
    optimizer = optim.AdamW(model.parameters(), shard=True)
    with pytest.raises(dist.DistributedError, match="not in a replicated model"):
        optimizer.step(model(gt.ones((1, 2))).sum().backward())
    with pytest.raises(dist.DistributedError, match="state_dict of a sharded optimizer"):
        dist.barrier() if dist.rank else optimizer.state_dict()
    state = optimizer.state_dict()
    with pytest.raises(dist.DistributedError, match="load_state_dict of a sharded optimizer"):
        dist.barrier() if dist.rank else optimizer.load_state_dict(state)


def test_shards_are_refused_unless_the_ranks_list_the_same_parameters_alike():
    model = dist.replicate(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2))))
    listed = list(model.parameters())
    optimizer = optim.SGD(listed[::-1] if dist.rank else listed, shard=True)
    with pytest.raises(dist.DistributedError, match="parameters in the same order"):
        optimizer.step(dist.average_gradients(model(gt.ones((1, 4))).sum().backward()))
    listed[0].requires_grad_(dist.rank == 0)
    with pytest.raises(dist.DistributedError, match="rank 1 has frozen"):
        optim.SGD(listed, shard=True)


def test_a_sharded_state_dict_is_of_one_moment():
    model = dist.replicate(Net())
    optimizer = optim.AdamW(model.parameters(), shard=True)
    state = optimizer.state_dict()
    before = {name: x.copy() for name, x in state.items()}
    stepper(model, optimizer)(*batch(0, own_rows()))
    optimizer.lr = 0.5
    close(state, before, atol=0)


def test_shards_follow_lora_ties_groups_thawing_and_outside_writes():
    def trained(shard):
        gt.manual_seed(0)
        model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 7)).to(gt.bf16)
        model[1].weight = model[0].weight
        nn.add_lora(model, rank=3)
        listed = list(dist.replicate(model).parameters())
        groups = [{"params": listed[:3], "lr": 0.03}, {"params": listed[3:]}]
        optimizer = optim.AdamW(groups, lr=0.01, shard=shard)
        x = gt.randn((dist.world_size, 5, 20), dtype=gt.bf16)[dist.rank]
        for _ in range(3):
            optimizer.step(dist.average_gradients(model(x).sin().sum().backward()))
            model.requires_grad_(True)
            listed[0].detach().mul_scalar_(0.5)
        return model.state_dict() | optimizer.state_dict()

    close(trained(True), trained(False), atol=0)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_a_model_is_trained_only_once_it_is_replicated_or_kept_separate(wrap):
    model = nn.Linear(1, 1, bias=False)
    optimizer, before = optim.SGD(model.parameters(), 1.0), model.weight.item()
    step = wrap(lambda x: optimizer.step(model(x).sum().backward()))
    x = gt.full((1, 1), float(dist.rank))
    with pytest.raises(dist.DistributedError, match=r"replicate.*keep_separate"):
        step(x)
    dist.keep_separate(model)
    step(x)
    assert model.weight.item() == pytest.approx(before - dist.rank)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("changed", ["frozen", "trained", "teacher"])
def test_one_of_many_weights_loaded_on_rank_0_alone_is_found(wrap, changed):
    many = nn.ParameterList(nn.Parameter(gt.ones(2), n != 70) for n in range(80))
    teacher = nn.ParameterList([nn.Parameter(gt.ones(2), requires_grad=False)])
    dist.replicate(many), dist.replicate(teacher)
    step = wrap(lambda: dist.average_gradients((gt.stack(list(many)) * teacher[0]).backward()))
    step(), step()
    if dist.rank == 0:
        weight = {"frozen": many[70], "trained": many[1], "teacher": teacher[0]}[changed]
        weight.detach().mul_scalar_(2 if changed == "trained" else 1.001)
    with pytest.raises(dist.DistributedError, match="no longer those of rank 0"):
        step()
    dist.replicate(many), dist.replicate(teacher)
    step()


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16], ids=str)
def test_shards_that_are_stepped_at_different_rates_raise(device, wrap, dtype):
    model = dist.replicate(nn.Linear(40, 1).to(dtype))
    groups = [{"params": [model.weight]}, {"params": [model.bias]}]
    optimizer, x = optim.SGD(groups, 0.1, shard=True), gt.ones((1, 40), dtype=dtype)
    schedule = optim.WarmupSchedule(optimizer, 4)
    step = wrap(lambda: optimizer.step(dist.average_gradients(model(x).sum().backward())))
    step(), step()
    for mistake in (lambda: optimizer.param_groups[1].__setitem__("lr", 0.100001), schedule.step):
        for group in optimizer.param_groups:
            group["lr"] = 0.1
        step()
        if dist.rank == 1:
            mistake()
        with pytest.raises(dist.DistributedError, match="different learning rates"):
            step(), gt.synchronize()
        check_alike_on_all_ranks(model)
    assert optimizer.state_dict()["step"].tolist() == [6, 6]


def test_a_sharded_step_makes_one_exchange():
    model = dist.replicate(nn.Linear(40, 1))
    optimizer = optim.AdamW(model.parameters(), shard=True)
    grads = dist.average_gradients(model(gt.ones((1, 40))).sum().backward())
    calls = []
    with observing(lambda primitive, *_: calls.append(primitive), must_see_all=False):
        optimizer.step(grads)
    assert sum(isinstance(each, Collective) for each in calls) == 1


def test_shards_with_different_settings_raise():
    model = dist.replicate(nn.Linear(2, 1))
    optimizer = optim.AdamW(model.parameters(), weight_decay=dist.rank, shard=True)
    with pytest.raises(dist.DistributedError, match=r"decay': 0\.0.*decay': 1\.0"):
        optimizer.step(dist.average_gradients(model(gt.ones((1, 2))).sum().backward()))
