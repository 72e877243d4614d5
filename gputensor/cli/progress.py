"""The progress bar."""

import sys
import time
from contextlib import suppress
from typing import Self

from tqdm import tqdm

from gputensor.core.ranks import known_ranks


class Progress:
    """Ctrl-C also ends a `tee` that reads the bar, and that must not keep the run from saving."""

    def __init__(self, done: int, steps: int, tokens_per_step: int) -> None:
        self._tokens_per_step, self._since = tokens_per_step, time.perf_counter()
        seconds = 0.1 if sys.stderr.isatty() else 10  # a file keeps every redrawing
        quiet = known_ranks().rank > 0
        self._bar = tqdm(
            initial=done,
            total=steps,
            unit="step",
            mininterval=seconds,
            miniters=1,
            disable=quiet,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(BrokenPipeError):
            self._bar.close()

    def advance(self, losses: list[float]) -> None:
        """Count steps that the device has finished."""
        now = time.perf_counter()
        speed = len(losses) * self._tokens_per_step / (now - self._since)
        self._since = now
        summary = f"loss {sum(losses) / len(losses):.3f}, {speed:,.0f} tokens/s"
        self._bar.set_postfix_str(summary, refresh=False)
        with suppress(BrokenPipeError):
            self._bar.update(len(losses))
