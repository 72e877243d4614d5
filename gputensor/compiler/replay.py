"""Runs a trace, builds its results, and joins them to the caller's graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from gputensor.autograd.engine import NO_GRADIENT
from gputensor.autograd.trees import unflatten
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.executable import Executable
from gputensor.compiler.trace import Backward, Captured, GraphInput, GraphOutput, Trace
from gputensor.core.backend import BufferView, Call
from gputensor.core.dtypes import u8
from gputensor.core.errors import AutogradError, TraceError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import record_vjp, record_vjp_of_many
from gputensor.core.layout import row_major
from gputensor.core.primitives import pointwise_of
from gputensor.core.program import Constant
from gputensor.core.tensor import Place, Storage, TensorImpl, new_tensor
from gputensor.core.tracing import tracing
from gputensor.ops.pointwise.elementwise import contiguous, filled


class BackwardPasses:
    def __init__(self, trace: Trace, gradient: Backward) -> None:
        recorder, forward = trace.recorder, trace.forward_calls
        self.from_forward = {ref.buffer for call in forward for ref in call.outputs}
        self.from_forward -= recorder.older.keys()
        self._recorder, self._calls = recorder, trace.backward_calls
        self._seeds = {seed.buffer for seed in gradient.seeds}
        self._given = {*self.from_forward, *trace.windows, *self._seeds}
        self._grads = [ref.buffer for ref in gradient.grads]
        self._starts = {start - len(forward) for start in recorder.recomputations}
        self._built: dict[frozenset[int], Executable] = {}
        self.complete = self.without(frozenset())

    def without(self, unused: frozenset[int]) -> Executable:
        """`unused` has the seeds of the results that got no gradient."""
        if unused not in self._built:
            calls, starts = _zeroed(self._calls, unused, self._seeds - unused, self._starts)
            self._built[unused] = Executable(
                self._recorder, calls, self._given, self._grads, starts
            )
        return self._built[unused]


def _zeroed(
    calls: Sequence[Call], unused: Collection[int], used: Collection[int], starts: Collection[int]
) -> tuple[list[Call], set[int]]:
    """With zeros for all that follows only from `unused` seeds, and `starts` numbered anew.

    A backward pass is linear in its seeds, so that is its value. But computing it from a seed of
    zeros would give NaN wherever a derivative is infinite, as that of `sqrt` is at 0.
    """
    zeros, live = set(unused), set(used)
    result: list[Call] = []
    new_starts = set()
    for number, call in enumerate(calls):
        if number in starts:
            new_starts.add(len(result))
        read, written = ({ref.buffer for ref in refs} for refs in (call.inputs, call.outputs))
        if live & (read | written):
            live |= written
        elif zeros & read:
            zeros |= written
            result += map(_zeroing, call.outputs)
            continue
        result.append(call)
    return result, new_starts


def _zeroing(ref: BufferView) -> Call:
    return Call(pointwise_of("zeros", (Constant(0, ref.dtype._compute),), (0,)), (), (ref,))


# Runs an executable in the function's arena, one thread at a time.
Runner = Callable[[Executable, Mapping[int, Place], Mapping[int, Storage]], dict[int, Storage]]


class Replay:
    def __init__(self, trace: Trace, name: str, escaped: Sequence[int] = ()) -> None:
        recorder, forward = trace.recorder, trace.forward_calls
        self.name, self.windows = name, trace.windows
        self.structure, self.results, self.gradient = trace.structure, trace.results, trace.backward
        made = {result.ref.buffer for result in self.results if isinstance(result, GraphOutput)}
        self.backward: Executable | None = None
        if self.gradient:
            self._passes = BackwardPasses(trace, self.gradient)
            self.backward = self._passes.complete
            made |= self._passes.from_forward.intersection(self.backward.given)
        made = made.union(escaped).difference(self.windows)
        self.forward = Executable(recorder, forward, self.windows, made, recorder.recomputations)

    def __call__(self, run: Runner, arguments: Arguments, into: Mapping[int, Storage]) -> Any:
        given = window_places(self.windows, arguments)
        storages = run(self.forward, given, into)
        tensors: dict[GraphOutput, TensorImpl] = {}
        for result in self.results:
            if isinstance(result, GraphOutput):
                buffer, dtype, layout = result.ref
                tensors[result] = tensor = new_tensor(storages[buffer], layout, dtype)
                tensor._requires_grad = result.requires_grad and result.is_leaf
                if result.refusal:
                    _attach_refusal(self.name, tensor, result.refusal)
        if self.gradient and self.backward:
            given |= {buffer: (storage, 0) for buffer, storage in storages.items()}
            outputs = [tensors[output] for output in self.gradient.outputs]
            self._attach(run, self.gradient, self.backward, arguments, given, outputs)
        values = (
            tensors[r] if isinstance(r, GraphOutput) else _value(r, arguments) for r in self.results
        )
        return unflatten(self.structure, values)

    def _attach(
        self,
        run: Runner,
        gradient: Backward,
        backward: Executable,
        arguments: Arguments,
        places: Mapping[int, Place],
        outputs: Sequence[TensorImpl],
    ) -> None:
        starts = {buffer: places[buffer][1] for buffer in backward.given if buffer in places}
        # Older tensors are saved only so that a write to one of them is noticed.
        older = [s for buffer, s in backward.older.items() if buffer not in backward.written]
        saved = [_bytes(storage) for storage in (*(places[b][0] for b in starts), *older)]
        sources = [_value(source, arguments) for source in gradient.sources]
        rule = partial(_backward_rule, self.name, run, gradient, self._passes, starts)
        record_vjp_of_many(self.name, outputs, sources, rule, *saved)


def window_places(buffers: Sequence[int], arguments: Arguments) -> dict[int, Place]:
    return {b: (w.storage, w.start) for b, w in zip(buffers, arguments.windows.values())}


def _value(source: GraphInput | Captured, arguments: Arguments) -> Any:
    return arguments.part(source.place) if isinstance(source, GraphInput) else source.value


def _bytes(storage: Storage) -> TensorImpl:
    whole: TensorImpl = new_tensor(storage, row_major((storage.nbytes,)), u8)
    return whole


def _backward_rule(
    name: str,
    run: Runner,
    gradient: Backward,
    passes: BackwardPasses,
    starts: Mapping[int, int],
    grads: Sequence[TensorImpl | None],
    needed: Sequence[bool],
    *saved: TensorImpl,
) -> list[TensorImpl]:
    if mode.enabled:
        raise AutogradError(
            f"backward: the compiled {name} has no second derivative; take the first one inside "
            "the compiled function, or call the function uncompiled"
        )
    if tracing.tracer is not None:
        raise TraceError(f"gt.compile: backward reached {name}, which ran before this function")
    given = {b: (tensor._storage, start) for (b, start), tensor in zip(starts.items(), saved)}
    reached = next(grad for grad in grads if grad is not None)
    backward = passes.without(
        frozenset(s.buffer for s, g in zip(gradient.seeds, grads) if g is None)
    )
    for (buffer, dtype, layout), grad in zip(gradient.seeds, grads):
        if buffer in backward.given:
            seed = filled(reached, 0, layout.shape, dtype) if grad is None else contiguous(grad)
            given[buffer] = seed._storage, seed._layout.offset * dtype.size_in_bytes
    storages = run(backward, given, {})
    used = sum(1 << number for number, grad in enumerate(grads) if grad is not None)
    return [
        new_tensor(storages[ref.buffer], ref.layout, ref.dtype) if users & used else NO_GRADIENT
        for ref, users in zip(gradient.grads, gradient.users)
    ]


def _attach_refusal(name: str, tensor: TensorImpl, message: str) -> None:
    """As without the compiler, the result requires grad, and a backward through it raises."""

    def refuse(*_: object) -> NoReturn:
        raise AutogradError(message)

    beyond = new_tensor(Storage(tensor.device, 0, meta=True), tensor._layout, tensor._dtype)
    beyond._requires_grad = True
    record_vjp(name, tensor, (beyond,), refuse)
