"""One benchmark case's end is not the others'."""

import json
import sys

import pytest

from benchmarks import runner
from tests.benchmarks import faulty_cases
from tests.benchmarks.helpers import ENV


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(load, limit):
        runner.run(load, tmp_path, limit)
        return json.loads((tmp_path / "results.json").read_text())

    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])
    return run


def test_a_kernels_crash_is_recorded_and_a_new_process_goes_on(run, monkeypatch):
    stand_in = [sys.executable, "-m", "tests.fake_driver", *runner.WORKER[1:]]
    monkeypatch.setattr(runner, "WORKER", stand_in)
    monkeypatch.setenv("GPUTENSOR_DEVICE", "cuda")
    report = run(faulty_cases.on_the_stand_in, 300)
    assert list(report["errors"]) == ["wrong", "crashes"] and report["unfinished"] == []
    assert "cudaErrorIllegalAddress" in report["errors"]["crashes"]
    first, second, third, mean = report["results"]["suite"]
    assert first["ours"] == second["ours"] != third["ours"]
    assert mean["ours"] == pytest.approx((first["ours"] ** 2 * third["ours"]) ** (1 / 3))
    assert mean["met"] is False


def test_a_case_that_dies_or_hangs_is_recorded_and_keeps_its_results(run):
    report = run(faulty_cases.dying, 3)
    assert report["errors"] == {
        "dies": "the process ended: killed by SIGKILL",
        "hangs": "hung for 3 s",
    }
    *rows, mean = report["results"]["suite"]
    assert [row["name"] for row in rows] == ["halfway", "last"]
    assert (mean["note"], mean["met"]) == ("2 of 3 cases", None)


def test_a_worker_that_cannot_start_is_not_started_for_ever(run):
    report = run(faulty_cases.unloadable, 300)
    assert report["errors"] == {"the worker": "the process ended: failed with status 1"}
