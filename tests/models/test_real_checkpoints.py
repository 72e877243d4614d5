"""SmolLM2 and distilgpt2. The expected values are from transformers, in f32."""

import numpy as np
import pytest
import torch
import transformers

import gputensor as gt
from gputensor.models.tokenizer import load_tokenizer
from tests.models import tiny

pytestmark = pytest.mark.hub

SMOL, DISTIL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROMPT = "The capital of France is Paris, and the capital of Italy is"


@pytest.mark.parametrize(
    ("name", "top", "logit", "loss", "norm", "text", "stop"),
    [
        (
            SMOL,
            7268,
            15.26918,
            2.148920,
            28.85401,
            " Rome.\n\nThe capital of Spain is Madrid, and",
            2,
        ),
        (
            DISTIL,
            10598,
            -56.23888,
            3.367552,
            37.49587,
            " Rome.\n\n\n\nThe French capital is Paris,",
            50256,
        ),
    ],
    ids=["smol", "distil"],
)
def test_reference_values(name, top, logit, loss, norm, text, stop):
    model, tokenizer = gt.models.load(name, dtype=gt.f32), load_tokenizer(name)
    ids = gt.tensor([tokenizer.encode(PROMPT)])
    logits = model(ids)[0, -1]
    assert logits.argmax().item() == top
    assert logits.max().item() == pytest.approx(logit, abs=1e-3)
    mean = model.loss(ids[:, :-1], ids[:, 1:])
    assert mean.item() == pytest.approx(loss, rel=1e-4)
    assert mean.backward().global_norm().item() == pytest.approx(norm, rel=1e-4)
    assert tokenizer.decode(model.generate(ids, 12).tolist()[0]) == PROMPT + text
    assert (model.stop_ids, tokenizer.eos_id) == ((stop,), stop)


def test_smollm2_keeps_its_bf16():
    model = gt.models.load(SMOL)
    assert {parameter.dtype for parameter in model.parameters()} == {gt.bf16}
    assert next(model.stream(load_tokenizer(SMOL).encode(PROMPT), 1)) == 7268


def test_smollm2s_chat_prompt_is_that_of_transformers():
    messages = [{"role": "user", "content": "Grüße, {{ 1 + 1 }} 你好"}]
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    ours = load_tokenizer(SMOL).apply_chat_template(messages, add_generation_prompt=True)
    assert ours == theirs["input_ids"]


def test_fine_tuning_distilgpt2_tracks_pytorch_and_transformers_loads_the_result(tmp_path):
    model = gt.models.load(DISTIL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(DISTIL).eval()
    options = {"lr": 1e-4, "weight_decay": 0.01}
    ours = gt.optim.AdamW(model.parameters(), **options)
    theirs = torch.optim.AdamW(reference.parameters(), fused=True, **options)
    tokenizer = load_tokenizer(DISTIL)
    tokens = tokenizer.encode(f"{PROMPT} Rome. Rivers run through both of these cities. " * 2)
    losses = []
    for step in range(10):
        batch = np.array([tokens[step : step + 13], tokens[step + 15 : step + 28]])
        loss = model.loss(gt.tensor(batch[:, :-1]), gt.tensor(batch[:, 1:]))
        ours.step(loss.backward())
        expected = tiny.loss_of(reference, batch[:, :-1], batch[:, 1:])
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        losses.append(loss.item())
        assert losses[-1] == pytest.approx(expected.item(), rel=1e-3)
    assert losses[-1] < losses[0] / 2
    del ours, theirs, reference

    model.save(tmp_path)
    tokenizer.save(tmp_path)
    tiny.assert_close(
        model(gt.tensor(batch)), tiny.logits_of(tiny.read_back(tmp_path), batch), 1e-5
    )
    reread = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert reread.encode(PROMPT) == tokenizer.encode(PROMPT)
