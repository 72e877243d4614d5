"""`benchmarks/on_gpu.py` as a process, with real children that fail, hang and start daemons."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from benchmarks import on_gpu, suites
from benchmarks.jobs import Job, Scheduler
from tests.benchmarks.helpers import ENV, HANG, text_of, wait_until

FILES = ["results.zip", "summary.json", "summary.md"]

# The real script, with other stages. Each is a program and the options of its job.
SCRIPT = """
import json, sys
from benchmarks import on_gpu
on_gpu.has_driver = lambda: True

stages = json.loads(sys.argv.pop(1))
on_gpu.GROUPS["first"] = list(stages)
on_gpu.stages = lambda work, smoke: [on_gpu.Job(k, c, **more) for k, (c, more) in stages.items()]
sys.exit(on_gpu.main())
"""


def python(code, **options):
    return [sys.executable, "-c", code], options


@pytest.fixture
def start(tmp_path):
    def start(stages, *flags):
        command = [sys.executable, "-c", SCRIPT, json.dumps(stages), *flags]
        env = ENV | {"OUT": str(tmp_path / "out"), "TMPDIR": str(short)}
        started.append(subprocess.Popen(command, env=env, start_new_session=True))
        return started[-1]

    started, short = [], Path(tempfile.mkdtemp())  # a killed script leaves its logs there
    yield start
    for process in started:
        process.kill()
        process.wait()
    shutil.rmtree(short)


def outcomes(out):
    summary = json.loads((out / "summary.json").read_text())
    return {name: stage["outcome"] for name, stage in summary.items()}


def archived(out, name):
    with zipfile.ZipFile(out / "results.zip") as archive:
        return archive.read(name) if name in archive.namelist() else b""


def test_stages_go_on_after_failures_and_leave_three_small_files(start, tmp_path):
    stages = {
        "fails": python("print('the cause'); raise SystemExit(3)"),
        "missing": (["no-such-program"], {}),
        "hangs": python(HANG, limit=1),
        "floods": python("import os; print(os.urandom(10_000_000).hex(), 'the end')"),
        "passes": python("import gputensor", after=["fails", "hangs"]),
    }
    assert start(stages).wait(300) == 1
    out = tmp_path / "out"
    assert outcomes(out) == {
        "fails": "failed with status 3",
        "missing": "no-such-program is not on PATH",
        "hangs": "hung for 1 s",
        "floods": "passed",
        "passes": "passed",
    }
    assert sorted(os.listdir(out)) == FILES and (out / "results.zip").stat().st_size < 4 << 20
    assert "\nthe cause\n" in text_of(out / "summary.md")
    assert archived(out, "floods/log.txt").endswith(b"the end\n")


def test_one_deadline_covers_all_stages_and_earlier_results_stay(start, tmp_path):
    assert start({"earlier": python("print(6 * 7)")}).wait(300) == 0
    stages = {"hangs": python(HANG), "later": python("pass", after=["hangs"])}
    assert start(stages, "--minutes=0.03").wait(300) == 1
    expected = {"earlier": "passed", "hangs": "ran out of time", "later": "not started"}
    assert outcomes(tmp_path / "out") == expected
    assert archived(tmp_path / "out", "earlier/log.txt").endswith(b"42\n")


@pytest.mark.parametrize(
    ("number", "outcome"), [(signal.SIGKILL, "unfinished"), (signal.SIGTERM, "stopped by SIGTERM")]
)
def test_a_killed_script_leaves_its_results_and_no_process(start, tmp_path, number, outcome):
    """One stage has started a daemon, and is paused for the other's turn."""
    ready, out = tmp_path / "ready", tmp_path / "out"
    with_daemon = f"""
import os
if not (child := os.fork()):
    os.setsid()
    if daemon := os.fork():
        print("pid", os.getppid(), "pid", daemon)
        os._exit(0)
else:
    os.waitpid(child, 0)
    open({str(ready)!r}, "w")
{HANG}
"""
    in_its_turn = f"""
import os, time, benchmarks.jobs
while not os.path.exists({str(ready)!r}):
    time.sleep(0.05)
with benchmarks.jobs.turn():
    print("pid", os.getpid())
    {HANG}
"""

    def pids():
        logs = (archived(out, f"{name}/log.txt").decode() for name in ("paused", "timing"))
        return re.findall(r"pid (\d+)", "".join(logs))

    script = start({"paused": python(with_daemon), "timing": python(in_its_turn)})
    wait_until(lambda: (out / "summary.md").exists() and len(pids()) == 3)
    assert all(Path("/proc", pid).exists() for pid in pids())
    os.killpg(script.pid, number)
    script.wait(120)
    wait_until(lambda: not any(Path("/proc", pid).exists() for pid in pids()))
    assert outcomes(out) == {"paused": outcome, "timing": outcome}


def run_jobs(folder, gigabytes, **stages):
    jobs = [Job(name, command, **options) for name, (command, options) in stages.items()]
    scheduler, together = Scheduler(jobs, folder, gigabytes, ENV, folder), set()
    try:
        while scheduler.advance():
            together.add(" ".join(job.name for job in jobs if job.outcome == "unfinished"))
    finally:
        scheduler.stop("stopped")
    return [job.outcome for job in jobs], together


def test_others_are_paused_for_a_turn_and_go_on_even_if_its_holder_dies(tmp_path):
    ticking = """
import os, time
while not os.path.exists("done"):
    print("tick", flush=True)
    time.sleep(0.005)
"""
    timing = """
import os, time, benchmarks.jobs
def ticks():
    time.sleep(0.2)
    return open("ticking/log.txt").read().count("tick\\n")
while not ticks():
    pass
with benchmarks.jobs.turn():
    paused_at = ticks()
    assert ticks() == paused_at
while ticks() == paused_at:
    pass
with benchmarks.jobs.turn():
    open("done", "w")
    os.kill(os.getpid(), 9)
"""
    stages = {"ticking": python(ticking, limit=60), "timing": python(timing, limit=60)}
    assert run_jobs(tmp_path, 0, **stages)[0] == ["passed", "killed by SIGKILL"]


def test_stages_overlap_as_far_as_the_gpus_memory_allows(tmp_path):
    def needing(gigabytes):
        return python("import time; time.sleep(0.5)", gigabytes=gigabytes)

    ended, together = run_jobs(tmp_path, 50, a=needing(30), b=needing(60), c=needing(20))
    assert ended == ["passed"] * 3 and "a c" in together
    assert [names for names in together if "b" in names] == ["b"]


def test_the_commands_run_every_stage_and_model_once():
    jobs = on_gpu.stages(Path(), smoke=False)
    assert sorted(on_gpu.expanded(["all"])) == sorted(job.name for job in jobs)
    assert set(on_gpu.expanded(["doctor", "tests", "sanitizer", "ops", "models", "tune"])) < {
        job.name for job in jobs
    }
    flags = [flag for job in jobs for flag in job.command]
    matches = [flag.removeprefix("--match=") for flag in flags if flag.startswith("--match=")]
    cases = suites.gpu_training("cuda")
    assert [[name for name in cases if match in name] for match in matches] == [[n] for n in cases]


def test_the_script_runs_from_a_bare_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("gputensor", "benchmarks", "tests/fake_driver"):
        shutil.copytree(on_gpu.ROOT / name, checkout / name)
    (checkout / "tests/__init__.py").touch()
    # Without `site` the script itself can import no package, and so no installed gputensor.
    command = [sys.executable, "-S", checkout / "benchmarks/on_gpu.py", "train", "profile", "tune"]
    env = {name: value for name, value in os.environ.items() if name != "OUT"}
    subprocess.run([*command, "--smoke"], cwd=tmp_path, env=env, check=True, timeout=600)
    out = checkout / "gpu-results/smoke"
    summary = text_of(out / "summary.md")
    assert summary.count("- Good: ") == 3 and "ops on emulated, not timed" in summary
    assert json.loads(archived(out, "tuning/sm_90x132.json"))["choices"]


def test_without_a_gpu_it_names_smoke(monkeypatch, capsys):
    monkeypatch.setattr(on_gpu, "has_driver", lambda: False)
    monkeypatch.setattr(sys, "argv", ["on_gpu.py"])
    with pytest.raises(SystemExit):
        on_gpu.main()
    assert "pass --smoke" in capsys.readouterr().err
