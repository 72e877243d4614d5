"""`apply_chat_template`'s mask of the assistant's tokens."""

import pytest
import transformers

import gputensor as gt
from tests.data.chats import chat, tokenizer_in

TURNS = chat("the é", "one <|close|>", "the", "two")


def test_generation_blocks_give_the_mask_of_transformers(tmp_path):
    ours = tokenizer_in(tmp_path, "marks")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    turns = chat("the é", "one", "the", "two")
    expected = theirs.apply_chat_template(turns, return_assistant_tokens_mask=True)
    result = ours.apply_chat_template(turns, return_assistant_tokens_mask=True)
    assert result == {name: expected[name] for name in ("input_ids", "assistant_masks")}


@pytest.mark.parametrize(
    ("weight", "expected"), [(1, "one <|close|><|close|>two<|close|>"), (0, "two<|close|>")]
)
def test_other_templates_have_a_mask_too(tmp_path, weight, expected):
    tokenizer = tokenizer_in(tmp_path)
    turns = [TURNS[0], TURNS[1] | {"weight": weight}, *TURNS[2:]]
    ids, mask = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True).values()
    assert ids == tokenizer.apply_chat_template(turns)
    assert tokenizer.decode([id_ for id_, kept in zip(ids, mask) if kept]) == expected


@pytest.mark.parametrize("option", [{"tokenize": False}, {"add_generation_prompt": True}])
def test_a_mask_needs_the_ids_of_a_finished_chat(tmp_path, option):
    with pytest.raises(gt.ArgumentError, match="finished chat"):
        tokenizer_in(tmp_path).apply_chat_template(
            TURNS, return_assistant_tokens_mask=True, **option
        )
