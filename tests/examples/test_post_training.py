"""The DPO and GRPO examples, against transformers with peft."""

import re
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers

import gputensor as gt
from gputensor import nn
from tests.data.chats import chat, tokenizer_in, written

dpo, grpo = (
    SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py")))
    for name in ("dpo", "grpo")
)


@pytest.fixture
def tokenizer(tmp_path):
    """Its folder, `base`, also gets a tiny Llama. That has dropout, which must stay off."""
    gt.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    tokenizer = tokenizer_in(tmp_path / "tokenizer")
    config = gt.models.LlamaConfig(
        vocab_size=tokenizer.vocab_size,
        num_hidden_layers=1,
        initializer_range=0.3,
        attention_dropout=0.5,
        eos_token_id=1,
        **sizes,
    )
    gt.models.Llama(config).save(tmp_path / "base")
    tokenizer.save(tmp_path / "base")
    return tokenizer


def their_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def their_policy(folder):
    return peft.PeftModel.from_pretrained(their_base(folder), folder / "out", is_trainable=True)


@pytest.fixture
def models(tokenizer, tmp_path):
    """Ours with random adapters, the same under peft, and a separate copy of the base."""
    ours = nn.add_lora(gt.models.load(tmp_path / "base"), rank=2, alpha=4)
    for weight in ours.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.1)
    gt.models.save_adapter(ours, tmp_path / "out")
    return ours, their_policy(tmp_path).eval(), their_base(tmp_path)


def token_log_probs(model, prompt, completion):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def their_margin(policy, reference, tokenizer, pair):
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)
    ratios = []
    for side in ("chosen", "rejected"):
        answer = [*tokenizer.encode(pair[side][0]["content"], False), tokenizer.chat_end_id]
        base = token_log_probs(reference, prompt, answer).detach()
        ratios.append((token_log_probs(policy, prompt, answer) - base).sum())
    return ratios[0] - ratios[1]


def assert_same_loss_and_gradients(ours, loss, policy, expected):
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    grads = loss.backward()
    expected.backward()
    theirs = {n: p.grad for n, p in policy.named_parameters() if p.requires_grad}
    assert len(theirs) == len(list(grads)) == 14
    weights = dict(ours.named_parameters())
    for name, grad in theirs.items():
        own = weights[name.removeprefix("base_model.model.model.").replace(".default", "")]
        size = grad.abs().max().item()
        assert size > 1e-4
        np.testing.assert_allclose(grads[own].numpy(), grad, atol=2e-4 * size)


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize("sft_weight", [0.0, 0.7])
def test_dpo_has_the_loss_and_gradients_of_pytorch(models, tokenizer, tmp_path, sft_weight):
    ours, policy, reference = models
    records = [pair("the é", "one", "two, or more"), pair(chat("a", "b", "c"), "the long", "x")]
    pairs = list(gt.data.read_prompts(written(tmp_path / "p.jsonl", records), "chosen", "rejected"))
    batch = dpo.collate([dpo.tokenize(each, tokenizer) for each in pairs], 80)
    margins = torch.stack([their_margin(policy, reference, tokenizer, each) for each in pairs])
    expected = torch.log1p(torch.exp(-0.3 * margins)).mean()
    for each in pairs:
        prompt = tokenizer.apply_chat_template(each["prompt"], add_generation_prompt=True)
        answer = [*tokenizer.encode(each["chosen"][0]["content"], False), tokenizer.chat_end_id]
        expected = expected - sft_weight * token_log_probs(policy, prompt, answer).mean() / 2
    loss = dpo.dpo_loss(ours, batch, 0.3, sft_weight)
    assert_same_loss_and_gradients(ours, loss, policy, expected)


def test_grpo_has_the_loss_and_gradients_of_pytorch(models):
    ours, policy, reference = models
    prompts = [[5, 6, 7]] * 3 + [[9]] * 3
    completions = [[8, 3], [3], [20, 0, 22, 23], [30, 31, 3], [40], [41, 42]]
    rewards = torch.tensor([[1.0, 0.0, 0.25], [1.0, 1.0, 1.0]])
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    expected = 0
    for prompt, completion, advantage in zip(prompts, completions, advantages.flatten()):
        new = token_log_probs(policy, prompt, completion)
        base = token_log_probs(reference, prompt, completion).detach()
        ratio = torch.exp(new - new.detach())
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        expected += (0.3 * (torch.exp(base - new) - (base - new) - 1) - gain).sum()
    rows = [prompt + completion for prompt, completion in zip(prompts, completions)]
    batch = grpo.collate(prompts, rows, rewards.numpy(), 10)
    assert_same_loss_and_gradients(ours, grpo.grpo_loss(ours, batch, 0.3), policy, expected)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(example, records, *flags):
        """Gives the log, having checked that later steps skipped the Python."""
        logs, fit = [], gt.train.Trainer.fit

        def fit_and_explain(trainer, data, *args, **kwargs):
            logs.append(fit(trainer, data, *args, **kwargs))
            batch = data(1) if callable(data) else data.batch(1)
            step = trainer._step
            divisor = step._divisor(batch) if trainer._summed else None
            weights = (1, 1) if trainer._summed else (len(batch[0]),) * 2
            assert step._run.explain("whole", batch, divisor, weights).why_python is None

        monkeypatch.setattr(gt.train.Trainer, "fit", fit_and_explain)
        data = written(tmp_path / "data.jsonl", records)
        files = {"--model": tmp_path / "base", "--data": data, "--out": tmp_path / "out"}
        example.main([*(f"{flag}={path}" for flag, path in files.items()), *flags])
        return logs[0]

    return run


def test_dpo_raises_the_margin_of_every_pair(tokenizer, run, tmp_path, capsys):
    records = [pair("a" * n, "yes" * n, "no") for n in range(1, 4)]
    unusable = [pair("b" * 99, "yes", "no"), pair("b", "yes", "")]
    flags = "--steps=10", "--batch-size=2", "--lr=3e-3", "--max-length=90", "--sft-weight=0"
    log = run(dpo, records + unusable, *flags)
    assert "3 pairs; left out 1 over --max-length and 1 with" in capsys.readouterr().out
    assert log[0]["loss"] == pytest.approx(np.log(2), abs=1e-5) and log[-1]["loss"] < 0.3
    policy, reference = their_policy(tmp_path).eval(), their_base(tmp_path)
    for each in gt.data.read_prompts(written(tmp_path / "p.jsonl", records), "chosen", "rejected"):
        assert their_margin(policy, reference, tokenizer, each) > 5
    with pytest.raises(SystemExit):
        run(dpo, records)
    assert "is not empty" in capsys.readouterr().err


def test_grpo_raises_the_reward(tokenizer, run, tmp_path, capsys):
    records = [{"prompt": prompt, "answer": "a"} for prompt in ("x", "the y")]
    flags = "--steps=25", "--num-generations=64", "--max-completion-length=1", "--lr=1e-2"
    run(grpo, records, *flags)
    rewards = [float(r) for r in re.findall(r"reward ([\d.]+)", capsys.readouterr().out)]
    vocabulary = tokenizer.vocab_size
    worth = torch.tensor([grpo.reward(tokenizer.decode([n], True), "a") for n in range(vocabulary)])

    def expected_reward(model):
        chats = (chat(record["prompt"]) for record in records)
        prompts = (tokenizer.apply_chat_template(c, add_generation_prompt=True) for c in chats)
        chances = (model(torch.tensor([ids])).logits[0, -1].softmax(-1) for ids in prompts)
        return np.mean([(each @ worth).item() for each in chances])

    before = expected_reward(their_base(tmp_path))
    assert before < 0.5 and rewards[0] == pytest.approx(before, abs=0.12)
    assert rewards[-1] > 0.9 and expected_reward(their_policy(tmp_path).eval()) > 0.9


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("It is 1,200", "so 600 * 2\n#### 1200", 1),
        ("It is Paris!", "paris", 1),
        ("7 or 8", 7, 0),
        ("17", 7, 0),
        ("-7", 7, 0),
        ("0.7", 7, 0),
        ("", "", 0),
    ],
)
def test_reward(completion, answer, expected):
    assert grpo.reward(completion, answer) == expected


@pytest.mark.parametrize("example", [dpo, grpo], ids=["dpo", "grpo"])
def test_ctrl_c_keeps_the_adapter(example, tokenizer, tmp_path, monkeypatch):
    take_step = gt.train.Trainer.take_step

    def interrupted(trainer, step, data):
        assert step == 1
        signal.raise_signal(signal.SIGINT)
        return take_step(trainer, step, data)

    monkeypatch.setattr(gt.train.Trainer, "take_step", interrupted)
    example.main([f"--model={tmp_path / 'base'}", f"--out={tmp_path / 'out'}"])
    assert gt.models.load_adapter(gt.models.load(tmp_path / "base"), tmp_path / "out")


def test_an_adapter_that_replaced_weights_has_no_reference(models, tmp_path):
    models[0].norm.requires_grad_()
    gt.models.save_adapter(models[0], tmp_path / "out")
    loaded = gt.models.load_adapter(gt.models.load(tmp_path / "base"), tmp_path / "out")
    with pytest.raises(gt.KindError, match=r"norm\.weight .* came with the adapter"):
        nn.disable_adapter(loaded.requires_grad_(False))
