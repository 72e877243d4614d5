"""Watches a function run, to learn which lines it runs and which attributes they touch."""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Set
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from gputensor.autograd.trees import is_plain
from gputensor.compiler.guards.bytecode import ANY_NAME, CALL, Line, Variable, lines_of
from gputensor.compiler.guards.known_code import is_numpy, is_trusted

_Hook = Callable[[FrameType, str, Any], Any]
_UNKNOWN = object()
_PLAIN_LOOKUPS: Any = object.__getattribute__, ModuleType.__getattribute__


class Ran(NamedTuple):
    """The lines of some code that have run."""

    code: CodeType
    module: str
    numbers: set[int | None]

    def lines(self) -> Iterator[tuple[int | None, Line]]:
        return (each for each in lines_of(self.code).items() if each[0] in self.numbers)


class Reads:
    """All that some runs of a function may have read or written, and perhaps more."""

    def __init__(self) -> None:
        self.ran: dict[int, Ran] = {}  # by the id of the code
        self.names_of: defaultdict[int, set[str]] = defaultdict(set)  # by the id of their owner
        self.anywhere: set[str] = set()  # attributes whose owner could be any object
        self.all_names: set[str] = set()  # of attributes, and of the functions that ran
        # What trusted code has reached by itself, by id.
        self.roots: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.compares = False  # whether it may ask of two tensors or containers if they are one
        self.opaque: str | None = None  # why this is not all

    def touch(self, owner: object, names: Set[str]) -> None:
        self.names_of[id(owner)].update(name.removesuffix(CALL) for name in names)
        if ANY_NAME in names:
            for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
                self.names_of[id(cls)].add(ANY_NAME)

    def include(self, other: "Reads", owners: Collection[int]) -> None:
        """Of the objects whose attributes it names, only `owners` outlasted the other's run."""
        for key, (code, module, numbers) in other.ran.items():
            self.ran.setdefault(key, Ran(code, module, set())).numbers.update(numbers)
        for owner in other.names_of.keys() & owners:
            self.names_of[owner] |= other.names_of[owner]
        self.roots.update(other.roots)
        self.anywhere |= other.anywhere
        self.all_names |= other.all_names


@contextmanager
def watching(reads: Reads) -> Iterator[None]:
    """Trusted code is not watched: it tells the tracer what it depends on."""
    hooks: dict[int, _Hook] = {}

    def on_call(frame: FrameType, event: str, _: object) -> _Hook | None:
        module = frame.f_globals.get("__name__")
        if not _is_watched(module):
            return None
        code = frame.f_code
        if id(code) not in hooks:
            reads.ran[id(code)] = ran = Ran(code, str(module), {None})
            hooks[id(code)] = _line_hook(ran, reads)
        return hooks[id(code)](frame, "line", None)  # type: ignore[no-any-return]

    outer = sys.gettrace()
    with collector_paused():  # or the finalizers of any garbage would count as its own lines
        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(outer)
            else:
                reads.opaque = "a debugger interrupted it"
    _gather_names(reads)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@cache
def _is_watched(module: object) -> bool:
    return not (is_trusted(module) or is_numpy(module))


def _line_hook(ran: Ran, reads: Reads) -> _Hook:
    lines, numbers = lines_of(ran.code), ran.numbers

    def on_line(frame: FrameType, event: str, _: object) -> _Hook:
        if event == "line" and (line := lines.get(frame.f_lineno)):
            numbers.add(frame.f_lineno)
            for owner, names in line.attributes.items():
                if owner and (found := _value_of(owner, frame)) is not _UNKNOWN:
                    reads.touch(found, names)
                elif owner:
                    reads.anywhere |= names
            for sides in line.compared:
                values = (_value_of(side, frame) if side else _UNKNOWN for side in sides)
                reads.compares |= not any(map(is_plain, values))
        return on_line

    return on_line


def _value_of(variable: Variable, frame: FrameType) -> object:
    """Only through plain attributes: a property could do anything."""
    scope = frame.f_globals if variable.is_global else frame.f_locals
    value = scope.get(variable.name, frame.f_builtins.get(variable.name))
    for name in variable.path:
        cls = type(value)
        if not cls.__dictoffset__ or cls.__getattribute__ not in _PLAIN_LOOKUPS:
            return _UNKNOWN
        if any(name in vars(base) for base in cls.__mro__):
            return _UNKNOWN
        value = vars(value).get(name, _UNKNOWN)
    return value


def _gather_names(reads: Reads) -> None:
    """A variable that other code rebinds need not hold what it held when a line began."""
    lines = [line for ran in reads.ran.values() for _, line in ran.lines()]
    rebound = {name for line in lines for name in line.rebound}
    reads.all_names.update(ran.code.co_name for ran in reads.ran.values())
    for line in lines:
        for owner, names in line.attributes.items():
            reads.all_names.update(name.removesuffix(CALL) for name in names - {ANY_NAME})
            if owner is None or not rebound.isdisjoint((owner.name, *owner.path)):
                reads.anywhere |= names
    if ANY_NAME in reads.anywhere:
        reads.anywhere.remove(ANY_NAME)
        reads.opaque = "it computes the name of an attribute of an object that it also computes"
