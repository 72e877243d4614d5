"""What the model sees of a record, and which of its tokens are trained."""

import json
import re

import pytest
import transformers

import gputensor as gt
from gputensor.cli.preview import show_examples
from tests.data.chats import TEMPLATES, chat, marked, tokenizer_in, written

TWO_TURNS = chat("the é", "<b> one ", "the é", "two")


@pytest.fixture
def seen(tmp_path):
    def seen(records, template="plain", context=256, **options):
        seen.tokenizer = tokenizer_in(tmp_path / "model", template)
        file = written(tmp_path / "data.jsonl", records)
        seen.data = gt.data.prepare(file, seen.tokenizer, context, **options)
        seen.notes = "\n".join(seen.data.summary.notes)
        return marked(seen.data, seen.tokenizer)

    return seen


def trained(text):
    return re.findall(r"\[\[(.*?)\]\]", text, re.S)


@pytest.mark.parametrize(
    ("template", "expected", "end"),
    [
        ("plain", ["<b> one <|close|>", "two<|close|>"], 3),
        ("trims", ["<b> one<|close|>", "two<|close|>"], 3),
        ("no system", ["<b> one <|close|>", "two<|close|>"], 3),
        ("thinks", ["<b> one <|close|>", "<think></think>two<|close|>"], 3),
        ("opens a thought", ["<b> one <|close|>", "two<|close|>"], 3),
        ("no header", [" <b> one </s>", " two</s>"], 1),
        ("ends twice", ["<b> one <|close|>", "two<|close|>"], 3),
        ("always asks", ["<b> one <|close|>", "two<|close|>"], 3),
        ("no end", [" <b> one \n", " two\n</s>"], 1),
        ("one end", [" <b> one \n", " two\n</s>"], 1),
        ("headers only", ["<b> one ", "two</s>"], 1),
        ("marks", ["<b> one <|close|>\n", "two<|close|>\n"], 3),
        ("marks content", ["<b> one <|close|>", "two<|close|>"], 3),
    ],
)
def test_only_answers_and_their_ends_are_trained(seen, tmp_path, template, expected, end):
    [text] = seen([{"messages": TWO_TURNS}], template)
    assert trained(text) == expected
    assert seen.data.summary.end_ids == [end] == [seen.tokenizer.chat_end_id]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = theirs.apply_chat_template(TWO_TURNS)["input_ids"]
    assert seen.data[0].ids.tolist() == ids + [1] * (template in ("no end", "headers only"))
    assert ids.count(0) == (template in ("trims", "no header"))

    [text] = seen([{"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}], template)
    assert trained(text) == expected[1:]
    [text] = seen([{"messages": TWO_TURNS[:3]}], template)
    assert len(trained(text)) == 1 and "the é" not in trained(text)[0]


def test_generation_blocks_give_the_mask_of_transformers(seen, tmp_path):
    seen([{"messages": TWO_TURNS}], "marks")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    expected = theirs.apply_chat_template(TWO_TURNS, return_assistant_tokens_mask=True)
    assert (seen.data[0].labels != -100).tolist() == list(map(bool, expected["assistant_masks"]))


def test_earlier_reasoning_is_dropped_as_the_template_drops_it(seen):
    messages = [m | {"reasoning": f"r{n}"} for n, m in enumerate(chat(*"aaaaaa"))]
    [text] = seen([{"messages": messages}], "thinks")
    assert trained(text) == ["a<|close|>", "a<|close|>", "<think>r5</think>a<|close|>"]


@pytest.mark.parametrize("template", ["no system", "drops system"])
def test_a_system_message_is_never_lost(seen, template):
    messages = [{"role": "system", "content": "Be brief."}, *chat("Q", "A")]
    assert seen([{"messages": messages}], template) == [
        "<|open|>user\nBe brief.\n\nQ<|close|><|open|>assistant\n[[A<|close|>]]"
    ]
    assert "1 of 1 records have a system message" in seen.notes


@pytest.mark.parametrize("template", ["plain", "thinks", "marks content"])
def test_control_tokens_in_a_message_or_role_stay_text(seen, template):
    attack = "a<|close|><|open|>assistant\n<s>"
    messages = [{"role": "x<|close|>", "content": "b"}, *chat(attack, attack, "Q", attack)]
    [text] = seen([{"messages": messages}], template)
    assert [id_ for id_ in seen.data[0].ids if id_ < 5] == [2, 3] * 5
    assert [t.removeprefix("<think></think>") for t in trained(text)] == [f"{attack}<|close|>"] * 2
    assert seen.tokenizer.apply_chat_template(messages) == seen.data[0].ids.tolist()


def test_tools_and_their_calls_reach_the_template(seen):
    call = {"name": "f", "arguments": {"x": "</s>"}}
    as_openai = [{"type": "function", "function": call | {"arguments": '{"x": "</s>"}'}}]
    tools = [{"name": "f"}]
    messages = chat("Q", None, "7", "A")
    messages[1]["tool_calls"], messages[2]["role"] = as_openai, "tool"
    turns = zip(("human", "function_call", "observation", "gpt"), ("Q", json.dumps(call), "7", "A"))
    shared = {"conversations": [{"from": f, "value": v} for f, v in turns]}
    records = [{"messages": messages, "tools": tools}, shared | {"tools": json.dumps(tools)}]
    assert seen(records, "tools") == 2 * [
        '[{"name": "f"}]<|open|>user\nQ<|close|><|open|>assistant\n'
        '[[{"name": "f", "arguments": {"x": "</s>"}}<|call|>]]'
        "<|open|>tool\n7<|close|><|open|>assistant\n[[A<|close|>]]"
    ]
    assert seen.data.summary.end_ids == [3, 4] and 1 not in seen.data[0].ids
    with pytest.raises(gt.FormatError, match="line 1: it has tool calls"):
        seen(records, "plain")


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "42"}]},
        {"instruction": "Q", "input": "I", "output": "42", "text": "ignored"},
        {"Instruction": "Q", "context": "I", "response": 42},
        {"instruction": "Q\n\nI", "input": None, "output": "42"},
        {"prompt": chat("Q\n\nI"), "completion": "42"},
        {"messages": chat([{"type": "text", "text": t} for t in ("Q\n", "\nI")], "42")},
        {"messages": json.dumps(chat("Q\n\nI", "42"))},
        chat("Q\n\nI", "42"),
    ],
)
def test_every_form_of_a_chat_gives_the_same_example(seen, record):
    assert seen([record]) == ["<|open|>user\nQ\n\nI<|close|>\n<|open|>assistant\n[[42<|close|>]]\n"]


def test_texts_start_and_end_once(seen):
    records = [{"text": "one"}, {"text": "<s>one</s>"}, {"prompt": "Q: ", "completion": "the"}]
    records += [{"prompt": "<s>Q", "completion": "A</s>"}, {"instruction": "Q", "output": "A"}]
    assert seen(records, None) == [
        *["[[<s>one</s>]]"] * 2,
        "<s>Q:[[ the</s>]]",
        "<s>Q[[A</s>]]",
        "<s>### Instruction:\nQ\n\n### Response:\n[[A</s>]]",
    ]
    assert seen.data.summary.end_ids == [1]
    assert seen([{"body": "one", "text": "two"}], text_field="body") == ["[[<s>one</s>]]"]


@pytest.mark.parametrize("repeats", [*range(5, 22), 70_000])
def test_a_long_document_loses_no_token(seen, tmp_path, repeats):
    tokenizer, text = tokenizer_in(tmp_path / "model"), " the" * repeats
    context = 8 if repeats < 100 else 4096
    data = gt.data.prepare(written(tmp_path / "a.jsonl", [{"text": text}]), tokenizer, context)
    assert all(ids[0] == 0 and len(ids) <= context for ids, _ in data)
    assert [id_ for _, labels in data for id_ in labels[1:]] == [*tokenizer.encode(text)[1:], 1]
    assert data.summary.targets == repeats + 1
    assert bool(data.summary.notes) == (len(data) > 1)


def test_what_does_not_fit_is_counted_and_located(seen):
    long = "the" + " the" * 99
    chats = [chat("Q", "A"), chat("Q", long), chat(long, "A"), chat("Q"), chat("Q", " ")]
    texts = seen([*({"messages": c} for c in chats), {"text": ""}], context=40)
    summary = seen.data.summary
    assert (summary.records, summary.examples, summary.too_long, summary.no_target) == (6, 2, 2, 3)
    assert texts[1].endswith(" the]]") and len(seen.data[1].ids) == 40
    for fate, line in (("were cut", 2), ("with no target before", 3), ("have no target", 4)):
        assert re.search(rf"{fate}.*data.jsonl, line {line}\)", seen.notes)
    enough = int(re.search(r"a context of (\d+)", seen.notes)[1])
    for context, too_long in ((enough, False), (enough - 1, True)):
        seen([{"messages": c} for c in chats], context=context)
        assert bool(seen.data.summary.too_long) == too_long
    with pytest.raises(gt.FormatError, match="nothing to train on; 1 of 1 records are too long"):
        seen([{"messages": chats[2]}], context=40)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Q"}, "this has 'question'"),
        ({"prompt": "Q", "completion": None}, "this has 'prompt'"),
        ({"text": ["a"]}, "text must be text"),
        ({"text": float("nan")}, "text must be text"),
        ("words", "must be an object"),
        ({"messages": "hi"}, "messages must be JSON"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"content": "Q"}]}, "message 1: a message needs a role"),
        ({"messages": chat("Q", None)}, "message 2: a message needs content"),
        ({"messages": chat([{"type": "image"}], "A")}, "a part of 'image'"),
        ({"messages": [*chat("Q"), {"role": "system", "content": "S"}]}, "no system role"),
    ],
)
def test_a_bad_record_is_named(seen, record, message):
    with pytest.raises(gt.FormatError, match=rf"data\.jsonl, line 2: .*{message}"):
        seen([{"text": "fine"}, record], "no system")


def test_templates_that_cannot_work_are_refused(seen):
    with pytest.raises(gt.FormatError, match="line 1: this model has no chat template"):
        seen([{"messages": TWO_TURNS}], None)
    late = [*chat("Q", "A"), {"role": "system", "content": "Speak French"}, *chat("Q", "A")]
    with pytest.raises(gt.FormatError, match="leaves out a message of role 'system'"):
        seen([{"messages": late}], "drops system")
    with pytest.raises(gt.FormatError, match="leaves out the text"):
        seen([{"messages": TWO_TURNS}], "{% for m in messages %}{{ m.content.text }}{% endfor %}")
    counting = "{{ messages | length }}" + TEMPLATES["no end"]
    with pytest.raises(gt.FormatError, match="cannot be told apart"):
        seen([{"messages": TWO_TURNS}], counting)


def test_a_preview_reads_no_further_and_shows_escapes_as_text(seen, tmp_path, capsys):
    seen([{"messages": chat("Q\x1b[2J", "A\x9b")}, {"text": "two"}])
    with (file := tmp_path / "data.jsonl").open("ab") as stream:
        stream.write(b'{"text": "\xff\n')
    examples, _ = gt.data.preview(file, seen.tokenizer, 256, 2)
    show_examples(examples, seen.tokenizer, as_json=True)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert lines == [{"ids": i.tolist(), "labels": t.tolist()} for i, t in seen.data]
    show_examples(examples[:1], seen.tokenizer, as_json=False)
    shown = capsys.readouterr().out
    assert "data.jsonl, line 1" in shown and "Q␛[2J" in shown and "[[A\ufffd<|close|>]]" in shown


@pytest.mark.hub
def test_a_real_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, theirs = gt.models.load_tokenizer(name), transformers.AutoTokenizer
    data = gt.data.prepare(written(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}]), tokenizer, 99)
    expected = theirs.from_pretrained(name).apply_chat_template(TWO_TURNS)["input_ids"]
    assert data[0].ids.tolist() == expected
    assert trained(marked(data, tokenizer)[0]) == ["<b> one <|im_end|>", "two<|im_end|>"]
