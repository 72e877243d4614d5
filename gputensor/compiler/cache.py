"""A function's traces: finding the one that fits a call, and saying why none does."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from gputensor.compiler.arguments import Arguments
from gputensor.compiler.guards import Guards
from gputensor.compiler.replay import Replay
from gputensor.compiler.trace import Trace
from gputensor.core.device import default_device
from gputensor.core.grad_mode import mode
from gputensor.core.storage import Storage
from gputensor.ops.matmul import tf32_allowed

MOST_TRACES = 16
_CHANGES_BEFORE_WARNING = 5

Key = tuple[tuple[Any, ...], ...]


def key_for(arguments: Arguments) -> Key:
    settings = {
        "grad mode": mode.enabled,
        "the default device": default_device(),
        "the matmul precision": tf32_allowed(),
    }
    return (*arguments.key, *((f" {name}", value) for name, value in settings.items()))


class Reach:
    """The older storages that a trace uses by itself, and not through an argument."""

    def __init__(self, trace: Trace) -> None:
        written = trace.written()
        self._is_written = {s: buffer in written for buffer, s in trace.recorder.older.items()}
        self._windows_written = [buffer in written for buffer in trace.windows]

    def clashes(self, arguments: Arguments) -> list[Storage]:
        """Those that an argument lies in as well, where it matters that they are one."""
        return [
            storage
            for (storage, window), written in zip(arguments.windows.items(), self._windows_written)
            if storage in self._is_written
            and (written or window.requires_grad or self._is_written[storage])
        ]


@dataclass(eq=False)
class Entry:
    """`replay` is None for a trace that left tensors behind, which cannot be replayed."""

    key: Key
    held: list[Any]
    guards: Guards
    reach: Reach
    signature: list[tuple[str, Hashable]]
    replay: Replay | None
    confirmed: bool = False  # by a second trace


class TraceCache:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._entries: list[Entry] = []  # the most recently used first
        self._changes: Counter[str] = Counter()

    def find(self, key: Key, arguments: Arguments) -> Entry | None:
        for place, entry in enumerate(self._entries):
            fits = entry.key == key and not entry.reach.clashes(arguments)
            if fits and entry.guards.first_change() is None:
                self._entries.insert(0, self._entries.pop(place))
                return entry
        return None

    def twin_of(self, key: Key, signature: list[tuple[str, Hashable]]) -> Entry | None:
        """An entry for the same computation: what changed since then made no difference to it."""
        return next((e for e in self._entries if e.key == key and e.signature == signature), None)

    def replace(self, old: Entry | None, new: Entry | None) -> None:
        kept = [entry for entry in self._entries if entry is not old]
        self._entries = ([new, *kept] if new else kept)[:MOST_TRACES]

    def note_miss(self, key: Key) -> None:
        if not self._entries:
            return
        same_key = next((entry for entry in self._entries if entry.key == key), None)
        if same_key:
            change = same_key.guards.first_change() or "the memory that an argument shares"
        else:
            change = self._changed_part(self._entries[0].key, key)
        self._changes[change] += 1
        if self._changes[change] == _CHANGES_BEFORE_WARNING:
            warnings.warn(
                f"gt.compile: {self._name} keeps being traced again, because {change} keeps "
                "changing. Pass changing numbers as tensors, pad to a few shapes, and update "
                "tensors in place.",
                stacklevel=4,
            )

    def _changed_part(self, before: Key, now: Key) -> str:
        if [part[0] for part in before] != [part[0] for part in now]:
            return "the set of arguments"
        name = next(new[0] for old, new in zip(before, now) if old != new)
        if isinstance(name, int):
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            names = code.co_varnames[: code.co_argcount] if code else ()
            names = names[inspect.ismethod(self._function) :]
            name = names[name] if name < len(names) else str(name)
        return str(name).strip() if name.startswith(" ") else f"argument {name!r}"
