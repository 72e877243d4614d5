import json
import shutil
import signal
from pathlib import Path

import pytest

from tests.cli.commands import TINY, contents, finish, losses_in, refusal, start, succeed

FIXTURE = Path(__file__).parent / "checkpoint_v1"

# Sends the process a real signal just before the nth call of a function.
SIGNAL_AT = """
import itertools, os, pathlib, shutil
from gputensor.cli import checkpoint, trainer
original, calls = {function}, itertools.count(1)
def signalling(*arguments, **options):
    if next(calls) == {nth}:
        os.kill(os.getpid(), {number})
    return original(*arguments, **options)
{function} = signalling
"""
STEP = "trainer.Trainer.take_step"


def signalled(command, number, function, nth):
    before = SIGNAL_AT.format(function=function, nth=nth, number=int(number))
    return finish(start(*command, before=before))


def train(text, *flags):
    return "train", text, *flags, "--steps", 30, "--save-every", 22, "--out", "run", "--log", "log"


def result_of(command):
    """Every byte that the finished run leaves, which is then cleared away."""
    succeed(*command)
    result = contents(".")
    shutil.rmtree("run")
    Path("log").unlink()
    return result


@pytest.mark.parametrize(
    ("function", "nth", "newest"),
    [
        pytest.param("checkpoint.write", 1, None, id="before the first step"),
        pytest.param(STEP, 22, 0, id="with steps logged but none saved"),
        pytest.param("checkpoint.files.save", 2, 0, id="in the first save"),
        pytest.param("checkpoint.files.save", 5, 22, id="in a later save"),
        pytest.param("shutil.rmtree", 8, 22, id="before the old checkpoint goes"),
        pytest.param("pathlib.Path.replace", 2, 30, id="with half the model in place"),
    ],
)
def test_a_killed_run_resumes_to_the_same_bits(text, gpt2, function, nth, newest):
    command = train(text, "--model", gpt2, "--dtype", "bf16", "--resume")
    unbroken = result_of(command)
    assert signalled(command, signal.SIGKILL, function, nth).status == -signal.SIGKILL
    saved = [int(path.name[5:]) for path in Path().glob("run/*/step-*")]
    assert max(saved, default=None) == newest
    assert not Path("run/config.json").exists()
    assert result_of(command) == unbroken


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGTERM, ["--lora"]), (signal.SIGINT, ["--dtype", "f16", "--accumulate", 2])],
)
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(
    text, gpt2, tmp_path_factory, number, flags
):
    base = shutil.copytree(gpt2, tmp_path_factory.mktemp("base") / "model")
    command = train(text, "--model", base, *flags)
    unbroken = result_of(command)
    status, _, err = signalled(command, number, STEP, 7)
    stopped, _, advice = err.splitlines()[-1].partition("; saved; go on with: gputensor ")
    assert (status, stopped) == (128 + number, f"gputensor: stopped by {number.name} after step 7")
    shutil.rmtree(base)
    assert result_of(advice.split()) == unbroken


def test_a_signal_without_a_folder_says_that_nothing_was_saved(text):
    status, _, err = signalled(["train", text, *TINY, "--log", "log"], signal.SIGINT, STEP, 3)
    assert status == 130 and err.endswith("step 3; nothing was saved, as there is no --out\n")
    assert len(Path("log").read_text().splitlines()) == 3


def test_a_run_saves_though_its_output_pipes_have_closed(text):
    before = SIGNAL_AT.format(function=STEP, nth=7, number=int(signal.SIGINT)).replace(
        "os.kill(", "r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.dup2(w, 2); os.kill("
    )
    finish(start(*train(text, *TINY), before=before))
    assert Path("run/training-state/step-7").is_dir()


def test_a_live_run_keeps_others_off_its_folder_and_its_log(text):
    before = SIGNAL_AT.format(function=STEP, nth=1, number=int(signal.SIGSTOP))
    with start(*train(text, *TINY), before=before) as process:
        try:
            assert process.stdout.readline().startswith("Training")
            assert "run is in use by another run" in refusal(*train(text, *TINY, "--resume"))
            assert "log is in use by another run" in refusal("train", text, "--log", "log")
        finally:
            process.kill()


@pytest.fixture
def finished(text):
    succeed(*train(text, *TINY))
    return contents(".")


def test_resuming_a_finished_run_changes_nothing(text, finished):
    assert "Resuming after step 30 of 30" in succeed(*train(text, *TINY, "--resume"))
    assert contents(".") == finished


def test_a_moved_run_writes_a_lost_log_again(text, finished):
    Path("run").rename("moved")
    succeed("train", shutil.copy(text, "moved.txt"), "--resume", "--out", "moved", "--log", "new")
    assert Path("new").read_bytes() == finished["log"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 0.1", "--lr 0.1: the run began with 0.005"),
        ("--steps 31", "--steps 31: the run began with 30"),
        ("--batch 8", "--batch 8: the run began with 4"),
        ("--seed 1", "--seed 1: the run began with 0"),
        ("--dtype bfloat16", "--dtype bf16: the run began with f32"),
        ("--lora", "--lora: the run began without it"),
        ("--model gpt2", "--model gpt2: the run began without it"),
        ("log", "log: its text is not what"),
        ("log log", "log, log: the run began with"),
    ],
)
def test_other_flags_or_text_are_refused(finished, flags, message):
    assert f"cannot resume with {message}" in refusal(
        "train", "--resume", "--out", "run", *flags.split()
    )
    assert contents(".") == finished


def test_a_run_or_a_log_is_not_overwritten_unasked(text, finished):
    assert "run already holds a run; add --resume" in refusal(*train(text, *TINY))
    assert "log exists and is not this run's log" in refusal("train", "--log", "log")
    assert contents(".") == finished
    succeed("train", text, *TINY, "--steps", 2, "--seed", 1, "--log", "other")
    assert "not this run's log" in refusal("train", "--resume", "--out", "run", "--log", "other")


@pytest.mark.parametrize(
    "name", ["tokens.bin", "log.jsonl", "step-30/run.json", "step-30/optimizer-*", "*/weights-*"]
)
def test_a_file_that_is_cut_short_is_named(finished, name):
    [file] = Path("run/training-state").glob(name)
    file.write_bytes(file.read_bytes()[:-3])
    assert file.name in refusal("train", "--resume", "--out", "run")


def test_a_newer_format_is_refused(finished):
    Path("run/training-state/step-30/run.json").write_text(json.dumps({"format_version": 2}))
    message = refusal("train", "--resume", "--out", "run")
    assert "has format version 2, and this gputensor reads up to 1" in message


def test_a_version_1_checkpoint_resumes_on_any_device(device):
    """The fixture must never be made again: it stands for the checkpoints that users hold."""
    shutil.copytree(FIXTURE / "run", "run")
    out = succeed("train", "--resume", "--out", "run", "--log", "log", "--device", device)
    assert "Resuming after step 3 of 6" in out
    assert losses_in("log") == pytest.approx(losses_in(FIXTURE / "unbroken.jsonl"), abs=2e-3)


def test_resuming_a_finished_run_keeps_edits_to_its_model_and_restores_a_lost_one(text, finished):
    edited = Path("run/generation_config.json")
    edited.write_text('{"eos_token_id": 10}')
    assert "already in run" in succeed("train", "--resume", "--out", "run")
    assert edited.read_text() == '{"eos_token_id": 10}'
    Path("run/config.json").unlink()
    for command in (("generate", "Hi"), ("train",)):
        assert "gputensor train --resume --out run" in refusal(*command, "--model", "run")
    succeed("train", "--resume", "--out", "run")
    assert contents(".") == finished


def test_resuming_nothing_says_so(text):
    assert "held no run" in succeed("train", text, *TINY, "--steps", 1, "--resume", "--out", "typo")
