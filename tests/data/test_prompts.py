"""Preference pairs and prompts, in each of the forms that TRL's datasets have."""

import csv
import json

import pytest

import gputensor as gt
from gputensor.data.records import Chat, Completion, read_records
from gputensor.data.sources import Source
from tests.data.chats import chat, written

QUESTION, YES = chat("Q", "yes")
NO = YES | {"content": "no"}


def read(file):
    return list(gt.data.read_prompts(file, "chosen", "rejected"))


@pytest.mark.parametrize(
    "record",
    [
        {"Prompt": "Q", "chosen": "yes", "rejected": "no", "score": 1},
        {"prompt": [QUESTION], "chosen": [YES], "rejected": [{"from": "gpt", "value": "no"}]},
        {"chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
        {"prompt": "Q", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
    ],
)
def test_every_form_gives_the_same_pair(tmp_path, record):
    expected = {"prompt": [QUESTION], "chosen": [YES], "rejected": [NO]}
    assert read(written(tmp_path / "a.jsonl", [record])) == [expected]


def test_a_table_as_excel_saves_it(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"\xef\xbb\xbfSystem;Prompt;Answer\r\nBe brief;Q;7\r\n")
    prompt = [{"role": "system", "content": "Be brief"}, QUESTION]
    [record] = gt.data.read_prompts(tmp_path / "a.csv", "answer")
    assert record == {"prompt": prompt, "answer": "7"}


def test_earlier_answers_are_not_trained(tmp_path):
    record = {"chosen": chat("Q", "no", "Q", "yes"), "rejected": chat("Q", "no", "Q", "no")}
    [pair] = read(written(tmp_path / "a.jsonl", [record]))
    assert pair["prompt"] == [QUESTION, NO | {"weight": 0}, QUESTION]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "chosen": "yes"}, "there is no 'rejected'"),
        ({"chosen": "yes", "rejected": "no"}, "there is no 'prompt'"),
        ({"chosen": chat("Q", "yes"), "rejected": chat("R", "no")}, "be the same before it"),
        ({"chosen": chat("Q"), "rejected": chat("Q")}, "must end with the assistant's"),
        ({"prompt": [{"content": "Q"}], "chosen": "a", "rejected": "b"}, "needs a role"),
        (3, "must be an object"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    good = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
    with pytest.raises(gt.FormatError, match=rf"a\.jsonl, line 2: .*{message}"):
        read(written(tmp_path / "a.jsonl", [good, record]))


def test_a_prompt_that_whole_conversations_lack_is_not_dropped(tmp_path):
    system = {"role": "system", "content": "Be brief"}
    record = {"prompt": [system], "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]}
    with pytest.raises(gt.FormatError, match="line 1: prompt has messages that"):
        read(written(tmp_path / "a.jsonl", [record]))
    record["prompt"] = [QUESTION]
    assert read(written(tmp_path / "a.jsonl", [record]))[0]["prompt"] == [QUESTION]


def test_a_cell_of_messages_is_not_trained_as_json(tmp_path):
    def table(**cells):
        with open(tmp_path / "a.csv", "w", newline="") as file:
            csv.writer(file).writerows([cells, cells.values()])
        return tmp_path / "a.csv"

    def records(file, field=None):
        return [record for _, record in read_records(Source(file), field)]

    question, yes, no = (json.dumps([message]) for message in (QUESTION, YES, NO))
    expected = {"prompt": [QUESTION], "chosen": [YES], "rejected": [NO]}
    assert read(table(prompt=question, chosen=yes, rejected=no)) == [expected]
    assert records(table(prompt=question, completion=yes)) == [Chat([QUESTION, YES], {})]
    assert records(table(talk=json.dumps([QUESTION, YES])), "talk") == [Chat([QUESTION, YES], {})]
    with pytest.raises(gt.FormatError, match="line 2: prompt must be JSON"):
        records(table(prompt=[QUESTION], completion=[YES]))  # as pandas writes lists
    route = '[{"from": "Paris", "value": 3}]'
    assert records(table(prompt="Q", completion=route)) == [Completion("Q", route)]
