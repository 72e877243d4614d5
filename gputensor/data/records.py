"""What a row of a data file means: a document, a prompt with its completion, or a conversation."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from gputensor.core.errors import FormatError
from gputensor.data.readers import Rows, read_rows
from gputensor.data.sources import Source
from gputensor.ops.checks import first_few

Message: TypeAlias = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
_OTHERS = ("instruction", "input", "context", "history", "prompt", "system", "text", "tools")
_COLUMNS = frozenset((*_CHATS, *_ANSWERS, *_OTHERS, "chat_template_kwargs"))
_PROSE = ("instruction", "input", "context", "system", "text")
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}


class Document(NamedTuple):
    text: str


class Completion(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    """`variables` are for the chat template. `plain` is for a model that has none."""

    messages: list[Message]
    variables: dict[str, Any]
    plain: Completion | None = None


Record: TypeAlias = Document | Completion | Chat


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{where}: {error}") from None
    except RecursionError:
        raise FormatError(f"{where}: the record is nested too deeply") from None


def read_records(source: Source, field: str | None) -> Iterator[tuple[str, Record]]:
    """Each record, and where it is."""
    columns = frozenset([field.strip().lower(), "tools"]) if field else _COLUMNS
    for where, row in rows_of(source, columns):
        with located(where):
            record = as_record(row, field)
        yield where, record


def rows_of(source: Source, columns: frozenset[str]) -> Rows:
    """At least one row. A table's cells are all strings, so those of messages are decoded here."""
    where = None
    for where, row in read_rows(source, columns):
        if source.kind == "table":
            with located(where):
                row |= {n: _cell(n, row[n]) for n in row if n in columns and n not in _PROSE}
        yield where, row
    if where is None:
        raise FormatError(f"{source.name} has no records")


def _cell(name: str, text: str) -> Any:
    """Other JSON stays text, since a model may be taught to write it."""
    opens = _OPENS_MESSAGES.match(text)
    role = opens and re.search(r"""["'](?:role|from)["']\s*:\s*["'](\w+)""", text)
    says = role and re.search(r"""["'](content|value)["']\s*:""", text)
    return _decoded(name, text) if role and says and role[1].lower() in _ROLES else text


def as_record(row: Any, field: str | None) -> Record:
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise FormatError(f"a record must be an object with fields, not {_shown(row)}")
    has = {name.strip().lower(): value for name, value in row.items() if value is not None}
    if field:
        if (value := row.get(field, has.get(field.strip().lower()))) is None:
            raise FormatError(f"there is no {field!r}, only {_listed(has)}")
        is_chat = isinstance(value, list)
        return _chat(_messages(field, value), has) if is_chat else Document(_text(field, value))
    if name := next((name for name in _CHATS if has.get(name, "") != ""), None):
        return _chat(_messages(name, has[name]), has)
    answer = next((name for name in _ANSWERS if name in has), None)
    if answer and "instruction" in has:
        return _instruction(has, _text(answer, has[answer]))
    if answer and "prompt" in has:
        return _completion(has, answer)
    if "text" in has:
        return Document(_text("text", has["text"]))
    raise FormatError(
        "a record needs messages, conversations, instruction and output, prompt and completion, "
        f"or text, and this has {_listed(has)}; --text-field (text_field in Python) chooses "
        "another field"
    )


def _instruction(has: dict[str, Any], answer: str) -> Chat:
    """Alpaca's form, or Dolly's."""
    task = _text("instruction", has["instruction"])
    given = _text("input", has.get("input", has.get("context", "")))
    history = _decoded("history", has.get("history") or [])
    if not (isinstance(history, list) and all(type(h) is list and len(h) == 2 for h in history)):
        raise FormatError("history must be a list of pairs, each a question and its answer")
    question = "\n\n".join(part for part in (task, given) if part.strip())
    turns = [turn for pair in (*history, (question, answer)) for turn in pair]
    roles = ("user", "assistant")
    listed = [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]
    chat = _chat(_messages("history", listed), has)
    if len(chat.messages) > 2:
        return chat
    given = f"### Input:\n{given}\n\n" if given.strip() else ""
    plain = Completion(f"### Instruction:\n{task}\n\n{given}### Response:\n", answer)
    return chat._replace(plain=plain)


def _completion(has: dict[str, Any], answer: str) -> Record:
    prompt, completion = has["prompt"], has[answer]
    if not (isinstance(prompt, list) or isinstance(completion, list) or has.get("system")):
        return Completion(_text("prompt", prompt), _text(answer, completion))
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": completion}]
    given = [
        m | {"weight": 0} if m["role"] == "assistant" else m for m in _messages("prompt", prompt)
    ]
    return _chat(given + _messages(answer, completion), has)


def _chat(messages: list[Message], has: dict[str, Any]) -> Chat:
    system = _text("system", has.get("system", ""))
    if system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    variables = _decoded("chat_template_kwargs", has.get("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise FormatError(f"chat_template_kwargs must be an object, not {_shown(variables)}")
    if tools := _decoded("tools", has.get("tools") or []):
        variables = variables | {"tools": _objects("tools", tools)}
    return Chat(messages, variables)


def _messages(name: str, value: Any) -> list[Message]:
    if not (listed := _objects(name, _decoded(name, value))):
        raise FormatError(f"{name} is empty")
    messages = []
    for number, message in enumerate(listed, 1):
        with located(f"message {number}"):
            messages.append(_message(message))
    return messages


def _message(given: dict[str, Any]) -> Message:
    message = {name: value for name, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str):
        raise FormatError(f"a message needs a role, and this has {_listed(given)}")
    if role == "function_call":  # ShareGPT's
        calls = _decoded("a function_call", content)
        message["tool_calls"], content = calls if isinstance(calls, list) else [calls], ""
    elif call := message.pop("function_call", None):  # OpenAI's older form
        message["tool_calls"] = [call]
    if calls := _decoded("tool_calls", message.pop("tool_calls", None) or []):
        message["tool_calls"] = list(map(_tool_call, _objects("tool_calls", calls)))
    elif content is None:
        raise FormatError(f"a message needs content, and this has {_listed(given)}")
    role = _ROLES.get(role.strip().lower(), role)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        parts = _objects("content", content)
        if other := [part.get("type") for part in parts if part.get("type", "text") != "text"]:
            raise FormatError(f"only text can be trained on, and this has a part of {other[0]!r}")
        content = "".join(_text("a part's text", part.get("text")) for part in parts)
    content = "" if content is None else _text("content", content)
    if role == "assistant" and not (content.strip() or calls):
        message["weight"] = 0  # it would teach the model to say nothing
    return {"role": role, "content": content, **message}


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect arguments as an object. OpenAI's files have them as JSON in a string."""
    call = {"type": "function"} | (call if "function" in call else {"function": call})
    [function] = _objects("a tool call's function", [call["function"]])
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError):  # some tools take free text
            function = function | {"arguments": json.loads(function["arguments"])}
    return call | {"function": function}


def _text(name: str, value: Any) -> str:
    if type(value) in (int, float) and value == value:  # pandas writes NaN for a missing value
        return str(value)
    if not isinstance(value, str):
        raise FormatError(f"{name} must be text, not {_shown(value)}")
    return value


def _decoded(name: str, value: Any) -> Any:
    """A cell of a table holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise FormatError(f"{name} must be JSON, not {_shown(value)}") from None


def _objects(name: str, value: Any) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise FormatError(f"{name} must be a list of objects, not {_shown(value)}")
    return value


def _listed(fields: dict[str, Any]) -> str:
    names = [_shown(name) for name, value in fields.items() if value is not None]
    return first_few(names, 8) or "nothing"


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
