"""Decides whether a trace can be replayed without running the function's Python.

It can if the run depended only on state that the guards cover, and left that state as it found it.
The next run from that state would then do just the same. What a run reads is known only afterwards,
so the snapshot before it is taken with what earlier runs read.
"""

from collections.abc import Callable, Set
from functools import partial
from typing import Any, NamedTuple

from gputensor.compiler.arguments import Arguments
from gputensor.compiler.guards.checks import Guards, is_same
from gputensor.compiler.guards.snapshot import Snapshot
from gputensor.compiler.guards.watching import Reads
from gputensor.compiler.tracer import Recorder

UNCONFIRMED = "no second trace has confirmed this one yet"


class Verdict(NamedTuple):
    why_python: str | None
    guards: Guards
    recognised: Set[int] = frozenset()  # as in a Snapshot
    stores_tensors: bool = False


class Dependencies:
    """Call `before` and `after` around each watched run."""

    def __init__(
        self, function: Callable[..., Any], name: str, on_loss: Callable[[Any], None]
    ) -> None:
        self._root, self._known, self._on_loss = (name, function), Reads(), on_loss

    def before(self, arguments: Arguments) -> Snapshot:
        return Snapshot(self._roots(arguments), self._known)

    def after(self, before: Snapshot, arguments: Arguments, recorder: Recorder) -> Verdict:
        after = Snapshot(self._roots(arguments), recorder.reads, self._on_loss)
        if before.opaque:
            self._known = Reads()  # or a line that ran only once could spoil every snapshot
        self._known.include(recorder.reads, after.covered)
        for value in arguments.held():
            after.guards.add(value, lambda _: (), ())  # the key has its id
        change = before.guards.first_change()
        for label, read, first in recorder.values:
            (now,) = after.guards.add(None, partial(lambda read, _: (read(),), read), [label])
            change = change or (None if is_same(now, first) else label)
        why_python = after.opaque or (change and f"it changes {change}")
        if after.stored:
            why_python = f"it stores a new tensor in {after.stored}"
        elif not (why_python or before.covers(after)):
            why_python = UNCONFIRMED
        return Verdict(why_python, after.guards, after.recognised, after.stored is not None)

    def _roots(self, arguments: Arguments) -> list[tuple[str, object]]:
        return [self._root, *((f"the argument {type(x).__name__}", x) for x in arguments.held())]
