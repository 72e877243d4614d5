"""`gt.compile`: when to trace, when to replay, and what happens when a trace goes wrong."""

import functools
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from gputensor.compiler.arguments import Arguments
from gputensor.compiler.cache import Aliasing, CachedTrace, Key, TraceCache, key_for
from gputensor.compiler.executable import Arena, Executable
from gputensor.compiler.explain import Explanation, explained
from gputensor.compiler.guards.checks import Guards
from gputensor.compiler.guards.dependencies import UNCONFIRMED, Dependencies, Verdict
from gputensor.compiler.guards.watching import collector_paused
from gputensor.compiler.passes.simplify import without_dead_work
from gputensor.compiler.replay import Replay, window_places
from gputensor.compiler.segments import is_collective
from gputensor.compiler.trace import Trace
from gputensor.core.backend import Call
from gputensor.core.concurrency import new_lock, uninterrupted
from gputensor.core.dispatch import is_observed
from gputensor.core.errors import KindError, TraceError
from gputensor.core.tensor import Place, Storage
from gputensor.core.tracing import tracing
from gputensor.ops.checks import describe

P = ParamSpec("P")
T = TypeVar("T")


# Watching is slow, so a function that goes on needing its Python is only watched now and then.
_WATCHED_RUNS, _RUNS_BETWEEN_WATCHES = 4, 32
_EXPLAINING_RUNS = 3
_OTHER_LINES = "it runs other lines of Python from call to call"
_RAN_AFTER_ALL = (
    "explain: {} stores a tensor that depends on its own writes, so its step has been run once"
)


class _Run(NamedTuple):
    """One run of the function's Python."""

    arguments: Arguments
    key: Key
    trace: Trace
    verdict: Verdict
    reach: Aliasing


class _Memory:
    """A function's arena. Graphs hold this and not the function, whose traces can then be freed."""

    def __init__(self) -> None:
        self.arena, self.lock = Arena(), new_lock()

    def run(
        self, executable: Executable, given: Mapping[int, Place], into: Mapping[int, Storage]
    ) -> dict[int, Storage]:
        with self.lock:
            run = functools.partial(self._fill, executable, given, into)
            return uninterrupted(run) if executable.changes_state else run()

    def _fill(
        self, executable: Executable, given: Mapping[int, Place], into: Mapping[int, Storage]
    ) -> dict[int, Storage]:
        try:
            for storage in into.values():
                storage._allocate()
            return executable.run(self.arena, given, into)
        except BaseException:
            for storage in into.values():  # meta, and not memory that was never written
                storage._array = None
            raise


class Compiled(Generic[P, T]):
    """What `gt.compile` gives. Call it as you would the function; other attributes are its too."""

    __wrapped__: Callable[P, T]

    def __init__(self, function: Callable[P, T]) -> None:
        self._name = str(getattr(function, "__name__", type(function).__name__))
        self._cache, self._memory = TraceCache(function, self._name), _Memory()
        self._dependencies = Dependencies(function, self._name, self._cache.on_loss)
        self._pinned: weakref.WeakSet[Storage] = weakref.WeakSet()
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        # Inside another trace or a checkpoint, the outer one must see each op.
        if tracing.tracer is not None or is_observed():
            return self.__wrapped__(*args, **kwargs)
        result: T
        with self._memory.lock:
            arguments = Arguments(args, kwargs, self._pinned)
            if arguments.has_meta:
                return self.__wrapped__(*args, **kwargs)
            key = key_for(arguments)
            if entry := self._cache.find(key, arguments):
                self._cache.note_replay(entry)
                result = entry.replay(self._memory.run, arguments, {})
            else:
                result = self._trace_and_run(args, kwargs, key)
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The plan for these arguments: launches, fusions, bytes, memory and Triton source.

        It says whether calls replay without running the function's Python. If calls have not shown
        that yet, the Python runs up to three times, without its tensor work.
        """
        with self._memory.lock:
            arguments, cache = Arguments(args, kwargs, self._pinned), self._cache
            key = key_for(arguments)
            if entry := cache.find(key, arguments):
                return explained(entry.replay, None)
            if (entry := cache.latest(key)) and _is_lasting(entry.verdict.why_python):
                return explained(entry.replay, entry.verdict.why_python)
            if entry and entry.vain_runs > 1 and (change := cache.what_changed(key)):
                return explained(entry.replay, f"{change} keeps changing")
            reasons: list[str | None] = [None]
            for _ in range(_EXPLAINING_RUNS):
                run = self._trace(args, kwargs, None, run_if_it_fails=False)
                if not self._discard(run.trace, run.arguments, run.verdict.stores_tensors):
                    warnings.warn(_RAN_AFTER_ALL.format(self._name), stacklevel=2)
                    break
                if run.verdict.why_python in reasons:
                    break
                reasons += filter(_is_lasting, [run.verdict.why_python])
            why_python = run.verdict.why_python
            replay = Replay(run.trace, self._name)
            return explained(replay, _OTHER_LINES if why_python == UNCONFIRMED else why_python)

    def _trace(self, args: Any, kwargs: Any, known: Verdict | None, run_if_it_fails: bool) -> _Run:
        """It is watched unless its verdict is taken as `known`."""
        is_repeat = False
        while True:
            arguments, trace = Arguments(args, kwargs, self._pinned), Trace()
            if known and arguments.recognised(known.recognised):
                known = None  # those ids may since have passed to other objects
            key, before = key_for(arguments), known or self._dependencies.before(arguments)
            try:
                trace.record(self.__wrapped__, arguments, watched=not known)
            except BaseException:
                # As without the compiler, what came before the error takes effect.
                (self._run_unfinished if run_if_it_fails else self._discard)(trace, arguments)
                raise
            if isinstance(before, Verdict):
                verdict = before
            else:
                verdict = self._dependencies.after(before, arguments, trace.recorder)
            if trace.left and not verdict.stores_tensors:
                verdict = verdict._replace(why_python="it stores a new tensor outside itself")
            elif key[len(arguments.key) :] != key_for(arguments)[len(arguments.key) :]:
                verdict = verdict._replace(why_python="it changes a setting of gputensor's")
            reach = Aliasing(trace, arguments, verdict.recognised)
            clashes = reach.clashes(arguments)
            is_spoilt = is_repeat and run_if_it_fails and _is_lasting(verdict.why_python)
            if not (clashes or is_spoilt):
                return _Run(arguments, key, trace, verdict, reach)
            self._discard(trace, arguments)
            if is_spoilt:
                raise TraceError(
                    f"gt.compile: {self._name} also holds a tensor that is its argument, so its "
                    f"Python had to run twice, but {verdict.why_python}; pass a copy()"
                )
            self._pinned.update(clashes)
            is_repeat, known = True, None

    def _trace_and_run(self, args: Any, kwargs: Any, key: Key) -> Any:
        start, cache = time.perf_counter(), self._cache
        latest, change = cache.latest(key), cache.what_changed(key)
        vain_runs, known = latest.vain_runs if latest else 0, None
        if latest and vain_runs >= _WATCHED_RUNS and vain_runs % _RUNS_BETWEEN_WATCHES:
            known = latest.verdict._replace(why_python=latest.verdict.why_python or UNCONFIRMED)
        elif not latest and sys.gettrace():  # a debugger or a coverage tool gets the first run
            known = Verdict(UNCONFIRMED, Guards())
        arguments, key, trace, verdict, reach = self._trace(args, kwargs, known, True)
        try:
            signature, left = trace.signature(), trace.left
            twin = cache.twin_of(signature)
            with collector_paused():  # planning makes many objects, but little garbage
                replay = twin.replay if twin else Replay(trace, self._name, list(left))
            seconds = time.perf_counter() - start
            into = {buffer: s for buffer, s in left.items() if buffer not in trace.windows}
            result = replay(self._memory.run, arguments, into)
        finally:
            trace.recorder.abandon()
        if len(into) < len(left):
            raise TraceError(
                f"gt.compile: {self._name} stores an argument, or a graph that holds one, outside "
                "itself; return it, or store a detach().copy()"
            )
        why_python = verdict.why_python or (None if twin else UNCONFIRMED)
        if why_python == UNCONFIRMED and vain_runs >= _WATCHED_RUNS and not change:
            why_python = _OTHER_LINES
        vain_runs += bool(twin or _is_lasting(why_python))
        verdict = verdict._replace(why_python=why_python)
        cache.add(CachedTrace(key, verdict, reach, signature, replay, vain_runs))
        if (
            cause := why_python
            if _is_lasting(why_python)
            else change and f"{change} keeps changing"
        ):
            cache.note_python_run(cause, seconds, planned=twin is None)
        return result

    def _run_unfinished(self, trace: Trace, arguments: Arguments) -> None:
        try:
            left = {b: s for b, s in trace.recorder.survivors().items() if b not in trace.windows}
            _run_once(trace, trace.forward_calls, arguments, left)
        finally:
            trace.recorder.abandon()

    def _discard(self, trace: Trace, arguments: Arguments, must_fill: bool = False) -> bool:
        """Compute only what the function has cached somewhere, if nothing else is affected.

        Otherwise those tensors get no values, or if it `must_fill` them, all its work is done and
        this gives False.
        """
        try:
            left = {b: s for b, s in trace.escaped().items() if b not in trace.windows}
            calls = without_dead_work(trace.forward_calls, left, others_wait=False)
            older = {*trace.recorder.older, *trace.windows}
            harmless = older.isdisjoint(ref.buffer for call in calls for ref in call.outputs)
            if left and harmless and not any(map(is_collective, calls)):
                _run_once(trace, calls, arguments, left)
            elif must_fill:
                self._run_unfinished(trace, arguments)
                return False
            return True
        finally:
            trace.recorder.abandon()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, all instances share the traces, with the instance as an argument."""
        if instance is None:
            return self
        bound = functools.partial(MethodType(self, instance))
        vars(bound)["explain"] = MethodType(self.explain, instance)
        return bound

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._inner(), name, value)

    def _inner(self) -> object:
        if tracing.tracer is not None:
            tracing.tracer.depend_on_object(self.__wrapped__)
        return self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no traces."""
        return Compiled, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"gt.compile({self._name})"


def _run_once(
    trace: Trace, calls: list[Call], arguments: Arguments, into: Mapping[int, Storage]
) -> None:
    executable = Executable(trace.recorder, calls, trace.windows, into)
    _Memory().run(executable, window_places(trace.windows, arguments), into)


def _is_lasting(why_python: str | None) -> bool:
    return why_python not in (None, UNCONFIRMED)


def compile(f: Callable[P, T]) -> Compiled[P, T]:
    """A faster `f`, which may be a whole training step or a module. It is also a decorator.

    It gives f's results, with the tensor work fused and in one arena; on a GPU as one CUDA graph.
    After two calls, f's Python no longer runs while all that it read is unchanged. If that cannot
    be known, the Python runs in every call, and a warning says why. Reading a tensor's value inside
    f raises TraceError. A result that requires grad is differentiable as one node.
    """
    if not callable(f):
        raise KindError(f"compile: needs a function or a module, not {describe(f)}")
    return f if isinstance(f, Compiled) else Compiled(f)
