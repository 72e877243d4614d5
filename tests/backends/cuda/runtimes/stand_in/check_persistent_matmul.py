"""The persistent matmul's descriptors get their scratch on the CuPy runtime, in graphs too."""

import numpy as np

import gputensor as gt
from gputensor.backends.cuda.planners import matmul as planner
from gputensor.backends.cuda.planners.matmul_choice import candidates
from gputensor.backends.cuda.tuning import tuner
from tests.backends.cuda.planners.harness import plan_for
from tests.backends.cuda.planners.test_matmul import case


def test_eagerly_and_in_a_graph(machine, monkeypatch):
    monkeypatch.setattr(planner, "choose_config", lambda plan, p: candidates(plan.gpu, p)[-1])
    rng = np.random.default_rng(0)
    weight = rng.integers(-2, 3, (24, 16)).astype(np.float32)
    w = gt.tensor(weight, dtype=gt.bf16, device="cuda")

    def layers(x):
        return ((x @ w.T).relu() @ w).sign() @ w.T

    compiled, graphs = gt.compile(layers), machine.graphs.launch_count
    for function in (layers, *[compiled] * 4):
        values = rng.integers(-1, 2, (136, 16)).astype(np.float32)
        got = function(x := gt.tensor(values, dtype=gt.bf16, device="cuda"))
        expected = np.sign(np.maximum(values @ weight.T, 0) @ weight) @ weight.T
        np.testing.assert_array_equal(got.cast(gt.f32).numpy(), expected)
    assert machine.graphs.launch_count > graphs
    assert compiled.explain(x).source.count("def matmul_persistent(") >= 1


def test_a_tuned_rival_is_checked_and_used(machine, monkeypatch):
    monkeypatch.setattr(tuner, "_WORTHWHILE", 2)  # the stand-in's clock finds them all alike
    monkeypatch.setattr(tuner, "ROUNDS", 1)
    x = gt.ones((24, 24), dtype=gt.bf16, device="cuda")
    tuning = x.device._backend.tuner
    monkeypatch.setattr(tuning, "uses_cache", False)
    gt.set_tuning(True)
    try:
        assert (x @ x).cast(gt.f32).tolist() == [[24.0] * 24] * 24
    finally:
        gt.set_tuning(False)
    [decision] = plan_for("h100", *case(24, 24, 24)).decisions
    assert tuning.chosen[decision.problem] in decision.candidates[1:]
