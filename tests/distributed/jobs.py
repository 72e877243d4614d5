"""Starts real MPI ranks on this machine."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gputensor.backends.cuda.runtimes.nccl import load_nccl
from gputensor.distributed import DistributedError
from tests.cli.commands import CHECKOUT, Result

SECONDS = 480
ON_STAND_IN = "-m", "tests.fake_driver", "-m", "tests.fake_driver.nccl"


def start(ranks, *arguments, device="cpu", cwd=None):
    """`python *arguments` on each rank."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not (mpiexec and find_spec("mpi4py")):
        pytest.skip("needs mpiexec and mpi4py")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)]))
    env = {**os.environ, "PYTHONPATH": path, "GPUTENSOR_DEVICE": device}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # each rank would import them all
    if arguments[:2] == ON_STAND_IN[:2]:
        if not (shutil.which("cc") and find_spec("cupy")):
            pytest.skip("the stand-in for NCCL needs a C compiler and CuPy")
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


def skip_without_nccl():
    try:
        load_nccl()
    except DistributedError as error:
        pytest.skip(str(error))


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
    pytest = "-m", "pytest", "-xq", "-p", "no:cacheprovider"
    status, out, err = run(ranks, *through, *pytest, *options, *files, device=device, cwd=CHECKOUT)
    assert status == 0 and out.count(" passed") == ranks, out + err
