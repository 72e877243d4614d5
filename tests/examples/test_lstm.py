import re
import runpy
import sys
from pathlib import Path

import pytest


def run(monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["lstm.py", *flags.split()])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/lstm.py"), run_name="__main__")


@pytest.mark.filterwarnings("error")  # as from a step that does not replay
def test_it_learns_what_only_its_state_can_tell(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("aaaaaé\n" * 3000, "utf-8-sig", newline="\r\n")
    run(monkeypatch, "--text text --steps 150 --batch 8 --context 4 --width 16 --lr 0.03")
    out = capsys.readouterr().out
    # From the last character alone it would take 0.52 bits.
    assert float(re.search(r"held out: ([\d.]+)", out)[1]) < 0.25
    assert out.count("\naaaaaé") > 35


def test_too_little_text_is_refused(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, "--batch 100000")
    assert "need 130,000,000 characters" in capsys.readouterr().err
