"""Python state that is easy to miss: each change is followed, and nothing discarded is kept."""

import argparse
import collections
import copy
import dataclasses
import gc
import multiprocessing
import types
import warnings
import weakref

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from tests.compiler.test_guards import counting, settled


def follows(function, *changes):
    compiled = settled(function, gt.ones((1, 2)))
    for change in changes:
        before = function(gt.ones((1, 2)))
        change()
        after = function(gt.ones((1, 2)))
        assert not after.allclose(before)
        assert all(compiled(gt.ones((1, 2))).allclose(after) for _ in range(3))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_items_of_module_containers():
    layers, tail = nn.ModuleList([nn.Linear(2, 2)]), nn.Sequential(nn.Tanh())
    heads = nn.ModuleDict({"a-1": nn.Identity()})
    shifts = nn.ParameterList([nn.Parameter(gt.zeros(2))])

    def function(x):
        for layer in layers:
            x = layer(x)
        return heads["a-1"](tail(x)) + shifts[0]

    follows(
        function,
        lambda: layers.__setitem__(0, nn.Linear(2, 2)),
        lambda: layers.append(nn.Linear(2, 2)),
        lambda: tail.append(nn.Sigmoid()),
        lambda: heads.update({"a-1": nn.Tanh()}),
        lambda: shifts.__setitem__(0, nn.Parameter(gt.ones(2))),
    )


def test_parameters_of_a_module_that_is_not_called():
    class Pair(nn.Module):
        def __init__(self):
            self.inner = nn.Linear(2, 2)

    pair = Pair()
    follows(
        lambda x: x * sum(p.sum() for p in pair.parameters()),
        lambda: setattr(pair.inner, "bias", nn.Parameter(gt.ones(2))),
        lambda: setattr(pair, "extra", nn.Linear(2, 2)),
        lambda: pair.load_state_dict({k: v * 2 for k, v in pair.state_dict().items()}),
    )


def test_settings_behind_getitem_getattr_and_defaults():
    class Settings:
        def __init__(self):
            self.stored = {"gain": 1.0}

        def __getattr__(self, name):
            return self.stored[name] if name == "gain" else object.__getattribute__(self, name)

    settings, table, flags = Settings(), collections.UserDict(a=1.0), argparse.Namespace()
    hidden = {"b": 1.0}
    view = types.MappingProxyType(hidden)
    follows(
        lambda x: x * settings.gain * table["a"] * view["b"] * getattr(flags, "late", 1.0),
        lambda: settings.stored.update(gain=2.0),
        lambda: table.update(a=2.0),
        lambda: hidden.update(b=2.0),
        lambda: setattr(flags, "late", 2.0),
    )


def test_replaced_methods_and_code():
    class Net(nn.Module):
        def forward(self, x):
            return x * 2

    def helper(x):
        return x + 1

    net = Net()
    follows(
        lambda x: helper(net(x)),
        lambda: setattr(Net, "forward", lambda self, x: x * 3),
        lambda: setattr(net, "forward", lambda x: x * 4),
        lambda: setattr(helper, "__code__", (lambda x: x + 2).__code__),
    )


def test_what_a_base_class_reads_and_a_function_in_a_slot():
    @dataclasses.dataclass(slots=True)
    class Options:
        activation: object = nn.functional.gelu

    class Base(nn.Module):
        def forward(self, x):
            return x * gain

    class Derived(Base):
        def forward(self, x):
            return options.activation(super().forward(x))

    def raise_gain():
        nonlocal gain
        gain = 2.0

    gain, options = 1.0, Options()
    follows(Derived(), raise_gain, lambda: setattr(options, "activation", nn.functional.relu))


def test_a_module_that_is_imported_inside(monkeypatch):
    def function(x):
        from tests.compiler.test_guards import SCALE

        return x * SCALE

    follows(function, lambda: monkeypatch.setattr("tests.compiler.test_guards.SCALE", 7.0))


def test_a_counter_that_the_function_keeps_and_reads_is_never_frozen():
    class Trainer:
        def __init__(self):
            self.calls, self.total = 0, gt.zeros(1)

        def every_fourth(self, x):
            self.calls += 1
            if self.calls % 4 == 0:
                self.total.add_(x)

    trainer = Trainer()
    step = gt.compile(trainer.every_fourth)
    with pytest.warns(UserWarning, match=r"it changes every_fourth.calls") as caught:
        for _ in range(12):
            step(gt.ones(1))
    assert (trainer.calls, trainer.total.item(), caught[0].filename) == (12, 3, __file__)


def test_a_value_that_the_function_uses_up():
    boost = 1.0

    @gt.compile
    def function(x):
        nonlocal boost
        y, boost = x * boost, 1.0
        return y

    for _ in range(2):
        boost = 5.0
        assert function(gt.ones(1)).item() == 5
    assert [function(gt.ones(1)).item() for _ in range(4)] == [1] * 4


def test_a_layer_that_sets_itself_up_in_its_first_call():
    class Centred(nn.Module):
        def __init__(self):
            self.ready, self.mean = False, gt.zeros(())

        def forward(self, x):
            if not self.ready:
                self.mean.copy_(x.mean())
                self.ready = True
            return x - self.mean

    compiled = gt.compile(nn.Sequential(Centred()))
    assert [compiled(gt.full(1, float(n))).item() for n in range(1, 6)] == [0, 1, 2, 3, 4]


def test_a_counter_that_has_the_name_of_a_method_causes_no_new_traces():
    w = gt.ones(1, requires_grad=True)
    state = argparse.Namespace(step=0, optimizer=gt.optim.SGD([w], lr=0.125))
    function, traces = counting(lambda: state.optimizer.step(w.sum().backward()))
    for state.step in range(8):
        function()
    assert (len(traces), w.item()) == (2, 0)


def test_switching_between_modes_that_compute_the_same_is_not_traced_each_time():
    model = nn.Linear(2, 2)
    compiled, traces = counting(lambda x: model(x))
    with warnings.catch_warnings(action="error"):
        for n in range(12):
            model.train(n % 2 == 0)
            compiled(gt.ones((1, 2)))
    assert len(traces) <= 3


def test_a_recorded_write_to_an_older_tensor_joins_its_graph_in_each_call():
    w, total = gt.ones(1, requires_grad=True), gt.zeros(1)
    settled(lambda: total.add_(w).detach())()
    assert total.backward()[w].item() == 4


def test_a_store_of_gradients_that_is_filled_again():
    w, grads = gt.zeros(1, requires_grad=True), gt.GradStore()
    optimizer = gt.optim.SGD([w], lr=1.0)
    grads.insert(w, gt.ones(1))
    step = settled(lambda: optimizer.step(grads))
    grads.insert(w, gt.full(1, 10.0))
    step()
    assert w.item() == -13


def test_a_new_leaf_over_the_same_memory_gets_the_gradient():
    w = gt.ones(1, requires_grad=True)
    compiled = settled(lambda x: x * w, gt.ones(1))
    w = w.detach().requires_grad_()
    assert w in compiled(gt.ones(1)).backward()


def test_a_device_that_changes_nothing_else():
    place = "cpu"
    compiled = settled(lambda: gt.ones(1, device=place))
    place = "emulated"
    assert compiled().device == gt.Device("emulated")


def test_an_optimizers_own_tensor_as_the_argument_after_another():
    w, bias, other = (gt.ones(1, requires_grad=True) for _ in range(3))
    optimizer = gt.optim.SGD([w, bias], lr=0.5)
    step = settled(lambda x: optimizer.step((x + bias).backward()), other)
    step(w)
    assert w.item() == 0.5


def test_a_schedule_that_has_been_replaced_is_refused():
    optimizer = gt.optim.SGD([gt.ones(1, requires_grad=True)], lr=0.5)
    step = settled(gt.optim.WarmupSchedule(optimizer, 10).step)
    gt.optim.WarmupSchedule(optimizer, 20)
    with pytest.raises(gt.ArgumentError, match="another schedule"):
        step()


def test_seeding_between_calls_and_generators_as_arguments():
    def draws(wrap):
        function, seen = wrap(lambda own: gt.rand(1) + gt.rand(1, generator=own)), []
        generators = gt.Generator(1), gt.Generator(2)
        for n in range(12):
            if n % 4 == 0:
                gt.manual_seed(n)
                generators[0].manual_seed(n + 1)
            seen.append(function(generators[n % 2]).item())
        return seen

    assert draws(gt.compile) == draws(lambda function: function)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_draws_from_its_own_stream():
    draw, context = settled(lambda: gt.rand(1, device="cpu")), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        child = context.Process(target=lambda: results.put(draw().item()))
        child.start()
        child.join()
        assert child.exitcode == 0
    assert len({results.get(), results.get(), draw().item()}) == 3


def test_a_loss_module_that_is_made_inside():
    def loss(x):
        return nn.CrossEntropyLoss(weight=gt.tensor([1.0, 2.0]))(x, gt.tensor([1]))

    assert settled(loss, gt.ones((1, 2)))(gt.ones((1, 2))).allclose(loss(gt.ones((1, 2))))


def test_a_copy_of_a_compiled_model_uses_its_own_weights():
    compiled, x = settled(nn.Linear(2, 2), gt.ones((1, 2))), gt.ones((1, 2))
    twin = copy.deepcopy(compiled)
    with gt.no_grad():
        twin.weight.zero_()
    assert twin(x)[0].allclose(twin.bias) and not twin(x).allclose(compiled(x))


def test_a_model_and_an_optimizer_that_are_replaced_are_freed(no_collector):
    model = optimizer = None

    @gt.compile
    def step(x):
        optimizer.step(model(x).sum().backward())

    model = nn.Sequential(nn.Linear(2, 2))
    optimizer = gt.optim.Adam(model.parameters())
    for _ in range(3):
        step(gt.ones((1, 2)))
    weights = weakref.ref(model[0].weight._storage)
    model = optimizer = None
    assert weights() is None


def test_a_compiled_method_does_not_keep_its_instances(no_collector):
    class Net(nn.Linear):
        @gt.compile
        def forward(self, x):
            return x @ self.weight

    net = Net(2, 2)
    for _ in range(3):
        assert net(gt.ones((1, 2))).backward()
    weights = weakref.ref(net.weight._storage)
    del net
    assert weights() is None


def test_an_object_that_is_new_in_each_call_is_named():
    compiled = gt.compile(lambda x, options: x * options.gain)
    with pytest.warns(UserWarning, match="keeps changing"):
        for gain in range(12):
            assert compiled(gt.ones(1), argparse.Namespace(gain=gain)).item() == gain


def test_a_bound_method_as_an_argument_is_replayed():
    model = nn.Linear(2, 2)
    compiled, traces = counting(lambda call, x: call(x))
    for _ in range(5):
        compiled(model.forward, gt.ones((1, 2)))
    assert len(traces) == 2


def test_steps_that_set_the_mode_themselves_are_traced_once_at_each_switch():
    model = nn.Dropout(1.0)
    train, traces = counting(lambda x: model.train()(x))
    evaluate = gt.compile(lambda x: model.eval()(x))
    with warnings.catch_warnings(action="error"):
        for _ in range(7):
            assert [train(gt.ones(1)).item() for _ in range(10)] == [0] * 10 and model.training
            assert [evaluate(gt.ones(1)).item() for _ in range(10)] == [1] * 10
    assert len(traces) == 2 + 6


def test_a_learning_rate_that_is_set_inside_reads_back():
    optimizer = gt.optim.SGD([gt.ones(1, requires_grad=True)], lr=0.5)

    @gt.compile
    def set_rate(lr):
        optimizer.lr = lr

    for lr in (0.1, 0.1, 0.1, 0.2, 0.2, 0.2, 0.1):
        set_rate(lr)
        assert optimizer.lr == lr


def test_a_write_that_would_fool_the_callers_graph_is_refused():
    doubled, compiled = gt.ones(2, requires_grad=True) * 2, settled(gt.Tensor.zero_, gt.ones(1))
    with gt.no_grad():
        view = doubled[:1]
    with pytest.raises(gt.AutogradError, match="made under no_grad"):
        compiled(view)


def test_an_array_of_any_class_can_be_watched():
    missing = np.ma.masked
    assert settled(lambda x: x * (missing is not None), gt.ones(1))(gt.ones(1)).item() == 1


@pytest.mark.parametrize(
    "tie", [lambda t: t.step, lambda t: [lambda: t], lambda t: {"callback": (t,)}]
)
def test_a_trainer_that_refers_to_itself_is_freed(tie):
    class Trainer:
        def __init__(self):
            self.models, self.tie = [nn.Linear(2, 2)], tie(self)

        @gt.compile
        def step(self, x):
            return self.models[0](x) * (self.tie is not None)

    trainer = Trainer()
    for _ in range(3):
        trainer.step(gt.ones((1, 2)))
    weights = weakref.ref(trainer.models[0].weight._storage)
    del trainer
    gc.collect()
    assert weights() is None


def test_a_stored_loss_says_why_it_has_no_gradient():
    class Routed(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            self.balance = hidden.sqr().mean()
            return hidden.tanh()

    model = Routed(2, 2)
    loss = gt.compile(model)(gt.ones((1, 2))).sum() + model.balance
    with pytest.raises(gt.AutogradError, match="return the tensor, or compile the whole"):
        loss.backward()
