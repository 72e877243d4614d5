"""L-BFGS."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

from gputensor.core.collectives import DistributedError
from gputensor.core.concurrency import uninterrupted
from gputensor.core.dtypes import f32, f64
from gputensor.core.errors import ArgumentError, DTypeError, FormatError, KindError, TraceError
from gputensor.core.grad_mode import set_grad_enabled
from gputensor.core.tracing import tracing
from gputensor.ops.checks import as_count, describe
from gputensor.optim import checks
from gputensor.optim.checks import LOAD, as_setting
from gputensor.optim.groups import Params
from gputensor.optim.line_search import Point, strong_wolfe
from gputensor.optim.optimizer import Optimizer
from gputensor.optim.updates import Batch
from gputensor.tensors import FloatTensor, GradStore, Tensor
from gputensor.tensors.joining import cat
from gputensor.tensors.like import zeros_like

Closure: TypeAlias = Callable[[], FloatTensor | tuple[FloatTensor, GradStore]]

_LEAST_CURVATURE = 1e-10
_HISTORY = "history."


class _Pair(NamedTuple):
    """A move of all the weights as one vector, and how the gradient changed over it."""

    move: FloatTensor
    change: FloatTensor
    curvature: FloatTensor


def _dot(a: FloatTensor, b: FloatTensor) -> FloatTensor:
    return (a * b).sum()


def _largest(x: FloatTensor) -> float:
    return float(x.abs().max())


class LBFGS(Optimizer):
    """L-BFGS, for a loss that is the same function in every call. It waits for the device.

    A step takes up to `max_iter` iterations, and about `max_eval` calls of its closure, by default
    a quarter more. `line_search_fn` is None, for steps of `lr`, or "strong_wolfe".
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)
        if len(self._groups) > 1:
            raise ArgumentError("LBFGS: it moves all parameters as one vector, so pass one group")
        if {state.dtype for state in self._states} not in ({f32}, {f64}):
            raise DTypeError("LBFGS: the parameters must be all f32 or all f64")
        self._pairs: list[_Pair] = []
        self._last: tuple[FloatTensor, FloatTensor] | None = None  # a move, and the gradient before

    def _check_settings(self, op: str, settings: dict[str, Any]) -> None:
        super()._check_settings(op, settings)
        if settings["max_eval"] is None:
            settings["max_eval"] = as_count(op, "max_iter", settings["max_iter"], 1) * 5 // 4
        for name in "max_iter", "max_eval", "history_size":
            settings[name] = as_count(op, name, settings[name], 1)
        for name in "tolerance_grad", "tolerance_change":
            settings[name] = as_setting(op, name, settings[name])
        if (search := settings["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ArgumentError(f"{op}: line_search_fn is None or 'strong_wolfe', not {search!r}")

    def _update(self, group: Mapping[str, Any], batch: Batch) -> NoReturn:
        raise KindError("LBFGS: it computes gradients itself; call step(closure)")

    def step(self, closure: Closure) -> FloatTensor:  # type: ignore[override]
        """Iterate, and give the first loss. `closure()` gives the loss, or it and its GradStore.

        If the closure raises, the weights are those of the last whole iteration.
        """
        if not callable(closure):
            raise KindError(
                f"LBFGS.step: needs a function that gives the loss, not {describe(closure)}"
            )
        if tracing.tracer is not None:
            raise TraceError("LBFGS.step: it reads the loss, so compile only its closure")
        if self._has_replicas():
            raise DistributedError("LBFGS.step: each rank would search by its own loss; use one")
        group = self._groups[0]
        lr, tolerance = group["lr"] * float(self._lr_factor), group["tolerance_change"]
        calls = 0

        def evaluate() -> tuple[FloatTensor, FloatTensor]:
            nonlocal calls
            calls += 1
            return self._evaluate(closure)

        def probe(weights: FloatTensor, direction: FloatTensor, t: float) -> Point:
            try:
                self._assign(weights + direction * t)
                loss, grad = evaluate()
            finally:
                self._assign(weights)
            return Point(t, float(loss), float(_dot(grad, direction)), grad)

        first, grad = evaluate()
        loss = float(first)
        for left in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            pairs = self._with_last_move(grad)[-group["history_size"] :]
            direction = _direction(pairs, grad)
            t = lr if self._last else lr / max(1.0, float(grad.abs().sum()))
            start = Point(0.0, loss, float(_dot(grad, direction)), grad)
            if start.slope > -tolerance:
                break
            weights = cat([x.detach().flatten() for x in group["params"]])
            along, scale = partial(probe, weights, direction), _largest(direction)
            if group["line_search_fn"]:
                end = strong_wolfe(along, start, t, scale, group["max_eval"] - calls)
            else:
                end = along(t) if left else start._replace(t=t)
            uninterrupted(partial(self._accept, weights, direction * end.t, grad, pairs))
            is_stuck = scale * end.t <= tolerance or abs(end.loss - loss) < tolerance
            if is_stuck or calls >= group["max_eval"]:
                break
            loss, grad = end.loss, end.grad
        return first

    def _evaluate(self, closure: Closure) -> tuple[FloatTensor, FloatTensor]:
        """The loss, and the gradient as one vector."""
        with set_grad_enabled(True):
            result = closure()
        loss, grads = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(loss, FloatTensor) or loss.numel() != 1:
            raise KindError(f"LBFGS.step: the closure must give one loss, not {describe(loss)}")
        ((states, found),) = self._gather(loss.backward() if grads is None else grads)
        by_index: dict[int, Any] = {state.index: grad for state, grad in zip(states, found)}
        parts = [
            by_index[index] if index in by_index else zeros_like(x)
            for index, x in enumerate(self._groups[0]["params"])
        ]
        return loss.detach(), cat([part.detach().flatten() for part in parts])

    def _with_last_move(self, grad: FloatTensor) -> list[_Pair]:
        """The pairs. One without curvature is left out, or the direction might lead uphill."""
        if self._last is None:
            return self._pairs
        move, change = self._last[0], grad - self._last[1]
        pair = _Pair(move, change, _dot(move, change))
        return [*self._pairs, pair] if float(pair.curvature) > _LEAST_CURVATURE else self._pairs

    def _accept(
        self, weights: FloatTensor, move: FloatTensor, grad: FloatTensor, pairs: list[_Pair]
    ) -> None:
        self._assign(weights + move)
        self._pairs, self._last = pairs, (move, grad)
        self._advance_counts(list(range(len(self._states))), None)

    def _assign(self, weights: FloatTensor) -> None:
        start = 0
        for x in self._groups[0]["params"]:
            x.detach().copy_(weights[start : start + x.numel()].reshape(x.shape))
            start += x.numel()

    def state_dict(self) -> dict[str, Tensor]:
        """An optimizer's usual keys, and two vectors `history.{i}.{0 or 1}` for each move."""
        moves = [pair[:2] for pair in self._pairs] + ([self._last] if self._last else [])
        history = {
            f"{_HISTORY}{i}.{side}": move[side] for i, move in enumerate(moves) for side in (0, 1)
        }
        return {**super().state_dict(), **history}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in what `state_dict` gave, from any device. If it is refused, nothing changes."""
        checks.check_mapping(state_dict)
        history: dict[str, Any] = {k: x for k, x in state_dict.items() if k.startswith(_HISTORY)}
        keys = [[f"{_HISTORY}{i}.{side}" for side in (0, 1)] for i in range(-(-len(history) // 2))]
        form = (sum(x.numel() for x in self._groups[0]["params"]),), self._states[0].dtype
        checks.check_state(self, history, {key: form for pair in keys for key in pair})
        if not keys and (steps := state_dict.get("step")) is not None and steps.numpy().any():
            raise FormatError(f"{LOAD}: the state has steps, but lacks LBFGS's history")
        moves = [[history[key].detach().to(self._device).copy() for key in pair] for pair in keys]
        pairs = [_Pair(move, change, _dot(move, change)) for move, change in moves[:-1]]
        super().load_state_dict({k: x for k, x in state_dict.items() if k not in history})
        self._pairs, self._last = pairs, (moves[-1][0], moves[-1][1]) if moves else None


def _direction(pairs: list[_Pair], grad: FloatTensor) -> FloatTensor:
    """The two-loop recursion. Its factors stay on the device."""
    direction, shares = -grad, []
    for move, change, curvature in reversed(pairs):
        shares.append(_dot(move, direction) / curvature)
        direction = direction - change * shares[-1]
    if pairs:
        direction = direction * (pairs[-1].curvature / _dot(pairs[-1].change, pairs[-1].change))
    for move, change, curvature in pairs:
        direction = direction + move * (shares.pop() - _dot(change, direction) / curvature)
    return direction
