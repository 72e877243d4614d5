import shutil

import pytest
import torch
import transformers

import gputensor as gt
from gputensor.cli import generate as command
from gputensor.models.source import json_text, read_json
from tests.cli.commands import finish, refusal, start, succeed
from tests.data.chats import tokenizer_in
from tests.models import tiny


@pytest.fixture(scope="module")
def model(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = "--width", 32, "--layers", 1, "--context", 32, "--batch", 4, "--steps", 80
    succeed("train", text, *sizes, "--lr", 2e-2, "--out", folder, "--device", "cpu")
    return folder


def generate(model, *flags):
    return succeed("generate", "--model", model, "The a", *flags)


def test_greedy_text_is_that_of_transformers(model):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model)
    [ids] = theirs.generate(torch.tensor([list(b"The a")]), max_new_tokens=20, do_sample=False)
    expected = bytes(ids.tolist()).decode() + "\n"
    for greedy in (("--temperature", 0), ("--top-k", 1), ("--top-p", 1e-6)):
        assert generate(model, "--max-new-tokens", 20, *greedy) == expected


def test_a_seed_repeats_a_sample(model):
    samples = [generate(model, "--max-new-tokens", 25, "--seed", seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_text_goes_on_past_the_models_positions(model):
    text = generate(model, "--max-new-tokens", 70, "--temperature", 0)
    assert len(text) == 5 + 70 + 1
    flags = "--max-new-tokens", 16, "--temperature", 0
    assert succeed("generate", "--model", model, *flags, "--", text[16:32]) == text[16:48] + "\n"


def test_a_stop_token_ends_the_text_unseen(model, tmp_path):
    whole = generate(model, "--seed", 0, "--max-new-tokens", 25)
    config = shutil.copytree(model, tmp_path / "model") / "generation_config.json"
    config.write_text(json_text(read_json(config) | {"eos_token_id": ord(" ")}))
    assert generate("model", "--seed", 0) == whole[: whole.index(" ", 5)] + "\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--chat", "hi"], "no chat template"),
        ([""], "the prompt is empty"),
        (["a" * 32], "the prompt has 32 tokens, which leaves none of the model's 32 positions"),
        (["caf\udce9"], "not UTF-8"),
    ],
)
def test_a_prompt_that_cannot_work_is_refused(model, flags, message):
    assert message in refusal("generate", "--model", model, *flags)


def test_text_streams_and_a_closed_pipe_is_quiet(model):
    process = start("generate", "--model", model, "The", "--max-new-tokens", 10**9)
    assert len(process.stdout.read(8)) == 8
    process.stdout.close()
    status, _, err = finish(process)
    assert (status, err) == (141, "")


@pytest.mark.hub
def test_chat_prints_the_answer_alone():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    answer = succeed(
        "generate", "--model", name, "--chat", question, "--temperature", 0, "--max-new-tokens", 7
    )
    assert answer == "The capital of France is Paris.\n"


def test_a_prompt_may_start_with_a_dash(model):
    assert succeed("generate", "--model", model, "--max-new-tokens", 1, "--", "-hi")[:3] == "-hi"


@pytest.mark.parametrize(
    ("flags", "stop"), [(["hi"], 1), (["<s>hi"], 1), (["--chat", "hi"], 3)], ids=str
)
def test_a_prompt_starts_once_and_ends_at_what_training_teaches(tmp_path, monkeypatch, flags, stop):
    tokenizer, calls = tokenizer_in(tmp_path, "trims"), []
    config = gt.models.LlamaConfig(**tiny.LLAMA | {"vocab_size": 500, "eos_token_id": 9})
    gt.models.Llama(config, device="cpu").save(tmp_path)

    def continuation(model, prompt, *_, stop_ids, **__):
        calls.append((prompt[0], prompt.count(0), stop_ids))
        return tokenizer.encode("\x1b]0;x\x07\r", add_special_tokens=False)

    monkeypatch.setattr(command, "continuation", continuation)
    assert succeed("generate", "--model", tmp_path, *flags).endswith("␛]0;x␇␍\n")
    assert calls == [(0, 1, (9, stop))]
