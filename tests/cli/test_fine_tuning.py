"""Records, LoRA and `eval`, through the command."""

import csv
import gzip
import io
import json
import math
import os
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import gputensor as gt
from gputensor.models import recomputation
from gputensor.models.source import read_json
from gputensor.train import recipe
from tests.cli.commands import (
    CHECKOUT,
    TINY,
    call,
    contents,
    losses_in,
    read_log,
    refusal,
    signal_in_step,
    stop_after,
    succeed,
)
from tests.data.chats import TEMPLATES, chat, tokenizer_in, written
from tests.models import test_built_in_families as families
from tests.models import tiny

SMALL = "--context", 48, "--batch", 4, "--eager"


def previewed(*arguments):
    out = succeed("train", *arguments, "--preview", 100, "--json")
    return [json.loads(line) for line in out.splitlines()]


def evaluated(model, *arguments):
    return json.loads(succeed("eval", "--model", model, *arguments, "--json"))


def reference_loss(folder, examples):
    """The mean over all targets, with each example run alone by transformers."""
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for example in examples:
        ids, labels = (torch.tensor([example[key]]) for key in ("ids", "labels"))
        targets = int((labels[0, 1:] != -100).sum())
        total, count = total + targets * model(ids, labels=labels).loss.item(), count + targets
    return total / count, count


def assert_peft_gives_the_merged_logits(base, out, ids, tolerance=1e-4):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        untuned = theirs(torch.tensor([ids])).logits
        wanted = peft.PeftModel.from_pretrained(theirs, f"{out}/adapter")(
            torch.tensor([ids])
        ).logits
    assert (wanted - untuned).abs().max() > 100 * tolerance
    ours = gt.models.load(out, device="cpu")(gt.tensor([ids], device="cpu"))
    np.testing.assert_allclose(ours.numpy(), wanted, atol=tolerance)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [("", 1e-5), ("--accumulate 16", 1e-5), ("--recompute all", 1e-5), ("--dtype f16", 1e-2)],
)
def test_the_loss_is_the_mean_over_all_targets_of_examples_that_see_no_other(
    chat_model, chats, flags, tolerance
):
    """In 16 parts, most are padding and have no target."""
    wanted, _ = reference_loss(chat_model, previewed(chats, "--model", chat_model))
    sizes = "--batch", 16 if "accumulate" in flags else 2, "--context", 128, "--steps", 1
    succeed(
        "train", chats, "--model", chat_model, *sizes, *flags.split(), "--log", "log", "--eager"
    )
    assert read_log("log")[0]["loss"] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize(("choice", "calls"), [("auto", 0), ("all", 1)])
def test_the_cpu_recomputes_only_when_told_to(chat_model, chats, choice, calls):
    command = "train", chats, "--model", chat_model, *SMALL, "--steps", 2, "--recompute", choice
    with (
        mock.patch.object(recomputation, "checkpoint", wraps=gt.checkpoint) as checkpoint,
        signal_in_step(1),
    ):
        out = call(*command).out
    assert checkpoint.call_count == calls and ("recomputing 1 of 1" in out) == bool(calls)


def test_one_compiled_step_serves_every_batch(chat_model, chats):
    calls, plain = [], recipe._summed_loss.__code__

    def count(frame, event, _):
        calls.extend([event] if event == "call" and frame.f_code is plain else [])

    command = "train", chats, "--model", chat_model, "--context", 48, "--batch", 2, "--steps", 8
    sys.setprofile(count)
    try:
        succeed(*command, "--log", "compiled")
    finally:
        sys.setprofile(None)
    assert len(calls) == 2  # the two traces
    succeed(*command, "--log", "eager", "--eager")
    compiled, eager = ([line["loss"] for line in read_log(log)] for log in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, abs=1e-4)


def test_a_tuned_model_answers_and_stops_on_the_token_that_it_was_taught(chat_model):
    data = written(Path("a.jsonl"), [{"messages": chat("name", "the value")}])
    out = succeed(
        "train", data, "--model", chat_model, "--lr", 1e-2, "--epochs", 20, "--out", "run"
    )
    assert "none held out" in out and out.endswith("assistant\nthe value\n")
    assert succeed("generate", "--model", "run", "name", "--temperature", 0) == "the value\n"
    assert succeed("generate", "--model", "run", "name", "--no-chat").startswith("name")

    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    prompt = tokenizer.apply_chat_template(chat("name"), add_generation_prompt=True, tokenize=False)
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
    theirs = transformers.AutoModelForCausalLM.from_pretrained("run")
    answer = theirs.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]
    assert tokenizer.decode(answer) == "the value<|close|>"
    before, after = (gt.models.load(f).embed_tokens.weight.numpy()[3] for f in (chat_model, "run"))
    assert not before.any() and after.any()  # the row of the padding, which also ends a turn


def test_text_starts_as_a_prompt_does_and_teaches_the_tokenizers_end(chat_model, text):
    assert previewed(text, "--model", chat_model)[0]["ids"][0] == 0
    succeed("train", text, "--model", chat_model, *SMALL, "--steps", 1, "--out", "run")
    assert gt.models.load("run").stop_ids == (1, 9)
    assert succeed("generate", "--model", "run", "Hi", "--max-new-tokens", 1).startswith("Hi")


def test_a_preview_needs_no_weights_and_makes_no_files(chat_model):
    shutil.copytree(chat_model, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    data = written(Path("a.jsonl"), [{"messages": chat("q", "a\x1b[2J")}] * 3)
    before = sorted(Path().rglob("*"))
    out = succeed("train", data, "--model", "base", "--preview", 2, "--out", "run", "--log", "log")
    assert out.count("<s><|open|>user\nq<|close|><|open|>assistant\n[[a␛[2J<|close|>]]") == 2
    assert sorted(Path().rglob("*")) == before


def test_every_form_of_the_same_records_gives_the_same_examples(chat_model, monkeypatch):
    pairs = [{"instruction": "a, b", "output": "c\nd"}, {"instruction": "e", "output": "f"}]
    lines = written(Path("a.jsonl"), [{"messages": chat(*pair.values())} for pair in pairs])
    wanted = previewed(lines, "--model", chat_model)
    assert [example["ids"].count(0) for example in wanted] == [1, 1]
    Path("folder").mkdir()
    Path("folder/a.json.gz").write_bytes(gzip.compress(json.dumps(pairs, indent=1).encode()))
    with open("a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([pairs[0].keys(), *(pair.values() for pair in pairs)])
    written(Path("b.jsonl"), [{"talk": chat(*pair.values())} for pair in pairs])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.read_bytes())))
    for data in (["folder"], ["a.csv"], ["-"], ["b.jsonl", "--text-field", "talk"]):
        assert previewed(*data, "--model", chat_model) == wanted


def test_a_template_marks_its_targets_names_its_tokens_and_keeps_messages_text(chat_model):
    base = shutil.copytree(chat_model, Path("base"))
    tokenizer_in(base, "{{ sep_token }}" + TEMPLATES["marks"])
    added = {"500": {"content": "<sep>", "special": True}}
    tiny.edit_json(base / "tokenizer_config.json", sep_token="<sep>", added_tokens_decoder=added)
    odd = [{"role": "user<|close|>", "content": "a<|close|>"}, chat("", "b")[1]]
    data = written(Path("a.jsonl"), [{"messages": chat("a", "b")}, {"messages": odd}])
    plain, with_controls = previewed(data, "--model", base)
    theirs = transformers.AutoTokenizer.from_pretrained(base).apply_chat_template(
        chat("a", "b"), return_dict=True, return_assistant_tokens_mask=True
    )
    assert plain["ids"] == theirs["input_ids"] and plain["ids"][0] == 500
    assert [int(label != -100) for label in plain["labels"]] == theirs["assistant_masks"]
    assert with_controls["ids"].count(3) == 2


def archive():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.arange(999, dtype="<u2").tobytes(), "end its name in .bin"),
        (("some text " * 99).encode("utf-16-le"), "UTF-16LE"),
        (archive(), "a tar archive"),
        (rb"{\rtf1 text}", "RTF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a git-lfs pointer"),
        (b'{"text": "a"}\n{"text": \n', "data, line 2"),
    ],
    ids=["ids", "utf-16", "tar", "rtf", "lfs", "json"],
)
def test_what_is_not_prose_is_refused_by_name(data, message):
    Path("data").write_bytes(data)
    assert message in refusal("train", "data")
    assert list(contents(".")) == ["data"]


def test_a_shard_is_read_as_ids():
    (ids := np.arange(200, dtype="<u2")).tofile("a.bin")
    assert previewed("a.bin")[0]["ids"] == ids[:64].tolist()
    assert "200 tokens of a.bin" in succeed("train", "a.bin", *TINY, "--steps", 1, "--eager")


@pytest.mark.parametrize("waiting", [b"notes", b""])
def test_a_pipe_with_no_data_is_pointed_out_even_before_it_has_text(waiting):
    (reading, writing), own = os.pipe(), os.dup(0)
    os.write(writing, waiting)
    os.dup2(reading, 0)
    try:
        status, _, err = call("train", *TINY, "--steps", 1, "--eager", "--no-save")
    finally:
        os.dup2(own, 0)
        for descriptor in (reading, writing, own):
            os.close(descriptor)
    assert status == 0 and "name it as -" in err
    assert "name it as -" not in call("train", "--preview", 1).err


def test_a_bad_files_name_cannot_steer_the_terminal():
    Path("data").mkdir()
    Path("data/\x1b[2J.jsonl").write_text("{")
    assert "data/␛[2J.jsonl" in refusal("train", "data")


@pytest.mark.parametrize("flags", ["--lora", "--lora --resume", ""])
def test_the_base_models_folder_is_refused_as_out(chat_model, chats, flags):
    succeed("train", chats, "--model", chat_model, *SMALL, "--steps", 1, "--out", "base")
    Path("link").symlink_to("base")
    before = contents("base")
    command = "train", chats, "--model", "base/", "--out", "link", *flags.split()
    assert "is the folder of --model" in refusal(*command) and contents("base") == before


def test_wrong_fields_in_a_later_file_are_found_before_any_is_tokenized(chat_model, chats):
    wrong = written(Path("wrong.jsonl"), [{"question": "a"}])
    with mock.patch("gputensor.train.run_data.prepare", side_effect=AssertionError):
        for later in ([wrong], ["--validation", wrong]):
            assert "wrong.jsonl, line 1" in refusal("train", chats, *later, "--model", chat_model)


def test_experts_in_4_bits_count_as_parameters():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=50, num_hidden_layers=1, num_key_value_heads=2, **sizes
    )
    config.save_pretrained("moe")
    model = gt.models.from_scratch("moe", device="cpu", quantize="nf4")
    wanted = transformers.MixtralForCausalLM(config).num_parameters()
    assert recipe.count_parameters(model)[0] == wanted


def test_what_is_cut_or_left_out_is_counted(chat_model):
    turns = [chat("a", "b"), chat("a", "long " * 99), chat("unanswered")]
    data = written(Path("a.jsonl"), [{"messages": each} for each in turns])
    out = succeed("train", data, "--model", chat_model, *SMALL, "--steps", 1)
    assert "1 of 3 records are too long" in out and "(first: a.jsonl, line 3)" in out
    assert "needs --validation" in refusal("train", data, "--model", chat_model, "--eval-every", 1)


@pytest.mark.parametrize(
    ("records", "flags", "wanted"),
    [
        (20, "--lora", "30 of 1 x 128 tokens, at a rate of 0.001"),
        (20, "--accumulate 2 --epochs 1.5", "3 of 2 x 128 tokens in 2 parts, at a rate of 5e-05"),
        (3000, "--lora --lr 0.1", "153 of 8 x 128 tokens, at a rate of 0.1"),
    ],
)
def test_the_defaults_for_records_follow_the_data_and_plan_knows_them(
    chat_model, records, flags, wanted
):
    data = written(Path("a.jsonl"), [{"messages": chat("a", "b")}] * records)
    command = data, "--model", chat_model, *flags.split(), "--eager", "--out", "run"
    plan = json.loads(succeed("plan", *command, "--json"))
    assert plan["packed"] and wanted.startswith("{steps} of {batch} x {context} ".format(**plan))
    assert not Path("run").exists()
    with signal_in_step(1):
        assert f"Steps: {wanted}\n" in call("train", *command).out


def test_validation_and_eval_give_the_loss_of_transformers(chat_model, chats, text):
    for data, out in ((chats, "on_chats"), (text, "on_text")):
        flags = "--steps", 3, "--validation", chats, "--eval-every", 2, "--log", f"{out}.log"
        succeed("train", data, "--model", chat_model, *SMALL, *flags, "--out", out)
        log, found = read_log(f"{out}.log"), evaluated(out, chats)
        loss, tokens = reference_loss(out, previewed(chats, "--model", out))
        assert [line["step"] for line in log if "val_loss" in line] == [2, 3]
        assert log[-1]["val_loss"] == pytest.approx(loss, abs=1e-5)
        wanted = {"loss": loss, "perplexity": math.exp(loss), "tokens": tokens}
        assert found == pytest.approx(wanted, rel=1e-5)


def test_eval_of_text_scores_each_token_but_the_first_once(gpt2):
    Path("a.txt").write_text("sixteen letters!")
    ids = list(b"sixteen letters!")
    loss, tokens = reference_loss(gpt2, [{"ids": ids, "labels": ids}])
    assert succeed("eval", "a.txt", "--model", gpt2).startswith(f"Loss {loss:.4f} and perplexity")
    assert evaluated(gpt2, "a.txt", "--context", 4)["tokens"] == tokens == 15


def test_the_adapter_has_its_alpha_and_targets_and_peft_gives_the_merged_logits(chat_model, chats):
    command = "train", chats, "--model", chat_model, *SMALL, "--steps", 3, "--lora", "--lr", 1e-2
    succeed(
        *command, "--lora-alpha", 32, "--lora-targets", "q_proj,v_proj", "up_proj", "--out", "a"
    )
    succeed(*command, "--out", "b")
    named, usual = (read_json(Path(out, "adapter/adapter_config.json")) for out in "ab")
    assert (named["lora_alpha"], named["target_modules"]) == (32, ["q_proj", "up_proj", "v_proj"])
    assert len(usual["target_modules"]) == 7 and "lm_head" not in usual["target_modules"]
    assert_peft_gives_the_merged_logits(chat_model, "a", [0, 5, 77, 3])
    for file in Path("a/adapter").glob("token*"):  # as peft itself leaves it
        file.unlink()
    assert evaluated("a/adapter", chats) == pytest.approx(evaluated("a", chats), rel=1e-5)
    answers = (
        succeed("generate", "--model", f, "hi", "--top-k", 1, "--max-new-tokens", 4)
        for f in ("b", "b/adapter")
    )
    assert len(set(answers)) == 1
    assert "--lora-targets: no Linear layer is named 'q'" in refusal(
        *command, "--lora-targets", "q"
    )
    assert "name the merged model" in refusal("train", chats, "--model", "a/adapter")


@pytest.mark.parametrize(("flags", "within"), [("--dtype bf16", 0.1), ("--quantize nf4", 1e-3)])
def test_what_is_saved_scores_as_the_tuned_model_did(chat_model, chats, flags, within):
    flags = *flags.split(), "--lr", 3e-4, "--validation", chats, "--log", "log", "--out", "run"
    out = succeed("train", chats, "--model", chat_model, *SMALL, "--steps", 10, "--lora", *flags)
    assert "100,032 parameters" in out
    tuned = losses_in("log")[-1]
    gain = evaluated(chat_model, chats)["loss"] - tuned
    for saved in ("run", "run/adapter"):
        assert abs(evaluated(saved, chats)["loss"] - tuned) < within * gain


@pytest.mark.parametrize("flags", ["", "--lora --quantize nf4"])
def test_a_run_on_chats_resumes_to_the_same_bits_and_keeps_no_data(chat_model, chats, flags):
    base = shutil.copytree(chat_model, "base")
    Path("data").mkdir()
    for name in ("data/a.jsonl", "data/held.jsonl"):
        shutil.copy(chats, name)
    command = "train", "data", "--model", base, *SMALL, "--epochs", 4, *flags.split()
    command = *command, "--validation", "data/held.jsonl", "--resume", "--out"
    succeed(*command, "data/whole")  # which is then no part of the data
    stop_after(2, *command, "run")
    shutil.rmtree(base)

    kept = Path("run/training-state/validation.bin")
    tokens = kept.read_bytes()
    kept.write_bytes(bytes(len(tokens)))
    assert "validation.bin is damaged" in refusal(*command, "run")
    kept.write_bytes(tokens)
    other = written(Path("other.jsonl"), [{"text": "other"}])
    assert "its text is not what" in refusal(*command, "run", "--validation", other)
    stop_after(3, "train", "data", "--resume", "--out", "run", "--eager")
    succeed(*command, "run")
    ours, whole = contents("run"), contents("data/whole")
    adapter = "adapter/adapter_model.safetensors"
    for files in (ours, whole) if flags else ():  # safetensors writes metadata in any order
        files[adapter] = files[adapter][8 + int.from_bytes(files[adapter][:8], "little") :]
    differing = [Path(name).name for name in ours | whole if ours[name] != whole[name]]
    assert differing == ["run.json"]  # in its note on the folder's other files
    assert not list(Path("run").rglob("*.bin"))


@pytest.mark.parametrize("has_links", [True, False])
def test_frozen_weights_are_written_once_and_checked(chat_model, chats, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    command = "train", chats, "--model", chat_model, *SMALL, "--lora", "--out", "run", "--resume"
    stop_after(1, *command)
    os.link(next(Path("run").rglob("frozen-*")), "first")
    stop_after(2, *command, "--recompute", "all", "--accumulate", 2)
    [frozen], [weights] = (Path("run").rglob(f"{part}-*") for part in ("frozen", "weights"))
    assert frozen.samefile("first") == has_links
    assert all(".lora_" in key for key in gt.load(weights))
    frozen.write_bytes(frozen.read_bytes()[:-64] + bytes(64))
    assert f"{frozen.name}: it is damaged" in refusal(*command)


def test_a_released_lora_run_that_adapted_an_untied_head_resumes():
    """The first release made the fixture, which must never be made again."""
    fixture = Path(__file__).parent / "checkpoint_v1_untied"
    shutil.copytree(fixture / "run", "run")
    stop_after(4, "train", "--resume", "--out", "run")
    succeed("train", "--resume", "--out", "run", "--log", "log")
    assert losses_in("log") == pytest.approx(losses_in(fixture / "unbroken.jsonl"), abs=1e-4)
    assert "lm_head" in read_json(Path("run/adapter/adapter_config.json"))["target_modules"]


def test_a_resumed_run_names_its_adapter_for_the_gemma_that_reads_images(chat_model, chats):
    size = gt.models.load(chat_model).config.vocab_size
    families.gemma_with_images(vocab_size=size).save_pretrained("base")
    gt.models.load_tokenizer(chat_model).save("base")
    flags = "--lora", "--lr", 0.01, *SMALL, "--steps", 3, "--out", "run"
    stop_after(1, "train", chats, "--model", "base", *flags)
    succeed("train", "--resume", "--out", "run")
    assert_peft_gives_the_merged_logits("base", "run", [3, 1, 4, 1, 5])


@pytest.mark.hub
def test_the_readmes_commands_teach_a_real_model_new_facts():
    readme = (CHECKOUT / "README.md").read_text("utf-8")
    train, generate = (
        shlex.split(re.search(rf"^gputensor ({name} .*tuned.*)", readme, re.M)[1], comments=True)
        for name in ("train", "generate")
    )
    Path("examples").symlink_to(CHECKOUT / "examples")
    succeed(*train)
    assert succeed(*generate) == "The keeper is the harbour guild.\n"
    ids = gt.models.load_tokenizer("tuned").apply_chat_template(chat(generate[3]))
    assert_peft_gives_the_merged_logits(train[train.index("--model") + 1], "tuned", ids, 1e-3)
