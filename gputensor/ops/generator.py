"""Streams of random numbers, whose state lives on the device, and the distributions."""

from __future__ import annotations

import copy
import math
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from gputensor.core.concurrency import new_lock, setting
from gputensor.core.device import Device, StandIn, usable_device
from gputensor.core.dispatch import download, upload
from gputensor.core.dtypes import AnyDType, Kind, Scalar, f64, i64
from gputensor.core.errors import (
    ArgumentError,
    Error,
    FormatError,
    IntRangeError,
    KindError,
    ShapeError,
)
from gputensor.core.layout import Layout, Shape, TensorSpec, check_limits, spec_of
from gputensor.core.primitives import Random, RandomPrimitive
from gputensor.core.tensor import TensorImpl, empty
from gputensor.core.tracing import traced_by, tracing
from gputensor.ops.batching.levels import levels_that_draw, unstacked
from gputensor.ops.bind import bind
from gputensor.ops.checks import as_int, as_scalar, as_size, check_tensor, describe, out_of_range
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.gathering import gather
from gputensor.ops.indexing.views import Slice
from gputensor.ops.indexing.writes import store
from gputensor.ops.op import Op
from gputensor.ops.pointwise import elementwise, functions
from gputensor.ops.pointwise.elementwise import apply, cast, detach, filled
from gputensor.ops.pointwise.expression import Expr, add, checked, div, eq, le, mul, pick, position
from gputensor.ops.reductions import argsort, cumsum, reduce, topk

T = TypeVar("T")

_CALL_NUMBER = Layout((), (), 1)
_DRAWS = "draws."


class Tape(Protocol):
    """A checkpoint's record of what was taken from generators, which its second run reads back.

    That run must not touch the generators, since other threads may be drawing from them.
    """

    def take(self, draw: Callable[[], TensorImpl]) -> TensorImpl: ...

    def seed(self, write: Callable[[], None]) -> None: ...


class _Taping(threading.local):
    tape: Tape | None = None


taping = _Taping()


def taped_by(tape: Tape | None) -> AbstractContextManager[None]:
    return setting(taping, tape=tape)


def taken(draw: Callable[[], TensorImpl]) -> TensorImpl:
    """`draw` advances a generator, and gives a new tensor that nothing will write to."""
    return draw() if taping.tape is None else taping.tape.take(draw)


def _seeded(seed: Expr, draws: Expr) -> Expr:
    return pick(eq(position, 0), seed, draws)


class Draw(Op):
    """Random values from a generator's state, which the generator then moves on."""

    name = "random"
    source: RandomPrimitive
    form: TensorSpec

    def infer(self, state: TensorImpl, *scalars: Scalar) -> TensorSpec:
        return self.form

    def primitive(self, state: TensorImpl, *scalars: Scalar) -> RandomPrimitive:
        return self.source


class Generator:
    """A stream of random numbers of its own, for the `generator=` of any random function.

    A seed gives the same draws on every device. With no seed, the system provides one.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._lock = new_lock()
        self._states: dict[Device, TensorImpl] = {}
        with taped_by(None):
            self.manual_seed(secrets.randbits(63) if seed is None else seed)

    def manual_seed(self, seed: int) -> Self:
        """Start again from this seed, on every device."""
        seed = as_int("manual_seed", "the seed", seed)
        if not -(2**63) <= seed < 2**64:
            raise IntRangeError(f"manual_seed: the seed must fit in 64 bits, and {seed} does not")
        self._go_to(seed - 2**64 if seed >= 2**63 else seed, 0, {})
        return self

    def state_dict(self) -> dict[str, Any]:
        """The stream's place, as a dict of tensors for `gt.save`. It waits for the devices.

        `seed`, `forks` and a `draws.DEVICE` for each device in use are rank-0 i64 on the CPU.
        """
        with self._lock:
            draws = self._first_draws | {
                str(device): int(download(state)[1])
                for device, state in self._states.items()
                if not isinstance(device, StandIn)
            }
            numbers = {"seed": self._seed, "forks": self._forks}
        numbers |= {_DRAWS + device: count for device, count in draws.items()}
        cpu = usable_device("cpu")
        return {key: upload(np.array(number, np.int64), cpu) for key, number in numbers.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to the place that `state_dict` gave. A device that it lacks starts from the seed."""
        numbers = _saved_numbers(state_dict)
        seed, forks = numbers.pop("seed"), numbers.pop("forks")
        self._go_to(seed, forks, {key.removeprefix(_DRAWS): n for key, n in numbers.items()})

    def _go_to(self, seed: int, forks: int, draws: dict[str, int]) -> None:
        """States are written in place, since compiled functions hold them."""
        if taping.tape is not None:
            taping.tape.seed(partial(self._go_to, seed, forks, draws))
            return
        if tracing.tracer is not None and self._states:
            tracing.tracer.depend_on_value("the seed", self._start)
        elif tracing.tracer is not None:
            tracing.tracer.require_python("it seeds a generator that has never drawn")
        with self._lock:
            self._seed, self._forks, self._first_draws = seed, forks, draws
            for device, state in self._states.items():
                store("manual_seed", _seeded, (state,), seed, draws.get(str(device), 0))

    def _start(self) -> str:
        return repr((self._seed, self._forks, self._first_draws, len(self._states)))

    def _state(self, device: Device) -> TensorImpl:
        """The seed and the number of draws so far."""
        if tracing.tracer is not None:  # a fork gives the child new states
            tracing.tracer.depend_on_value("the random stream", partial(vars(self).get, "_states"))
        with self._lock:
            if device not in self._states:
                start = np.array([self._seed, self._first_draws.get(str(device), 0)], np.int64)
                with traced_by(None):
                    self._states[device] = upload(start, device)
            return self._states[device]

    def _draw(self, op: Draw, device: Device, meta: bool, *scalars: Scalar) -> Any:
        if meta or 0 in op.form.shape:  # which draws nothing, so it needs no state
            return bind(op, empty((0,), i64, device, meta), *scalars)
        if taping.tape is None:
            return self._use(device, lambda state: bind(op, state, *scalars))
        return bind(op, taken(partial(self._use, device, elementwise.copy)), *scalars)

    def _use(self, device: Device, read: Callable[[TensorImpl], T]) -> T:
        """Show `read` the state, and move on by one draw."""
        with self._lock:
            state = self._state(device)
            result = read(state)
            calls = bind(Slice("random", _CALL_NUMBER, _CALL_NUMBER), state)
            store("random", add, (calls,), calls, 1)
        return result

    def __copy__(self) -> Self:
        """A copy draws what this one would, and neither advances the other."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"seed": self._seed, "states": self._states, "first_draws": self._first_draws}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._lock, self._seed, self._states = new_lock(), stored["seed"], stored["states"]
        self._forks, self._first_draws = 0, stored.get("first_draws", {})


def _saved_numbers(state: Mapping[str, Any]) -> dict[str, int]:
    op = "load_state_dict"
    if not isinstance(state, Mapping):
        raise KindError(f"{op}: needs a dict of tensors, not {describe(state)}")
    if {key for key in state if not str(key).startswith(_DRAWS)} != {"seed", "forks"}:
        raise FormatError(
            f"{op}: a Generator's state has the keys seed, forks and draws.DEVICE, not "
            f"{list(state)[:4]}; pass what its state_dict() gave"
        )
    numbers = {}
    for key, value in state.items():
        check_tensor(op, value, what=repr(key))
        if value.dtype is not i64 or value.shape:
            raise FormatError(f"{op}: {key!r} must be a rank-0 i64, not {describe(value)}")
        numbers[key] = int(to_numpy(op, value))
        if key != "seed" and numbers[key] < 0:
            raise FormatError(f"{op}: {key!r} is the negative count {numbers[key]}")
    return numbers


default_generator = Generator()


def manual_seed(seed: int) -> None:
    """Seed the default stream of random numbers, on every device."""
    default_generator.manual_seed(seed)


def as_generator(op: str, generator: object) -> Generator:
    if generator is None:
        return default_generator
    if not isinstance(generator, Generator):
        raise KindError(f"{op}: generator must be a gt.Generator, not {describe(generator)}")
    return generator


def _count_fork() -> None:
    default_generator._forks += 1


def _branch_stream() -> None:
    """Each child gets a stream of its own, which the parent's seed still decides."""
    entropy = np.random.SeedSequence([default_generator._seed % 2**64, default_generator._forks])
    seed = int(entropy.generate_state(1, np.uint64)[0]) >> 1
    default_generator.__setstate__({"seed": seed, "states": {}})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_stream)


class Draws(NamedTuple):
    """Draws tensors of one shape from one generator."""

    generator: Generator
    shape: Shape
    device: Device
    meta: bool = False

    @staticmethod
    def like(op: str, x: TensorImpl, generator: Generator | None) -> Draws:
        return Draws(as_generator(op, generator), x.shape, x.device, x.is_meta)

    def standard(self, distribution: Literal["bits", "uniform", "normal"], dtype: AnyDType) -> Any:
        levels = levels_that_draw()
        shape = (*[level.size for level in levels], *self.shape)
        op = Draw(Random(distribution), spec_of(shape, dtype._compute))
        values = self.generator._draw(op, self.device, self.meta)
        for level in levels:
            values = unstacked(values, level)
        return values

    def normal(self, mean: Any, std: Any, dtype: AnyDType) -> Any:
        mean, std = as_scalar("randn", f64, mean), as_scalar("randn", f64, std)
        if not std >= 0:
            raise ArgumentError(f"randn: std must be at least 0, not {std}")
        values = self.standard("normal", dtype)
        if (mean, std) == (0, 1):
            return cast(values, dtype)
        return apply(functions.affine, values, std, mean, dtype=dtype)

    def uniform(self, low: Any, high: Any, dtype: AnyDType) -> Any:
        low, high = as_scalar("rand", f64, low), as_scalar("rand", f64, high)
        # Rounding must not carry a draw out of [low, high).
        with np.errstate(all="ignore"):
            least, most, up, down = np.array([low, high, math.inf, -math.inf]).astype(dtype._numpy)
            finite = math.isfinite(float(most) - float(least))
            least = float(np.nextafter(least, up) if float(least) < low else least)
            most = float(np.nextafter(most, down) if float(most) >= high else most)
        if not (least <= most and finite):
            raise ArgumentError(
                f"rand: [{low}, {high}) must hold some {dtype}, and be finite in it"
            )
        unit = self.standard("uniform", dtype)
        return apply(_between, unit, low, high, least, most, dtype=dtype)

    def integers(self, low: Any, high: Any, dtype: AnyDType) -> Any:
        low, high = as_int("randint", "lo", low), as_int("randint", "hi", high)
        width = high - low
        if not 0 < width < 2**63:
            raise ArgumentError(f"randint: [{low}, {high}) must hold from 1 to 2**63 - 1 ints")
        for bound in (low, high - 1):
            if bound not in dtype._int_range:
                raise out_of_range("randint", bound, dtype)
        # Words beyond the last whole multiple of the width would favour small values. They are
        # drawn again until that is less likely than 2**-32, which for most widths is at once.
        excess = 2**63 % width
        words, unfair = self.standard("bits", i64), excess / 2**63
        while unfair > 2**-32:
            words = apply(_redrawn, words, self.standard("bits", i64), 2**63 - 1 - excess)
            unfair *= excess / 2**63
        return apply(_within, words, low, width, dtype=dtype)

    def permutation(self, dtype: AnyDType) -> Any:
        if self.shape[0] - 1 > dtype._int_range[-1]:
            raise out_of_range("randperm", self.shape[0] - 1, dtype)
        return cast(argsort(self.standard("bits", i64), 0, False), dtype)


def _between(unit: Expr, low: Expr, high: Expr, least: Expr, most: Expr) -> Expr:
    return functions.clamp(low * (1 - unit) + high * unit, least, most)


def _redrawn(word: Expr, spare: Expr, last_fair: Expr) -> Expr:
    return pick((word & 2**63 - 1) <= last_fair, word, spare)


def _within(word: Expr, low: Expr, width: Expr) -> Expr:
    return low + functions.mod(word & 2**63 - 1, width)


def _bad_weights(op: str, positive: int, needed: int) -> Error:
    return ArgumentError(
        f"multinomial: each row needs finite probabilities, none negative and at least {needed} "
        f"above 0; a row has {'an invalid one' if positive < 0 else f'{positive} above 0'}"
    )


def _weight_score(weight: Expr, size: Expr) -> Expr:
    """Sums to a row's number of positive weights, or to less than 0 if one is invalid."""
    return pick(functions.isfinite(weight) & (weight >= 0), pick(weight > 0, 1, 0), -size)


def _valid_weights(weight: Expr, score: Expr, needed: Expr) -> Expr:
    return checked(weight, score < needed, _bad_weights, score, needed)


def _race(weight: Expr, unit: Expr) -> Expr:
    """The inverse of an exponential waiting time: the first to arrive are the sample."""
    return pick(weight > 0, weight / -functions.log1p(-unit), -1)


def _probe(found: Expr, step: Expr, last: Expr) -> Expr:
    return functions.minimum(found + step - 1, last)


def _advanced(passed: Expr, probe: Expr, found: Expr, last: Expr) -> Expr:
    return pick(passed, functions.minimum(probe + 1, last), found)


def weighted_indices(
    probs: TensorImpl, n: int, replacement: bool, dtype: AnyDType, generator: Generator
) -> Any:
    check_tensor("multinomial", probs, Kind.FLOAT, "probs")
    n = as_size("multinomial", "n", n)
    needed = 1 if replacement else max(n, 1)
    if not probs.shape or probs.shape[-1] < needed:
        raise ShapeError(
            f"multinomial: the last dim of shape {probs.shape} must have at least {needed} "
            "entries; to draw one more than once, pass replacement=True"
        )
    if probs.shape[-1] - 1 not in dtype._int_range:
        raise out_of_range("multinomial", probs.shape[-1] - 1, dtype)
    check_limits((*probs.shape[:-1], n))
    size, weights = probs.shape[-1], cast(detach(probs), f64)
    score = reduce("sum", apply(_weight_score, weights, size), -1, keepdim=True)
    weights = apply(_valid_weights, weights, score, needed)
    shape = (*probs.shape[:-1], n if replacement else size)
    unit = Draws(generator, shape, probs.device, probs.is_meta).standard("uniform", f64)
    if not replacement:
        keys = apply(_race, weights, unit)
        first = reduce("argmax", keys, -1, keepdim=True) if n == 1 else topk(keys, n, -1, True)[1]
        return cast(first, dtype)
    if probs.dtype is f64:  # whose running totals could overflow
        weights = apply(div, weights, reduce("max", weights, -1, keepdim=True))
    return cast(_search(weights, unit), dtype)


def _search(weights: TensorImpl, unit: TensorImpl) -> TensorImpl:
    """A binary search for the first running total above each draw."""
    size, totals = weights.shape[-1], cumsum(weights, -1)
    targets = apply(mul, unit, views.narrow(totals, -1, -1, 1))
    found: TensorImpl = filled(unit, 0, dtype=i64)
    for bit in reversed(range((size - 1).bit_length())):
        probe = apply(_probe, found, 1 << bit, size - 1)
        passed = apply(le, gather(totals, probe, -1), targets)
        found = apply(_advanced, passed, probe, found, size - 1)
    return found
