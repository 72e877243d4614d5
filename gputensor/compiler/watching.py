"""Finds what to guard.

Starting from the function, it follows closures, defaults, the globals and attributes that the code
names, the user's functions that those lead to, containers, and all attributes of modules in use.
"""

import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import (
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from gputensor.autograd.grad_store import GradStore
from gputensor.compiler.code_names import Names, names_in
from gputensor.compiler.guards import Guards, Label
from gputensor.compiler.trees import is_plain
from gputensor.core.record import Record

# Beyond these sizes, a container is watched only for its length, and an array not at all.
MOST_ITEMS = 1000
MOST_ARRAY_BYTES = 2**20

_MISSING = object()
_ALWAYS_READ = "<state>"  # the name of what the library reads, not the user's code
# These keep what changes on the device, or say what they depend on themselves.
_OWN_LAYERS = ("autograd", "backends", "compiler", "core", "distributed", "ops", "optim", "tensors")
# Methods that code runs without naming them.
_IMPLICIT = {"forward", "__call__", "__enter__", "__getattr__", "__getitem__", "__iter__"}


def guards_for(
    function: Callable[..., Any],
    arguments: Iterable[object],
    modules: Collection[object] = (),
    values: Iterable[tuple[str, Callable[[], object]]] = (),
    on_loss: Callable[[Any], None] | None = None,
) -> Guards:
    """`on_loss` is called when a guarded object is freed, after which the guards never hold."""
    guards = Guards(on_loss)
    walk = _Walk(guards, str(getattr(function, "__module__", "")), set(map(id, modules)))
    for text, read in values:
        guards.watch(Label(text, _ALWAYS_READ), read)
    roots: list[tuple[Label, object]] = [(Label(getattr(function, "__name__", "self")), function)]
    for value in arguments:
        guards.keep(value)
        roots.append((Label(f"the argument {type(value).__name__}"), value))
    walk.run(roots)
    walk.run([(Label(type(module).__name__), module) for module in modules])
    walk.finish()
    return guards


class _Holder:
    """An object with attributes, and those of them that are watched so far."""

    def __init__(self, label: Label, value: object, handle: object) -> None:
        self.label, self.value, self.handle = label, value, handle
        self.watched: set[str] = set()


class _Walk:
    def __init__(self, guards: Guards, home: str, modules: set[int]) -> None:
        self._guards, self._home, self._modules = guards, home.partition(".")[0], modules
        self._names = Names(used={"training"}, called=set(_IMPLICIT), read={_ALWAYS_READ})
        self._seen: dict[int, object] = {}
        self._queue: deque[tuple[Label, Any]] = deque()
        self._holders: list[_Holder] = []
        self._members: dict[type, dict[str, object]] = {}

    def run(self, roots: Iterable[tuple[Label, Any]]) -> None:
        self._queue.extend(roots)
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for holder in self._holders:  # new code may name more attributes
                self._visit_attributes(holder)

    def finish(self) -> None:
        """An attribute that appears later may be one that `getattr` or `hasattr` looked for."""
        self._guards.names_read = self._names.read
        for holder in self._holders:
            attributes = getattr(holder.value, "__dict__", None)
            if isinstance(attributes, dict) and not isinstance(holder.value, ModuleType):
                label = Label(f"the set of attributes of {holder.label.text}")
                known = holder.watched.union(attributes)
                self._guards.watch(label, partial(known.issuperset, attributes))

    def _follow(self, label: Label, read: Callable[[], object]) -> None:
        self._queue.append((label, self._guards.watch(label, read)))

    def _visit(self, label: Label, value: Any) -> None:
        if value is _MISSING or is_plain(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Record):
            for name in ("_storage", "_requires_grad", "_node"):
                self._guards.watch(Label(label.text, _ALWAYS_READ), partial(getattr, value, name))
        elif isinstance(value, GradStore):
            self._queue.append((label, value._entries))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            owner = Label(label.text.partition(".")[0])
            self._queue += [(label, value.__func__), (owner, value.__self__)]
        elif isinstance(value, partial):
            self._queue += [(label, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, np.ndarray):
            if value.nbytes <= MOST_ARRAY_BYTES:
                self._guards.watch(label, lambda: zlib.crc32(np.asarray(value).tobytes()))
        else:
            if isinstance(value, list | tuple | deque | dict | set | MappingProxyType):
                self._visit_container(label, value)
            if type(value).__module__ != "builtins" or isinstance(value, ModuleType | type):
                self._hold(label, value)

    def _visit_container(self, label: Label, container: Any) -> None:
        def item(key: object) -> Label:
            return Label(f"{label.text}[{repr(key) if is_plain(key) else '...'}]", label.name)

        if isinstance(container, tuple):
            self._queue += [(item(n), value) for n, value in enumerate(container[:MOST_ITEMS])]
            return
        length = Label(f"the length of {label.text}", label.name)
        if self._guards.watch(length, partial(len, container)) > MOST_ITEMS:
            return
        if isinstance(container, set):
            self._guards.watch(label, partial(frozenset(container).__eq__, container))
        elif isinstance(container, Mapping):
            for key in list(container):
                self._follow(item(key), partial(container.get, key, _MISSING))
        else:
            for index in range(len(container)):
                self._follow(item(index), partial(operator.getitem, container, index))

    def _hold(self, label: Label, value: object) -> None:
        holder, kind = _Holder(label, value, self._guards.keep(value)), type(value)
        self._holders.append(holder)
        attributes = getattr(value, "__dict__", {})
        classes = value.__bases__ if isinstance(value, type) else [kind]  # bases, for `super()`
        self._queue += [(Label(each.__name__), each) for each in classes]
        # Code does not name the attributes in which a container keeps its items.
        is_container = hasattr(kind, "__getitem__") or hasattr(kind, "__getattr__")
        is_container &= not isinstance(value, type | ModuleType) and not _is_own(kind.__module__)
        if id(value) in self._modules or is_container:
            for name in list(attributes):
                holder.watched.add(name)
                whole = Label(f"{label.text}.{name}", _ALWAYS_READ if is_container else name)
                self._follow(whole, partial(attributes.get, name, _MISSING))
        elif "__wrapped__" in attributes:
            self._queue.append((label, attributes["__wrapped__"]))

    def _follow_attribute(self, holder: _Holder, name: str) -> None:
        holder.watched.add(name)
        label = Label(f"{holder.label.text}.{name}", name)
        self._follow(label, partial(getattr, holder.handle, name, _MISSING))

    def _visit_attributes(self, holder: _Holder) -> None:
        """Only plain attributes are read: a property or a `__getattr__` could do anything."""
        value, used, called = holder.value, self._names.used, self._names.called
        is_class = isinstance(value, type)
        members = self._members_of(value if isinstance(value, type) else type(value))
        own = {} if is_class else getattr(value, "__dict__", {})
        present = own.keys() | members.keys()
        names = (present & used) | (present & called)
        for name in sorted(names - holder.watched):
            if name.startswith("__") and name not in _IMPLICIT:
                continue
            found = own[name] if name in own else members[name]
            if name in own or not hasattr(type(found), "__get__"):
                # `optimizer.step()` says nothing of a number that is also named `step`.
                if name in used or callable(found):
                    self._follow_attribute(holder, name)
            elif isinstance(found, FunctionType if is_class else MemberDescriptorType):
                self._follow_attribute(holder, name)
            elif is_class:
                holder.watched.add(name)
                inner = [getattr(found, part, None) for part in ("fget", "__func__", "__wrapped__")]
                self._queue += [(Label(name), each) for each in inner]

    def _members_of(self, kind: type) -> dict[str, object]:
        if kind not in self._members:
            self._members[kind] = {}
            for base in reversed(kind.__mro__):
                self._members[kind].update(vars(base))
        return self._members[kind]

    def _visit_function(self, function: FunctionType) -> None:
        title, package = function.__name__, str(function.__globals__.get("__name__"))
        if wrapped := vars(function).get("__wrapped__"):
            self._queue.append((Label(title), wrapped))
        code = function.__code__
        if not _is_followed(package, code.co_filename, self._home):
            return
        names = names_in(code)
        self._names.include(names)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._follow(Label(name, name), partial(_contents, cell))
        for name in sorted(names.used & function.__globals__.keys()):
            if not name.startswith("__"):
                self._follow(Label(name, name), partial(function.__globals__.get, name, _MISSING))
        self._queue += [(Label(name), sys.modules.get(name)) for name in sorted(names.imported)]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._queue += [(Label(f"a default of {title}"), value) for value in defaults]
        if package.partition(".")[0] != "gputensor":  # a notebook reloads functions in place
            self._guards.watch(
                Label(f"the code of {title}"), partial(getattr, function, "__code__")
            )


def _is_own(module: str) -> bool:
    package, _, rest = module.partition(".")
    return package == "gputensor" and rest.partition(".")[0] in _OWN_LAYERS


@lru_cache(maxsize=1024)
def _is_followed(module: str, filename: str, home: str) -> bool:
    package = module.partition(".")[0]
    if package in ("gputensor", home):
        return not _is_own(module)
    return not (package in sys.stdlib_module_names or _is_installed(package, Path(filename)))


def _is_installed(package: str, file: Path) -> bool:
    """In any site folder, the user's and the system's too, or by `pip install --target`."""
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return True
    roots = (folder.parent for folder in file.parents if folder.name == package)
    return any(any(root.glob(f"{package}-*.dist-info")) for root in roots)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING
