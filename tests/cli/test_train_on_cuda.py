"""Training on the `cuda` device, through the real CuPy package on a stand-in for the driver."""

import pytest

from tests import fake_driver
from tests.cli.commands import TINY, losses_in, succeed


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-4), ("bf16", 2e-2)])
def test_training_gives_the_losses_of_the_cpu(tmp_path, text, arch, dtype, tolerance):
    """The stand-in runs a kernel only from a cubin that was compiled for its architecture."""
    command = "train", text, *TINY, "--steps", 3, "--dtype", dtype
    succeed(*command, "--log", "cpu.log", "--device", "cpu")
    flags = "--log", "cuda.log", "--out", "run"
    result = fake_driver.run("-m", "gputensor", *command, *flags, arch=arch, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"on cuda:0 in {dtype}" in result.stdout
    assert losses_in("cuda.log") == pytest.approx(losses_in("cpu.log"), abs=tolerance)
    assert "Resuming after step 3" in succeed("train", "--resume", "--out", "run")
