"""Runs a trace, builds its results, and joins them to the caller's graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from gputensor.compiler.arguments import Arguments
from gputensor.compiler.backward_passes import BackwardPasses
from gputensor.compiler.executable import Executable
from gputensor.compiler.trace import Backward, Given, Kept, Made, Trace
from gputensor.compiler.trees import unflatten
from gputensor.core.calls import Place
from gputensor.core.dtypes import u8
from gputensor.core.errors import AutogradError, TraceError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import attach, attach_many
from gputensor.core.layout import row_major
from gputensor.core.record import Record, new_record
from gputensor.core.storage import Storage
from gputensor.core.tracing import tracing
from gputensor.ops.elementwise import contiguous, filled

# Runs an executable in the function's arena, one thread at a time.
Runner = Callable[[Executable, Mapping[int, Place], Mapping[int, Storage]], dict[int, Storage]]


class Replay:
    def __init__(self, trace: Trace, name: str, left_behind: Sequence[int] = ()) -> None:
        recorder, forward = trace.recorder, trace.forward_calls
        self.name, self.windows = name, trace.windows
        self.structure, self.results, self.gradient = trace.structure, trace.results, trace.backward
        made = {result.ref.buffer for result in self.results if isinstance(result, Made)}
        self.backward: Executable | None = None
        if self.gradient:
            self._passes = BackwardPasses(trace, self.gradient)
            self.backward = self._passes.complete
            made |= self._passes.from_forward.intersection(self.backward.given)
        made = made.union(left_behind).difference(self.windows)
        self.forward = Executable(recorder, forward, self.windows, made, recorder.recomputations)

    def __call__(self, run: Runner, arguments: Arguments, into: Mapping[int, Storage]) -> Any:
        given = window_places(self.windows, arguments)
        storages = run(self.forward, given, into)
        tensors: dict[Made, Record] = {}
        for result in self.results:
            if isinstance(result, Made):
                buffer, dtype, layout = result.ref
                tensors[result] = tensor = new_record(storages[buffer], layout, dtype)
                tensor._requires_grad = result.requires_grad and result.is_leaf
                if result.refusal:
                    _attach_refusal(self.name, tensor, result.refusal)
        if self.gradient and self.backward:
            given |= {buffer: (storage, 0) for buffer, storage in storages.items()}
            outputs = [tensors[output] for output in self.gradient.outputs]
            self._attach(run, self.gradient, self.backward, arguments, given, outputs)
        values = (tensors[r] if isinstance(r, Made) else _value(r, arguments) for r in self.results)
        return unflatten(self.structure, values)

    def _attach(
        self,
        run: Runner,
        gradient: Backward,
        backward: Executable,
        arguments: Arguments,
        places: Mapping[int, Place],
        outputs: Sequence[Record],
    ) -> None:
        starts = {buffer: places[buffer][1] for buffer in backward.given if buffer in places}
        # Older tensors are saved only so that a write to one of them is noticed.
        older = [s for buffer, s in backward.older.items() if buffer not in backward.written]
        saved = [_bytes(storage) for storage in (*(places[b][0] for b in starts), *older)]
        sources = [_value(source, arguments) for source in gradient.sources]
        rule = partial(_backward_rule, self.name, run, gradient, self._passes, starts)
        attach_many(self.name, outputs, sources, rule, *saved)


def window_places(buffers: Sequence[int], arguments: Arguments) -> dict[int, Place]:
    return {b: (w.storage, w.start) for b, w in zip(buffers, arguments.windows.values())}


def _value(source: Given | Kept, arguments: Arguments) -> Any:
    return arguments.leaves[source.place] if isinstance(source, Given) else source.value


def _bytes(storage: Storage) -> Record:
    whole: Record = new_record(storage, row_major((storage.nbytes,)), u8)
    return whole


def _backward_rule(
    name: str,
    run: Runner,
    gradient: Backward,
    passes: BackwardPasses,
    starts: Mapping[int, int],
    grads: Sequence[Record | None],
    needed: Sequence[bool],
    *saved: Record,
) -> list[Record]:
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
    return [new_record(storages[ref.buffer], ref.layout, ref.dtype) for ref in gradient.grads]


def _attach_refusal(name: str, tensor: Record, message: str) -> None:
    """As without the compiler, the result requires grad, and a backward through it raises."""

    def refuse(*_: object) -> NoReturn:
        raise AutogradError(message)

    beyond = new_record(Storage(tensor.device, 0, meta=True), tensor._layout, tensor._dtype)
    beyond._requires_grad = True
    attach(name, tensor, (beyond,), refuse)
