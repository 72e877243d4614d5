"""Chat templates: rendering a conversation, and finding the assistant's turns in the result.

Only the template may write control tokens. Look-alikes in a message are broken up by `MARK`, which
the tokenizer removes once it has found the real ones. So control tokens are safe landmarks.
"""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, NoReturn, TypeAlias

from gputensor.core.errors import FormatError
from gputensor.models.source import import_extra

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Span: TypeAlias = tuple[int, int]

# Digits come through a template's filters, such as `tojson` and `title`, unchanged.
MARK, _OPEN, _CLOSE, _QUESTION, _ANSWER = (f"{uuid.uuid4().int:039}" for _ in range(5))
_UNCLEAR = (
    "the assistant's turns cannot be told apart in this chat template's text; put "
    "{% generation %} and {% endgeneration %} around them in the template"
)
_REASONING = ("reasoning_content", "thinking", "reasoning")


class _Habits(NamedTuple):
    """What a template does with a sample conversation."""

    prompt: str  # what `add_generation_prompt` adds
    header: str  # the part of that which every answer has before it
    last_end: str | None  # the control token that ends the last answer
    next_control: str | None  # the first between an earlier answer and the next question
    takes_system: bool


class ChatTemplate:
    """`named` has tokens such as `bos_token`, and `controls` the text of every control token."""

    def __init__(self, source: str, named: Mapping[str, Any], controls: Iterable[str]) -> None:
        self.source, self.named = source, named
        tokens = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        self.control = re.compile(tokens)
        self._control_start = re.compile(f"(?={tokens}).", re.S)
        self._template = _compiled(source)

    def as_text(self, value: Any) -> Any:
        """A copy in which no string holds a control token."""
        if isinstance(value, str):
            found = self.control.search(value)
            return self._control_start.sub(rf"\g<0>{MARK}", value) if found else value
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        return list(map(self.as_text, value)) if isinstance(value, list | tuple) else value

    def messages(self, messages: Messages) -> list[dict[str, Any]]:
        """As templates expect them: without nulls, and with reasoning under both its names."""
        cleaned = [{k: v for k, v in self.as_text(m).items() if v is not None} for m in messages]
        for message in cleaned:
            if name := next((name for name in _REASONING if name in message), None):
                message["reasoning_content"] = message.setdefault("thinking", message[name])
        return cleaned

    def render(self, messages: Messages, prompt: bool, variables: Mapping[str, Any]) -> str:
        return self.render_with_blocks(messages, prompt, variables)[0]

    def render_with_blocks(
        self, messages: Messages, prompt: bool, variables: Mapping[str, Any]
    ) -> tuple[str, list[Span]]:
        """The text, and where its `{% generation %}` blocks are."""
        known = {"tools": None, "documents": None, **self.named, **variables}
        try:
            marked = self._template.render(known, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise _failure(error) from None
        text, *rest = marked.split(_OPEN)
        blocks = []
        for piece in rest:
            inside, _, after = piece.partition(_CLOSE)
            blocks.append((len(text), len(text) + len(inside)))
            text += inside + after.replace(_CLOSE, "")
        return text, blocks

    @cached_property
    def habits(self) -> _Habits:
        turn = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        asked, whole = self.render(turn[:1], True, {}), self.render(turn, False, {})
        if _QUESTION not in asked or _ANSWER not in whole:
            raise FormatError("the chat template leaves out the text of a question or its answer")
        prompt = asked[_shared(asked, self.render(turn[:1], False, {})) :]
        last_end = following = self._first_control(whole.rpartition(_ANSWER)[2])
        with suppress(FormatError):  # some templates take a single question
            whole = self.render(turn * 2, False, {})
            following = self._first_control(whole.partition(_ANSWER)[2].partition(_QUESTION)[0])
        header = prompt[: max(_shared(asked, whole) - len(asked) + len(prompt), 0)]
        takes_system = False
        with suppress(FormatError):
            system = {"role": "system", "content": MARK}
            takes_system = MARK in self.render([system, *turn], False, {})
        return _Habits(prompt, header, last_end, following, takes_system)

    def _first_control(self, text: str) -> str | None:
        return found[0] if (found := self.control.search(text)) else None


class Conversation:
    """A conversation as training sees it. `notes` say what had to be changed to render it.

    An assistant's message is trained on unless its `weight` is 0.
    """

    def __init__(
        self, template: ChatTemplate, messages: Messages, variables: Mapping[str, Any]
    ) -> None:
        self._template, self._variables = template, template.as_text(variables)
        self._messages = template.messages(messages)
        self.notes: list[str] = []
        self._fit_template()
        self._turns = [n for n, m in enumerate(self._messages) if m["role"] == "assistant"]
        self.text, self._blocks = template.render_with_blocks(
            self._messages, False, self._variables
        )
        self._check_all_shown()
        self._rendered = len(self.text)
        self._ends_last = self._turns[-1:] == [len(self._messages) - 1]
        if self._ends_last and not template.habits.last_end:  # or the model would never stop
            self.text += template.named.get("eos_token", "")

    def _fit_template(self) -> None:
        messages, source = self._messages, self._template.source
        if "tool_calls" not in source and any(m.get("tool_calls") for m in messages):
            raise FormatError("it has tool calls, which this model's chat template cannot write")
        if "tools" not in source and self._variables.get("tools"):
            self.notes.append("list tools, which the chat template leaves out")
        roles = [message["role"] for message in messages[:2]]
        if roles == ["system", "user"] and not self._template.habits.takes_system:
            system = messages.pop(0)["content"]
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
            self.notes.append(
                "have a system message, which the chat template does not take, so it now starts "
                "the first user message"
            )

    def _check_all_shown(self) -> None:
        """Many templates skip a role that they do not know. A plain word survives any escaping."""
        for message in self._messages:
            if message["role"] not in ("user", "assistant"):
                word = re.search(r"(?<!\S)[A-Za-z]{3,}", message["content"])
                if word and word[0] not in self.text:
                    role = message["role"].replace(MARK, "")
                    raise FormatError(f"the chat template leaves out a message of role {role!r}")

    def targets(self, until: int) -> list[Span]:
        """The characters to train on. A turn costs a rendering, so none is sought past `until`."""
        spans = self._marked_turns() if self._blocks else self._found_turns(until)
        # An end token that was added here belongs to the last answer.
        return [(a, len(self.text) if b >= self._rendered else b) for a, b in spans]

    def _is_trained(self, turn: int) -> bool:
        return bool(self._messages[turn].get("weight", 1))

    def _marked_turns(self) -> Iterator[Span]:
        """The template's own blocks, with the end token that many leave just outside."""
        all_trained = all(map(self._is_trained, self._turns))
        starts = {} if all_trained else {turn: self._start(turn) for turn in self._turns}
        ending = re.compile(rf"\s*{re.escape(self._template.habits.last_end or MARK)}")
        for start, end in self._blocks:
            begun = [turn for turn, at in starts.items() if at < end]
            if not begun or self._is_trained(begun[-1]):
                if found := ending.match(self.text, end):
                    end = found.end()
                elif self._ends_last and not self.text[end : self._rendered].strip():
                    end = end if self._template.habits.last_end else self._rendered
                yield start, end

    def _found_turns(self, until: int) -> Iterator[Span]:
        for turn in filter(self._is_trained, self._turns):
            if (start := self._start(turn)) >= until:
                return
            yield start, self._end(turn, start)

    def _before(self, turn: int, prompt: bool) -> str:
        return self._template.render(self._messages[:turn], prompt, self._variables)

    def _start(self, turn: int) -> int:
        """Where the model would begin to write, if it were asked for this turn."""
        habits = self._template.habits
        if not turn:  # few templates can render no messages
            return self.text.find(habits.header) + len(habits.header)
        asked = self._before(turn, True)
        prompt = habits.prompt if asked.endswith(habits.prompt) else ""
        at, unmatched = self._follow(asked, len(asked) - len(prompt))
        # A prompt may go on past the header, as to open a thought that this turn does not have.
        beyond = len(asked) - asked.rfind(habits.header) - len(habits.header)
        if unmatched > beyond:
            raise FormatError(_UNCLEAR)
        return at - (beyond - unmatched) if unmatched else at

    def _end(self, turn: int, start: int) -> int:
        """After the turn's end token or, in a template with none, where the next turn begins."""
        habits, control = self._template.habits, self._template.control
        is_last = turn == len(self._messages) - 1
        if habits.last_end and (is_last or habits.next_control):
            ends = {habits.last_end, habits.next_control, self._template.named.get("eos_token")}
            if self._messages[turn].get("tool_calls"):  # which may have an end token of their own
                called = self._before(turn + 1, False).rstrip()
                ends.update(t for t in control.findall(called)[-1:] if called.endswith(t))
            for found in control.finditer(self.text, start):
                if found[0] in ends:
                    return found.end()
        if is_last:
            return self._rendered
        if habits.next_control and (header := control.search(self.text, start)):
            return header.start()
        answered = self._before(turn + 1, False).rstrip().removesuffix(habits.last_end or "")
        end, unmatched = self._follow(answered.rstrip(), len(answered))
        if unmatched:
            raise FormatError(_UNCLEAR)
        return len(self.text) - len(self.text[end:].lstrip())

    def _follow(self, part: str, before: int) -> tuple[int, int]:
        """Where the rendering of the first messages ends in the whole, and how much of it differs.

        Templates rewrite earlier turns, as by dropping their reasoning, but keep their control
        tokens. So the two are compared from the last of those that `part` has before `before`.
        """
        if self.text.startswith(part):
            return len(part), 0
        control, there, here = self._template.control, 0, 0
        if landmarks := list(control.finditer(part, 0, before)):
            token = landmarks[-1][0]
            earlier = sum(found[0] == token for found in landmarks) - 1
            same = (found for found in control.finditer(self.text) if found[0] == token)
            if found := next(islice(same, earlier, None), None):
                there, here = landmarks[-1].end(), found.end()
        shared = _shared(part[there:], self.text[here:])
        return here + shared, len(part) - there - shared


def _shared(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _failure(error: Exception) -> FormatError:
    reason = " ".join(str(error).replace(MARK, "").split())
    return FormatError(f"the chat template failed: {reason}")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compiled(source: str) -> Any:
    # A template comes with a model, and so runs in a sandbox.
    sandbox = import_extra("jinja2.sandbox", "a chat template")
    from jinja2 import ext, nodes, parser

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            first, last = (nodes.Output([nodes.TemplateData(mark)]) for mark in (_OPEN, _CLOSE))
            return [first, *body, last]

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        return environment.from_string(source)
    except Exception as error:  # Jinja's own, or Python's for what it generates
        raise _failure(error) from None
