"""A chart that follows a training loop."""

import importlib
import time
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np

from gputensor.core.errors import KindError, MetaTensorError, ShapeError, TraceError
from gputensor.core.tracing import tracing
from gputensor.markup.charts import line_chart
from gputensor.markup.elements import card
from gputensor.markup.units import number_text
from gputensor.notebook.tracebacks import running_shell
from gputensor.ops.checks import as_int, describe
from gputensor.tensors import FloatTensor
from gputensor.tensors.display import has_values

_SECONDS_BETWEEN_LOOKS = 0.5


class LossCurve:
    """A live chart. In a notebook, a cell that calls `add` shows it and keeps it up to date."""

    def __init__(self) -> None:
        self._points: dict[str, list[tuple[int, Any]]] = {}
        self._unread: list[tuple[str, int]] = []  # the points whose value is still a tensor
        self._next_look = 0.0
        self._display: Any = None

    def add(
        self, value: FloatTensor | float, name: str = "loss", *, step: int | None = None
    ) -> None:
        """Add a point to the line `name`. It waits for the GPU at most twice a second.

        Without `step` it is at the latest step of any line, or the next if this line is there.
        """
        if not isinstance(name, str):
            raise KindError(f"LossCurve.add: the name must be text, not {describe(name)}")
        point = self._step_for(name, step), _kept(value)
        points = self._points.setdefault(name, [])
        points.append(point)
        self._unread.append((name, len(points) - 1))
        if time.monotonic() >= self._next_look:
            self._read()
            self._draw()
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def points(self, name: str = "loss") -> list[tuple[int, float]]:
        """Each step and value of that line, in the order they were added."""
        self._read()
        return list(self._points.get(name, ()))

    def _step_for(self, name: str, step: int | None) -> int:
        if step is not None:
            return as_int("LossCurve.add", "step", step)
        ends = {line: points[-1][0] for line, points in self._points.items()}
        latest = max(ends.values(), default=1)
        return latest + (ends.get(name) == latest)

    def _read(self) -> None:
        for name, index in self._unread:
            step, value = self._points[name][index]
            self._points[name][index] = step, float(value)
        self._unread.clear()

    def _draw(self) -> None:
        shell = running_shell()
        if self._display is not None:
            self._display.update(self)
        elif hasattr(shell, "kernel"):  # a terminal cannot redraw
            display = importlib.import_module("IPython.display").display
            self._display = display(self, display_id=True)
            shell.events.register("post_run_cell", self._end_cell)

    def _end_cell(self, _result: object) -> None:
        running_shell().events.unregister("post_run_cell", self._end_cell)
        display, self._display, self._next_look = self._display, None, 0.0
        display.update(self)

    def _repr_html_(self) -> str | None:
        self._read()
        lines = {
            name: np.array(sorted(points, key=itemgetter(0)), float).T
            for name, points in self._points.items()
        }
        return card(line_chart({name: (x, y) for name, (x, y) in lines.items()})) if lines else None

    def __repr__(self) -> str:
        self._read()
        latest = ((name, *points[-1]) for name, points in self._points.items())
        ends = (f"{name} {number_text(value)} at step {step}" for name, step, value in latest)
        return f"LossCurve({', '.join(ends)})"


def _kept(value: object) -> FloatTensor | float:
    """A value that holds no graph, and that later writes cannot change."""
    if tracing.tracer is not None:
        raise TraceError("LossCurve.add: return the loss from the compiled function, and add that")
    if isinstance(value, Real):
        return float(value)
    if not isinstance(value, FloatTensor):
        raise KindError(f"LossCurve.add: needs a Float tensor or a number, not {describe(value)}")
    if value.numel() != 1:
        raise ShapeError(f"LossCurve.add: needs one element, not shape {value.shape}; use mean()")
    if not has_values(value):
        raise MetaTensorError("LossCurve.add: a meta tensor, or a dry run's, has no value to draw")
    return value.detach().copy()
