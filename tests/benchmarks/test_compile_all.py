"""benchmarks.compile_all goes on where it stopped, and names what fails."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import compile_all
from benchmarks.compile_all import key_of
from benchmarks.production import WORKLOADS, candidates_of, launches_of
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Const
from tests.backends.cuda.kernels import floor_launch, scale_launch
from tests.edited_kernels import edited

H100 = KNOWN_GPUS["h100"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command as if its workload had these launches, and gives its status and output."""

    def run(*launches, flags=("--arch", "90")):
        monkeypatch.setattr(compile_all, "candidates_of", lambda *_: launches)
        arguments = ["--workload", "sums", "--progress", str(tmp_path / "progress"), *flags]
        return compile_all.main(arguments), capsys.readouterr().out

    return run


def test_every_architecture_has_a_gpu():
    archs = {KNOWN_GPUS[name].arch: name for name in compile_all.GPUS.values()}
    assert archs == compile_all.GPUS
    assert set(archs) == {gpu.arch for gpu in KNOWN_GPUS.values()}


def test_candidates_include_the_defaults_and_those_that_follow_from_a_rival():
    launches = list(candidates_of(WORKLOADS["f32-linear"], "h100"))
    assert set(map(variant_of, launches_of(WORKLOADS["f32-linear"], "h100"))) < set(
        map(variant_of, launches)
    )
    # Only where the tuner tries leaving b transposed does it meet the blocks for that.
    products = (dict(zip(x.kernel.arg_names, x.arguments)) for x in launches if x.multiply_adds)
    unturned = [x for x in products if x["b"][0].operand.strides[-2] == 1]
    assert len({x["BLOCK_M"] for x in unturned}) > 1


def test_only_what_has_changed_is_compiled_again(run):
    scale, floor = scale_launch(4096), floor_launch()
    assert "2 variants, 0 compiled now" in run(scale, floor, flags=["--arch", "90", "--count"])[1]
    assert "2 variants, 2 compiled now, 0 failed" in run(scale, floor, scale_launch(8192))[1]
    status, printed = run(scale, floor)
    assert status == 0 and "2 variants, 0 compiled now" in printed
    changed = replace(floor, kernel=edited(floor.kernel, "0.5", "0.25"))
    assert "2 variants, 1 compiled now" in run(scale, changed)[1]
    assert "4 variants, 2 compiled now" in run(scale, floor, flags=["--arch", "80", "90"])[1]


def test_the_key_covers_a_function_that_is_an_argument_and_the_settings():
    scale, floor = scale_launch(4096), floor_launch()
    epilogues = floor.kernel, edited(floor.kernel, "0.5", "0.25")
    launches = [replace(scale, arguments=(*scale.arguments[:-1], Const(x))) for x in epilogues]
    launches += [scale, scale_launch(4095), replace(scale, warps=8), replace(scale, fma=False)]
    assert len({key_of(launch, H100) for launch in launches}) == len(launches)


def test_a_failure_is_named_on_every_run(run):
    for compiled in 2, 1:
        status, printed = run(scale_launch(4096, block=1000), floor_launch())
        assert status == 1 and f"2 variants, {compiled} compiled now, 1 failed" in printed
        assert "FAILED scale for sm_90 in sums (BLOCK=1000, 4 warps, 3 stages): Compil" in printed


def test_a_crash_fails_only_its_variant(run, monkeypatch):
    def crash_on_scale(launch, gpu):
        if launch.kernel.__name__ == "scale":
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(compile_all, "fault_of", crash_on_scale)
    status, printed = run(scale_launch(4096), floor_launch(), flags=["--arch", "90", "--jobs", "1"])
    assert status == 1 and "2 compiled now, 1 failed" in printed
    assert "FAILED scale" in printed and "ended with status -9" in printed


def test_a_pattern_that_matches_nothing_is_no_pass(run):
    with pytest.raises(SystemExit, match="2"):
        run(floor_launch(), flags=["--arch", "90", "--kernel", "scael"])


def test_a_killed_run_goes_on_where_it_stopped(tmp_path):
    progress = tmp_path / "progress"
    command = [sys.executable, "-m", "benchmarks.compile_all", "--progress", progress, "--jobs=1"]
    command += ["--arch", "75", "--workload", "indexing"]
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    settings = {"cwd": Path(__file__).parents[2], "env": env, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **settings) as first:
        while first.poll() is None and not (progress.exists() and progress.read_text()):
            time.sleep(0.01)
        first.kill()
        total = int(first.stdout.read().split()[1])  # the pipe ends only when the worker has too
    done = len(progress.read_text().split())
    assert 0 < done < total
    with progress.open("a") as file:
        file.write("\n12ab")  # as if the kill had cut a line short
    printed = subprocess.check_output(command, **settings)
    assert f"{total} variants, {total - done} compiled now, 0 failed" in printed
    assert f"{total} variants, 0 to compile" in subprocess.check_output(command, **settings)
