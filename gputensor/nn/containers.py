"""Modules that hold other modules, or parameters, by number or by name."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from gputensor.core.errors import IndexRangeError, KindError
from gputensor.nn.module import Module
from gputensor.nn.parameter import Parameter
from gputensor.ops.checks import as_int, describe
from gputensor.tensors import FloatTensor

T = TypeVar("T")
M = TypeVar("M", bound=Module)


class _Container(Module, Generic[T]):
    """Its items are its attributes of one type, in the order in which they were first assigned."""

    _item_type: ClassVar[type] = Module

    def _entries(self) -> dict[str, Any]:
        return {
            name: item for name, item in vars(self).items() if isinstance(item, self._item_type)
        }

    def _checked(self, item: T) -> T:
        if not isinstance(item, self._item_type):
            raise KindError(
                f"{type(self).__name__}: needs an nn.{self._item_type.__name__}, "
                f"not {describe(item)}"
            )
        return item

    def __len__(self) -> int:
        return len(self._entries())


class _Listed(_Container[T]):
    def _name(self, index: int) -> str:
        op, names = type(self).__name__, list(self._entries())
        index = as_int(op, "the index", index)
        if not -len(names) <= index < len(names):
            raise IndexRangeError(f"{op}: index {index} is out of range for {len(names)} items")
        return names[index]

    def _renumber(self, items: list[T]) -> Self:
        for name in self._entries():
            delattr(self, name)
        return self.extend(items)

    def append(self, item: T, /) -> Self:
        """Add one item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[T], /) -> Self:
        """Add each item at the end."""
        free = (name for name in map(str, itertools.count(len(self))) if name not in vars(self))
        for item, name in zip([self._checked(item) for item in items], free):
            setattr(self, name, item)
        return self

    def insert(self, index: int, item: T, /) -> Self:
        """Add an item before this position, and number them all afresh."""
        items = list(self)
        items.insert(index, self._checked(item))
        return self._renumber(items)

    def pop(self, index: int = -1, /) -> T:
        """Take an item out, and number the others afresh."""
        item = self[index]
        del self[index]
        return item

    def __iadd__(self, items: Iterable[T]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[T]) -> Self:
        return self[:].extend(items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries().values())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = object.__new__(type(self))  # `copy.copy` would be opaque to the compiler
            vars(part).update(vars(self), _call_hooks=None)
            return part._renumber(list(self)[index])
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, item: T) -> None:
        setattr(self, self._name(index), self._checked(item))

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)


class ModuleList(_Listed[M]):
    """A list of modules, named by their positions."""

    def __init__(self, modules: Iterable[M] = ()) -> None:
        self.extend(modules)


class Sequential(_Listed[Module]):
    """Calls its modules in turn, each on the result of the one before.

    They are named by their positions, or by the keys of a dict that is the only argument.
    """

    @overload
    def __init__(self, *modules: Module) -> None: ...
    @overload
    def __init__(self, modules: Mapping[str, Module], /) -> None: ...
    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ParameterList(_Listed[FloatTensor]):
    """A list of Parameters, named by their positions."""

    _item_type = Parameter

    def __init__(self, values: Iterable[FloatTensor] = ()) -> None:
        self.extend(values)

    def extra_repr(self) -> str:
        return ", ".join(str(parameter.shape) for parameter in self)


class _Keyed(_Container[T]):
    def update(self, modules: Mapping[str, T] | Iterable[tuple[str, T]]) -> None:
        """Add or replace entries."""
        for name, item in dict(modules).items():
            self[name] = item

    def keys(self) -> Iterable[str]:
        """The names."""
        return self._entries().keys()

    def values(self) -> Iterable[T]:
        """The items."""
        return self._entries().values()

    def items(self) -> Iterable[tuple[str, T]]:
        """The names with their items."""
        return self._entries().items()

    def pop(self, key: str) -> T:
        """Take an entry out."""
        item = self[key]
        del self[key]
        return item

    def clear(self) -> None:
        """Remove every entry."""
        for name in self._entries():
            delattr(self, name)

    def __getitem__(self, name: str) -> T:
        item: T = self._entries()[name]
        return item

    def __setitem__(self, name: str, item: T) -> None:
        taken = name not in self and hasattr(self, str(name))
        self._check_new_name(type(self).__name__, name, taken)
        setattr(self, name, self._checked(item))

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())


class ModuleDict(_Keyed[M]):
    """A dict of modules, in the order of insertion. Each is also an attribute."""

    def __init__(self, modules: Mapping[str, M] | Iterable[tuple[str, M]] = ()) -> None:
        self.update(modules)


class ParameterDict(_Keyed[FloatTensor]):
    """A dict of Parameters, in the order of insertion. Each is also an attribute."""

    _item_type = Parameter

    def __init__(
        self, parameters: Mapping[str, FloatTensor] | Iterable[tuple[str, FloatTensor]] = ()
    ) -> None:
        self.update(parameters)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {parameter.shape}" for name, parameter in self.items())
