"""Tuning and the persistent matmul on the real CuPy package, with a stand-in for the driver."""

import json
from functools import partial

import pytest

import gputensor as gt
from benchmarks import tune
from tests import fake_driver


def test_the_command_writes_a_table(tmp_path):
    result = fake_driver.run("-m", "benchmarks.tune", "--smoke", "--out", tmp_path, arch=80)
    assert result.returncode == 0, result.stdout + result.stderr
    table = json.loads((tmp_path / "sm_80x108.json").read_text())
    assert [choice[:7] for choice in table["choices"].values()] == ["Choice("]


def test_the_command_needs_a_gpu(tmp_path):
    result = fake_driver.run("-m", "benchmarks.tune", "--out", tmp_path, gpus=0)
    assert result.returncode == 1 and "cuda" in result.stderr and "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_production_shapes_reach_every_tuned_kernel():
    with gt.dry_run("h100") as report:
        for work in tune.workloads(smoke=False):
            work()
    tuned = {"matmul_persistent", "attention", "attention_key_gradients", "convolve", "correlate"}
    assert tuned <= set(report.kernels)
    assert report.peak_bytes < 10e9  # and the tuner copies one op's tensors


@pytest.mark.parametrize(("early_seconds", "expected"), [(0.9, True), (1.0, False)])
def test_the_step_decides_whether_launches_start_early(monkeypatch, early_seconds, expected):
    monkeypatch.setattr(tune, "build", partial(tune.build, layers=1))
    with gt.dry_run("h100"):
        backend, replayed = gt.default_device()._backend, []

        def capture(launches):
            return lambda: replayed.append(launches[0].launch.early)

        def timed(work):
            work()
            return partial(float, early_seconds if replayed[-1] else 1.0)

        backend.runtime.capture, backend.timed = capture, timed
        backend.tuner.starts_early = lambda: backend.tuner.chosen[tune.EARLY_START] == "True"
        assert tune.is_early_start_faster(backend) == expected
