"""Launches that start early. These run on a GPU, and test_graphs.py runs them on the stand-in."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.tuning.tuner import Tuner
from gputensor.models import GPT2, GPT2Config

pytestmark = pytest.mark.gpu


def trained():
    with gt.Device("cuda"):
        gt.manual_seed(0)
        model = GPT2(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=1), dtype=gt.bf16)
        optimizer, ids = gt.optim.AdamW(model.parameters(), 0.01), gt.randint(0, 32, (2, 16))

        @gt.compile
        def step(ids):
            optimizer.step(model.loss(ids, ids).backward())

        for _ in range(4):
            step(ids)
    return [parameter.detach().cast(gt.f32).numpy() for parameter in model.parameters()]


def test_a_step_gives_the_same_bits(monkeypatch):
    if not gt.Device("cuda")._backend.runtime.can_start_early:
        pytest.skip("needs sm_90 and CUDA 12.3")
    monkeypatch.setattr(Tuner, "starts_early", lambda _: False)
    in_turn = trained()
    monkeypatch.setattr(Tuner, "starts_early", lambda _: True)
    for got, expected in zip(trained(), in_turn, strict=True):
        np.testing.assert_array_equal(got, expected)
