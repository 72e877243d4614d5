"""A stale trace is never replayed."""

import argparse
import dataclasses
import itertools
import threading
import warnings

import numpy as np
import pytest

import gputensor as gt
from gputensor import nn
from gputensor.compiler.cache import MOST_TRACES

SCALE = 2.0


def scaled_by_the_global(x):
    return x * SCALE


def settled(function, *args):
    """Compiled, and called until it replays."""
    compiled = gt.compile(function)
    for _ in range(3):
        compiled(*args)
    return compiled


def counting(function):
    """A log of its own would make the function run its Python in every call."""
    compiled, traces = gt.compile(function), []
    trace = compiled._trace
    compiled._trace = lambda *a, **k: traces.append(None) or trace(*a, **k)
    return compiled, traces


def test_new_values_and_offsets_replay_and_new_forms_trace_again(device):
    double, traces = counting(lambda x: x * 2)
    data = gt.arange(24.0)
    for start in range(6):
        assert double(data[start : start + 4]).tolist() == [2 * (start + i) for i in range(4)]
    assert len(traces) == 2
    for other in (data[:5], data[:8:2], data[:4].cast(gt.f64), data[:1].broadcast_as(4)):
        assert double(other).allclose(other * 2)
    assert len(traces) == 6


def test_python_arguments_are_guarded_by_value_and_type():
    shifted = settled(lambda x, by=0.0: 1 / (x * by), gt.ones(1), 0.0)
    assert [shifted(gt.ones(1), by).item() for by in (0.0, -0.0, 2)] == [gt.inf, -gt.inf, 0.5]
    assert shifted(gt.ones(1), by=4.0).item() == 0.25


def test_aliasing_between_arguments_is_guarded(device):
    def bump(a, b):
        a += 1
        return a + b

    compiled = settled(bump, gt.zeros(2), gt.zeros(2))
    for _ in range(3):
        x, y = gt.zeros(2), gt.zeros(3)
        assert compiled(x, x).tolist() == [2, 2]
        assert compiled(y[:2], y[1:]).tolist() == [2, 1] and y.tolist() == [1, 1, 0]


def test_aliasing_between_an_argument_and_a_captured_tensor_is_guarded(device):
    state = gt.zeros(2)

    def bump(x):
        state.add_scalar_(1)
        return x * 1

    compiled = settled(bump, gt.zeros(2))
    assert [compiled(state).item(0) for _ in range(3)] == [4, 5, 6]
    assert compiled(gt.zeros(2)).item(0) == 0 and state.item(0) == 7


def test_an_argument_that_an_optimizer_also_holds_is_stepped():
    w = gt.ones(1, requires_grad=True)
    optimizer = gt.optim.SGD([w], lr=0.125)
    step = gt.compile(lambda weight: optimizer.step(weight.sum().backward()))
    for _ in range(4):
        step(w)
    assert w.item() == 0.5


def test_a_global_is_guarded_through_the_functions_that_name_it(monkeypatch):
    compiled = settled(lambda x: scaled_by_the_global(x) + 1, gt.ones(1))
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert compiled(gt.ones(1)).item() == 6


def test_closures_attributes_containers_and_arrays_are_guarded():
    @dataclasses.dataclass(slots=True)
    class Options:
        gain: float = 1.0

        @property
        def doubled(self):
            return 2 * self.gain

    scale, shift, options, flags = 1.0, gt.zeros(1), Options(), argparse.Namespace(power=1.0)
    table, array = {"terms": [0.0]}, np.zeros(1, np.float32)

    def function(x):
        total = x * scale + shift + options.doubled + flags.power + sum(table["terms"])
        return total + gt.tensor(array)

    compiled = settled(function, gt.ones(1))

    def check():
        for _ in range(3):
            assert compiled(gt.ones(1)).item() == function(gt.ones(1)).item()

    scale = 3.0
    check()
    shift = gt.full(1, 10.0)
    check()
    options.gain = 100.0
    check()
    flags.power = 1000.0
    check()
    table["terms"][0] = 0.5
    check()
    table["terms"].append(0.25)
    check()
    array[0] = 0.125
    check()


def test_modes_replaced_parameters_and_freezing_are_guarded():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)), gt.ones((1, 2))
    compiled = settled(model, x)
    assert compiled(x).to_vec() == [0, 0]
    model.eval()
    assert all(compiled(x).allclose(model(x)) for _ in range(3))
    model[0].weight = nn.Parameter(gt.ones((2, 2)))
    assert all(compiled(x).backward()[model[0].weight].to_vec() == [1] * 4 for _ in range(3))
    model[0].bias.requires_grad = False
    assert len(compiled(x).backward()) == 1
    with gt.no_grad():
        assert not compiled(x).requires_grad
    model.to(gt.f64)
    with pytest.raises(gt.DTypeError):
        compiled(x)


def test_a_method_is_traced_for_each_instance():
    class Scaler(nn.Module):
        def __init__(self, factor):
            self.factor = factor

        @gt.compile
        def forward(self, x):
            return x * self.factor

    two, three = Scaler(2.0), Scaler(3.0)
    assert [each(gt.ones(1)).item() for each in (two, three) * 3] == [2, 3] * 3
    two.factor = 4.0
    assert two(gt.ones(1)).item() == 4 and two.forward.explain(gt.ones(1)).launches == 1


def test_what_keeps_changing_is_named_once_and_the_cache_is_bounded():
    compiled, x = gt.compile(lambda x, step: x + step), gt.zeros(1)
    with pytest.warns(UserWarning, match="argument 'step' keeps changing") as caught:
        assert [compiled(x, step).item() for step in range(40)] == list(range(40))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert len(compiled._cache._entries) == MOST_TRACES

    noise, compiled = 0, gt.compile(lambda x: x + noise)
    with pytest.warns(UserWarning, match="because noise keeps changing"):
        for noise in range(8):  # noqa: B007 (the compiled function reads it)
            compiled(x)


def test_a_few_shapes_in_turn_give_no_warning():
    compiled = gt.compile(lambda x: x + 1)
    with warnings.catch_warnings(action="error"):
        assert [len(compiled(gt.zeros(n))) for n in [1, 2, 3] * 5] == [1, 2, 3] * 5


@pytest.mark.parametrize(
    "changing",
    [
        lambda x, n: x * n,
        lambda x, n: x.exp() if n else x.sin(),
        lambda x, n: x + gt.tensor([float(n)]),
        lambda x, n: (x, n),
    ],
)
def test_a_trace_that_differs_in_each_call_is_never_taken_for_the_last(changing):
    counter = itertools.count()
    compiled = gt.compile(lambda x: changing(x, next(counter)))
    with pytest.warns(UserWarning, match="because it uses counter"):
        for n in range(6):
            assert repr(compiled(gt.ones(1))) == repr(changing(gt.ones(1), n))


@pytest.mark.parametrize(
    "read", [lambda x: x.item(), lambda x: x[x > 0], lambda x: 1 if x > 0 else 0, print]
)
def test_reading_a_value_raises_with_the_users_line(device, read):
    steps = gt.zeros(1)

    @gt.compile
    def function(x):
        steps.add_scalar_(1)
        return read(x)

    with pytest.raises(gt.TraceError, match=rf"line \d+ of {__file__} \(`.*(read|lambda)"):
        function(gt.ones(1))
    assert steps.item() == 1 and (gt.ones(1) + 1).item() == 2


def test_a_cache_that_the_first_call_fills_is_fine(device):
    cache = {}

    def function(x):
        if not cache:
            cache["table"] = gt.arange(3.0) * 2
        return x + cache["table"]

    compiled = gt.compile(function)
    compiled.explain(gt.ones(3))
    assert cache.pop("table").tolist() == [0, 2, 4]
    assert [compiled(gt.full(3, float(n))).item(2) for n in range(5)] == [4, 5, 6, 7, 8]


def test_state_that_is_rebound_in_each_call_is_as_in_eager_code(device):
    state = argparse.Namespace(total=gt.zeros(1), history=[])

    @gt.compile
    def accumulate(x):
        state.total = state.total + x
        state.history.append(x * 2)

    with pytest.warns(UserWarning, match="stores a new tensor in state.total"):
        for n in range(6):
            accumulate(gt.full(1, float(n)))
    assert state.total.item() == 15 and [x.item() for x in state.history] == [0, 2, 4, 6, 8, 10]


def test_python_that_had_to_run_twice_for_one_call_is_refused():
    state, counter = gt.zeros(2), itertools.count()
    compiled = gt.compile(lambda x: x + state.add_scalar_(next(counter)))
    with pytest.raises(gt.TraceError, match="had to run twice, but it uses counter"):
        compiled(state)
    assert state.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:gt.compile")
def test_an_argument_without_tensors_is_the_callers_own():
    options = {"gain": 0.0}

    @gt.compile
    def function(given):
        options["gain"] = min(options["gain"] + 1, 4)
        return gt.ones(1) * given["gain"]

    assert [function(options).item() for _ in range(8)] == [1, 2, 3, 4, 4, 4, 4, 4]
    options["gain"] = 0.0
    assert function(options).item() == 1


@dataclasses.dataclass(eq=False)
class Task:
    data: object = None


@pytest.mark.parametrize("make", [Task, lambda: gt.ones(1), lambda: Task(gt.ones(1))])
@pytest.mark.parametrize("how", ["key", "is", "id"])
@pytest.mark.parametrize("first", [0, 1])
def test_an_argument_that_the_function_knows(make, how, first):
    known = make()
    weights, ids = {known: 4.0}, {id(known)}
    gain = {
        "key": lambda given: weights.get(given, 1.0),
        "is": lambda given: 4.0 if given is known else 1.0,
        "id": lambda given: 4.0 if id(given) in ids else 1.0,
    }[how]
    compiled = gt.compile(lambda given: gt.ones(1) * gain(given))
    for turn in (first, 1 - first, first):
        assert [compiled(known if turn else make()).item() for _ in range(3)] == [1 + 3 * turn] * 3


def test_a_returned_argument_is_the_callers_own():
    compiled = gt.compile(lambda state: (state, state.data * 2))
    for _ in range(4):
        state = Task(gt.ones(1))
        assert compiled(state)[0] is state


def test_batches_from_a_list_that_the_function_measures_share_a_trace():
    batches = [gt.ones(1) for _ in range(6)]
    compiled, traces = counting(lambda x: x / len(batches) * (x.dtype is gt.f32))
    assert [compiled(x).item() for x in batches] == [np.float32(1 / 6)] * 6 and len(traces) == 2


def test_explain_never_leaves_a_stored_tensor_without_values():
    w, state = gt.ones(1), {"average": gt.ones(1)}

    @gt.compile
    def step():
        state["average"] = (state["average"] + w.add_scalar_(2)) / 2

    with pytest.warns(UserWarning, match="has been run once"):
        assert step.explain().why_python == "it stores a new tensor in state['average']"
    step()
    step.explain()
    assert (w.item(), state["average"].item()) == (5, 3.5)


@pytest.mark.filterwarnings("ignore:gt.compile")
def test_explain_names_what_keeps_changing_between_calls():
    config = {"scale": 2.0, "step": 0}
    compiled = gt.compile(lambda x: x * config["scale"])
    for config["step"] in range(1, 8):
        compiled(gt.ones(1))
    config["step"] = 9
    assert compiled.explain(gt.ones(1)).why_python == "config keeps changing"


@pytest.mark.parametrize(
    ("function", "argument", "words"),
    [
        (lambda items: items.append(1), [gt.ones(1, device="cpu")], "changed a list"),
        (lambda array: gt.tensor(array), np.ones(1), "gt.tensor"),
        (lambda _: object(), 0, "returned"),
        ([].append, gt.ones(1, device="cpu"), "stores an argument"),
        (lambda _: [gt.ones(1), gt.ones(1, device="emulated")], 0, "emulated"),
    ],
)
def test_what_cannot_be_replayed_is_refused(function, argument, words):
    with pytest.raises(gt.TraceError, match=words):
        gt.compile(function)(argument)


def test_threads_take_turns():
    compiled, results = settled(lambda x: (x @ x).sum(0).softmax(0) + x[0], gt.ones((4, 4))), {}

    def work(n):
        with gt.Device("cpu"):
            results[n] = {compiled(gt.full((4, 4), float(n))).item(0) for _ in range(200)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {n + 0.25} for n in range(3)}
