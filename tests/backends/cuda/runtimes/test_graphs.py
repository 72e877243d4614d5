"""CUDA graphs and the kernel cache, on the real CuPy package with a stand-in for the driver."""

from gputensor.backends.cuda.startup import cupy_packages
from tests import fake_driver

INNER_TESTS = [
    "tests/backends/cuda/runtimes/stand_in/check_graphs.py",
    "tests/backends/cuda/runtimes/stand_in/check_compiled_step.py",
    "tests/backends/cuda/runtimes/stand_in/check_persistent_matmul.py",
    "tests/backends/cuda/test_backend.py",
    "tests/backends/cuda/runtimes/test_early_start.py",
]


def test_captures_and_replays():
    options = ["-q", "-p", "no:cacheprovider", "-k", "not emulated"]
    result = fake_driver.run("-m", "pytest", *options, *INNER_TESTS)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


def test_a_real_run_finds_what_a_dry_run_compiled_on_a_driver_that_needs_the_other_ptxas(tmp_path):
    work = "(gt.tensor([1.0, 2.0]) * 3.0)"
    dry = f"import gputensor as gt\nwith gt.dry_run('b200', compile_kernels=True): {work}"
    env = {"TRITON_CACHE_DIR": str(tmp_path)}
    assert fake_driver.run("-c", dry, env=env, hide=["cupy"], gpus=0).stderr == ""
    compiled = set(tmp_path.rglob("*.cubin"))
    assert compiled
    driver = "13.0" if "cupy-cuda13x" in cupy_packages() else "12.8"
    real = f"import gputensor as gt; print({work}.tolist(), gt.default_device())"
    result = fake_driver.run("-c", real, env=env, arch=100, driver=driver)
    assert (result.stdout, result.stderr) == ("[3.0, 6.0] cuda:0\n", "")
    assert set(tmp_path.rglob("*.cubin")) == compiled
