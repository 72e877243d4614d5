"""A snapshot of Python state, and a quick check that it is all still the same."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count, repeat
from types import SimpleNamespace
from typing import Any

from gputensor.autograd.trees import is_immutable, plain_key

MISSING, _GONE = object(), object()
_CONTAINERS = {list, tuple, dict, defaultdict, SimpleNamespace}  # these take no weak references

# Gives the same objects for as long as its subject is unchanged. If their number can vary, the
# first says whether it has.
Reader = Callable[[Any], Sequence[object]]
# Reads many subjects at once, each with a detail of its own. Those for attributes run no Python.
_Column = Callable[[Sequence[Any], Sequence[Any]], Iterable[object]]


def _by_readers(subjects: Sequence[Any], readers: Sequence[Reader]) -> Iterable[object]:
    return chain.from_iterable(map(operator.call, readers, subjects))


def _classes(owners: Sequence[Any], _: object) -> Iterable[object]:
    return map(type, owners)


def _attributes(owners: Sequence[Any], names: Sequence[str]) -> Iterable[object]:
    dicts: Iterable[Any] = map(vars, owners)
    return map(dict.get, dicts, names, repeat(MISSING))


def _absences(owners: Sequence[Any], names: Sequence[frozenset[str]]) -> Iterable[object]:
    return map(frozenset.isdisjoint, names, map(vars, owners))


@dataclass(eq=False)
class _Checks:
    """Those of one column whose subjects are known once all of a lesser `depth` have been read."""

    depth: int
    subjects: list[Callable[[], object]] = field(default_factory=list)
    details: list[Any] = field(default_factory=list)
    # These have an item for each value.
    ids: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    values: list[object] = field(default_factory=list)  # only during a check


class Guards:
    """They keep no discarded model alive: objects are held weakly, and containers not at all.

    A container is found again where it was first read. Its id may then be another's, but so long as
    all its contents are guarded too, that one is as good. `on_loss` is called when a tensor or
    another object of gputensor's is freed. Adding a guard gives the present values, and takes a
    label for each that says how to speak of it.
    """

    def __init__(self, on_loss: Callable[[Any], None] | None = None) -> None:
        self._on_loss = on_loss
        self._columns: dict[tuple[int, _Column], _Checks] = {}
        self._weak: dict[int, weakref.ref[object]] = {}
        self._ours: list[weakref.ref[object]] = []
        self._strong: dict[int, object] = {}  # so that no id is reused
        self._places: dict[int, tuple[_Checks, int]] = {}  # of containers

    def __len__(self) -> int:
        return sum(len(checks.ids) for checks in self._columns.values())

    def add(self, subject: object, read: Reader, labels: Iterable[str]) -> Sequence[object]:
        return self._add(_by_readers, subject, read, labels)

    def add_class_of(self, owner: object, label: str) -> None:
        self._add(_classes, owner, None, [label])

    def add_attribute(self, owner: object, name: str, label: str) -> object:
        return self._add(_attributes, owner, name, [label])[0]

    def add_absence(self, owner: object, names: frozenset[str], label: str) -> None:
        self._add(_absences, owner, names, [label])

    def has_lost_tensors(self) -> bool:
        return any(map(operator.is_, map(operator.call, self._ours), repeat(None)))

    def first_change(self) -> str | None:
        """The first thing that is no longer as it was."""
        alive = list(map(operator.call, self._weak.values()))
        if any(map(operator.is_, alive, repeat(None))):
            return "an object that it uses"
        try:
            for (_, read), checks in self._columns.items():
                checks.values += read(list(map(operator.call, checks.subjects)), checks.details)
                ids = list(map(id, checks.values))
                if ids != checks.ids:
                    for n in compress(count(), map(operator.ne, ids, checks.ids)):
                        if not is_same(checks.values[n], self._strong.get(checks.ids[n], _GONE)):
                            return checks.labels[n]
            return None
        finally:
            for checks in self._columns.values():
                checks.values.clear()

    def _add(self, read: _Column, subject: object, detail: Any, labels: Iterable[str]) -> list[Any]:
        values, depth = list(read([subject], [detail])), 0
        find: Callable[[], object]
        if place := self._places.get(id(subject)):
            self._strong.pop(id(subject), None)
            find, depth = partial(place[0].values.__getitem__, place[1]), place[0].depth + 1
        else:
            self._hold(subject)
            find = self._weak.get(id(subject)) or repeat(subject).__next__
        if (depth, read) not in self._columns:
            self._columns[depth, read] = _Checks(depth)
            self._columns = dict(sorted(self._columns.items(), key=lambda each: each[0][0]))
        checks = self._columns[depth, read]
        checks.subjects.append(find)
        checks.details.append(detail)
        for value, label in zip(values, labels):
            if id(value) not in self._places:
                self._hold(value)
                if type(value) in _CONTAINERS:
                    self._places[id(value)] = checks, len(checks.ids)
            checks.ids.append(id(value))
            checks.labels.append(label)
        return values

    def _hold(self, value: object) -> None:
        cls = type(value)
        if not cls.__weakrefoffset__ or is_immutable(value):
            self._strong[id(value)] = value
        elif id(value) not in self._weak:
            self._weak[id(value)] = weakref.ref(value)
            if any(getattr(x, "__module__", "").startswith("gputensor.") for x in cls.__mro__):
                self._ours.append(weakref.ref(value, self._on_loss))


def is_same(a: object, b: object) -> bool:
    return a is b or (is_immutable(a) and type(a) is type(b) and plain_key(a) == plain_key(b))
