"""`gt.compile`: when to trace, when to replay, and what happens when a trace goes wrong."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from itertools import zip_longest
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

from gputensor.compiler.arena import Arena
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.cache import Entry, Reach, TraceCache, key_for
from gputensor.compiler.executable import Executable
from gputensor.compiler.explain import Explanation, explained
from gputensor.compiler.replay import Replay, window_places
from gputensor.compiler.segments import is_collective
from gputensor.compiler.simplify import without_dead_work
from gputensor.compiler.trace import Trace
from gputensor.compiler.watching import guards_for
from gputensor.core.calls import Place
from gputensor.core.dispatch import is_observed
from gputensor.core.errors import KindError, TraceError
from gputensor.core.interrupts import uninterrupted
from gputensor.core.locks import new_lock
from gputensor.core.storage import Storage
from gputensor.core.tracing import tracing
from gputensor.ops.checks import describe

P = ParamSpec("P")
T = TypeVar("T")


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
            entry = self._cache.find(key_for(arguments), arguments)
            if entry and entry.confirmed and entry.replay and not entry.own_change:
                self._cache.note_replay()
                result = entry.replay(self._memory.run, arguments, {})
            else:
                result = self._trace_and_run(args, kwargs, entry)
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The plan for these arguments: launches, fusions, bytes, memory and Triton source.

        The function is traced, but its step does not run.
        """
        with self._memory.lock:
            arguments, trace = self._trace(args, kwargs, run_if_it_fails=False)
            self._discard(trace, arguments)
            return explained(Replay(trace, self._name))

    def _trace(self, args: Any, kwargs: Any, run_if_it_fails: bool) -> tuple[Arguments, Trace]:
        while True:
            arguments = Arguments(args, kwargs, self._pinned)
            trace = Trace()
            try:
                trace.record(self.__wrapped__, arguments)
            except BaseException:
                # As without the compiler, what came before the error takes effect.
                (self._run_unfinished if run_if_it_fails else self._discard)(trace, arguments)
                raise
            clashes = Reach(trace).clashes(arguments)
            if not clashes:
                return arguments, trace
            self._discard(trace, arguments)
            self._pinned.update(clashes)

    def _trace_and_run(self, args: Any, kwargs: Any, first: Entry | None) -> Any:
        """`first` is the entry that fits this call but cannot be replayed yet, if there is one."""
        arguments = Arguments(args, kwargs, self._pinned)
        if first is None:
            self._cache.note_miss(key_for(arguments))
        elif first.own_change:
            self._cache.note_own_change(first.own_change)
        before = first.guards if first else guards_for(self.__wrapped__, arguments.held())
        arguments, trace = self._trace(args, kwargs, run_if_it_fails=True)
        try:
            key, signature, left = key_for(arguments), trace.signature(), trace.left_behind()
            twin = None if left else self._cache.twin_of(key, signature)
            replay = (twin and twin.replay) or Replay(trace, self._name, list(left))
            into = {buffer: s for buffer, s in left.items() if buffer not in trace.windows}
            result = replay(self._memory.run, arguments, into)
        finally:
            trace.recorder.abandon()
        self._cache.remove(first)
        if len(into) < len(left) or (left and first and first.replay is None):
            raise TraceError(
                f"gt.compile: {self._name} stores a tensor outside itself in each call, which a "
                "replay cannot do; return the tensor, or write it into an older one with copy_"
            )
        recorder = trace.recorder
        modules, on_loss = list(recorder.objects.values()), self._cache.on_loss
        guards = guards_for(self.__wrapped__, arguments.held(), modules, recorder.values, on_loss)
        own_change = guards.allow_for(before.changed())
        entry = Entry(
            key,
            guards,
            Reach(trace),
            signature,
            None if left else replay,
            own_change,
            twin is not None,
        )
        if first and first.key == key:
            self._compare(first, entry)
        # A step that begins with `model.train()` has led back to where its earlier trace fits.
        if not (own_change and self._cache.find(key, arguments)):
            self._cache.add(entry)
        return result

    def _compare(self, first: Entry, second: Entry) -> None:
        """A first trace may differ if it set something up, as a layer that starts lazily does."""
        if first.own_change and (first.confirmed or not second.own_change):
            second.confirmed |= bool(second.own_change)
        elif first.replay and first.signature != second.signature:
            raise TraceError(
                f"gt.compile: the second trace of {self._name} differs from the first, with "
                f"{_difference(first.signature, second.signature)}. It depends on a Python value "
                "that changes between calls; pass that value as a tensor argument"
            )

    def _run_unfinished(self, trace: Trace, arguments: Arguments) -> None:
        try:
            left = {b: s for b, s in trace.recorder.survivors().items() if b not in trace.windows}
            calls = trace.forward_calls
            executable = Executable(trace.recorder, calls, trace.windows, left)
            _Memory().run(executable, window_places(trace.windows, arguments), left)
        finally:
            trace.recorder.abandon()

    def _discard(self, trace: Trace, arguments: Arguments) -> None:
        """Compute only what the function has cached somewhere, if nothing else is affected."""
        try:
            left = {b: s for b, s in trace.left_behind().items() if b not in trace.windows}
            calls = without_dead_work(trace.forward_calls, left, others_wait=False)
            older = {*trace.recorder.older, *trace.windows}
            harmless = older.isdisjoint(ref.buffer for call in calls for ref in call.outputs)
            if left and harmless and not any(map(is_collective, calls)):
                executable = Executable(trace.recorder, calls, trace.windows, left)
                _Memory().run(executable, window_places(trace.windows, arguments), left)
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
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no traces."""
        return Compiled, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"gt.compile({self._name})"


def _difference(first: list[tuple[str, Hashable]], second: list[tuple[str, Hashable]]) -> str:
    before, now = next((a[0], b[0]) for a, b in zip_longest(first, second) if a != b)
    return f"{now} in place of {before}" if now != before else f"other tensors or data at {now}"


def compile(f: Callable[P, T]) -> Compiled[P, T]:
    """A faster `f`, which may be a whole training step or a module. It is also a decorator.

    The first two calls trace f's Python, and later ones replay its tensor work, fused and in one
    arena; on a GPU as one CUDA graph. Each call does that work exactly once. A change of shapes,
    dtypes, Python arguments, or the variables that f names traces it again. Reading a tensor's
    value inside f raises TraceError. A result that requires grad is differentiable as one node.
    """
    if not callable(f):
        raise KindError(f"compile: needs a function or a module, not {describe(f)}")
    return f if isinstance(f, Compiled) else Compiled(f)
