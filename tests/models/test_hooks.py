"""Hooks run where a model would otherwise only read a layer's weight, or reorder its layers."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.models import language_model
from gputensor.nn import functional as F
from tests.models import tiny


@pytest.mark.parametrize("adapted", [False, True])
def test_the_loss_runs_the_heads_hooks_as_forward_does(adapted, monkeypatch):
    model = gt.models.Llama(gt.models.LlamaConfig(**tiny.LLAMA | {"tie_word_embeddings": False}))
    head, ids, seen = model.lm_head, gt.randint(0, 32, (2, 8)), []
    if adapted:
        gt.nn.add_lora(model, "lm_head")
    fast = gt.compile(model.loss)
    plain = [fast(ids, ids).item() for _ in range(3)][-1]
    assert fast.explain(ids, ids).why_python is None
    with head.register_forward_hook(lambda m, args, out: out * 9):
        expected = F.cross_entropy(model(ids).transpose(1, 2), ids, reduction="none").numpy()
        assert abs(expected.mean() - plain) > 1e-3
        np.testing.assert_allclose(fast(ids, ids).item(), expected.mean(), rtol=1e-5)
        np.testing.assert_allclose(model.log_probs(ids, ids).numpy(), -expected, rtol=1e-5)
    assert fast(ids, ids).item() == plain
    monkeypatch.setattr(language_model, "_WHOLE_LOGITS_BYTES", 0)
    head.register_forward_hook(lambda m, args, out: seen.append(out.shape[:-1]))
    _ = model.loss(ids, ids).backward()
    assert seen == [(2, 8)]


@pytest.mark.parametrize("name", ["act1", "maxpool"])
def test_a_resnets_stem_shows_its_hooks_rectified_values(name):
    config = gt.models.ResNetConfig(layers=(1, 1, 1, 1), channels=(8, 8, 8, 8))
    model, seen = gt.models.ResNet(config).eval(), []
    model.get_submodule(name).register_forward_hook(lambda m, a, out: seen.append(out.min().item()))
    model(gt.randn((1, 3, 32, 32)))
    assert seen == [0]
