"""Runs a trace, builds its results, and joins them to the caller's graph."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from gputensor.autograd.engine import NO_GRADIENT
from gputensor.autograd.trees import unflatten
from gputensor.compiler.arguments import Arguments
from gputensor.compiler.executable import Arena, Executable
from gputensor.compiler.trace import Backward, Captured, GraphInput, GraphOutput, Trace
from gputensor.core.backend import Call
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


class BackwardPass:
    """The node that a call's results get. It holds no trace but its own, so others can be freed."""

    def __init__(self, trace: Trace, gradient: Backward, name: str, arena: Arena) -> None:
        recorder, forward = trace.recorder, trace.forward_calls
        self.gradient, self._name, self._calls = gradient, name, trace.backward_calls
        made = {ref.buffer for call in forward for ref in call.outputs} - recorder.older.keys()
        self._seeds = {seed.buffer for seed in gradient.seeds}
        given, grads = {*made, *trace.windows, *self._seeds}, [x.buffer for x in gradient.grads]
        self._executable = partial(Executable, arena, recorder, given=given, made=grads)
        self._starts = {start - len(forward) for start in recorder.recomputations}
        self._built: dict[frozenset[int], Executable] = {}
        self.complete = self._without(frozenset())
        self.saved = made.intersection(self.complete.given)

    def _without(self, unused: frozenset[int]) -> Executable:
        """`unused` has the seeds of the results that got no gradient."""
        if unused not in self._built:
            calls, starts = _zeroed(self._calls, unused, self._seeds - unused, self._starts)
            self._built[unused] = self._executable(calls, fresh_starts=starts)
        return self._built[unused]

    def attach(
        self, arguments: Arguments, places: Mapping[int, Place], outputs: Sequence[TensorImpl]
    ) -> None:
        whole = self.complete
        starts = {buffer: places[buffer][1] for buffer in whole.given if buffer in places}
        # Older tensors are saved only so that a write to one of them is noticed.
        older = [s for buffer, s in whole.older.items() if buffer not in whole.written]
        storages = *(places[buffer][0] for buffer in starts), *older
        saved = [new_tensor(s, row_major((s.nbytes,)), u8) for s in storages]
        sources = [_value(source, arguments) for source in self.gradient.sources]
        record_vjp_of_many(self._name, outputs, sources, partial(self._vjp, starts), *saved)

    def _vjp(
        self,
        starts: Mapping[int, int],
        grads: Sequence[TensorImpl | None],
        needed: Sequence[bool],
        *saved: TensorImpl,
    ) -> list[TensorImpl]:
        name, gradient = self._name, self.gradient
        if mode.enabled:
            raise AutogradError(
                f"backward: the compiled {name} has no second derivative; take the first one "
                "inside the compiled function, or call the function uncompiled"
            )
        if tracing.tracer is not None:
            raise TraceError(f"gt.compile: backward reached {name}, which ran before this function")
        given = {b: (tensor._storage, start) for (b, start), tensor in zip(starts.items(), saved)}
        reached = next(grad for grad in grads if grad is not None)
        seeds = list(zip(gradient.seeds, grads))
        backward = self._without(frozenset(seed.buffer for seed, grad in seeds if grad is None))
        for (buffer, dtype, layout), grad in seeds:
            if buffer in backward.given:
                seed = filled(reached, 0, layout.shape, dtype) if grad is None else contiguous(grad)
                given[buffer] = seed._storage, seed._layout.offset * dtype.size_in_bytes
        storages = backward.run(given, {})
        used = sum(1 << number for number, grad in enumerate(grads) if grad is not None)
        return [
            new_tensor(storages[ref.buffer], ref.layout, ref.dtype) if users & used else NO_GRADIENT
            for ref, users in zip(gradient.grads, gradient.users)
        ]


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
            for ref in call.outputs:
                zero = pointwise_of("zeros", (Constant(0, ref.dtype._compute),), (0,))
                result.append(Call(zero, (), (ref,)))
            continue
        result.append(call)
    return result, new_starts


class Replay:
    def __init__(self, trace: Trace, name: str, arena: Arena, escaped: Collection[int]) -> None:
        recorder, calls = trace.recorder, trace.forward_calls
        self.name, self.windows = name, trace.windows
        self.structure, self.results = trace.structure, trace.results
        self.backward = trace.backward and BackwardPass(trace, trace.backward, name, arena)
        made = {result.ref.buffer for result in self.results if isinstance(result, GraphOutput)}
        made = made.union(self.backward.saved if self.backward else (), escaped) - {*self.windows}
        self.forward = Executable(
            arena, recorder, calls, self.windows, made, recorder.recomputations
        )

    def __call__(self, arguments: Arguments, into: Mapping[int, Storage]) -> Any:
        given = window_places(self.windows, arguments)
        storages = self.forward.run(given, into)
        tensors: dict[GraphOutput, TensorImpl] = {}
        for result in self.results:
            if isinstance(result, GraphOutput):
                buffer, dtype, layout = result.ref
                tensors[result] = tensor = new_tensor(storages[buffer], layout, dtype)
                tensor._requires_grad = result.requires_grad and result.is_leaf
                if result.refusal:
                    _attach_refusal(self.name, tensor, result.refusal)
        if self.backward:
            given |= {buffer: (storage, 0) for buffer, storage in storages.items()}
            outputs = [tensors[output] for output in self.backward.gradient.outputs]
            self.backward.attach(arguments, given, outputs)
        values = (
            tensors[r] if isinstance(r, GraphOutput) else _value(r, arguments) for r in self.results
        )
        return unflatten(self.structure, values)


def window_places(buffers: Sequence[int], arguments: Arguments) -> dict[int, Place]:
    return {b: (w.storage, w.start) for b, w in zip(buffers, arguments.windows.values())}


def _value(source: GraphInput | Captured, arguments: Arguments) -> Any:
    return arguments.part(source.place) if isinstance(source, GraphInput) else source.value


def _attach_refusal(name: str, tensor: TensorImpl, message: str) -> None:
    """As without the compiler, the result requires grad, and a backward through it raises."""

    def refuse(*_: object) -> NoReturn:
        raise AutogradError(message)

    beyond = new_tensor(Storage(tensor.device, 0, meta=True), tensor._layout, tensor._dtype)
    beyond._requires_grad = True
    record_vjp(name, tensor, (beyond,), refuse)
