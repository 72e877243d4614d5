"""Records as examples: the ids that the model sees, and which of them it learns to predict."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gputensor.core.dtypes import Array
from gputensor.core.errors import FormatError
from gputensor.data.corpus import PythonText, started, tokenize
from gputensor.data.records import Chat, Completion, Document, Record, located, read_records
from gputensor.data.sources import BLOCK, Source

IGNORED = -100

Span: TypeAlias = tuple[int, int]


class Rendered(Protocol):
    """A record as one text, and the characters in it to train on."""

    text: str

    def targets(self, until: int) -> list[Span]: ...


class _Conversation(Rendered, Protocol):
    notes: list[str]


class Tokenizer(Protocol):
    """What `gt.models.load_tokenizer` gives."""

    vocab_size: int
    eos_id: int | None
    start_ids: tuple[int, ...]
    special_ids: frozenset[int]
    chat_template: str | None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def _encode_batch(self, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]: ...

    def _runs(
        self, text: str, spans: list[Span], ids: list[int], offsets: list[Span]
    ) -> list[Span]: ...

    def _conversation(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> _Conversation: ...


class Example(NamedTuple):
    """`labels` equal `ids`, with -100 where a token is not a target. Both are NumPy arrays.

    Nothing comes before the first token, so its label is never used.
    """

    ids: Array
    labels: Array


@dataclass
class _Joined:
    text: str
    start: int

    def targets(self, until: int) -> list[Span]:
        return [(self.start, len(self.text))] if self.text[self.start :].strip() else []


class Encoder:
    """Gives the examples of at most `context` tokens in files, and counts what did not fit.

    It tokenizes records that hold about `batch` characters together.
    """

    def __init__(self, tokenizer: Tokenizer, context: int, field: str | None, batch: int) -> None:
        self._tokenizer, self._context, self._field, self._batch = tokenizer, context, field, batch
        self.records = self.chats = self.too_long = self.no_target = self.longest = 0
        self.end_ids: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{count:,} of {self.records:,} records {what} (first: {self._firsts[what]})"
            for what, count in self._counts.items()
        ]
        if self.too_long:
            notes.append(f"a context of {self.longest:,} would hold every example whole")
        return notes

    def _note(self, what: str, where: str) -> None:
        self._counts[what] += 1
        self._firsts.setdefault(what, where)

    def stream(self, blocks: Iterable[str]) -> Iterator[Sequence[int]]:
        """The ids of a text of any length, between one start and one end."""
        pieces = tokenize(blocks, partial(self._tokenizer.encode, add_special_tokens=False))
        yield started(next(pieces), self._tokenizer.start_ids)
        yield from pieces
        yield self._ending([])

    def _ending(self, ids: Sequence[int]) -> list[int]:
        if (end := self._tokenizer.eos_id) is None:
            return []
        self.end_ids.add(end)
        return [] if end in ids[-1:] else [end]

    def examples(self, source: Source | PythonText) -> Iterator[tuple[str, Example]]:
        """Each example, and where its record is. A text file is one document."""
        if isinstance(source, PythonText) or source.kind == "text":
            self.records += 1
            yield from self._pieces(source.name, self.stream(source.blocks()))
            return
        waiting: list[tuple[str, Record, Rendered]] = []
        size = 0
        for where, record in read_records(source, self._field):
            if isinstance(record, Chat) and record.plain and not self._tokenizer.chat_template:
                record = record.plain
            with located(where):
                rendered = self._rendered(where, record)
            waiting.append((where, record, rendered))
            if (size := size + len(rendered.text) + 64) >= self._batch:
                yield from self._encoded(waiting)
                waiting, size = [], 0
        yield from self._encoded(waiting)

    def _rendered(self, where: str, record: Record) -> Rendered:
        rendered: Rendered
        if isinstance(record, Chat):
            rendered = chat = self._tokenizer._conversation(record.messages, record.variables)
            self.chats += 1
            for note in chat.notes:
                self._note(note, where)
        elif isinstance(record, Completion):
            rendered = _Joined(record.prompt + record.completion, len(record.prompt))
        else:
            rendered = _Joined(record.text, 0)
        try:
            rendered.text.encode()
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise FormatError(f"the text has {half!a}, which is half a character") from None
        return rendered

    def _encoded(self, batch: list[tuple[str, Record, Rendered]]) -> Iterator[tuple[str, Example]]:
        # A tokenizer needs a hundred times a text's size, so a book is given to it in blocks.
        is_book = [isinstance(r, Document) and len(r.text) > BLOCK for _, r, _ in batch]
        texts = ["" if book else each.text for (_, _, each), book in zip(batch, is_book)]
        encodings = self._tokenizer._encode_batch(texts)
        for (where, record, rendered), (ids, offsets), book in zip(batch, encodings, is_book):
            self.records += 1
            if not isinstance(record, Document):
                with located(where):
                    example = self._answers(where, rendered, ids, offsets, isinstance(record, Chat))
                yield from [(where, example)] if example else []
            elif book:
                blocks = (record.text[at : at + BLOCK] for at in range(0, len(record.text), BLOCK))
                yield from self._pieces(where, self.stream(blocks))
            elif record.text.strip():
                whole = started(ids, self._tokenizer.start_ids) + self._ending(ids)
                yield from self._pieces(where, [whole])
            else:
                self._leave_out(where)

    def _leave_out(self, where: str) -> None:
        self.no_target += 1
        self._note("have no target, such as an answer to train on, and were left out", where)

    def _pieces(self, where: str, parts: Iterable[Sequence[int]]) -> Iterator[tuple[str, Example]]:
        """A document in examples, each of which starts as a prompt would."""
        count = 0
        for count, piece in enumerate(self._cut(parts), 1):
            if count == 2:
                self._note(f"are documents of over {self._context:,} tokens, now in pieces", where)
            if len(piece) > 1:
                ids = np.array(piece)
                yield where, Example(ids, ids)
        if count == 1 and len(piece) < 2:
            self._leave_out(where)

    def _cut(self, parts: Iterable[Sequence[int]]) -> Iterator[list[int]]:
        start: list[int] = []
        rest: list[int] = []
        for part in parts:
            rest += part
            at = 0
            while len(rest) - at > (room := self._context - len(start)) + 1:
                yield start + rest[at : at + room]
                start, at = list(self._tokenizer.start_ids), at + room
            del rest[:at]
        if len(start) + len(rest) > self._context:  # an end token alone would not be learned
            yield start + rest[:-2]
            start, rest = list(self._tokenizer.start_ids), rest[-2:]
        yield start + rest

    def _answers(
        self, where: str, rendered: Rendered, ids: list[int], offsets: list[Span], is_chat: bool
    ) -> Example | None:
        context, special = self._context, self._tokenizer.special_ids
        spans = rendered.targets(offsets[context][0] if len(ids) > context else len(rendered.text))
        runs = self._tokenizer._runs(rendered.text, spans, ids, offsets)
        if is_chat:
            for first, last in runs:  # a template may put a line end after its end token
                self.end_ids.update([i for i in ids[first:last][-2:] if i in special][-1:])
        elif runs:
            whole = started(ids, self._tokenizer.start_ids)
            first = runs[0][0] + len(whole) - len(ids)
            ids = whole + self._ending(ids)
            runs = [(first, len(ids))]
        kept = np.array(ids[:context], np.int64)
        labels = np.full_like(kept, IGNORED)
        for first, last in runs:
            labels[first:last] = kept[first:last]
        has_target = bool((labels[1:] != IGNORED).any())
        if len(ids) > context:
            self.too_long, self.longest = self.too_long + 1, max(self.longest, len(ids))
            fate = "were cut there" if has_target else "were left out, with no target before that"
            self._note(f"are too long for the context of {context:,} tokens and {fate}", where)
        elif not has_target:
            self._leave_out(where)
        return Example(kept, labels) if has_target else None
