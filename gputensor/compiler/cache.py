"""A function's traces: finding the one that fits a call, and saying why none does.

An entry is in one of two states. If it has no `why_python`, it is replayed whenever its key and its
guards hold, and the function's Python does not run. Otherwise the Python runs, and the entry only
lends its plan to a new trace with the same signature.
"""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

from gputensor.autograd.trees import flatten
from gputensor.backends.cuda.tuning.switch import is_tuning
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.guards.dependencies import Verdict
from gputensor.compiler.replay import Replay
from gputensor.compiler.trace import Signature, Trace
from gputensor.core.device import default_device
from gputensor.core.grad_mode import mode
from gputensor.core.tensor import Storage, TensorImpl
from gputensor.markup.units import time_text
from gputensor.ops.matmul import tf32_allowed

MOST_TRACES = 16
_RUNS_BEFORE_WARNING = 5
_REPLAYS_THAT_EXCUSE_CHANGES = 8

Key = tuple[tuple[Any, ...], ...]


def key_for(arguments: Arguments) -> Key:
    settings = {
        "grad mode": mode.enabled,
        "eval mode": mode.evaluating,
        "the default device": default_device(),
        "the matmul precision": tf32_allowed(),
        "tuning": is_tuning(),
    }
    return (*arguments.key, *((f" {name}", value) for name, value in settings.items()))


class Aliasing:
    """What a trace gets at by itself, and not through an argument. An argument may be the same."""

    def __init__(self, trace: Trace, arguments: Arguments, recognised: Set[int]) -> None:
        written = trace.written()
        self._is_written = {s: buffer in written for buffer, s in trace.recorder.older.items()}
        self._windows_written = [buffer in written for buffer in trace.windows]
        self._recognised, self._known_arguments = recognised, arguments.recognised(recognised)
        leaves: list[Any] = []
        flatten([arguments.part(n) for n, _ in self._known_arguments if n in trace.copied], leaves)
        self._mistaken = [x._storage for x in leaves if isinstance(x, TensorImpl)]

    def fits(self, arguments: Arguments) -> bool:
        is_alike = arguments.recognised(self._recognised) == self._known_arguments
        return is_alike and not self.clashes(arguments)

    def clashes(self, arguments: Arguments) -> list[Storage]:
        """Those of the arguments' storages that must have no stand-in."""
        shared = [
            storage
            for (storage, window), written in zip(arguments.windows.items(), self._windows_written)
            if storage in self._is_written
            and (written or window.requires_grad or self._is_written[storage])
        ]
        return shared + self._mistaken


@dataclass(eq=False)
class CachedTrace:
    key: Key
    verdict: Verdict
    reach: Aliasing
    signature: Signature
    replay: Replay
    vain_runs: int  # of the Python for this key, since it last replayed


class TraceCache:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        # The most recently used first. Replaced, never changed: an object may be freed at any time.
        self._entries: list[CachedTrace] = []
        self._last_key: Key | None = None
        self._causes: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._replays_in_a_row = 0
        self.on_loss = partial(_drop_lost_entries, weakref.ref(self))

    def find(self, key: Key, arguments: Arguments) -> CachedTrace | None:
        """One that can be replayed for this call."""
        for entry in self._entries:
            fits = entry.key == key and not entry.verdict.why_python and entry.reach.fits(arguments)
            if fits and entry.verdict.guards.first_change() is None:
                return entry
        return None

    def latest(self, key: Key) -> CachedTrace | None:
        return next((entry for entry in self._entries if entry.key == key), None)

    def twin_of(self, signature: Signature) -> CachedTrace | None:
        """An entry for the same computation: what changed since then made no difference to it."""
        return next((entry for entry in self._entries if entry.signature == signature), None)

    def add(self, entry: CachedTrace) -> None:
        others = (
            e
            for e in self._entries
            if not (e is entry or (e.verdict.why_python and e.replay is entry.replay))
        )
        self._entries, self._last_key = [entry, *others][:MOST_TRACES], entry.key

    def note_replay(self, entry: CachedTrace) -> None:
        """A change now and then, as between training and evaluating, deserves no warning."""
        self.add(entry)
        entry.vain_runs = 0
        self._replays_in_a_row += 1
        if self._replays_in_a_row == _REPLAYS_THAT_EXCUSE_CHANGES:
            self._causes.clear()

    def what_changed(self, key: Key) -> str | None:
        """Why no entry fits this call, unless it is the first."""
        if latest := self.latest(key):
            change = latest.verdict.guards.first_change()
            return change or (
                None if latest.verdict.why_python else "what an argument shares with it"
            )
        return (self._last_key and self._changed_part(self._last_key, key)) or None

    def note_python_run(self, cause: str, seconds: float, planned: bool) -> None:
        self._replays_in_a_row = 0
        self._causes[cause] += 1
        if self._causes[cause] == _RUNS_BEFORE_WARNING and cause not in self._warned:
            self._warned.add(cause)
            work = "being traced and planned again" if planned else "running its Python"
            warnings.warn(
                f"gt.compile: {self._name} keeps {work}, because {cause}. The results are "
                f"right, but that took {time_text(seconds)} in this call. Move such work out of "
                "the function, pass changing numbers as tensors, and pad to a few shapes.",
                stacklevel=4,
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
        cache._entries = [e for e in cache._entries if not e.verdict.guards.has_lost_tensors()]
