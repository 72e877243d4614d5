"""Modules that hold other modules, or parameters, by number or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar, overload

from gputensor.core.errors import IndexRangeError, KindError
from gputensor.nn.module import Module
from gputensor.nn.parameter import Parameter
from gputensor.ops.checks import as_int, describe
from gputensor.tensors import FloatTensor

T = TypeVar("T")
M = TypeVar("M", bound=Module)


class _Numbered(Module, Generic[T]):
    """Its items are the attributes "0", "1" and so on."""

    def _store(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def _items(self) -> list[T]:
        return [value for name, value in vars(self).items() if name.isdecimal()]

    def _name(self, index: int) -> str:
        op, count = type(self).__name__, len(self)
        index = as_int(op, "the index", index)
        if not -count <= index < count:
            raise IndexRangeError(f"{op}: index {index} is out of range for {count} items")
        return str(index % count)

    def append(self, item: T, /) -> Self:
        """Add one item at the end."""
        self._store(str(len(self)), item)
        return self

    def extend(self, items: Iterable[T], /) -> Self:
        """Add each item at the end."""
        for item in list(items):
            self.append(item)
        return self

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[T]:
        return iter(self._items())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = object.__new__(type(self))  # a subclass's __init__ may take anything
            vars(part).update({k: v for k, v in vars(self).items() if not k.isdecimal()})
            part._roles = {k: role for k, role in self._roles.items() if not k.isdecimal()}
            return part.extend(self._items()[index])
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, item: T) -> None:
        self._store(self._name(index), item)


class ModuleList(_Numbered[M]):
    """A list of modules, named by their positions."""

    def __init__(self, modules: Iterable[M] = ()) -> None:
        self.extend(modules)


class Sequential(_Numbered[Module]):
    """Calls its modules in turn, each on the result of the one before."""

    def __init__(self, *modules: Module) -> None:
        self.extend(modules)

    def add_module(self, name: str, module: Module) -> None:
        """Set a module by its position. Any other name is refused, since it would never run."""
        if name not in map(str, range(len(self) + 1)):
            raise KindError(f"Sequential: its modules are numbered, not named {name!r}; use append")
        super().add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ParameterList(_Numbered[FloatTensor]):
    """A list of Parameters, named by their positions."""

    def __init__(self, values: Iterable[FloatTensor] = ()) -> None:
        self.extend(values)

    def _store(self, name: str, item: Any) -> None:
        if not isinstance(item, Parameter):
            raise KindError(f"ParameterList: needs an nn.Parameter, not {describe(item)}")
        setattr(self, name, item)

    def extra_repr(self) -> str:
        return ", ".join(str(parameter.shape) for parameter in self)


class ModuleDict(Module, Generic[M]):
    """A dict of modules, in the order of insertion. Each is also an attribute."""

    def __init__(self, modules: Mapping[str, M] | Iterable[tuple[str, M]] = ()) -> None:
        self.update(modules)

    def _entries(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}

    def update(self, modules: Mapping[str, M] | Iterable[tuple[str, M]]) -> None:
        """Add or replace entries."""
        for name, module in dict(modules).items():
            self[name] = module

    def keys(self) -> Iterable[str]:
        """The names."""
        return self._entries().keys()

    def values(self) -> Iterable[M]:
        """The modules."""
        return self._entries().values()

    def items(self) -> Iterable[tuple[str, M]]:
        """The names with their modules."""
        return self._entries().items()

    def __getitem__(self, name: str) -> M:
        module: M = self._entries()[name]
        return module

    def __setitem__(self, name: str, module: M) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())
