"""IPython keeps the last error, and with it every variable of the step that failed."""

import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from gputensor.core.errors import DivisionError, IndexRangeError
from gputensor.core.record import Record

# These strike a step that is otherwise right, and the next try needs the memory. Other errors are
# mistakes, whose variables are worth more to a debugger.
_RELEASING = (MemoryError, IndexRangeError, DivisionError, KeyboardInterrupt)


def release_tensors(result: Any) -> None:
    """Drop the local variables of a cell's traceback, if it has to do with tensors."""
    errors = list(_chain(result and result.error_in_exec))
    if not any(isinstance(error, _RELEASING) for error in errors):
        return
    frames = [frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(_handles_tensors, frames)):
        for error in errors:
            traceback.clear_frames(error.__traceback__)
        for frame in frames:
            _ = frame.f_locals  # before Python 3.13 a copy, which only reading it refreshes


def _handles_tensors(frame: FrameType) -> bool:
    if str(frame.f_globals.get("__name__")).startswith("gputensor."):
        return True
    variables = {} if frame.f_locals is frame.f_globals else frame.f_locals
    return any(isinstance(value, Record) for value in variables.values())


def _chain(first: BaseException | None) -> Iterator[BaseException]:
    pending, seen = [first], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__cause__, error.__context__]
            yield error
