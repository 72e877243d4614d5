"""The benchmarks and the GPU script run, so that a typo cannot waste time on a GPU."""

import json
import subprocess
import sys
import time

import pytest

import gputensor as gt
from benchmarks import growth, on_gpu, short_pass, single_ops


def run_benchmarks(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, f"--out={folder}"]
    subprocess.run(command, cwd=on_gpu.ROOT, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("suite", "count"), [("gpu-ops", 39), ("gpu-models", 4)])
def test_the_gpus_cases_agree_with_pytorch_on_the_emulator_and_give_no_times(
    tmp_path, suite, count
):
    report = run_benchmarks(tmp_path, suite, "--smoke")
    assert (len(report["checked_only"]), report["results"], report["errors"]) == (count, {}, {})


def test_figures_are_written_with_their_machine_and_verdict(tmp_path):
    report = run_benchmarks(tmp_path, "counts", "--match=eager")
    assert {"cpu", "gpu", "commit", "numpy", "torch"} <= report["machine"].keys()
    assert [row["met"] for row in report["results"]["counts"]] == [True, True]
    assert "| 62.0 GB, the budget |" in (tmp_path / "results.md").read_text("utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_is_never_timed():
    wrong = single_ops.Op([(8,)], lambda x: x * 1.01, lambda x: x)
    with pytest.raises(ArithmeticError, match=r"differ by 0\.01"):
        single_ops._checked(wrong, "cpu")


@pytest.mark.parametrize("name", growth.ALL)
def test_memory_and_traffic_grow_no_faster_than_the_size(name):
    scaled = growth.ALL[name]
    # A short traced chain fits one kernel, and then moves the same bytes at any depth.
    small = scaled.usual if "traced" in name else max(scaled.usual // 16, 1)
    sizes = small, 10 * small
    few, many = (growth.counted(scaled, size) for size in sizes)
    assert all(few[what] < many[what] <= 12.5 * few[what] for what in few), (few, many)


def test_the_sanitizers_pass_is_clean_under_the_emulators_checks():
    with gt.Device("emulated"):
        assert short_pass.launch_everything(gt.bf16) > 0


def test_the_gpu_script_carries_on_after_a_failure_and_stops_a_stage_that_hangs(
    tmp_path, monkeypatch
):
    python = [sys.executable, "-c"]
    stages = {
        "fails": [[*python, "raise SystemExit(3)"]],
        "missing": [["no-such-program"]],
        "passes": [[*python, "import gputensor; print('imported')"]],
    }
    monkeypatch.setattr(on_gpu, "stages", lambda out: stages)
    monkeypatch.setattr(sys, "argv", ["on_gpu.py", f"--out={tmp_path}"])
    assert on_gpu.main() == 1
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [stage["outcome"] for stage in summary.values()] == [
        "failed with status 3",
        "no-such-program is not on PATH",
        "passed",
    ]
    assert "imported" in (tmp_path / "passes.log").read_text()
    with (tmp_path / "hangs.log").open("w") as log:
        sleep = [*python, "import time; time.sleep(600)"]
        assert on_gpu.run(sleep, log, deadline=time.monotonic()) == "ran out of time"


def test_the_sanitizers_pass_reaches_the_large_kernels():
    with gt.dry_run("h100") as report, pytest.raises(gt.MetaTensorError):
        short_pass.launch_everything(gt.bf16)
    assert {"matmul", "matmul_persistent", "attention"} <= report.kernels.keys()
