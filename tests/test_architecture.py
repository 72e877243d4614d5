"""The fused op that docs/architecture.md walks through works as it is written there."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# A numbered step: the first file that it names, and its indented block of code.
STEP = re.compile(r"^\*\*\d\. [^`]*`(\S+\.py)`(?:.+\n)+\n((?:    .*\n|\n)+)", re.M)
USES_THE_KERNEL = """
def test_it_is_not_decomposed(device):
    from gputensor.core.primitives import Softcap

    assert gt.Device(device)._backend.supports(Softcap())
"""


def test_the_fused_op_works_in_a_copy_of_the_package(tmp_path):
    pytest.importorskip("triton")
    steps = STEP.findall((ROOT / "docs" / "architecture.md").read_text("utf-8"))
    assert len(steps) == 6
    *sources, (_, test) = steps
    shutil.copytree(ROOT / "gputensor", tmp_path / "gputensor")
    for path, code in sources:
        with (tmp_path / "gputensor" / path).open("a", encoding="utf-8") as file:
            file.write("\n" + textwrap.dedent(code))
    (tmp_path / "test_softcap.py").write_text(textwrap.dedent(test) + USES_THE_KERNEL, "utf-8")
    search = [str(tmp_path), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "tests.conftest", "test_softcap.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "test_softcap[emulated] PASSED" in run.stdout
