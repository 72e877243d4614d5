"""Starts real MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cli.commands import CHECKOUT, Result

SECONDS = 480
ON_STAND_IN = "-m", "tests.fake_driver", "-m", "tests.fake_driver.nccl"


def start(ranks, *arguments, device="cpu", cwd=None):
    """`python *arguments` on each rank."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)]))
    env = {**os.environ, "PYTHONPATH": path, "GPUTENSOR_DEVICE": device}
    if arguments[:2] == ON_STAND_IN[:2]:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    return subprocess.Popen(
        [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)],
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    )


def finish(job):
    try:
        out, err = job.communicate(timeout=SECONDS)
    finally:
        job.kill()  # the ranks go with their launcher
    return Result(job.returncode, out, err)


def run(ranks, *arguments, **options):
    return finish(start(ranks, *arguments, **options))


def check(ranks, *options, device="cpu", through=()):
    """Run the tests of the folder `ranks` on every rank."""
    files = sorted(Path(__file__).with_name("ranks").glob("check_*.py"))
    pytest = "-m", "pytest", "-xq", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"
    status, out, err = run(ranks, *through, *pytest, *options, *files, device=device, cwd=CHECKOUT)
    assert status == 0 and out.count(" passed") == ranks, out + err
