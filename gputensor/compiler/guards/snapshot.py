"""Guards all the Python state that a run of a function could have read or written.

Python code gets at an object only through a variable, an attribute, or a container. So starting
from the function and its arguments, this follows the variables and attributes that the lines which
ran have named, and the whole of each container. If that meets only objects whose state can be read
in full, and native code that is known to be pure, then the run depended on nothing else. Whatever
else it meets makes the snapshot `opaque`.
"""

import abc
import builtins
import importlib.util
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import lru_cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gputensor.autograd.trees import is_immutable
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.guards.checks import MISSING, Guards, Reader, is_same
from gputensor.compiler.guards.known_code import (
    Contents,
    contents_of,
    is_native,
    is_numpy,
    is_plumbing,
    is_pure,
    is_trusted,
    no_contents,
)
from gputensor.compiler.guards.watching import ANY_NAME, CALL, Ran, Reads, is_opaque
from gputensor.compiler.tracer import PENDING, Recorder
from gputensor.core.tensor import TensorImpl
from gputensor.tensors import GradStore

# Beyond these, the guards would take longer than the Python that they save.
MOST_VALUES = 200_000
MOST_ARRAY_BYTES = 2**20

_NATIVE_MEMBERS = (
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)
# What trusted code reads of the objects that it is given.
_UNNAMED = frozenset({"forward", "_call_hooks", "__wrapped__", "__getattr__"})
_RAW_MEMORY = {"__array_interface__", "__array_struct__", "__cuda_array_interface__"}
_CALLED_WITH = ("__code__", "__defaults__", "__kwdefaults__")
_FUNCTION_SLOTS = (*_CALLED_WITH, "__annotations__", "__doc__", "__module__", "__name__")
_TENSOR_STATE = operator.attrgetter("_storage", "_requires_grad", "_node")


class Snapshot:
    """`opaque` is None if the guards cover all that the reads depend on, and else says why not."""

    def __init__(
        self,
        roots: Iterable[tuple[str, object]],
        reads: Reads,
        on_loss: Callable[[Any], None] | None = None,
    ) -> None:
        self.guards, self.opaque = Guards(on_loss), reads.opaque
        self.covered: dict[int, Set[object]] = {}  # by id: its names and lines that are guarded
        # The ids of objects that it could know again if they were arguments. Any int may be one.
        self.recognised: set[int] = set()
        self.stored: str | None = None  # a place that holds a tensor of the unfinished trace
        self._reads, self._anywhere = reads, _UNNAMED | reads.anywhere
        self._called = frozenset(n.removesuffix(CALL) for n in reads.anywhere) - self._anywhere
        # Classes and functions hand their attributes on to objects that the run itself made.
        self._all_names = _UNNAMED | reads.all_names
        self._reached_code: set[int] = set()
        self._queue: deque[tuple[str, Any]] = deque()
        self._seen: list[object] = []  # so that no id is reused
        self._walk(roots)
        self._walk((f"a {type(x).__name__}", x) for x in reads.roots.values())
        for key, ran in reads.ran.items():
            if key not in self._reached_code and not is_plumbing(ran.module):
                self._give_up(f"{ran.code.co_qualname} runs, and no variable leads to it")

    def covers(self, other: "Snapshot") -> bool:
        covered = self.covered
        return all(key in covered and names <= covered[key] for key, names in other.covered.items())

    def _walk(self, roots: Iterable[tuple[str, object]]) -> None:
        self._queue += roots
        while self._queue:
            label, value = self._queue.popleft()
            if type(value) is int or (self._reads.compares and not is_immutable(value)):
                self.recognised.add(value if type(value) is int else id(value))
            if not (value is MISSING or id(value) in self.covered or is_immutable(value)):
                self._seen.append(value)
                self.covered[id(value)] = frozenset()
                self._visit(label, value)

    def _give_up(self, reason: str) -> None:
        self.opaque = self.opaque or reason

    def _refuse(self, label: str, value: object) -> None:
        if callable(value):
            self._give_up(f"it uses {label}, which may read or change anything")
        else:
            self._give_up(f"it uses {label}, a {type(value).__name__} whose state is hidden")

    def _follow(self, subject: object, read: Reader, labels: Sequence[str]) -> None:
        self._queue += zip(labels, self.guards.add(subject, read, labels))

    def _visit(self, label: str, value: Any) -> None:
        cls: Any = type(value)
        if issubclass(cls, type):
            self._visit_class(label, value)
        elif cls is np.ndarray:
            self._visit_array(label, value)
        elif issubclass(cls, _NATIVE_CALLABLES) and is_opaque(value.__name__):
            self._refuse(label, value)
        elif issubclass(cls, _NATIVE_MEMBERS):
            self._queue.append((label, value.__objclass__))
        elif cls is types.BuiltinFunctionType and isinstance(
            value.__self__, types.ModuleType | None
        ):
            if not is_pure(value):
                self._refuse(label, value)
            elif value.__module__ == "_abc":  # `register` changes what `isinstance` says
                self.guards.add(None, lambda _: (abc.get_cache_token(),), [label])
        elif is_numpy(_module_of(value if cls is types.FunctionType else cls)):
            if not is_pure(value):
                self._refuse(label, value)
        elif is_trusted(_home_of(value)):
            self._visit_attributes(label, value)
        else:
            for base in _native_bases(cls):
                if not (contents := contents_of(base)):
                    self._refuse(label, value)
                elif contents is not no_contents:
                    self._visit_contents(label, value, contents)
            self._visit_attributes(label, value)
            if cls is types.FunctionType and id(value.__code__) in self._reads.ran:
                self._visit_variables(value)

    def _visit_class(self, label: str, cls: type) -> None:
        if is_native(cls) or is_numpy(_module_of(cls)):
            if not (is_pure(cls) or contents_of(cls)):
                self._refuse(label, cls)
            return
        members, name = vars(cls), cls.__name__
        self.covered[id(cls)] = names = self._names_of(cls)
        present = [
            n
            for n, member in members.items()
            # Operators and the like run special methods without naming them.
            if n in names
            or (n.startswith("__") and _may_run(member))
            or (ANY_NAME in names and n != "__annotations__")
        ]
        labels = [f"the set of attributes of {name}", name, name, *(f"{name}.{n}" for n in present)]
        self._follow(cls, partial(_read_class, tuple(members), present), labels)
        self._queue.append((name, type(cls)))

    def _visit_array(self, label: str, array: Any) -> None:
        if array.dtype.hasobject or array.nbytes > MOST_ARRAY_BYTES:
            self._give_up(f"it uses {label}, an array too large to compare, or of objects")
            return
        expected = _describe_array(array)
        self.guards.add(array, lambda now: (_describe_array(now) == expected,), [label])
        if "base" in self._names_of(array):
            self._queue.append((f"{label}.base", array.base))

    def _visit_contents(self, label: str, value: object, contents: Contents) -> None:
        items = contents(value)
        if len(self.guards) + len(items) > MOST_VALUES:
            self._give_up(f"it uses {label}, which holds too much to compare")
            return
        read = partial(_read_contents, type(value), contents, len(items))
        self.guards.add(value, read, repeat(label))
        keys = list(dict.keys(value)) if isinstance(value, dict) else []
        self.recognised.update(map(id, items if isinstance(value, Set) else keys))
        self.recognised.update(item for item in items if type(item) is int)
        for place, item in enumerate(items):
            if not is_immutable(item):
                key = keys[place - len(keys)] if keys and len(items) == 2 * len(keys) else place
                is_listed = isinstance(value, Sequence | Mapping) and is_immutable(key)
                self._queue.append((f"{label}[{key!r}]" if is_listed else label, item))

    def _names_of(self, value: object) -> Set[str]:
        cls, own = type(value), self._reads.names_of.get(id(value))
        if cls is GradStore:
            return {ANY_NAME}
        shared = (
            self._all_names
            if cls is types.FunctionType or issubclass(cls, type)
            else self._anywhere
        )
        return shared | own if own else shared

    def _visit_attributes(self, label: str, value: Any) -> None:
        cls: Any = type(value)
        names = self._names_of(value)
        self.covered[id(value)] = names
        self._queue.append((cls.__name__, cls))
        if issubclass(cls, TensorImpl):
            self.guards.add(value, _TENSOR_STATE, repeat(label))
            if value._storage._array is PENDING:
                self.stored = self.stored or label
        elif not is_native(cls):
            self.guards.add_class_of(value, f"the class of {label}")
        is_open = ANY_NAME in names
        slots = [n for n in _slots(cls) if is_open or n in names or n in self._called]
        if cls is types.FunctionType and id(value.__code__) in self._reads.ran:
            slots += _CALLED_WITH
        if slots:
            self._follow(value, partial(_read_slots, slots), [f"{label}.{n}" for n in slots])
        if not (cls.__dictoffset__ or cls is threading.local):
            return
        attributes = vars(value)
        if not _RAW_MEMORY.isdisjoint(attributes):
            self._refuse(label, value)
        # `self.optimizer.step()` says nothing of a number that is also named `step`.
        called = {n for n in attributes.keys() & self._called if callable(attributes[n])}
        # A module's own `__builtins__` and `__loader__` would lead to everything.
        opened = (n for n in attributes if not (cls is types.ModuleType and n.startswith("__")))
        wanted = called.union(names, opened if is_open else ())
        for name in [n for n in attributes if n in wanted]:
            part = f"{label}.{name}"
            self._queue.append((part, self.guards.add_attribute(value, name, part)))
        whole = f"the set of attributes of {label}"
        if is_open:
            self.guards.add(value, partial(_has_just, list(attributes)), [whole])
        else:
            self.guards.add_absence(value, self._called.union(names).difference(attributes), whole)

    def _visit_variables(self, function: Any) -> None:
        """The code nested in it has the same globals, and cells that are its own or new."""
        runs = list(self._runs_within(function.__code__))
        self._reached_code.update(id(ran.code) for ran in runs)
        self.covered[id(function)] |= {(id(ran.code), n) for ran in runs for n in ran.numbers}
        lines = [line for ran in runs for _, line in ran.lines()]
        for ran in runs:
            for number, line in ran.lines():
                if line.opaque:
                    file = Path(ran.code.co_filename).name
                    self._give_up(f"line {number} of {file} {line.opaque}")

        package = function.__globals__.get("__package__")
        used = {name for line in lines for name in line.globals}
        for name in sorted(used.union(*(line.accessors for line in lines))):
            (value,) = self.guards.add(function, partial(_read_global, name), [name])
            if name in used or value is not vars(builtins)[name]:
                self._queue.append((name, value))
        cells = {name for line in lines for name in line.cells}
        for place, name in enumerate(function.__code__.co_freevars):
            if name in cells:
                self._follow(function, partial(_read_cell, place), [name])
        for name in sorted({name for line in lines for name in line.imports}):
            with suppress(ImportError):
                whole = importlib.util.resolve_name(name, package)
                for each in {whole, whole.partition(".")[0]}:
                    self._follow(None, partial(_read_module, each), [each])

    def _runs_within(self, code: types.CodeType) -> Iterator[Ran]:
        if ran := self._reads.ran.get(id(code)):
            yield ran
            for constant in code.co_consts:
                if isinstance(constant, types.CodeType):
                    yield from self._runs_within(constant)


def _module_of(value: object) -> object:
    return getattr(value, "__module__", None)


def _home_of(value: Any) -> object:
    """The module of a function's code, which for a wrapper is not its `__module__`."""
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__")
    return value.__module__ if type(value).__name__ == "_lru_cache_wrapper" else None


def _may_run(member: object) -> bool:
    return not isinstance(member, _NATIVE_MEMBERS) and (
        callable(member) or hasattr(type(member), "__get__")
    )


@lru_cache(maxsize=1024)
def _native_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__[: -1 if cls is not object else 1] if is_native(base)]


@lru_cache(maxsize=1024)
def _slots(cls: type) -> Sequence[str]:
    if cls is types.FunctionType:
        return _FUNCTION_SLOTS
    members = (x for base in cls.__mro__ if not is_native(base) for x in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _describe_array(array: Any) -> object:
    return array.shape, array.strides, array.dtype, array.tobytes()


def _read_contents(cls: type, contents: Contents, length: int, value: object) -> Sequence[object]:
    if type(value) is not cls:
        return (False,)
    items = contents(value)
    return (True, *items) if len(items) == length else (False,)


def _read_class(names: tuple[str, ...], present: list[str], cls: type) -> Sequence[object]:
    members = vars(cls)
    return (tuple(members) == names, cls.__name__, cls.__bases__, *map(members.get, present))


def _has_just(names: list[str], owner: object) -> Sequence[object]:
    return (list(vars(owner)) == names,)


def _read_slots(names: list[str], x: object) -> Sequence[object]:
    return [getattr(x, name, MISSING) for name in names]


def _read_global(name: str, function: Any) -> Sequence[object]:
    scope = function.__globals__
    return (scope[name] if name in scope else function.__builtins__.get(name, MISSING),)


def _read_cell(place: int, function: Any) -> Sequence[object]:
    try:
        return (function.__closure__[place].cell_contents,)
    except ValueError:  # not assigned yet
        return (MISSING,)


def _read_module(name: str, _: object) -> Sequence[object]:
    return (sys.modules.get(name),)


# Decides whether a trace can be replayed without running the function's Python.
#
# It can if the run depended only on state that the guards cover, and left that state as it found
# it. The next run from that state would then do just the same. What a run reads is known only
# afterwards, so the snapshot before it is taken with what earlier runs read.

UNCONFIRMED = "no second trace has confirmed this one yet"


class Verdict(NamedTuple):
    why_python: str | None
    guards: Guards
    recognised: Set[int] = frozenset()  # as in a Snapshot
    stores_tensors: bool = False

    @property
    def obstacle(self) -> str | None:
        """Why the Python must run, unless a second trace is all that is missing."""
        return None if self.why_python == UNCONFIRMED else self.why_python

    def unconfirmed(self) -> "Verdict":
        return self._replace(why_python=self.why_python or UNCONFIRMED)


class Dependencies:
    """Call `before` and `after` around each watched run."""

    def __init__(
        self, function: Callable[..., Any], name: str, on_loss: Callable[[Any], None]
    ) -> None:
        self._root, self._known, self._on_loss = (name, function), Reads(), on_loss

    def before(self, arguments: Arguments) -> Snapshot:
        return Snapshot(self._roots(arguments), self._known)

    def after(self, before: Snapshot, arguments: Arguments, recorder: Recorder) -> Verdict:
        after = Snapshot(self._roots(arguments), recorder.reads, self._on_loss)
        if before.opaque:
            self._known = Reads()  # or a line that ran only once could spoil every snapshot
        self._known.include(recorder.reads, after.covered)
        for value in arguments.held():
            after.guards.add(value, lambda _: (), ())  # the key has its id
        change = before.guards.first_change()
        for label, read, first in recorder.values:
            (now,) = after.guards.add(None, partial(lambda read, _: (read(),), read), [label])
            change = change or (None if is_same(now, first) else label)
        why_python = after.opaque or (change and f"it changes {change}")
        if after.stored:
            why_python = f"it stores a new tensor in {after.stored}"
        elif not (why_python or before.covers(after)):
            why_python = UNCONFIRMED
        return Verdict(why_python, after.guards, after.recognised, after.stored is not None)

    def _roots(self, arguments: Arguments) -> list[tuple[str, object]]:
        return [self._root, *((f"the argument {type(x).__name__}", x) for x in arguments.held())]
