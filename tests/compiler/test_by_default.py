"""Training from the command line and decoding use the compiler unless told not to."""

import json

import pytest

import gputensor as gt
from gputensor.cli.main import main
from gputensor.compiler.executable import Executable

CONFIG = gt.models.LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_k": 9, "top_p": 0.9}])
def test_decoding_replays_one_graph_for_every_position(options):
    with gt.dry_run("h100") as report:
        model = gt.models.Llama(CONFIG, gt.bf16)
        model.generate(gt.zeros((2, 5), dtype=gt.i64), 30, **options)
    # The prompt's step is eager, and the first compiled one runs before it is captured.
    assert report.graph_replays == 28


def test_compiled_decoding_gives_eagers_ids(device):
    gt.manual_seed(0)
    model = gt.models.Llama(CONFIG)
    compiled, eager = (
        model.generate([[1, 2, 3], [4]], 5, 1.0, generator=gt.Generator(0), compiled=flag)
        for flag in (True, False)
    )
    assert compiled == eager


def test_train_is_compiled_unless_it_is_told_to_be_eager(tmp_path, monkeypatch):
    runs, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda *args: runs.append(None) or run(*args))

    def losses(name, *flags):
        size = ["--steps", "6", "--width", "16", "--context", "8", "--batch", "2"]
        assert main(["train", "--no-save", *size, "--log", str(tmp_path / name), *flags]) == 0
        return [json.loads(line)["loss"] for line in (tmp_path / name).read_text().splitlines()]

    eager = losses("eager", "--eager")
    assert not runs
    assert losses("compiled") == pytest.approx(eager, abs=1e-5) and len(runs) >= 6
