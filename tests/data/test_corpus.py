import tracemalloc

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from gputensor import FormatError
from gputensor.data.corpus import python_text, scratch_file, tokenize, write_tokens

SCRIPTS = "Grüße, мир; 你好，世界。नमस्ते 🙂\n"
PROSE = next(python_text())[:12_000]
TEXTS = {
    "prose": PROSE,
    "scripts": SCRIPTS * 300,
    "no spaces": "你好世界天地玄黄" * 800,
    "one letter": "x" + "a" * 6001,
    "digits": "n = " + "1234567" * 300 + "\n" + PROSE[:4000],
    "blank lines": ("word" + "\n" * 301 + " " * 333) * 9,
    "special tokens": "one<|end|> two " * 400,
}


def utf8(text):
    return list(text.encode())


def bpe(pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<|end|>"], max_token_length=17, show_progress=False
    )
    tokenizer.train_from_iterator([text[:3000] for text in TEXTS.values()], trainer)
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="module", params=["bytes", "gpt2", "llama2", "llama3"])
def encode(request):
    if request.param == "bytes":
        return utf8
    if request.param == "gpt2":
        return bpe(pre_tokenizers.ByteLevel(add_prefix_space=False))
    if request.param == "llama2":  # marks the start of a text, and merges across words
        return bpe(
            None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        )
    return bpe(pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+"), "isolated"))


@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_tokens_of_the_whole(encode, name):
    text = TEXTS[name]
    pieces = list(tokenize((text[at : at + 997] for at in range(0, len(text), 997)), encode))
    assert [token for piece in pieces for token in piece] == list(encode(text))
    assert len(pieces) > 1


def tokens_of(*files, encode=utf8, vocabulary=256, end_of_text=None):
    with scratch_file() as out:
        corpus = write_tokens(files, out, encode, vocabulary, end_of_text)
        return corpus, corpus.map(out)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_change_nothing(tmp_path, mark, line_end):
    text = SCRIPTS * 20_000  # several blocks
    (clean := tmp_path / "clean.txt").write_bytes(text.encode())
    (file := tmp_path / "saved.txt").write_bytes((mark + text.replace("\n", line_end)).encode())
    corpus, tokens = tokens_of(file)
    assert tokens.tobytes() == text.encode()
    corpus.check_same_text([clean])


def test_files_follow_each_other_with_an_end_token(tmp_path):
    (tmp_path / "a").write_text("ab")
    (tmp_path / "b").write_text("c")
    _, tokens = tokens_of(tmp_path / "a", tmp_path / "b", vocabulary=70_000, end_of_text=69_999)
    assert tokens.tolist() == [97, 98, 69_999, 99, 69_999]


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    (tmp_path / "a").write_text("az")
    with pytest.raises(FormatError, match="gave token 122, and the model has only 100"):
        tokens_of(tmp_path / "a", vocabulary=100)
    with pytest.raises(FormatError, match="gave token 256, and the model has only 256"):
        tokens_of(tmp_path / "a", end_of_text=256)


def test_memory_does_not_grow_with_the_file(tmp_path):
    (file := tmp_path / "large.txt").write_text(PROSE * 2000, encoding="utf-8")
    tracemalloc.start()
    try:
        _, tokens = tokens_of(file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert isinstance(tokens, np.memmap) and len(tokens) == file.stat().st_size
    assert peak < len(tokens) / 2


def test_pythons_text_has_no_paragraph_twice():
    paragraphs = next(python_text()).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
