"""Watches the Python state that a trace may have baked in.

Starting from the function, it follows closures, defaults, the globals and attributes that the code
names, the user's functions that those lead to, containers, and all attributes of modules that ran.
"""

import inspect
import operator
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gputensor.compiler.trees import is_plain, plain_key
from gputensor.core.record import Record

# Beyond these sizes, a container is watched only for its length, and an array not at all.
MOST_ITEMS = 1000
MOST_ARRAY_BYTES = 2**20

_MISSING = object()
_LIBRARY_FOLDERS = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
# These keep what changes on the device, or say what they depend on themselves.
_OWN_LAYERS = ("autograd", "backends", "compiler", "core", "ops", "optim", "tensors")


class Guards:
    def __init__(self) -> None:
        self.labels: list[str] = []
        self.readers: list[Callable[[], object]] = []
        self.expected: list[object] = []

    def watch(self, label: str, read: Callable[[], object]) -> Any:
        self.labels.append(label)
        self.readers.append(read)
        self.expected.append(read())
        return self.expected[-1]

    def first_change(self) -> str | None:
        """The label of the first thing that is no longer as it was."""
        try:
            present = list(map(operator.call, self.readers))
        except LookupError:
            return "a container that the function uses"
        if all(map(operator.is_, present, self.expected)):
            return None
        for label, now, before in zip(self.labels, present, self.expected):
            if now is not before and not (is_plain(now) and plain_key(now) == plain_key(before)):
                return label
        self.expected = present
        return None


def guards_for(
    function: Callable[..., Any],
    objects: Iterable[tuple[str, object]],
    modules: Iterable[object],
    values: Iterable[tuple[str, Callable[[], object]]],
) -> Guards:
    walk = _Walk(str(getattr(function, "__module__", "")), {id(module) for module in modules})
    for label, read in values:
        walk.guards.watch(label, read)
    walk.run([(getattr(function, "__name__", "self"), function), *objects])
    walk.run([(type(module).__name__, module) for module in modules])
    return walk.guards


class _Walk:
    def __init__(self, home: str, modules: set[int]) -> None:
        self.guards = Guards()
        self._home, self._modules = home.partition(".")[0], modules
        self._names = {"__call__", "forward", "training"}
        self._seen: dict[int, object] = {}
        self._queue: deque[tuple[str, object]] = deque()
        self._holders: list[tuple[str, object, set[str]]] = []  # with the names already tried

    def run(self, roots: Iterable[tuple[str, object]]) -> None:
        self._queue.extend(roots)
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for label, holder, tried in self._holders:  # new code may name more attributes
                if len(tried) < len(self._names) or not tried >= self._names:
                    self._visit_attributes(label, holder, self._names - tried)
                    tried |= self._names

    def _follow(self, label: str, read: Callable[[], object]) -> None:
        self._queue.append((label, self.guards.watch(label, read)))

    def _visit(self, label: str, value: Any) -> None:
        if value is _MISSING or is_plain(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Record):
            for name in ("_storage", "_requires_grad", "_node"):
                self.guards.watch(label, partial(getattr, value, name))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += [(label, value.__func__), (label.partition(".")[0], value.__self__)]
        elif isinstance(value, partial):
            self._queue += [(label, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MOST_ARRAY_BYTES:
                self.guards.watch(label, lambda: zlib.crc32(value.tobytes()))
        else:
            if isinstance(value, list | tuple | deque | dict | set):
                self._visit_container(label, value)
            if type(value).__module__ != "builtins" or isinstance(value, ModuleType | type):
                self._hold(label, value)

    def _visit_container(self, label: str, container: Any) -> None:
        self.guards.watch(f"the length of {label}", partial(len, container))
        if len(container) > MOST_ITEMS:
            return
        if isinstance(container, set):
            self.guards.watch(label, partial(frozenset(container).__eq__, container))
        elif isinstance(container, Mapping):
            for key in list(container):
                shown = repr(key) if is_plain(key) else "..."
                self._follow(f"{label}[{shown}]", partial(container.get, key, _MISSING))
        else:
            for index in range(len(container)):
                self._follow(f"{label}[{index}]", partial(operator.getitem, container, index))

    def _hold(self, label: str, holder: object) -> None:
        own: set[str] = set()
        if id(holder) in self._modules:
            own = set(vars(holder))
            self._visit_attributes(label, holder, own)
        elif (wrapped := getattr(holder, "__dict__", {}).get("__wrapped__")) is not None:
            self._queue.append((label, wrapped))
        self._holders.append((label, holder, own))

    def _visit_attributes(self, label: str, holder: object, names: set[str]) -> None:
        """Only plain attributes are read: a property or a `__getattr__` could do anything."""
        classes = holder.__mro__ if isinstance(holder, type) else type(holder).__mro__
        present = {*getattr(holder, "__dict__", ()), *(n for cls in classes for n in vars(cls))}
        for name in sorted(names & present):
            found = inspect.getattr_static(holder, name, _MISSING)
            if isinstance(found, property | staticmethod | classmethod):
                found = getattr(found, "fget", None) or getattr(found, "__func__", None)
                self._queue.append((name, found))
            elif isinstance(found, FunctionType) and name not in getattr(holder, "__dict__", ()):
                self._queue.append((name, found))
            elif isinstance(found, FunctionType | MemberDescriptorType) or not hasattr(
                type(found), "__get__"
            ):
                self._follow(f"{label}.{name}", partial(getattr, holder, name, _MISSING))
            else:
                self._queue.append((name, found))

    def _visit_function(self, function: FunctionType) -> None:
        if wrapped := vars(function).get("__wrapped__"):
            self._queue.append((function.__name__, wrapped))
        if not self._is_followed(function):
            return
        code, names = function.__code__, _names_in(function.__code__)
        self._names |= names
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._follow(name, partial(_contents, cell))
        for name in sorted(names & function.__globals__.keys()):
            self._follow(name, partial(function.__globals__.get, name, _MISSING))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._queue += [(f"a default of {function.__name__}", value) for value in defaults]

    def _is_followed(self, function: FunctionType) -> bool:
        package, _, rest = str(function.__globals__.get("__name__")).partition(".")
        if package == "gputensor":
            return rest.partition(".")[0] not in _OWN_LAYERS
        if package == self._home:
            return True
        path = Path(function.__code__.co_filename)
        in_library = any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
        return not (in_library or package in sys.stdlib_module_names)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _names_in(code: CodeType) -> set[str]:
    """Globals and attributes, and identifiers in quotes, as for `getattr`."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return {name for name in names if not name.startswith("__")}
