"""Dynamic loss scaling, which keeps small f16 gradients from rounding to zero."""

from collections.abc import Iterable, Mapping
from typing import Any

from gputensor.autograd.grad_store import backward
from gputensor.core.concurrency import uninterrupted
from gputensor.core.device import DeviceLike, default_device, usable_device
from gputensor.core.dtypes import Kind, bool_, f32, f64, i64
from gputensor.core.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    FormatError,
    KindError,
    warn_if_dropped,
)
from gputensor.core.grad_mode import unrecorded
from gputensor.core.ranks import known_ranks
from gputensor.core.tensor import TensorImpl, alias, empty
from gputensor.ops.checks import as_count, check_tensor, describe
from gputensor.ops.collectives import all_reduce
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions
from gputensor.ops.pointwise.elementwise import copy, generate
from gputensor.ops.pointwise.expression import Expr, pick
from gputensor.ops.tensor_lists import apply_each
from gputensor.optim import checks
from gputensor.optim.checks import LOAD, SETTINGS, as_setting
from gputensor.optim.optimizer import Optimizer
from gputensor.tensors import FloatTensor, GradStore, Tensor

# The scale and its reciprocal stay normal f32 numbers, so that it can always come back.
_LEAST, _MOST = 2.0**-126, 2.0**126


def _unscale(grad: Expr, scale: Expr) -> Expr:
    return grad * (1 / scale)


def _add_unscaled(total: Expr, grad: Expr, scale: Expr) -> Expr:
    return total + _unscale(grad, scale)


def _still_finite(finite: Expr, norm: Expr) -> Expr:
    return finite & functions.isfinite(norm)


def _adapt_scale(
    scale: Expr, streak: Expr, finite: Expr, growth: Expr, backoff: Expr, interval: Expr
) -> tuple[Expr, Expr, bool]:
    grows = streak + 1 >= interval
    factor = pick(finite, pick(grows, growth, 1), backoff)
    scale = functions.minimum(functions.maximum(scale * factor, _LEAST), _MOST)
    return scale, pick(finite & ~grows, streak + 1, 0), True


def _checked_settings(
    op: str, growth_factor: float, backoff_factor: float, growth_interval: int
) -> dict[str, float]:
    growth = as_setting(op, "growth_factor", growth_factor)
    backoff = as_setting(op, "backoff_factor", backoff_factor, below=1)
    if growth < 1 or not backoff:
        raise ArgumentError(
            f"{op}: backoff_factor ({backoff}) must be above 0, and growth_factor ({growth}) at "
            "least 1"
        )
    interval = as_count(op, "growth_interval", growth_interval, 1)
    return {"growth_factor": growth, "backoff_factor": backoff, "growth_interval": interval}


class LossScaler:
    """Runs the backward pass on a multiple of the loss, and skips steps in which that overflows.

    The scale is multiplied by `backoff_factor` at each skipped step, and by `growth_factor` after
    `growth_interval` good ones in a row. It lives on `device`, by default the default device.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        device: DeviceLike | None = None,
    ) -> None:
        op = "LossScaler"
        scale = as_setting(op, "init_scale", init_scale, most=_MOST)
        if scale < _LEAST:
            raise ArgumentError(f"{op}: init_scale ({scale}) must be above 0")
        self._settings = _checked_settings(op, growth_factor, backoff_factor, growth_interval)
        self._device = default_device() if device is None else usable_device(device)
        self._scale: FloatTensor = generate(functions.copy, (), f32, self._device, scale)
        self._streak = generate(functions.copy, (), i64, self._device, 0)
        self._finite = generate(functions.copy, (), bool_, self._device, True)

    @property
    def scale(self) -> FloatTensor:
        """The present scale: a rank-0 f32 tensor on the device."""
        return copy(self._scale)

    def backward(self, loss: FloatTensor, into: GradStore | None = None) -> GradStore:
        """The gradients of `loss`, already unscaled and in f32, so they can be clipped as usual.

        To accumulate, pass as `into` an earlier result or a `gt.GradStore(gt.f32)`.
        """
        op = "LossScaler.backward"
        check_tensor(op, loss, Kind.FLOAT, "the loss")
        self._check_device(op, loss)
        grads = GradStore(f32) if into is None else into
        if not isinstance(grads, GradStore):
            raise KindError(f"{op}: needs a gt.GradStore to add into, not {describe(into)}")
        if not grads._widens:
            raise DTypeError(
                f"{op}: unscaled gradients are too small for f16; add into a gt.GradStore(gt.f32)"
            )
        seed = empty(loss.shape, loss.dtype, loss.device, loss.is_meta)
        store(op, functions.copy, (seed,), self._scale)
        scaled = GradStore()
        backward(loss, seed, scaled, retain_graph=False, create_graph=False)
        self._note_overflow(op, scaled)
        grads._check_whole(op)
        grads._averaged = False
        new = [leaf for leaf in scaled if leaf not in grads]
        old = [leaf for leaf in scaled if leaf in grads]
        totals: list[FloatTensor] = []
        for formula, leaves, rows in (
            (_unscale, new, [[scaled[leaf]] for leaf in new]),
            (_add_unscaled, old, [[grads[leaf], scaled[leaf]] for leaf in old]),
        ):
            dtypes = [leaf.dtype._compute for leaf in leaves]
            totals += apply_each(formula, rows, self._scale, dtypes=dtypes)
        grads._put_all(new + old, totals)
        if into is None:
            warn_if_dropped(op, "write scaler.step(optimizer, scaler.backward(loss))")
        return grads

    def step(self, optimizer: Optimizer | Iterable[Optimizer], grads: GradStore) -> None:
        """Step one optimizer or several, and adapt the scale. Call it once for each step.

        They are all skipped if `grads`, or any backward pass since the last step, held inf or NaN.
        """
        op = "LossScaler.step"
        optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        for each in optimizers:
            if not isinstance(each, Optimizer):
                raise KindError(f"{op}: needs an optimizer, not {describe(each)}")
            self._check_device(op, each._counts)
        work = [each._gather(grads) for each in optimizers]
        self._note_overflow(op, grads)
        if known_ranks().size > 1 and any(each._has_replicas() for each in optimizers):
            # A backward pass may overflow on one rank and leave no trace in the average.
            everywhere = all_reduce(self._finite, "min")
            store(op, functions.copy, (self._finite,), everywhere, guarded=True)

        checks.guard("the scaler's settings", vars(self), "_settings")
        settings = list(map(float, self._settings.values()))

        def step_all() -> None:
            for write in [each._prepare(own, self._finite) for each, own in zip(optimizers, work)]:
                write()
            state = self._scale, self._streak, self._finite
            store(op, _adapt_scale, state, *state, *settings, working=f64, guarded=True)

        uninterrupted(step_all)

    def state_dict(self) -> dict[str, Tensor]:
        """`scale`; `good_steps`: how many steps in a row it has held; and the `settings`."""
        return {
            "scale": alias(self._scale),
            "good_steps": alias(self._streak),
            SETTINGS: checks.settings_tensor(self, self._settings),
        }

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in what `state_dict` gave, from any device. If it is refused, nothing changes."""
        settings = _checked_settings(
            LOAD, **checks.saved_settings(self, state_dict, self._settings)
        )
        checks.check_state(self, state_dict, {"scale": ((), f32), "good_steps": ((), i64)})
        scale, streak = (to_numpy(LOAD, state_dict[key]).item() for key in ("scale", "good_steps"))
        if not _LEAST <= scale <= _MOST or streak < 0:
            raise FormatError(f"{LOAD}: no LossScaler has scale {scale} and good_steps {streak}")
        if settings != self._settings:  # a trace holds for as long as this is the same object
            self._settings = settings
        checks.restore(self._scale, state_dict["scale"])
        checks.restore(self._streak, state_dict["good_steps"])
        store(LOAD, functions.copy, (self._finite,), True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_settings"], tuple):  # as the first release pickled them
            growth, backoff, interval = state["_settings"]
            self._settings = _checked_settings("LossScaler", growth, backoff, int(interval))

    def _note_overflow(self, op: str, grads: GradStore) -> None:
        if len(grads):
            norm = unrecorded(grads.global_norm)
            finite = self._finite
            store(op, _still_finite, (finite,), finite, norm, working=norm.dtype, guarded=True)

    def _check_device(self, op: str, tensor: TensorImpl) -> None:
        if tensor.device is not self._device:
            raise DeviceError(
                f"{op}: the scaler is on {self._device} and the model on {tensor.device}; "
                f"make it with LossScaler(device={str(tensor.device)!r})"
            )
