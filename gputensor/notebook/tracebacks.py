"""IPython keeps the last error, and with it every variable of the step that failed."""

import gc
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from gputensor.core.errors import DivisionError, IndexRangeError
from gputensor.core.tensor import TensorImpl


def running_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


# These strike a step that is otherwise right, and the next try needs the memory. Other errors are
# mistakes, whose variables are worth more to a debugger.
_RELEASING = (MemoryError, IndexRangeError, DivisionError, KeyboardInterrupt)
_SEEN = "_seen_by_gputensor"


def release_tensors(result: Any) -> None:
    """Drop the local variables of a cell's traceback, if it has to do with tensors."""
    # `%run` shows its error, and does not pass it on to the cell.
    last = (result and result.error_in_exec) or getattr(sys, "last_value", None)
    if last is None or hasattr(last, _SEEN):
        return
    vars(last)[_SEEN] = True
    errors = list(_chain(last))
    if not any(isinstance(error, _RELEASING) for error in errors):
        return
    if any(_handles_tensors(frame) for error in errors for frame in _frames(error)):
        for error in errors:
            _clear(error)
        gc.collect()  # IPython's records of the frames refer to each other


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _clear(error: BaseException) -> None:
    traceback.clear_frames(error.__traceback__)
    for frame in _frames(error):
        _ = frame.f_locals  # before Python 3.13 a copy, which only reading it refreshes
    error.__traceback__ = _before_closures(error.__traceback__)


def _before_closures(first: TracebackType | None) -> TracebackType | None:
    """A cleared frame still holds its function, and a gradient rule's closure holds the graph."""
    if first is None or first.tb_frame.f_code.co_freevars:
        return None
    last = first
    while last.tb_next is not None and not last.tb_next.tb_frame.f_code.co_freevars:
        last = last.tb_next
    last.tb_next = None
    return first


def _handles_tensors(frame: FrameType) -> bool:
    if str(frame.f_globals.get("__name__")).startswith("gputensor."):
        return True
    variables = {} if frame.f_locals is frame.f_globals else frame.f_locals
    return any(isinstance(value, TensorImpl) for value in variables.values())


def _chain(first: BaseException | None) -> Iterator[BaseException]:
    pending, seen = [first], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__cause__, error.__context__]
            yield error
