"""A function's traces: finding the one that fits a call, and saying why none does.

An entry is in one of three states, which its verdict's `why_python` tells apart:

- None: it is replayed whenever its key and its guards hold, and the function's Python does not run.
- `UNCONFIRMED`: it will be, once a second trace with the same fingerprint agrees.
- An obstacle: the Python runs in every call, and the entry only lends its plan to the new trace.
"""

import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gputensor.autograd.trees import flatten
from gputensor.backends.cuda.tuning.switch import is_tuning
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.guards.checks import Guards
from gputensor.compiler.guards.snapshot import UNCONFIRMED, Verdict
from gputensor.compiler.replay import Replay
from gputensor.compiler.trace import Trace
from gputensor.core.device import default_device
from gputensor.core.grad_mode import autocast_dtype, mode
from gputensor.core.tensor import Storage, TensorImpl
from gputensor.markup.units import time_text
from gputensor.ops.matmul import tf32_allowed

MOST_TRACES = 16
_RUNS_BEFORE_WARNING = 5
_REPLAYS_THAT_EXCUSE_CHANGES = 8
# Watching is slow, so a function that goes on needing its Python is only watched now and then.
_WATCHED_RUNS, _RUNS_BETWEEN_WATCHES = 4, 32
OTHER_LINES = "it runs other lines of Python from call to call"

Key = tuple[tuple[Any, ...], ...]


def key_for(arguments: Arguments) -> Key:
    settings = {
        "grad mode": mode.enabled,
        "eval mode": mode.evaluating,
        "autocast": autocast_dtype(),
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
    aliasing: Aliasing
    fingerprint: object
    replay: Replay
    misses: int = 0  # since this key last replayed: the runs of its Python that taught nothing new


class Miss(NamedTuple):
    """Why no entry fits a call. Unless a verdict is `assumed`, the new trace must be watched."""

    change: str | None
    misses: int
    assumed: Verdict | None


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
            is_ready = entry.key == key and not entry.verdict.why_python
            fits = is_ready and entry.aliasing.fits(arguments)
            if fits and entry.verdict.guards.first_change() is None:
                return entry
        return None

    def miss(self, key: Key) -> Miss:
        if not (entry := self._latest(key)):
            change = self._changed_part(self._last_key, key) if self._last_key else None
            # A debugger or a coverage tool gets the first run.
            return Miss(change, 0, Verdict(UNCONFIRMED, Guards()) if sys.gettrace() else None)
        verdict, misses = entry.verdict, entry.misses
        shared = None if verdict.why_python else "what an argument shares with it"
        is_watched = misses < _WATCHED_RUNS or misses % _RUNS_BETWEEN_WATCHES == 0
        assumed = None if is_watched else verdict.unconfirmed()
        return Miss(verdict.guards.first_change() or shared, misses, assumed)

    def settled(self, key: Key, arguments: Arguments) -> tuple[Replay, str | None] | None:
        """The plan, and why the Python runs, if earlier calls have shown that."""
        if entry := self.find(key, arguments):
            return entry.replay, None
        if (entry := self._latest(key)) and entry.verdict.obstacle:
            return entry.replay, entry.verdict.obstacle
        if entry and entry.misses > 1 and (change := self.miss(key).change):
            return entry.replay, f"{change} keeps changing"
        return None

    def plan_for(self, fingerprint: object) -> Replay | None:
        """Of the same computation: what changed since then made no difference to it."""
        return next((e.replay for e in self._entries if e.fingerprint == fingerprint), None)

    def note_trace(self, entry: CachedTrace, miss: Miss, is_repeat: bool, seconds: float) -> None:
        """Only a trace that repeats an earlier one is confirmed."""
        verdict = entry.verdict if is_repeat else entry.verdict.unconfirmed()
        if verdict.why_python == UNCONFIRMED and miss.misses >= _WATCHED_RUNS and not miss.change:
            verdict = verdict._replace(why_python=OTHER_LINES)
        entry.verdict, entry.misses = verdict, miss.misses + bool(is_repeat or verdict.obstacle)
        self._put_first(entry)
        if not (cause := verdict.obstacle or (miss.change and f"{miss.change} keeps changing")):
            return
        self._replays_in_a_row = 0
        self._causes[cause] += 1
        if self._causes[cause] == _RUNS_BEFORE_WARNING and cause not in self._warned:
            self._warned.add(cause)
            work = "running its Python" if is_repeat else "being traced and planned again"
            warnings.warn(
                f"gt.compile: {self._name} keeps {work}, because {cause}. The results are "
                f"right, but that took {time_text(seconds)} in this call. Move such work out of "
                "the function, pass changing numbers as tensors, and pad to a few shapes.",
                stacklevel=4,
            )

    def note_replay(self, entry: CachedTrace) -> None:
        """A change now and then, as between training and evaluating, deserves no warning."""
        self._put_first(entry)
        entry.misses = 0
        self._replays_in_a_row += 1
        if self._replays_in_a_row == _REPLAYS_THAT_EXCUSE_CHANGES:
            self._causes.clear()

    def _latest(self, key: Key) -> CachedTrace | None:
        return next((entry for entry in self._entries if entry.key == key), None)

    def _put_first(self, entry: CachedTrace) -> None:
        others = (
            e
            for e in self._entries
            if not (e is entry or (e.verdict.why_python and e.replay is entry.replay))
        )
        self._entries, self._last_key = [entry, *others][:MOST_TRACES], entry.key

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
