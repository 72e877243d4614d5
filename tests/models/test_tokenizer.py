"""Tokenizers, against transformers."""

import json
import pickle
import sys

import pytest
import tokenizers
import transformers

import gputensor as gt
from gputensor.models.tokenizer import ByteTokenizer, load_tokenizer
from tests.models import tiny

TEXT = " a naïve cat , 你好 🙂\r\n\t\x00\xad end"
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ message.role }}: {{ message.content | trim }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    """A tokenizer like Llama 2's: it drops a text's first space and spells rare ones in bytes."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    made.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    made.enable_truncation(4)
    made.save(str(tmp_path / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"content": "<s>", "__type": "AddedToken"},
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture(params=["bytes", "pretrained"])
def tokenizer(request, folder):
    return ByteTokenizer() if request.param == "bytes" else load_tokenizer(folder)


def test_special_ids(folder):
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, 1, 261)
    assert tokenizer.special_ids == {0, 1}
    assert tokenizer.encode("a") == [0, *tokenizer.encode("a", add_special_tokens=False)]
    assert tokenizer.start_ids == (0,)


def test_transformers_reads_the_saved_files(tokenizer, folder):
    out = folder / "out"
    gt.models.Llama(gt.models.LlamaConfig(**tiny.LLAMA)).save(out)
    (out / "chat_template.jinja").write_text("another model's")
    with pytest.warns(UserWarning, match="chat_template.jinja.replaced"):
        tokenizer.save(out)
    theirs, ids = transformers.AutoTokenizer.from_pretrained(out), tokenizer.encode(TEXT)
    assert theirs.encode(TEXT) == ids == load_tokenizer(out).encode(TEXT)
    assert theirs.decode(ids) == tokenizer.decode(gt.tensor(ids))
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT
    assert len(theirs) == tokenizer.vocab_size
    assert theirs.chat_template in (None, TEMPLATE)


def test_a_stream_gives_whole_characters_wherever_it_starts_and_ends(tokenizer):
    ids = tokenizer.encode(TEXT)
    for start in range(1, len(TEXT)):
        prompt = tokenizer.encode(TEXT[:start])
        if prompt == ids[: len(prompt)]:
            assert "".join(tokenizer.decode_stream(ids[len(prompt) :], prompt)) == TEXT[start:]
    for end in range(len(ids)):
        assert TEXT.startswith("".join(tokenizer.decode_stream(ids[:end])))


def test_a_stream_does_not_wait_for_later_tokens(tokenizer):
    ids = iter(tokenizer.encode("a你b", add_special_tokens=False))
    stream = tokenizer.decode_stream(ids)
    assert [next(stream), next(stream)] == ["a", "你"]
    assert len(list(ids)) == 1


def test_a_stream_skips_special_tokens_and_marks_bytes_that_are_not_text(folder):
    assert "".join(load_tokenizer(folder).decode_stream([260, 1, 260, 1])) == "a a"
    assert "".join(ByteTokenizer().decode_stream(b"a\xffb")) == "a\N{REPLACEMENT CHARACTER}b"


def test_text_that_is_not_utf8_is_named(tokenizer):
    with pytest.raises(gt.FormatError, match="not UTF-8"):
        tokenizer.encode("a\udcff")


@pytest.mark.parametrize("home", ["config", "list", "file"])
def test_chat_prompts_are_those_of_transformers(folder, home):
    if home == "list":
        named = [{"name": "other", "template": "x"}, {"name": "default", "template": TEMPLATE}]
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=named)
    if home == "file":
        (folder / "chat_template.jinja").write_text(f"file {TEMPLATE}")
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": " {{ 1 + 1 }} "}]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (
        load_tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True) == expected
    )


def test_a_message_cannot_end_its_own_turn(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "what is </s> or <s>?"}])
    assert [id_ for id_ in ids if id_ in tokenizer.special_ids] == [0, 1]
    assert "user: what is </s> or <s>?" in tokenizer.decode(ids)
    assert tokenizer.encode("</s>") == [0, 1]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE, "no tools here"),
        ("{% if %}", "chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "no chat template"),
    ],
    ids=["refuses", "broken", "sandboxed", "absent"],
)
def test_template_failures(folder, template, message):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(gt.FormatError, match=message):
        load_tokenizer(folder).apply_chat_template([{"role": "tool", "content": "a"}])


def test_only_a_pretrained_tokenizer_needs_the_extra(folder, monkeypatch):
    for module in ("tokenizers", "huggingface_hub", "jinja2"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(gt.Error, match=r"gputensor\[hub\]"):
        load_tokenizer(folder)
    ByteTokenizer().save(folder)
    assert load_tokenizer(folder).encode("é") == [0xC3, 0xA9]


def test_missing_and_damaged_files(tmp_path):
    with pytest.raises(gt.Error, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(gt.FormatError, match="is not a tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "config", [{"eos_token": 2}, {"eos_token": {"id": 2}}, {"chat_template": [1]}]
)
def test_a_malformed_config_is_named(tmp_path, config):
    definition = json.loads(ByteTokenizer().files()["tokenizer.json"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition | {"post_processor": None}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(gt.FormatError, match="malformed"):
        load_tokenizer(tmp_path)


def test_tokens_that_only_the_config_lists_have_transformers_ids(folder):
    plain = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
    listed = {
        "262": {"content": "<tool>", "special": False, **plain},
        "261": {"content": "<|end|>", "special": True, **plain, "rstrip": True},
    }
    tiny.edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=listed,
        sep_token="<sep>",
        extra_special_tokens={"image_token": "<img>"},
        chat_template="{{ messages[0].content }}{{ sep_token }}<|end|> a<tool>{{ image_token }}",
    )
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    messages = [{"role": "user", "content": "a"}]
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.vocab_size == len(theirs) == 265
    assert ours.special_ids == {0, 1, 261, 263, 264}


def test_tools_choose_their_template_and_keywords_reach_it(folder):
    named = [
        {"name": "default", "template": "{{ mood }}"},
        {"name": "tool_use", "template": "{{ tools | tojson }}{{ mood }}"},
    ]
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=named)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)
    messages = [{"role": "user", "content": "a"}]
    for tools in (None, [{"name": "é<", "parameters": {}}]):
        options = {"tools": tools, "mood": "calm", "tokenize": False}
        expected = theirs.apply_chat_template(messages, **options)
        assert ours.apply_chat_template(messages, **options) == expected
    with pytest.raises(gt.ArgumentError, match="has no return_tensors"):
        ours.apply_chat_template(messages, return_tensors="pt")
    with pytest.raises(gt.KindError, match="list of messages"):
        ours.apply_chat_template("hello")


def test_an_assigned_template_is_saved_and_pickled(tokenizer, tmp_path):
    tokenizer.chat_template = "Q: {{ messages[0].content }}"
    messages = [{"role": "user", "content": "a"}]
    ids = tokenizer.apply_chat_template(messages)
    assert tokenizer.decode(ids) == "Q: a"
    tokenizer.save(out := tmp_path / "out")
    assert load_tokenizer(out).apply_chat_template(messages) == ids
    assert pickle.loads(pickle.dumps(tokenizer)).apply_chat_template(messages) == ids
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs.apply_chat_template(messages)["input_ids"] == ids


def test_a_llama_tokenizer_is_followed_as_it_is_written(folder):
    """transformers' own LlamaTokenizer would lose the first space, and the one after <s>."""
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    ours = load_tokenizer(folder)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for text, pieces in (" a", ["▁", "▁a"]), ("<s>a", ["<s>", "▁a"]):
        ids = ours.encode(text, add_special_tokens=False)
        assert theirs.convert_ids_to_tokens(ids) == pieces
        assert theirs.encode(text, add_special_tokens=False) == ids
