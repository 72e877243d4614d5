import runpy
from pathlib import Path

import numpy as np

import gputensor as gt
from tests.compiler.test_python_runs import python_runs as python_runs


def test_the_example_learns_to_draw_on_the_fast_path(python_runs):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/diffusion.py"))
    losses, samples = example["main"](steps=100, batch=16, size=4, width=8)
    assert np.mean(losses[-10:]) < 0.6 * np.mean(losses[:10])
    assert samples.dtype is gt.f32 and 0.1 < (samples.numpy() > 0).mean() < 0.4  # a box is 0.25
    assert len(python_runs) == 2
