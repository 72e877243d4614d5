"""The structure of what an imported model returns."""

from __future__ import annotations

import dataclasses
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from gputensor.autograd.trees import assembled, is_plain


@dataclasses.dataclass(init=False, repr=False, eq=False)  # so that gt.compile can return it
class ModelOutput(Mapping[str, Any]):
    """An imported model's result, read by attribute, key or position as transformers' are.

    A field that is None is only an attribute.
    """

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str | int | slice) -> Any:
        present = {name: vars(self)[name] for name in self}
        return present[key] if isinstance(key, str) else tuple(present.values())[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """The fields that are not None."""
        return tuple(self[:])

    def __repr__(self) -> str:
        return f"ModelOutput({', '.join(f'{name}={self[name]!r}' for name in self)})"


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """Stands in a result for an object that is neither a tensor nor a container, as a cache is."""

    class_name: str


def template_of(value: Any, place: Callable[[Any], int | None]) -> tuple[Any, ...]:
    """The structure as plain tuples. `place` gives each tensor's number, and None for the rest."""
    if (number := place(value)) is not None:
        return "output", number
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind) or isinstance(value, Mapping):
        names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        fields = {name: getattr(value, name) for name in names}
        fields.update(value if isinstance(value, Mapping) else {})
        items = {key: template_of(item, place) for key, item in fields.items()}
        return "fields" if names else "dict", items
    if isinstance(value, list | tuple):
        parts = [template_of(item, place) for item in value]
        if kind.__module__.partition(".")[0] != "torch":
            return "sequence", kind, parts
        names = list(getattr(kind, "__match_args__", ()))  # as for the result of torch.max
        return ("named", kind.__name__, names, parts) if names else ("sequence", tuple, parts)
    return ("value", value) if is_plain(value) else ("left out", kind.__name__)


def filled(template: tuple[Any, ...], outputs: list[Any]) -> Any:
    match template:
        case "output", number:
            return outputs[number]
        case "fields" | "dict" as form, items:
            fields = {key: filled(item, outputs) for key, item in items.items()}
            return ModelOutput(**fields) if form == "fields" else fields
        case "sequence", kind, parts:
            return assembled(kind, None, [filled(part, outputs) for part in parts])
        case "named", name, names, parts:
            return _named_tuple(name, *names)(*(filled(part, outputs) for part in parts))
        case "left out", name:
            return LeftOut(name)
    return template[1]


@cache
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name, fields)
