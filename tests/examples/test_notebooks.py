"""The example notebooks run, and end where their text says."""

import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder):
    """What it printed, and its HTML."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=900, coalesce_streams=True).execute(cwd=folder)
    nbformat.write(notebook, folder / f"{name}.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, "".join(output.get("data", {}).get("text/html", "") for output in outputs)


def test_first_steps(tmp_path):
    printed, html = run("first_steps", tmp_path)
    assert float(re.search(r"([\d.]+)% of the held-out", printed)[1]) > 97
    assert "out of range" in printed
    views = ("histogram", "heat map", "17,283 parameters", "line chart", "Plan", "of roofline")
    assert [view for view in views if view not in html] == []


@pytest.mark.hub
def test_fine_tuning(tmp_path):
    printed, html = run("fine_tuning", tmp_path)
    assert "Where is the spare key? Under the blue flowerpot.\n" in printed
    assert "460,800 trained" in html


def test_writing_a_kernel(tmp_path):
    printed, html = run("writing_a_kernel", tmp_path)
    assert "the gradient is right: True" in printed and "the slope is 2.00" in printed
    assert all(part in printed for part in ("snake_kernel", "tl.store(y_ptr", "y_ptr"))
    assert "snake_grad_kernel" in html


@pytest.mark.hub
def test_pytorch_model(tmp_path):
    printed, html = run("pytorch_model", tmp_path)
    assert "8 of 8 held-out" in printed and "differ by 0.0000" in printed
    assert 10 < float(re.search(r"need ([\d.]+) of 25.8 GB", printed)[1]) < 25
    assert "BertEmbeddings" in html
