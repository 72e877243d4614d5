"""Padding, packed documents, and the results beside the logits."""

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor.models import language_model, rotary
from gputensor.models.inputs import positions_and_context
from tests.compile_check import check_compiles, collecting_launches
from tests.models import tiny
from tests.models.tiny import IDS, assert_close

TARGETS = np.where(IDS % 4 == 0, -100, np.roll(IDS, -1, axis=1))
POSITIONS = np.array([[0, 1, 2, 3, 0, 0, 1, 2, 3], [4, 5, 0, 1, 2, 3, 7, 8, 9]])
DOCUMENTS = [(0, slice(0, 4)), (0, slice(4, 5)), (0, slice(5, 9)), (1, slice(2)), (1, slice(2, 9))]
MASK = np.array([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1, 0, 0]])


def test_packed_documents_are_as_if_alone(saved, tmp_path, family, device):
    reference, model = saved(family), gt.models.load(tmp_path)
    logits = model(gt.tensor(IDS), position_ids=gt.tensor(POSITIONS))
    for row, span in DOCUMENTS:
        ids, positions = (torch.tensor(x[None, row, span]) for x in (IDS, POSITIONS))
        alone = reference(ids, attention_mask=torch.ones_like(ids), position_ids=positions)
        assert_close(logits[row, span], alone.logits[0].detach().numpy())


@pytest.mark.parametrize("positions", [None, (MASK.cumsum(1) - 1) * MASK])
@pytest.mark.parametrize("kind", [np.int64, bool])
def test_padding_is_hidden(saved, tmp_path, family, positions, kind):
    reference, model = saved(family), gt.models.load(tmp_path)
    given = {"attention_mask": MASK.astype(kind), "position_ids": positions}
    theirs, ours = (
        {name: make(value) for name, value in given.items() if value is not None}
        for make in (torch.tensor, gt.tensor)
    )
    expected = reference(torch.tensor(IDS), **theirs, output_hidden_states=True)
    seen = gt.tensor(MASK == 1)
    assert_close(model(gt.tensor(IDS), **ours)[seen], expected.logits[MASK == 1].detach().numpy())
    hidden = model.hidden_states(gt.tensor(IDS), **ours)
    assert_close(hidden[seen], expected.hidden_states[-1][MASK == 1].detach().numpy())
    one_row = model(gt.tensor(IDS[0]), **{name: value[0] for name, value in ours.items()})
    assert_close(one_row[2:], expected.logits[0, 2:].detach().numpy())


@pytest.mark.parametrize("head", ["plain", "wrapped", "wrapped and large"])
def test_log_probs_and_reductions(saved, tmp_path, monkeypatch, head):
    reference, model = saved("llama-untied-biased"), gt.models.load(tmp_path)
    model.head_input_scale, model.logit_softcap = 0.5, 1.5
    if head != "plain":
        model.lm_head = gt.nn.Sequential(model.lm_head)
    if "large" in head:
        monkeypatch.setattr(language_model, "_WHOLE_LOGITS_BYTES", 0)
        monkeypatch.setattr(language_model, "_CHUNK_BYTES", 5 * 4 * tiny.VOCABULARY)
    logits = 1.5 * (reference(torch.tensor(IDS)).logits / 3).tanh()
    losses = torch.nn.functional.cross_entropy(logits.mT, torch.tensor(TARGETS), reduction="none")
    weights = np.linspace(-1, 2, IDS.size, dtype=np.float32).reshape(IDS.shape)
    (-losses * torch.tensor(weights)).sum().backward()
    losses, ids, targets = losses.detach().numpy(), gt.tensor(IDS), gt.tensor(TARGETS)

    log_probs = model.log_probs(ids, targets)
    assert_close(log_probs, -losses)
    assert not log_probs.numpy()[TARGETS == -100].any()
    grads = (log_probs * gt.tensor(weights)).sum_all().backward()
    assert_close(grads[model.norm.weight], reference.model.norm.weight.grad.numpy())
    assert_close(grads[next(model.lm_head.parameters())], reference.lm_head.weight.grad.numpy())
    counted = losses[TARGETS != -100]
    for reduction, expected in ("none", losses), ("sum", counted.sum()), ("mean", counted.mean()):
        assert_close(model.loss(ids, targets, reduction=reduction), np.array(expected))


def test_one_compiled_step_serves_every_packing(saved, tmp_path, family):
    saved(family)
    model, ids, targets = gt.models.load(tmp_path), gt.tensor(IDS), gt.tensor(TARGETS)

    def step(mask, positions):
        return model.loss(ids, targets, mask, positions).backward().global_norm()

    fast = gt.compile(step)
    for shift in range(4):
        inputs = [gt.tensor(np.roll(x, shift, 1)) for x in (MASK, POSITIONS)]
        assert fast(*inputs).item() == pytest.approx(step(*inputs).item(), rel=1e-5)
    assert fast.explain(*inputs).why_python is None


def test_a_packed_row_may_be_longer_than_the_model_but_no_document(saved, tmp_path, family):
    saved(family)
    model, ids = gt.models.load(tmp_path), gt.tensor(np.tile(IDS[:1], 8))
    logits = model(ids, position_ids=gt.arange(72) % 9)
    assert_close(logits[:, -9:], model(ids[:, :9]).numpy())
    with pytest.raises(gt.IndexRangeError, match="but the model has 48 positions"):
        model(ids, position_ids=gt.arange(72))


def test_bad_inputs_are_refused(saved, tmp_path):
    saved("llama")
    model, ids = gt.models.load(tmp_path), gt.tensor(IDS)
    for name in "attention_mask", "position_ids":
        for value, error in (ids.T, gt.ShapeError), (ids.cast_float(), gt.KindError):
            with pytest.raises(error, match=name):
                model(ids, **{name: value})
        with pytest.raises(gt.KindError, match=name):
            model(ids, **{name: MASK.tolist()})
    with pytest.raises(ValueError, match="reduction"):
        model.loss(ids, ids, reduction="average")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_the_row_of_a_pad_id_that_also_ends_text_trains(saved, tmp_path, file):
    saved("llama-untied-biased")
    tiny.edit_json(tmp_path / "config.json", pad_token_id=5)

    def gradient():
        model = gt.models.load(tmp_path)
        grads = model.loss(gt.tensor(IDS), gt.tensor(TARGETS)).backward()
        return grads[model.embed_tokens.weight].numpy()[5]

    assert not gradient().any()
    tiny.edit_json(tmp_path / file, eos_token_id=[4, 5])
    assert gradient().all()


def test_documents_long_contexts_and_soft_caps_compile():
    long = {"rope_type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32}
    ids, x = gt.zeros((2, 256), dtype=gt.i64), gt.zeros((2, 256, 64), dtype=gt.bf16)
    weight = gt.zeros((512, 64), dtype=gt.bf16)
    with collecting_launches("h100") as launches:
        positions, context = positions_and_context("test", ids, ids, ids, 256)
        for scaling in long, {"rope_type": "yarn", "factor": 4}:
            scaling = rotary.checked_scaling(scaling, 256, 64)
            rotary.rotation(positions, 64, 1e4, scaling, gt.bf16, context)
        gt.nn.functional.linear_cross_entropy(x.requires_grad_(), weight, ids, softcap=30.0)
    assert all(found.spill_bytes == 0 for _, found in check_compiles(launches, "h100"))
