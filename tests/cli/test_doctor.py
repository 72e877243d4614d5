import argparse
import re

import pytest

from gputensor.backends.cpu.backend import CpuBackend
from gputensor.backends.cuda.compiling.ptxas import choose_ptxas
from gputensor.cli import doctor
from tests import fake_driver

DOCTOR = "import sys; from gputensor.cli import doctor; sys.exit(doctor.run(None))"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def report(**settings):
    """The exit status, the text beside each label, and the problems."""
    result = fake_driver.run("-c", DOCTOR, **settings)
    assert result.stderr == ""
    table, _, ending = result.stdout.partition("\n\n")
    lines = {line[:10].strip(): line[11:] for line in table.splitlines()}
    problems = re.findall("Problem: (.*)", ending)
    assert (ending == "No problems found.\n") == (not problems)
    return result.returncode, lines, problems


def test_healthy_gpus_are_each_checked():
    status, lines, problems = report(arch=[90, 80], driver="13.1", memory=16 << 30)
    assert (status, problems) == (0, [])
    assert lines["driver"] == "runs CUDA up to 13.1"
    assert lines["GPU 1"] == "Stand-in sm_80, sm_80, 108 multiprocessors, 16 GiB"
    assert lines["cuda:0"].startswith("ok") and lines["cuda:1"].startswith("ok")
    assert lines["default"] == "cuda:0, the first usable GPU"
    for index, arch in enumerate((90, 80)):
        ptxas = choose_ptxas(arch, 13)
        assert lines[f"ptxas {index}"].startswith(f"{ptxas.version}, {ptxas.path}")
        assert ("miscompiles" in lines[f"ptxas {index}"]) == (arch == 90 and ptxas.version < "13.3")
    assert re.fullmatch(r"14\.\d+\.\d+ \(cupy-cuda1[23]x\)", lines["CuPy"])
    assert "emulated" not in lines


def test_without_a_gpu_the_emulated_device_is_checked():
    status, lines, problems = report(env=NO_GPU, hide=["cupy"])
    assert (status, problems) == (0, [])
    assert lines["emulated"].startswith("ok")
    assert lines["default"] == "cpu, because there is no GPU"


def test_the_base_install_is_healthy_without_a_gpu():
    status, lines, problems = report(env=NO_GPU, hide=["cupy", "triton"])
    assert (status, problems) == (0, [])
    assert lines["CuPy"] == lines["Triton"] == "not installed"
    assert lines["cpu"].startswith("ok")
    assert 'pip install "triton' in lines["emulated"]


def test_gpus_without_the_packages_get_the_command():
    status, lines, problems = report(hide=["cupy", "triton"], gpus=1)
    assert (status, lines["cuda:0"]) == (1, "FAILED")
    assert lines["default"] == "cpu, because no GPU is usable"
    [problem] = problems
    assert problem.endswith('`pip install "cupy-cuda12x>=14.2,<14.4" "triton>=3.6,<3.10"`')


def test_an_old_driver_is_a_problem():
    status, _, [problem] = report(driver="11.8", hide=["cupy", "triton"])
    assert status == 1
    assert "runs only CUDA 11.8; install driver 525" in problem


@pytest.mark.parametrize(
    ("name", "default", "problem"),
    [
        ("cpu", "cpu, because GPUTENSOR_DEVICE names it", None),
        ("gpu", "FAILED", "GPUTENSOR_DEVICE: 'gpu' is not a device"),
        ("cuda", "FAILED", "cuda:0 is not usable: CUDA_VISIBLE_DEVICES='' hides every GPU"),
    ],
)
def test_the_device_variable_is_checked(name, default, problem):
    env = {**NO_GPU, "GPUTENSOR_DEVICE": name}
    status, lines, problems = report(env=env, hide=["cupy", "triton"])
    assert (status, lines["default"]) == (1 if problem else 0, default)
    assert problems[0].startswith(problem) if problem else not problems


def test_a_wrong_result_is_a_problem(monkeypatch, capsys):
    def fill_with_zeros(_backend, _primitive, _inputs, outputs, _scalars):
        outputs[0]._storage._array[:] = 0

    monkeypatch.setattr(CpuBackend, "run", fill_with_zeros)
    doctor.add_arguments(parser := argparse.ArgumentParser())
    assert doctor.run(parser.parse_args([])) == 1
    assert "Problem: cpu gave a wrong result" in capsys.readouterr().out
