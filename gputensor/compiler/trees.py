"""Takes nested arguments and results apart into their leaves, and puts them together again."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from gputensor.autograd.grad_store import GradStore
from gputensor.core.device import Device
from gputensor.core.dtypes import DType

# None for a leaf; else the container's type, what else it needs, and its items' structures.
Structure: TypeAlias = "tuple[type, Hashable, tuple[Structure, ...]] | None"

_PLAIN = (int, float, complex, str, bytes, range, slice, np.generic, np.dtype, enum.Enum)


def is_plain(value: object) -> bool:
    """Whether this is an immutable value, which is guarded by what it is and not by which."""
    return value is None or value is ... or isinstance(value, (*_PLAIN, DType, Device))


def plain_key(value: object) -> tuple[object, object]:
    """Tells 1 from 1.0 and 0.0 from -0.0, and lets NaN equal itself."""
    return type(value), value if isinstance(value, int | str | bytes) else repr(value)


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind = type(tree)
    extra: Hashable = None
    items: Any
    if kind in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        items = tree
    elif kind in (dict, OrderedDict):
        items = chain.from_iterable(tree.items())
    elif kind is GradStore:
        extra = tree._widens, tree._averaged, tree._half_added
        items = chain.from_iterable(tree.items())
    elif hasattr(kind, "__dataclass_fields__"):
        names = tuple(getattr(tree, "__dict__", None) or (f.name for f in dataclasses.fields(tree)))
        extra, items = names, [getattr(tree, name) for name in names]
    else:
        leaves.append(tree)
        return None
    return kind, extra, tuple([flatten(item, leaves) for item in items])


def outline(structure: Structure) -> Structure:
    """Without whether its GradStores are averaged, which an in-place average changes."""
    if structure is None:
        return None
    kind, extra, children = structure
    return kind, None if kind is GradStore else extra, tuple(map(outline, children))


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any
    kind, extra, children = structure
    items = [unflatten(child, leaves) for child in children]
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(items)
    if issubclass(kind, dict):
        return kind(zip(items[::2], items[1::2]))
    assert isinstance(extra, tuple)
    if kind is GradStore:
        store = GradStore("f32" if extra[0] else None)
        store._averaged, store._half_added = extra[1:]
        for tensor, grad in zip(items[::2], items[1::2]):
            store._put(tensor, grad)
        return store
    instance = object.__new__(kind)
    for name, item in zip(extra, items):
        object.__setattr__(instance, name, item)
    return instance
