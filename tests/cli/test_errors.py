from pathlib import Path

import pytest

import gputensor as gt
from tests.cli.commands import TINY, contents, finish, refusal, start, succeed


def test_python_dash_m_runs_doctor_and_gives_the_version():
    status, out, _ = finish(start("doctor", before="import sys; sys.modules['triton'] = None"))
    assert "ok: a matmul and a softmax" in out
    assert status == (0 if "No problems found." in out else 1)
    assert finish(start("--version")) == (0, f"gputensor {gt.__version__}\n", "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "give a command: train, generate"),
        ("fit", "invalid choice: 'fit'"),
        ("--fast train", "unrecognized arguments: --fast"),
        ("train --step 3", "unrecognized arguments: --step"),
        ("train --steps 0", "--steps: needs a whole number above 0, not '0'"),
        ("train --lr nan", "--lr: needs a number above 0"),
        ("train --seed -1", "--seed: needs a whole number from 0"),
        ("train --dtype i32", "--dtype: needs f32, bf16, f16 or f64"),
        ("train --out=", "--out: needs a name"),
        ("train --device gpu", "'gpu' is not a device"),
        ("train --width 15 --out run --log log", "--width must be even"),
        ("train --accumulate 3", "--accumulate 3 must divide --batch 16"),
        ("train --batch 2 --accumulate 4", "for 4 parts of 2, use --batch 8"),
        ("train --width 100000000000", "from 2 to 65536"),
        ("train --layers 100000000", "from 1 to 1024"),
        ("train --model m --width 32", "--width cannot go with --model"),
        ("train --model m --layers 3", "--layers cannot go with --model"),
        ("train --model m --lora --from-scratch", "--lora cannot go with --from-scratch"),
        ("train --lora", "--lora needs --model"),
        ("train --from-scratch", "--from-scratch needs --model"),
        ("train --model m --lora-rank 4", "--lora-rank needs --lora"),
        ("train --model m --quantize nf4", "--quantize needs --lora"),
        ("train --model m --lora-alpha 4", "--lora-alpha needs --lora"),
        ("train --model m --lora --lora-rank 1000000000", "from 1 to 4096"),
        ("train --epochs 2 --steps 3", "--epochs cannot go with --steps"),
        ("train --json", "--json needs --preview"),
        ("train --validation missing.txt --out run", "missing.txt: No such file"),
        ("train - --validation -", "only once"),
        ("train --out run --log run/adapter/log", "is a name that --out needs"),
        ("eval --model m", "required: DATA"),
        ("train --resume", "--resume needs --out"),
        ("train --out run --no-save", "--no-save cannot go with --out"),
        ("train --save-every 5", "--save-every needs --out"),
        ("train --out run --log run/config.json", "is a name that --out needs"),
        ("train --out run --log run/training-state/log.jsonl", "is a name that --out needs"),
        ("train --log no/log", "no/log: No such file or directory"),
        ("train missing.txt --out run", "missing.txt: No such file or directory"),
        ("train .", ". is a folder"),
        ("train --model ./missing", "there is no folder './missing'"),
        ("generate hello", "required: --model"),
        ("generate --model ./missing hello", "there is no folder './missing'"),
        ("generate --model m --top-p 2 hello", "--top-p: needs a number above 0 and at most 1"),
    ],
)
def test_a_wrong_command_gets_one_line_and_leaves_nothing(command, message):
    assert message in refusal(*command.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "in.txt is empty"),
        (b"\xef\xbb\xbf\r\n", "in.txt is empty"),
        (b"short", "too short: it has 5 tokens, and --context 64 needs 130"),
        ("café ".encode("latin-1") * 99, "in.txt is not UTF-8 text (it has the byte 0xe9"),
        ("text".encode("utf-16") * 99, "in.txt is not UTF-8"),
        (b"a" * 600_000 + b"\xe4\xbd", "in.txt is not UTF-8"),
    ],
    ids=["empty", "blank", "short", "latin-1", "utf-16", "cut in a character"],
)
def test_bad_text_is_named_and_the_corrected_command_works(text, data, message):
    Path("in.txt").write_bytes(data)
    assert message in refusal("train", "in.txt", "--out", "run", "--log", "run/log")
    succeed("train", text, *TINY, "--steps", 1, "--out", "run", "--log", "run/log")


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "training-state/tokens.bin"])
@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_a_folder_with_other_files_is_left_alone(name, flags):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("mine")
    assert f"run is not empty (it has {name[:5]}" in refusal("train", "--out", "run", *flags)
    assert contents("run") == {name: b"mine"}


def test_the_model_being_tuned_is_not_overwritten(gpt2):
    assert "is the folder of --model" in refusal("train", "--model", gpt2, "--out", gpt2)


def test_an_unwritable_folder_fails_before_training(text):
    assert f"cannot write to --out {text}/run" in refusal("train", "--out", text / "run")


def test_the_log_cannot_be_an_input_by_any_name(text):
    Path("link").symlink_to(text)
    assert "--log link is one of the text files" in refusal("train", text, "--log", "link")


def test_the_log_may_be_in_the_folder(text):
    for _ in range(2):
        succeed("train", text, *TINY, "--steps", 2, "--out", "run", "--log", "run/log", "--resume")
    assert len(Path("run/log").read_text().splitlines()) == 2


def test_a_context_beyond_the_model_is_refused(gpt2):
    assert "more than the 16 positions" in refusal("train", "--model", gpt2, "--context", 17)


def test_a_fresh_volume_counts_as_empty_and_a_tilde_is_home(text, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("home/run/lost+found").mkdir(parents=True)
    succeed("train", text, *TINY, "--steps", 1, "--out=~/run", "--log=~/log")
    assert Path("home/run/config.json").exists() and Path("home/log").exists()
    assert not Path("~").exists()


def test_the_log_cannot_be_the_file_that_the_output_goes_to(text):
    redirect = "import os; os.dup2(os.open('out', os.O_WRONLY | os.O_CREAT), 1)"
    status, _, err = finish(start("train", text, *TINY, "--log", "/dev/stdout", before=redirect))
    assert status == 2 and "the file that the output goes to" in err
