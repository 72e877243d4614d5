"""Prompts with what preference tuning and rewards need beside them, in the forms of TRL's data."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gputensor.core.errors import FormatError
from gputensor.data.records import Message, _chat, _listed, _messages, _shown, located, rows_of
from gputensor.data.sources import Files, Source, find_files

_ANSWERS = ("chosen", "rejected", "completion")


def read_prompts(files: Files, *fields: str) -> Iterator[dict[str, Any]]:
    """Each record's `prompt` as a list of messages, and its other `fields`, which it must have.

    `chosen`, `rejected` and `completion` are messages too. If they are whole conversations, all
    before their last message is the prompt. An answer inside a prompt gets a `weight` of 0.
    """
    paths, notes = find_files(files)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    columns = frozenset(("prompt", "system", *map(str.lower, fields)))
    for source in map(Source, paths):
        if source.kind in ("text", "tokens"):
            raise FormatError(f"{source.name} holds {source.kind}; use JSON, CSV or Parquet")
        for where, row in rows_of(source, columns):
            with located(where):
                record = _record(row, fields)
            yield record


def _record(row: Any, fields: Sequence[str]) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise FormatError(f"a record must be an object with fields, not {_shown(row)}")
    has = {name.strip().lower(): value for name, value in row.items() if value is not None}

    def field(name: str) -> Any:
        if name.lower() not in has:
            raise FormatError(f"there is no {name!r}, only {_listed(has)}")
        return has[name.lower()]

    answers = {n: _as_messages(n, field(n), "assistant") for n in fields if n.lower() in _ANSWERS}
    if any(turns[0]["role"] != "assistant" for turns in answers.values()):
        prompt = next(iter(answers.values()))[:-1]
        ends = {turns[-1]["role"] for turns in answers.values()}
        if ends != {"assistant"} or any(turns[:-1] != prompt for turns in answers.values()):
            raise FormatError(
                f"as whole conversations, {' and '.join(answers)} must end with the assistant's "
                "answer, and be the same before it"
            )
        beside = has.get("prompt") or None
        if isinstance(beside, list) and any(m not in prompt for m in _messages("prompt", beside)):
            raise FormatError(
                f"prompt has messages that {' and '.join(answers)} lack; give those only the "
                "assistant's answer, or the whole conversation"
            )
        answers = {name: turns[-1:] for name, turns in answers.items()}
    else:
        prompt = _as_messages("prompt", field("prompt"), "user")
    given = _chat(prompt, {"system": has.get("system", "")}).messages
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in given]
    return {name: field(name) for name in fields if name != "prompt"} | answers | {"prompt": prompt}


def _as_messages(name: str, value: Any, role: str) -> list[Message]:
    return _messages(name, value if isinstance(value, list) else [{"role": role, "content": value}])
