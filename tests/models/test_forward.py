"""Logits, losses and gradients of tiny models, against transformers."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig
from tests.models import tiny
from tests.models.tiny import IDS, assert_close

TARGETS = np.where(IDS % 4 == 0, -100, np.roll(IDS, -1, axis=1))


def check_against(reference, model):
    assert_close(model(gt.tensor(IDS)), tiny.logits_of(reference))
    expected = tiny.loss_of(reference, IDS, TARGETS)
    expected.backward()
    loss = model.loss(gt.tensor(IDS), gt.tensor(TARGETS))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)

    grads, parameters = loss.backward(), dict(model.named_parameters())
    for name, theirs in reference.named_parameters():
        ours = grads[parameters.pop(name.removeprefix(f"{reference.base_model_prefix}."))]
        assert_close(ours.T if ".c_" in name else ours, theirs.grad.numpy())
    assert not parameters


def test_matches_transformers(saved, tmp_path, family, device):
    check_against(saved(family), gt.models.load(tmp_path))


@pytest.mark.parametrize("variant", [name for name in tiny.VARIANTS if "-" in name])
def test_options_match_transformers(saved, tmp_path, variant):
    check_against(saved(variant), gt.models.load(tmp_path))


def test_bf16_is_close_and_its_loss_is_f32(saved, tmp_path, family, device):
    reference, model = saved(family), gt.models.load(tmp_path, dtype=gt.bf16)
    logits, loss = model(gt.tensor(IDS)), model.loss(gt.tensor(IDS), gt.tensor(TARGETS))
    assert (logits.dtype, loss.dtype) == (gt.bf16, gt.f32)
    assert_close(logits, tiny.logits_of(reference), 0.1)
    assert loss.item() == pytest.approx(tiny.loss_of(reference, IDS, TARGETS).item(), rel=0.02)


def test_rope_angles_are_not_rounded_by_a_cast_to_bf16(saved, tmp_path, monkeypatch):
    saved("llama")
    tiny.edit_json(tmp_path / "config.json", max_position_embeddings=600)
    seen, rope = [], gt.nn.functional.rope
    monkeypatch.setattr(gt.nn.functional, "rope", lambda *args: seen.append(args) or rope(*args))
    gt.models.load(tmp_path).to(gt.bf16)(gt.zeros((1, 600), dtype=gt.i64))
    angles = np.arange(600)[:, None] * 10000.0 ** -(np.arange(4) / 4)
    assert_close(seen[0][1][0, 0], np.cos(angles))


def test_ids_may_be_one_row_or_of_any_int_dtype(saved, tmp_path, family):
    expected = tiny.logits_of(saved(family))
    model = gt.models.load(tmp_path)
    assert_close(model(gt.tensor(IDS[0], dtype=gt.u16)), expected[0])
    row, targets = gt.tensor(IDS[:1]), gt.tensor(TARGETS[:1])
    assert model.loss(row[0], targets[0]).item() == pytest.approx(model.loss(row, targets).item())


@pytest.mark.parametrize("rate", ["resid_pdrop", "embd_pdrop", "attn_pdrop", "attention_dropout"])
def test_each_dropout_acts_in_training_only(rate):
    if rate == "attention_dropout":
        model = Llama(LlamaConfig(**tiny.LLAMA, attention_dropout=0.5))
    else:
        rates = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, rate: 0.5}
        model = GPT2(GPT2Config(**tiny.GPT2, **rates))
    ids = gt.tensor(IDS)
    assert not model(ids).allclose(model(ids))
    model.eval()
    assert model(ids).allclose(model(ids))


def test_fresh_weights_are_spread_as_in_transformers(family):
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = tiny.transformers.AutoConfig.for_model(
        family, vocab_size=256, intermediate_size=128, initializer_range=0.05, **sizes
    )
    torch.manual_seed(0)
    gt.manual_seed(0)
    reference = tiny.transformers.AutoModelForCausalLM.from_config(config)
    model_class, config_class = (GPT2, GPT2Config) if family == "gpt2" else (Llama, LlamaConfig)
    ours = dict(model_class(config_class.from_dict(config.to_dict())).named_parameters())
    for name, theirs in reference.named_parameters():
        values = ours[name.removeprefix(f"{reference.base_model_prefix}.")].numpy()
        assert values.std() == pytest.approx(theirs.std().item(), rel=0.05), name
        assert values.mean() == pytest.approx(theirs.mean().item(), abs=0.003), name


def test_bad_ids_are_refused(saved, tmp_path, family):
    saved(family)
    model, too_long = gt.models.load(tmp_path), gt.zeros((1, 49), dtype=gt.i64)
    assert model(too_long[:, :48]).shape == (1, 48, tiny.VOCABULARY)
    with pytest.raises(gt.ShapeError, match=r"49 tokens.*48 positions"):
        model(too_long)
    with pytest.raises(gt.ShapeError, match=r"49 tokens.*48 positions"):
        model.loss(too_long, too_long)
    with pytest.raises(gt.KindError, match="ids must be Int"):
        model(gt.zeros((1, 4)))
    with pytest.raises(gt.ShapeError, match=r"\(1, 2, 3\)"):
        model(gt.zeros((1, 2, 3), dtype=gt.i64))
    with pytest.raises(gt.ShapeError, match="targets"):
        model.loss(gt.tensor(IDS), gt.tensor(IDS.T))
    with pytest.raises(gt.IndexRangeError, match="67"):
        model(gt.tensor([[67]]))
