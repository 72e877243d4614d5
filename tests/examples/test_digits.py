import re
import runpy
from pathlib import Path

import pytest


def test_the_example_reads_97_percent_of_held_out_digits(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/digits.py"), run_name="__main__")
    assert float(re.search(r"held-out digits: ([\d.]+)%", capsys.readouterr().out)[1]) > 97
