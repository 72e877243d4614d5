"""Every family's training and decoding replay without running their Python."""

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.models import loading
from tests.compiler.test_python_runs import python_runs as python_runs
from tests.models.test_built_in_families import FAMILIES, SIZES, options_of

OPTIONS = {name: options_of(name) for name in FAMILIES} | {
    "llama": SIZES,
    "gpt2": {"vocab_size": 32, "n_layer": 2, "n_embd": 16, "n_head": 2},
}
CHANGES = {"plain": [], "tuned": [nn.quantize_nf4, nn.add_lora, gt.models.recompute]}


@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("name", OPTIONS)
def test_training_and_generating_replay(python_runs, name, changes):
    family = loading._FAMILIES[name]
    with gt.dry_run("h100"):
        model = family(family.config_class.from_dict(OPTIONS[name]), gt.bf16)
        for change in CHANGES[changes]:
            change(model)
        optimizer = gt.optim.AdamW([p for p in model.parameters() if p.requires_grad])

        @gt.compile
        def step(ids):
            optimizer.step(model.loss(ids, ids, position_ids=ids, reduction="sum").backward())

        ids = gt.zeros((2, 8), dtype=gt.i64)
        for _ in range(3):
            step(ids)
        assert len(python_runs) == 2
        model.generate(ids[:, :2], 5, stop_ids=())
        assert len(python_runs) == 4
