"""`gt.compile`: when to trace, when to replay, and what happens when a trace goes wrong."""

import functools
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from gputensor.compiler.arguments import Arguments
from gputensor.compiler.cache import OTHER_LINES, Aliasing, CachedTrace, Key, TraceCache, key_for
from gputensor.compiler.executable import Arena, Executable
from gputensor.compiler.explain import Explanation, explained
from gputensor.compiler.guards.snapshot import Dependencies, Verdict
from gputensor.compiler.guards.watching import collector_paused
from gputensor.compiler.passes.simplify import is_collective, without_dead_work
from gputensor.compiler.replay import Replay, window_places
from gputensor.compiler.trace import Trace
from gputensor.core.backend import Call
from gputensor.core.dispatch import is_observed
from gputensor.core.errors import KindError, TraceError
from gputensor.core.tensor import Storage
from gputensor.core.tracing import tracing
from gputensor.ops.bind import is_intercepted
from gputensor.ops.checks import describe

P = ParamSpec("P")
T = TypeVar("T")

_EXPLAINING_RUNS = 3


class _Run(NamedTuple):
    """One run of the function's Python."""

    arguments: Arguments
    key: Key
    trace: Trace
    verdict: Verdict
    aliasing: Aliasing


class Compiled(Generic[P, T]):
    """What `gt.compile` gives. Call it as you would the function; other attributes are its too."""

    __wrapped__: Callable[P, T]

    def __init__(self, function: Callable[P, T]) -> None:
        self._name = str(getattr(function, "__name__", type(function).__name__))
        self._cache, self._arena = TraceCache(function, self._name), Arena()
        self._dependencies = Dependencies(function, self._name, self._cache.on_loss)
        self._pinned: weakref.WeakSet[Storage] = weakref.WeakSet()
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        # Inside another trace, a checkpoint or a transform, the outer one must see each op.
        if tracing.tracer is not None or is_observed() or is_intercepted():
            return self.__wrapped__(*args, **kwargs)
        result: T
        with self._arena.lock:
            arguments = Arguments(args, kwargs, self._pinned)
            if arguments.has_meta:
                return self.__wrapped__(*args, **kwargs)
            key = key_for(arguments)
            if entry := self._cache.find(key, arguments):
                self._cache.note_replay(entry)
                result = entry.replay(arguments, {})
            else:
                result = self._trace_and_run(args, kwargs, key)
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The plan for these arguments: launches, fusions, bytes, memory and Triton source.

        It says whether calls replay without running the function's Python. If calls have not shown
        that yet, the Python runs up to three times, without its tensor work.
        """
        with self._arena.lock:
            arguments = Arguments(args, kwargs, self._pinned)
            if settled := self._cache.settled(key_for(arguments), arguments):
                return explained(*settled)
            reasons: list[str | None] = [None]
            for _ in range(_EXPLAINING_RUNS):
                arguments, _, trace, verdict, _ = self._trace(args, kwargs, None, is_call=False)
                if not _discard(trace, arguments, must_fill=verdict.stores_tensors):
                    warnings.warn(
                        f"explain: {self._name} stores a tensor that depends on its own writes, "
                        "so its step has been run once",
                        stacklevel=2,
                    )
                    break
                if verdict.why_python in reasons:
                    break
                reasons.append(verdict.obstacle)
            why_python = verdict.why_python and (verdict.obstacle or OTHER_LINES)
            return explained(Replay(trace, self._name, self._arena, ()), why_python)

    def _trace_and_run(self, args: Any, kwargs: Any, key: Key) -> Any:
        start, miss = time.perf_counter(), self._cache.miss(key)
        arguments, key, trace, verdict, aliasing = self._trace(args, kwargs, miss.assumed, True)
        try:
            fingerprint, into = trace.fingerprint(), _outside_arguments(trace.left, trace)
            earlier = self._cache.plan_for(fingerprint)
            with collector_paused():  # planning makes many objects, but little garbage
                replay = earlier or Replay(trace, self._name, self._arena, trace.left)
            seconds = time.perf_counter() - start
            result = replay(arguments, into)
        finally:
            trace.recorder.abandon()
        if len(into) < len(trace.left):
            raise TraceError(
                f"gt.compile: {self._name} stores an argument, or a graph that holds one, outside "
                "itself; return it, or store a detach().copy()"
            )
        entry = CachedTrace(key, verdict, aliasing, fingerprint, replay)
        self._cache.note_trace(entry, miss, earlier is not None, seconds)
        return result

    def _trace(self, args: Any, kwargs: Any, assumed: Verdict | None, is_call: bool) -> _Run:
        """An argument that the function also holds is pinned, and then it is traced again."""
        run = self._trace_once(args, kwargs, assumed, is_call)
        while clashes := run.aliasing.clashes(run.arguments):
            _discard(run.trace, run.arguments)
            self._pinned.update(clashes)
            run = self._trace_once(args, kwargs, None, is_call)
            if is_call and run.verdict.obstacle:
                _discard(run.trace, run.arguments)
                raise TraceError(
                    f"gt.compile: {self._name} also holds a tensor that is its argument, so its "
                    f"Python had to run twice, but {run.verdict.obstacle}; pass a copy()"
                )
        return run

    def _trace_once(self, args: Any, kwargs: Any, assumed: Verdict | None, is_call: bool) -> _Run:
        arguments, trace = Arguments(args, kwargs, self._pinned), Trace()
        if assumed and arguments.recognised(assumed.recognised):
            assumed = None  # those ids may since have passed to other objects
        key, verdict = key_for(arguments), assumed or self._dependencies.before(arguments)
        try:
            trace.record(self.__wrapped__, arguments, watched=not assumed)
        except BaseException:
            # As without the compiler, what came before the error takes effect.
            (_run_unfinished if is_call else _discard)(trace, arguments)
            raise
        if not isinstance(verdict, Verdict):
            verdict = self._dependencies.after(verdict, arguments, trace.recorder)
        if trace.left and not verdict.stores_tensors:
            verdict = verdict._replace(why_python="it stores a new tensor outside itself")
        elif key[len(arguments.key) :] != key_for(arguments)[len(arguments.key) :]:
            verdict = verdict._replace(why_python="it changes a setting of gputensor's")
        return _Run(arguments, key, trace, verdict, Aliasing(trace, arguments, verdict.recognised))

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


def _outside_arguments(storages: Mapping[int, Storage], trace: Trace) -> dict[int, Storage]:
    return {buffer: storage for buffer, storage in storages.items() if buffer not in trace.windows}


def _run_once(
    trace: Trace, calls: list[Call], arguments: Arguments, into: Mapping[int, Storage]
) -> None:
    executable = Executable(Arena(), trace.recorder, calls, trace.windows, into)
    executable.run(window_places(trace.windows, arguments), into)


def _run_unfinished(trace: Trace, arguments: Arguments) -> None:
    try:
        left = _outside_arguments(trace.recorder.survivors(), trace)
        _run_once(trace, trace.forward_calls, arguments, left)
    finally:
        trace.recorder.abandon()


def _discard(trace: Trace, arguments: Arguments, must_fill: bool = False) -> bool:
    """Compute only what the function has cached somewhere, if nothing else is affected.

    Otherwise those tensors get no values, or if it `must_fill` them, all its work is done and this
    gives False.
    """
    try:
        left = _outside_arguments(trace.escaped(), trace)
        calls = without_dead_work(trace.forward_calls, left, others_wait=False)
        older = {*trace.recorder.older, *trace.windows}
        harmless = older.isdisjoint(ref.buffer for call in calls for ref in call.outputs)
        if left and harmless and not any(map(is_collective, calls)):
            _run_once(trace, calls, arguments, left)
        elif must_fill:
            _run_unfinished(trace, arguments)
            return False
        return True
    finally:
        trace.recorder.abandon()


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
