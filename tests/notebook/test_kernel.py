"""A real Jupyter kernel stays usable, and frees a failed step's tensors."""

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

SETUP = """
import gc, os, signal, time
import gputensor as gt

gc.disable()
gt.set_default_device("{device}")
w = gt.ones((64, 64), requires_grad=True)

def step(fail):
    hidden = (w * w).tanh()
    loss = hidden.exp().sum() + fail(hidden)
    return loss.item()

def interrupt(hidden):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)

def wrapped(hidden):
    try:
        return step(lambda inner: inner[[99]].sum())
    except IndexError as error:
        raise ValueError("no such token") from error

def interrupted_backward():
    op = gt.custom_op(lambda x: (x + 1, ()), interrupt)
    op((w * w).tanh()).exp().sum().backward()

def with_a_closure(hidden):
    return (lambda: hidden[[99]].sum().item())()

step(lambda hidden: hidden[[0]].sum())
held = gt.memory_stats().allocated_bytes
"""
FAILURES = {
    "step(lambda hidden: gt.zeros(2**46))": "OutOfMemoryError",
    "step(lambda hidden: hidden[[99]].sum())": "IndexRangeError",
    "step(with_a_closure)": "IndexRangeError",
    "step(interrupt)": "KeyboardInterrupt",
    "interrupted_backward()": "KeyboardInterrupt",
    "%run -i script.py": "KeyboardInterrupt",
    "step(wrapped)": "ValueError",
}
AFTERWARDS = "print(gt.memory_stats().allocated_bytes - held, step(lambda hidden: 0) > 0)"


def outputs_of(*cells):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(
        notebook, allow_errors=True, coalesce_streams=True, timeout=300
    ).execute()
    return [cell.outputs for cell in notebook.cells]


def test_a_failed_step_is_freed_and_the_next_one_runs(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text("step(interrupt)")
    cells = [cell for failure in FAILURES for cell in (failure, AFTERWARDS)]
    debugging = "import sys; print(sorted(sys.last_traceback.tb_next.tb_next.tb_frame.f_locals))"
    setup, *outputs, _, variables = outputs_of(
        SETUP.format(device=device), *cells, "step(lambda hidden: hidden.T.dims3())", debugging
    )
    assert "error" not in [output.output_type for output in setup], setup
    assert [output[-1].ename for output in outputs[::2]] == list(FAILURES.values())
    assert [output[-1].text for output in outputs[1::2]] == ["0 True\n"] * len(FAILURES)
    message = outputs[0][-1].evalue
    assert all(part in message for part in (f"{2**48:,}", "held by tensors", "smaller batch"))
    assert variables[0].text == "['fail', 'hidden']\n"  # a mistake keeps them, for %debug


def test_a_curve_is_drawn_once_in_each_cell_and_ends_up_to_date():
    loop = "for step in range(50): curve.add(gt.tensor(step * 1.5))"
    _, first, second = outputs_of("import gputensor as gt; curve = gt.LossCurve()", loop, loop)
    for (output,), step in ((first, 50), (second, 100)):
        assert output.data["text/plain"] == f"LossCurve(loss 73.5 at step {step})"
        assert "<svg" in output.data["text/html"]
