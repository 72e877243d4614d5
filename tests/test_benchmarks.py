"""The benchmarks and the GPU script run, so that a typo cannot waste time on a GPU."""

import json
import subprocess
import sys
import time
from functools import partial

import gputensor as gt
from benchmarks import on_gpu, reference_step, short_pass


def test_every_row_agrees_with_pytorch_on_the_emulator(tmp_path):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "benchmarks", "--device=emulated", f"--json={report}"]
    subprocess.run(command, cwd=on_gpu.ROOT, check=True)
    rows = json.loads(report.read_text())["rows"]
    assert len(rows) > 10 and all(list(row) == ["shapes"] for row in rows.values())


def test_the_reference_step_is_measured_and_counted(monkeypatch):
    tiny = partial(gt.models.GPT2Config, vocab_size=32, n_embd=8, n_head=1)
    for name, value in {"GPT2Config": tiny, "BATCH": 2, "CONTEXT": 4}.items():
        monkeypatch.setattr(reference_step, name, value)
    assert "tokens/s" in reference_step.measure(compiled=True, device="cpu")
    assert "launches" in reference_step.count("h100", compiled=False)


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
