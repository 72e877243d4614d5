"""The ops that give PyTorch's results keep doing so, and the surveys can fail."""

import pytest

import gputensor as gt
from tests.ops.test_table import SURVEYED

pytest.importorskip("expecttest", reason="PyTorch's op database imports it")

from benchmarks import name_survey, op_survey


@pytest.fixture(autouse=True)
def on_the_cpu():
    with gt.Device("cpu"):
        yield


def test_the_listed_ops_pass():
    verdicts = {name: op_survey.survey(name, most=3) for name in SURVEYED}
    assert {name: found for name, found in verdicts.items() if found[0] != "passes"} == {}
    assert len(SURVEYED) >= 350


@pytest.mark.parametrize(
    ("wrong", "verdict", "reason"),
    [
        (lambda x: x.exp() * 1.001, "differs", "result: other values"),
        (lambda x: x.exp().float(), "differs", "f32"),
        (lambda x: x.exp()[None], "differs", "(1, "),
        (lambda x: x.exp().detach(), "differs", "gradient"),
        (lambda x: x.long().exp(), "raises", "cast_float"),
        (lambda x: x.nothing, "crashes", "nothing"),
        (None, "missing", ""),
    ],
)
def test_a_wrong_op_does_not_pass(monkeypatch, wrong, verdict, reason):
    monkeypatch.setattr(gt, "exp", wrong)
    found, why = op_survey.survey("exp")
    assert found == verdict and reason in why


def test_names_are_found_through_imports_and_hints_do_not_count():
    source = """
import torch
import torch.nn.functional as F
def f(self, x: torch.LongTensor):
    torch.jit.is_tracing()
    return F.pad(self.size.float(), x.device.type), x.grad, torch.fft.fft(x)
"""
    have = {name: name_survey.have(name) for name in name_survey.names_in(source)}
    assert have == {
        **dict.fromkeys(["torch.nn.functional.pad", "x.float", "x.device"], True),
        **dict.fromkeys(["x.grad", "torch.fft.fft"], False),
    }
