"""A function's traces: finding the one that fits a call, and saying why none does."""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gputensor.backends.cuda.tuning.switch import is_tuning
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
_REPLAYS_THAT_EXCUSE_CHANGES = 8

Key = tuple[tuple[Any, ...], ...]


def key_for(arguments: Arguments) -> Key:
    settings = {
        "grad mode": mode.enabled,
        "the default device": default_device(),
        "the matmul precision": tf32_allowed(),
        "tuning": is_tuning(),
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
    """`replay` is None for a trace that left tensors behind, which cannot be replayed.

    `own_change` names a variable that the function both reads and changes. Only its Python can do
    that, so it is traced again for the next call.
    """

    key: Key
    guards: Guards
    reach: Reach
    signature: list[tuple[str, Hashable]]
    replay: Replay | None
    own_change: str | None
    confirmed: bool  # by a second trace


class TraceCache:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        # The most recently used first. Replaced, never changed: an object may be freed at any time.
        self._entries: list[Entry] = []
        self._last_key: Key | None = None
        self._changes: Counter[str] = Counter()
        self._replays_in_a_row = 0
        self.on_loss = partial(_drop_lost_entries, weakref.ref(self))

    def find(self, key: Key, arguments: Arguments) -> Entry | None:
        for entry in self._entries:
            fits = entry.key == key and not entry.reach.clashes(arguments)
            if fits and entry.guards.first_change() is None:
                self.add(entry)
                return entry
        return None

    def twin_of(self, key: Key, signature: list[tuple[str, Hashable]]) -> Entry | None:
        """An entry for the same computation: what changed since then made no difference to it."""
        same = (e for e in self._entries if e.key == key and e.replay and e.signature == signature)
        return next(same, None)

    def add(self, entry: Entry) -> None:
        self._entries = [entry, *(e for e in self._entries if e is not entry)][:MOST_TRACES]
        self._last_key = entry.key

    def remove(self, entry: Entry | None) -> None:
        self._entries = [e for e in self._entries if e is not entry]

    def note_replay(self) -> None:
        """A change now and then, as between training and evaluating, deserves no warning."""
        self._replays_in_a_row += 1
        if self._replays_in_a_row == _REPLAYS_THAT_EXCUSE_CHANGES:
            self._changes.clear()

    def note_miss(self, key: Key) -> None:
        if self._last_key is None:
            return
        if same_key := next((entry for entry in self._entries if entry.key == key), None):
            change = same_key.guards.first_change() or "the memory that an argument shares"
        else:
            change = self._changed_part(self._last_key, key)
        self._count(f"{change} keeps changing")

    def note_own_change(self, change: str) -> None:
        self._count(f"it changes {change} itself")

    def _count(self, cause: str) -> None:
        self._replays_in_a_row = 0
        self._changes[cause] += 1
        if self._changes[cause] == _CHANGES_BEFORE_WARNING:
            warnings.warn(
                f"gt.compile: {self._name} keeps being traced again, because {cause}. Pass "
                "changing numbers as tensors, pad to a few shapes, and update tensors in place.",
                stacklevel=5,
            )

    def _changed_part(self, before: Key, now: Key) -> str:
        if before == now:
            return "an object that it uses"
        if [part[0] for part in before] != [part[0] for part in now]:
            return "the set of arguments"
        name = next(new[0] for old, new in zip(before, now) if old != new)
        if isinstance(name, int):
            code = getattr(inspect.unwrap(self._function), "__code__", None)
            names = code.co_varnames[: code.co_argcount] if code else ()
            names = names[inspect.ismethod(self._function) :]
            name = names[name] if name < len(names) else str(name)
        return str(name).strip() if name.startswith(" ") else f"argument {name!r}"


def _drop_lost_entries(reference: "weakref.ref[TraceCache]", _: object) -> None:
    """A trace of a model that is gone can never fit again, and would keep its weights."""
    if cache := reference():
        cache._entries = [e for e in cache._entries if not e.guards.has_lost_an_object()]
