import pytest

import gputensor as gt
from gputensor.data.corpus import python_text
from gputensor.models import GPT2, GPT2Config
from gputensor.models.tokenizer import ByteTokenizer


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(next(python_text())[:4000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """The folder of a tiny model that has dropout."""
    folder = tmp_path_factory.mktemp("gpt2")
    gt.manual_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    GPT2(config, device="cpu").save(folder)
    ByteTokenizer().save(folder)
    return folder
