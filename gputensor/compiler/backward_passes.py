"""A trace's backward pass, for whichever of its results the caller goes on to use."""

from collections.abc import Collection, Sequence

from gputensor.compiler.executable import Executable
from gputensor.compiler.trace import Backward, Trace
from gputensor.core.calls import Call, Ref
from gputensor.core.primitives import map_of
from gputensor.core.program import Constant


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


def _zeroing(ref: Ref) -> Call:
    return Call(map_of("zeros", (Constant(0, ref.dtype._compute),), (0,)), (), (ref,))
