"""Streams of random numbers, whose state lives on the device."""

from __future__ import annotations

import copy
import os
import secrets
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Scalar
from gputensor.core.errors import IntRangeError, KindError
from gputensor.core.layout import Layout
from gputensor.core.primitives import Drawing
from gputensor.core.record import Record, alias
from gputensor.core.tracing import traced_by, tracing
from gputensor.core.transfer import upload
from gputensor.ops.checks import as_int, describe
from gputensor.ops.expression import Expr, add, eq, pick, position
from gputensor.ops.writes import store

_CALL_NUMBER = Layout((), (), 1)


def _seeded(seed: Expr) -> Expr:
    return pick(eq(position, 0), seed, 0)


class Generator:
    """A stream of random numbers of its own, for the `generator=` of any random function.

    A seed gives the same draws on every device. With no seed, the system provides one.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._lock = threading.RLock()
        self._states: dict[Device, Record] = {}
        self.manual_seed(secrets.randbits(63) if seed is None else seed)

    def manual_seed(self, seed: int) -> Self:
        """Start again from this seed, on every device."""
        seed = as_int("manual_seed", "the seed", seed)
        if not -(2**63) <= seed < 2**64:
            raise IntRangeError(f"manual_seed: the seed must fit in 64 bits, and {seed} does not")
        with self._lock:
            self._seed = seed - 2**64 if seed >= 2**63 else seed
            for state in self._states.values():
                store("manual_seed", _seeded, (state,), self._seed)
        return self

    def _state(self, device: Device) -> Record:
        """The seed and the number of draws so far."""
        if tracing.tracer is not None:  # a fork gives the child new states
            tracing.tracer.depend_on_value("the random stream", partial(vars(self).get, "_states"))
        with self._lock:
            if device not in self._states:
                with traced_by(None):
                    self._states[device] = upload(np.array([self._seed, 0], np.int64), device)
            return self._states[device]

    def _draw(
        self,
        primitive: Drawing,
        inputs: Sequence[Record],
        outputs: Sequence[Record],
        scalars: Sequence[Scalar] = (),
    ) -> None:
        if outputs[0].is_meta or 0 in outputs[0].shape:
            return
        with self._lock:
            state = self._state(outputs[0].device)
            dispatch(primitive, (state, *inputs), outputs, scalars)
            calls = alias(state, _CALL_NUMBER)
            store("random", add, (calls,), calls, 1)

    def __copy__(self) -> Self:
        """A copy draws what this one would, and neither advances the other."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"seed": self._seed, "states": self._states}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._lock, self._seed, self._states = threading.RLock(), stored["seed"], stored["states"]


default_generator = Generator()
_forks = 0


def manual_seed(seed: int) -> None:
    """Seed the default stream of random numbers, on every device."""
    global _forks
    default_generator.manual_seed(seed)
    _forks = 0


def as_generator(op: str, generator: object) -> Generator:
    if generator is None:
        return default_generator
    if not isinstance(generator, Generator):
        raise KindError(f"{op}: generator must be a gt.Generator, not {describe(generator)}")
    return generator


def _count_fork() -> None:
    global _forks
    _forks += 1


def _branch_stream() -> None:
    """Each child gets a stream of its own, which the parent's seed still decides."""
    entropy = np.random.SeedSequence([default_generator._seed % 2**64, _forks])
    seed = int(entropy.generate_state(1, np.uint64)[0]) >> 1
    default_generator.__setstate__({"seed": seed, "states": {}})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_stream)
