"""A replay skips the function's Python only where that is known to make no difference."""

import contextlib
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import os
import random
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.cli.main import main
from gputensor.compiler.compiled import Compiled
from gputensor.core.program import Constant
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, ResNet, ResNetConfig
from tests.compiler import python_state
from tests.compiler.test_guards import counting, settled

F = nn.functional
LOG = logging.getLogger(__name__)


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_readers_of_random_state_give_what_eager_code_does(first):
    replays = [python_state.check(seed) for seed in range(first, first + 100)]
    assert sum(map(bool, replays)) > 35  # or running the Python every time would pass


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    w_text: float = 1.0


def helper():
    return helper.scale


class Shifted:
    def __add__(self, x):
        return x + SHIFT


SHIFT = 0.0


def test_what_a_walk_of_the_names_missed(monkeypatch):
    config, name, losses = Config(), "text", {"a": 1.0, "b": 2.0}
    table, array, shifted = [1.0] * 2000, np.ones(2**18), Shifted()
    monkeypatch.setattr(helper, "scale", 1.0, raising=False)
    for read, change in [
        (lambda: dataclasses.asdict(config)["scale"], lambda: setattr(config, "scale", 2.0)),
        (lambda: getattr(config, f"w_{name}"), lambda: setattr(config, "w_text", 2.0)),
        (lambda: helper(), lambda: setattr(helper, "scale", 2.0)),
        (lambda: next(iter(losses.values())), lambda: losses.update(a=losses.pop("a"))),
        (lambda: table[1500], lambda: table.__setitem__(1500, 2.0)),
        (lambda: float(array[-1]), lambda: array.fill(2.0)),
        (lambda: shifted + 1.0, lambda: monkeypatch.setitem(globals(), "SHIFT", 1.0)),
        (lambda: float(os.environ.get("GAIN", "1")), lambda: monkeypatch.setenv("GAIN", "2")),
    ]:
        compiled = settled(lambda x, read=read: x * read(), gt.ones(1))
        change()
        assert compiled(gt.ones(1)).item() == 2


def results(make, wrap, calls=40):
    random.seed(0)
    function = wrap(make())
    return [function(gt.ones(1)).item() for _ in range(calls)]


def by_chance():
    return lambda x: x * (random.random() < 0.1)


def by_schedule():
    schedule = iter([1.0] * 10 + [2.0] * 30)
    return lambda x: x * next(schedule)


@pytest.mark.parametrize(
    ("make", "cause"), [(by_chance, "random.random"), (by_schedule, "schedule, a list_iterator")]
)
def test_hidden_state_is_read_in_every_call_and_named_once(make, cause):
    with pytest.warns(UserWarning, match=rf"because it uses {cause}.* took \d") as caught:
        compiled = results(make, gt.compile)
    assert compiled == results(make, lambda function: function) and len(set(compiled)) == 2
    assert len(caught) == 1 and caught[0].filename == __file__


def test_the_clock():
    deadline = time.monotonic() + 3600
    assert "uses time.monotonic" in why_python(lambda x: x * (time.monotonic() < deadline))


@pytest.mark.filterwarnings("ignore:gt.compile")
def test_counters_logs_and_prints_go_on_and_one_plan_serves(capsys):
    class Counted(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            print("step")
            return x * 2

    model = Counted()
    compiled = gt.compile(model)
    assert [compiled(gt.ones(1)).item() for _ in range(40)] == [2] * 40
    assert (model.steps, capsys.readouterr().out) == (40, "step\n" * 40)
    assert len(compiled._cache._entries) == 1


@pytest.mark.filterwarnings("ignore:gt.compile")
def test_a_function_that_settles_late_replays_in_the_end():
    config = Config(0.0)

    def warm_up(x):
        config.scale = min(config.scale + 1, 10)
        return x * config.scale

    compiled, traces = counting(warm_up)
    assert [compiled(gt.ones(1)).item() for _ in range(100)][8:] == [9] + [10] * 91
    assert len(traces) < 40


def why_python(function):
    explanation = gt.compile(function).explain(gt.ones((2, 4)))
    said = explanation.why_python or "It replays without running its Python."
    assert said in str(explanation)
    return explanation.why_python


class Act(enum.Enum):
    GELU = "gelu"


class Output(NamedTuple):
    value: gt.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: gt.Tensor


@contextlib.contextmanager
def section():
    yield


@functools.lru_cache
def powers(count):
    return [2.0**n for n in range(count)]


class Net(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.1))
        self.heads = nn.ModuleDict({"a": nn.Tanh()})
        self.config, self.act, self.samples = Config(), Act.GELU, itertools.count()
        self.register_buffer("table", gt.ones(4))

    def forward(self, x):
        return self.layers(x) + self.table

    @functools.cached_property
    def root(self):
        return math.sqrt(2)


SQUARE = gt.custom_op(lambda x: (x * x, (x,)), lambda grad, x: (2 * x * grad,))

USUAL = {
    "a model": lambda net, x: net(x),
    "a slice of layers": lambda net, x: net.layers[1:](x),
    "a computed name": lambda net, x: getattr(net.config, f"{'sc'}ale") * x,
    "a default": lambda net, x: x * getattr(net.config, "missing", 2.0),
    "a function by name": lambda net, x: getattr(F, net.act.value)(x),
    "an enum": lambda net, x: x * (net.act is Act.GELU),
    "dicts of modules": lambda net, x: sum(head(x) for head in net.heads.values()),
    "weight decay": lambda net, x: sum(p.sqr().sum() for p in net.layers.parameters()),
    "a mode": lambda net, x: net.layers.train()(x),
    "NumPy": lambda net, x: x / np.sqrt(4) + gt.tensor(np.arange(4, dtype=np.float32) * np.pi),
    "a cached property": lambda net, x: x / net.root,
    "a cached function": lambda net, x: x * powers(3)[2],
    "a debug message": lambda net, x: LOG.debug("shape %s", x.shape) or x * 2,
    "results": lambda net, x: [Output(x * 2), Frozen(x * 3)],
    "a decorator": lambda net, x: section()(gt.no_grad()(net.layers))(x),
    "functools": lambda net, x: functools.reduce(lambda a, b: b(a), net.layers, x),
    "a checkpoint": lambda net, x: gt.checkpoint(net, x),
    "a gradient": lambda net, x: gt.grad(lambda y: net(y).sum())(x),
    "a custom op": lambda net, x: SQUARE(net(x)),
    "a compiled function": lambda net, x: gt.compile(net.layers)(x),
    "an assertion's message": lambda net, x: x * len(f"{x.shape} and {x.dtype}"),
}


@pytest.mark.parametrize("use", USUAL.values(), ids=USUAL)
def test_usual_code_replays(use):
    assert why_python(functools.partial(use, Net())) is None


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda net, x: print(1), "it uses print"),
        (lambda net, x: x * next(net.samples), ".samples, a count whose state is hidden"),
        (lambda net, x: x * np.random.rand(), "it uses np.random.rand"),
        (lambda net, x: setattr(net.config, "scale", net.config.scale + 1), ".config.scale"),
        (lambda net, x: x * gt.memory_stats().allocated_bytes, "it calls gt.memory_stats"),
        (lambda net, x: x * getattr([net][0], "ro" + "ot"[:9]), "computes the name"),
        (lambda net, x: x * eval("2"), "it uses eval"),
    ],
)
def test_explain_says_why_the_python_runs(use, reason):
    assert reason in why_python(functools.partial(use, Net()))


def test_what_is_reached_through_an_optimizer_is_guarded():
    optimizer = gt.optim.AdamW([gt.ones(1, requires_grad=True) for _ in range(2)], weight_decay=1)
    [group] = optimizer.param_groups

    def penalty():
        return sum(p for p in group["params"] if p.requires_grad) * group["weight_decay"]

    compiled = settled(penalty)
    group["params"][0].requires_grad_(False)
    assert [compiled().item() for _ in range(3)] == [1] * 3
    optimizer.load_state_dict(gt.optim.AdamW(group["params"], weight_decay=3).state_dict())
    assert compiled().item() == 3


def test_a_module_that_only_trusted_code_reaches_is_guarded():
    model = nn.Identity()
    model.register_buffer("table", gt.ones(1))
    scope = {"__name__": "gputensor.distributed.example", "model": model}
    read = eval("lambda: next(model.buffers())", scope)
    compiled = settled(lambda: read() * 1)
    model.table = gt.full(1, 8.0)
    assert compiled().item() == 8


def test_a_seed_that_is_set_inside_is_the_one_that_is_saved():
    generator = gt.Generator(0)
    gt.rand(1, generator=generator)
    draw = settled(lambda: gt.rand(1, generator=generator.manual_seed(7)))
    generator.manual_seed(1)
    draw()
    assert generator.state_dict()["seed"].item() == 7


def test_a_setting_that_is_changed_inside_stays_changed():
    disable = gt.compile(lambda: gt.set_grad_enabled(False) and None)
    for _ in range(4):
        with gt.set_grad_enabled(True):
            disable()
            assert not gt.is_grad_enabled()


def test_the_collectors_callbacks_are_not_the_functions_own():
    function, thresholds = functools.partial(USUAL["a model"], Net()), gc.get_threshold()
    gc.callbacks.append(lambda *_: None)
    gc.set_threshold(50)
    try:
        assert why_python(function) is None
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_coverage_tool_sees_the_function_and_goes_on():
    def function(x):
        return x + 1

    seen, outer = [], sys.gettrace()
    compiled, traces = counting(function)
    sys.settrace(lambda frame, *_: seen.append(frame.f_code))
    try:
        for _ in range(6):
            compiled(gt.ones(1))
        function(gt.ones(1))
    finally:
        sys.settrace(outer)
    assert seen.count(function.__code__) == 2 and len(traces) == 3


@pytest.fixture
def python_runs(monkeypatch):
    runs, trace = [], Compiled._trace
    monkeypatch.setattr(Compiled, "_trace", lambda *a, **k: runs.append(0) or trace(*a, **k))
    with warnings.catch_warnings(action="error"):
        yield runs


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return Llama(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))


def with_lora():
    model = llama()
    nn.add_lora(model, rank=2)
    return model


def gpt2():
    return GPT2(GPT2Config(vocab_size=32, n_layer=2, n_embd=16, n_head=2))


@pytest.mark.parametrize("build", [llama, gpt2, with_lora])
def test_generating_replays(python_runs, build):
    build().generate([[1, 2], [3]], 8, temperature=0.7, top_k=5, top_p=0.9, stop_ids=())
    assert len(python_runs) == 2


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Muon"])
@pytest.mark.parametrize("build", [llama, gpt2])
def test_a_training_step_replays(python_runs, build, name):
    model, ids, scaler = build(), gt.randint(0, 32, (2, 8)), gt.optim.LossScaler()
    optimizer = getattr(gt.optim, name)([p for p in model.parameters() if p.rank == 2], 1e-3)
    schedule = gt.optim.CosineSchedule(optimizer, 10)

    @gt.compile
    def step(ids):
        grads = scaler.backward(model.loss(ids, ids))
        grads.clip_grad_norm(1.0)
        scaler.step(optimizer, grads)
        schedule.step()

    for _ in range(5):
        step(ids)
        optimizer.lr *= 0.5
    assert len(python_runs) == 2


def test_a_tensor_made_inside_replays(python_runs):
    compiled = gt.compile(
        lambda x: x * gt.tensor([1.5, 2], dtype=gt.bf16) + gt.tensor([3, 4]).cast(gt.bf16)
    )
    for _ in range(4):
        assert compiled(gt.ones(2, dtype=gt.bf16)).tolist() == [4.5, 6]
    assert len(python_runs) == 2


def test_hashing_a_programs_constant_replays(python_runs):
    constant = Constant(0.0, gt.f32)
    assert constant == Constant(0.0, gt.f32) != Constant(-0.0, gt.f32)
    compiled = gt.compile(lambda x: x * len({constant, constant}))
    for _ in range(4):
        compiled(gt.ones(2))
    assert len(python_runs) == 2


def test_a_resnet_replays(python_runs):
    compiled = gt.compile(ResNet(ResNetConfig()))
    for _ in range(3):
        compiled(gt.ones((2, 3, 32, 32)))
    assert len(python_runs) == 2


def test_a_scripts_trainer_replays(python_runs):
    model = nn.Linear(2, 1)
    optimizer = gt.optim.AdamW(model.parameters())
    trainer = gt.train.Trainer(model, lambda m, b: m(b["x"]).mean(), optimizer, accumulate=2)
    trainer.fit(gt.data.DataLoader([{"x": gt.ones(2)}] * 12, 4, shuffle=True), 8)
    assert len(python_runs) == 6  # two each for the first part, the second and the update


def test_the_train_command_replays(python_runs, tmp_path):
    flags = ["--steps", "8", "--batch", "4", "--accumulate", "2", "--context", "16"]
    assert main(["train", *flags, "--out", str(tmp_path)]) == 0
    assert len(python_runs) <= 8  # six for the step, and two for the sample
