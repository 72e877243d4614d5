"""The GPU script's pytest command, on tests that hang, crash and fail."""

import subprocess

from benchmarks.on_gpu import pytest_command
from benchmarks.processes import Child
from tests.benchmarks.helpers import ENV, HANG, text_of, wait_until


def command_for(folder, tests, *flags):
    (folder / "test_it.py").write_text(f"import os, pytest\ndef hang(): {HANG}\n{tests}")
    return pytest_command(folder, "-p", "tests.conftest", "--numprocesses=1", *flags)


def test_a_test_that_hangs_or_crashes_is_named_and_the_others_go_on(tmp_path):
    tests = """
@pytest.fixture
def hangs_later():
    yield
    hang()

def test_hangs(): hang()
def test_crashes(): os.kill(os.getpid(), 9)
def test_passes(): pass
def test_skips(): pytest.skip()
def test_fails_then_hangs(hangs_later): raise ValueError("wrong sum")
"""
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    command = command_for(tmp_path, tests, "--time-limit=3")
    done = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, timeout=300)
    counts, _, *failures = text_of(tmp_path / "results.md").splitlines()
    assert (done.returncode, counts) == (
        1,
        "5 tests: 1 passed, 3 failed, 1 skipped, 0 not finished",
    )
    assert sorted(failures) == [
        "- Failed: test_broken.py: E   ModuleNotFoundError: No module named 'no_such_package'",
        "- Failed: test_it.py::test_crashes: its process died",
        "- Failed: test_it.py::test_fails_then_hangs: ValueError: wrong sum; hung for 3 s",
        "- Failed: test_it.py::test_hangs: hung for 3 s",
    ]
    assert b"in test_hangs" in done.stderr  # the stack shows which line


def test_a_killed_run_has_logged_its_failures_and_tried_each_function(tmp_path):
    tests = """
@pytest.mark.parametrize("n", range(5))
def test_many(n): pass
def test_fails(): assert 1 + 1 == 3
def test_hangs(): hang()
"""
    with (tmp_path / "log").open("w") as log:
        run = Child(command_for(tmp_path, tests), cwd=tmp_path, env=ENV, stdout=log)
    try:
        wait_until(lambda: "running: test_it.py::test_hangs" in text_of(tmp_path / "results.md"))
    finally:
        run.stop()
    assert text_of(tmp_path / "results.md").splitlines()[:3] == [
        "7 tests: 1 passed, 1 failed, 0 skipped, 5 not finished",
        "",
        "- Failed: test_it.py::test_fails: assert (1 + 1) == 3",
    ]
    assert "def test_fails(): assert 1 + 1 == 3" in text_of(tmp_path / "log")


def test_a_kernels_crash_is_printed_and_costs_no_other_test(tmp_path):
    tests = """
import types, gputensor as gt
pytestmark = pytest.mark.gpu

def crashed():
    raise gt.DeviceError("an illegal " + "address")

def test_crashes():
    runtime = types.SimpleNamespace(synchronize=crashed)
    gt.Device("cuda")._started = types.SimpleNamespace(runtime=runtime)

def test_passes(): pass
"""
    command = command_for(tmp_path, tests, "--device=cuda")
    done = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, timeout=300)
    assert text_of(tmp_path / "results.md").startswith("2 tests: 1 passed, 1 failed")
    assert b"test_crashes: an illegal address" in done.stderr
