from pathlib import Path

import pytest

from gputensor import nn

pytest.importorskip("expecttest")  # which PyTorch's database imports
module_survey = pytest.importorskip("benchmarks.module_survey")

INFOS = {info.module_cls.__name__: info for info in module_survey.module_db}
MISSING = ("Lazy", "FractionalMaxPool", "LinearCrossEntropyLoss")
PASSING = [name for name in INFOS if not name.startswith(MISSING)]


def test_the_docs_give_the_count():
    page = (Path(__file__).parents[2] / "docs/nn.md").read_text("utf-8")
    assert f"{len(PASSING)} of the {len(INFOS)} modules" in page


@pytest.mark.parametrize("name", PASSING)
def test_it_gives_pytorchs_results(name):
    result = module_survey.survey(INFOS[name])
    assert (result.verdict, result.faults) == ("passes", [])


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        (lambda self, x: x.tanh() * 1.00001, "differs"),
        (lambda self, x: x.tanh().detach() + (x - x.detach()), "differs"),
        (lambda self, x: x.tanh() if self.training else x, "differs"),
        (lambda self, x: x.tanh().unsqueeze(0), "differs"),
        (lambda self, x: x.softmax(9), "raises"),
        (lambda self, x: {}[0], "crashes"),
    ],
)
def test_the_survey_notices_a_fault(monkeypatch, forward, verdict):
    monkeypatch.setattr(nn.Tanh, "forward", forward)
    assert module_survey.survey(INFOS["Tanh"]).verdict == verdict
