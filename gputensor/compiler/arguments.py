"""A call's arguments: what a trace depends on in them, and the stand-ins that it is traced with.

Most tensors count by their form, so the next batch needs no new trace. Parameters, and tensors
whose storage the function also reaches in another way, are *pinned*: they count by identity.
"""

from collections.abc import Container, Hashable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from gputensor.compiler.trees import flatten, is_plain, plain_key, unflatten
from gputensor.core.errors import TraceError
from gputensor.core.graph import attach, tracked
from gputensor.core.layout import Layout, span
from gputensor.core.record import KIND_CLASSES, Record, alias, new_record
from gputensor.core.storage import Storage


@dataclass
class Window:
    """The bytes of one storage that some arguments lie in."""

    storage: Storage
    start: int
    stop: int
    requires_grad: bool = False


class Arguments:
    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], pinned: Container[Storage]
    ) -> None:
        self.names: list[int | str] = [*range(len(args)), *kwargs]
        self.leaves: list[Any] = []
        self.structures, ends = [], []
        for value in (*args, *kwargs.values()):
            self.structures.append(flatten(value, self.leaves))
            ends.append(len(self.leaves))
        tensors = [leaf for leaf in self.leaves if isinstance(leaf, Record)]
        self.has_meta = any(tensor.is_meta for tensor in tensors)
        parameters = {t._storage for t in tensors if type(t) is not KIND_CLASSES[t._dtype.kind]}
        self.windows: dict[Storage, Window] = {}
        for tensor in tensors:
            if tensor._storage not in parameters and tensor._storage not in pinned:
                self._widen_window(tensor)
        self._window_numbers = {storage: n for n, storage in enumerate(self.windows)}
        first_places: dict[int, int] = {}
        forms = [
            self._form(leaf, first_places.setdefault(id(leaf), place))
            for place, leaf in enumerate(self.leaves)
        ]
        self.key = tuple(
            (name, structure, tuple(forms[start:end]))
            for name, structure, start, end in zip(self.names, self.structures, [0, *ends], ends)
        )

    def _widen_window(self, tensor: Record) -> None:
        size = tensor._dtype.size_in_bytes
        start = tensor._layout.offset * size
        stop = start + span(tensor._layout) * size
        window = self.windows.setdefault(tensor._storage, Window(tensor._storage, start, stop))
        window.start, window.stop = min(window.start, start), max(window.stop, stop)
        window.requires_grad |= tracked(tensor)

    def _layout_in_window(self, tensor: Record) -> Layout:
        shape, strides, offset = tensor._layout
        start = self.windows[tensor._storage].start // tensor._dtype.size_in_bytes
        return Layout(shape, strides, offset - start)

    def _form(self, leaf: Any, first_place: int) -> Hashable:
        if isinstance(leaf, Record):
            grad_state = leaf._requires_grad, leaf._node is None, _is_untracked_view(leaf)
            if leaf._storage not in self.windows:
                identity = leaf._id if leaf._requires_grad else None
                return leaf._storage._serial, leaf._dtype, leaf._layout, grad_state, identity
            window, layout = self._window_numbers[leaf._storage], self._layout_in_window(leaf)
            return leaf.device, leaf._dtype, layout, grad_state, window, first_place
        if is_plain(leaf):
            return plain_key(leaf)
        if isinstance(leaf, np.ndarray) or hasattr(type(leaf), "__dlpack__"):
            raise TraceError(
                f"gt.compile: an argument is a {type(leaf).__module__} array, whose values would "
                "be frozen into the trace; pass gt.tensor(array)"
            )
        return (id(leaf.__self__), leaf.__func__) if isinstance(leaf, MethodType) else id(leaf)

    def held(self) -> list[Any]:
        """The leaves that count by identity. The guards see to it that no id is reused."""
        return [
            leaf
            for leaf in self.leaves
            if not is_plain(leaf)
            and not (isinstance(leaf, Record) and leaf._storage in self.windows)
        ]

    def stand_ins(self) -> tuple[list[Storage], list[Any]]:
        """While tracing: a new storage for each window, and the leaves as they lie in those."""
        storages = [Storage(s.device, w.stop - w.start) for s, w in self.windows.items()]
        made: dict[int, Record] = {}
        for leaf in self.leaves:
            if isinstance(leaf, Record) and leaf._storage in self.windows and id(leaf) not in made:
                storage = storages[self._window_numbers[leaf._storage]]
                stand_in = new_record(storage, self._layout_in_window(leaf), leaf._dtype)
                stand_in._id, stand_in._requires_grad = leaf._id, leaf._requires_grad
                if leaf._node is not None:
                    _cut_history(stand_in)
                elif _is_untracked_view(leaf):
                    stand_in._base = alias(stand_in)
                    _cut_history(stand_in._base)
                made[id(leaf)] = stand_in
        return storages, [made.get(id(leaf), leaf) for leaf in self.leaves]

    def rebuilt(self, leaves: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        rest = iter(leaves)
        values = {name: unflatten(s, rest) for name, s in zip(self.names, self.structures)}
        positional = [value for name, value in values.items() if isinstance(name, int)]
        return positional, {name: value for name, value in values.items() if isinstance(name, str)}


def _is_untracked_view(tensor: Record) -> bool:
    """Made under no_grad, of a tensor that requires grad: a write to it would fool the graph."""
    return tensor._base is not None and tensor._base._requires_grad and not tensor._requires_grad


def _cut_history(stand_in: Record) -> None:
    """An argument's earlier graph differs from call to call, so a trace cannot go back into it."""

    def refuse(*_: object) -> NoReturn:
        raise TraceError(
            "gt.compile: backward reached an argument that was computed outside the compiled "
            "function; compute it inside, detach() it, or call backward outside"
        )

    beyond = alias(stand_in)
    beyond._requires_grad = True
    attach("argument", stand_in, (beyond,), refuse)
