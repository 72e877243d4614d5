"""The Python state that a trace may have baked in, and whether it is still as it was."""

import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from itertools import compress, repeat
from typing import Any, NamedTuple

from gputensor.compiler.trees import is_plain, plain_key


class Label(NamedTuple):
    """How to speak of a value, and the variable or attribute through which code reaches it."""

    text: str
    name: str = ""


class Guards:
    """Objects are held weakly where they can be, so that a trace keeps no discarded model alive."""

    def __init__(self, on_loss: Callable[[Any], None] | None = None) -> None:
        self._on_loss = on_loss
        self._labels: list[Label] = []
        self._readers: list[Callable[[], object]] = []
        self._ids: list[int] = []
        self._expected: list[object] = []
        self._weak: dict[int, weakref.ref[object]] = {}
        self._strong: list[object] = []
        self._passed_over: set[int] = set()
        self.names_read: set[str] = set()

    def keep(self, value: object) -> object:
        """Depend on this very object. Gives it, or a proxy that does not keep it alive."""
        is_instance = type(value).__weakrefoffset__ and type(value).__dictoffset__
        if is_plain(value) or not is_instance:
            self._strong.append(value)
            return value
        self._weak[id(value)] = weakref.ref(value, self._on_loss)
        return weakref.proxy(value)

    def watch(self, label: Label, read: Callable[[], object]) -> Any:
        value = read()
        self._labels.append(label)
        self._readers.append(read)
        self._ids.append(id(value))
        self._expected.append(self.keep(value))
        return value

    def has_lost_an_object(self) -> bool:
        return any(map(operator.is_, map(operator.call, self._weak.values()), repeat(None)))

    def first_change(self) -> str | None:
        """The first thing that is no longer as it was."""
        if self.has_lost_an_object():
            return "an object that it uses"
        changes = (self._labels[n].text for n in self._changes() if n not in self._passed_over)
        return next(changes, None)

    def changed(self) -> list[Label]:
        return [self._labels[n] for n in self._changes()]

    def allow_for(self, own_changes: Collection[Label]) -> str | None:
        """Of what the function itself has changed, gives the first that it also reads.

        The rest are counters and logs, which must not make one trace end another.
        """
        unread = {
            label for label in own_changes if label.name and label.name not in self.names_read
        }
        self._passed_over = {
            n
            for n, label in enumerate(self._labels)
            if label in unread and is_plain(self._expected[n])
        }
        return next((label.text for label in own_changes if label.name in self.names_read), None)

    def _changes(self) -> Iterator[int]:
        try:
            present = list(map(operator.call, self._readers))
        except (LookupError, ReferenceError):
            present = list(map(_read_or_error, self._readers))
        ids = list(map(id, present))
        if ids != self._ids:
            for n in compress(range(len(ids)), map(operator.ne, ids, self._ids)):
                now, before = present[n], self._expected[n]
                if not (is_plain(now) and type(now) is type(before)) or (
                    plain_key(now) != plain_key(before)
                ):
                    yield n


def _read_or_error(read: Callable[[], object]) -> object:
    try:
        return read()
    except (LookupError, ReferenceError) as error:
        return type(error)
