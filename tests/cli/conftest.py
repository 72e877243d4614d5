import pytest

import gputensor as gt
from gputensor.data.corpus import python_text
from gputensor.models import GPT2, GPT2Config
from gputensor.models.tokenizer import ByteTokenizer
from tests.data.chats import chat, tokenizer_in, written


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


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Its head is untied. Its turns end with token 3, which is its padding, and it stops on 9."""
    folder = tmp_path_factory.mktemp("chat_model")
    tokenizer_in(folder, "trims")
    gt.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    ids = {"vocab_size": 500, "bos_token_id": 0, "eos_token_id": 9, "pad_token_id": 3}
    config = gt.models.LlamaConfig(
        num_hidden_layers=1, max_position_embeddings=256, initializer_range=0.1, **sizes, **ids
    )
    gt.models.Llama(config, device="cpu").save(folder)
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Their answers differ much in length, so a mean of means is not the mean."""
    turns = [chat(f"what is {n}", "the value " * n + "end") for n in range(6)]
    turns.append(chat("one", "first", "two", "second"))
    return written(
        tmp_path_factory.mktemp("chats") / "chats.jsonl", [{"messages": t} for t in turns]
    )
