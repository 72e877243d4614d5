"""Checks gradients against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gputensor.autograd.functional import grad
from gputensor.autograd.trees import leaves_in
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import Array, f32, f64
from gputensor.core.errors import AutogradError, DTypeError
from gputensor.core.grad_mode import no_grad
from gputensor.ops.checks import is_float_tensor
from gputensor.ops.host import to_numpy
from gputensor.ops.indexing import views
from gputensor.ops.indexing.joining import cat
from gputensor.ops.pointwise.elementwise import apply, cast
from gputensor.ops.pointwise.expression import mul

# The step and the tolerance that suit each dtype's rounding.
_SETTINGS: dict[Any, tuple[float, float]] = {f64: (1e-6, 1e-5), f32: (1e-3, 1e-2)}


def gradcheck(
    f: Callable[..., Any], *args: Any, eps: float | None = None, tolerance: float | None = None
) -> bool:
    """Compare the gradients of `f(*args)` with central differences, and give True.

    A mismatch raises AutogradError, naming the element. It checks the arguments that require grad
    or, if none does, all Float tensors; f64 makes the sharpest test. f runs twice for each element.
    For second derivatives, check `gt.grad(f)`.
    """
    floats = [number for number, arg in enumerate(args) if is_float_tensor(arg)]
    numbers = [number for number in floats if args[number]._requires_grad] or floats
    if not numbers:
        raise AutogradError("gradcheck: none of the arguments is a Float tensor")

    def projected(*arguments: Any) -> Any:
        """Under random weights, errors in different outputs cannot cancel."""
        results = leaves_in(f(*arguments))
        parts = [views.flatten(cast(result, f64)) for result in results if is_float_tensor(result)]
        if not parts:
            raise AutogradError("gradcheck: the function gives no Float tensor")
        joined = cat(parts)
        weights = np.random.default_rng(0).uniform(0.5, 1.5, joined.shape)
        return apply(mul, joined, upload(weights, joined.device))

    for number in numbers:
        x = args[number]
        if x.dtype not in _SETTINGS:
            raise DTypeError(f"gradcheck: {x.dtype} is too coarse for differences; use f64 or f32")

        def value_at(point: Array, number: int = number) -> Array:
            moved = upload(point, args[number].device)
            return to_numpy("gradcheck", projected(*args[:number], moved, *args[number + 1 :]))

        step, allowed = _SETTINGS[x.dtype]
        with no_grad():
            computed = to_numpy("gradcheck", grad(projected, number)(*args))
            expected = _differences(value_at, to_numpy("gradcheck", x), eps or step)
        allowed = allowed if tolerance is None else tolerance
        with np.errstate(all="ignore"):
            wrong = ~(np.abs(computed - expected) / (1 + np.abs(expected)) <= allowed)
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            raise AutogradError(
                f"gradcheck: at element {index} of argument {number}, backward gives "
                f"{computed[index]:.8g} and differences give {expected[index]:.8g}; "
                f"{wrong.sum()} of {wrong.size} elements differ"
            )
    return True


def _differences(value_at: Callable[[Array], Array], point: Array, eps: float) -> Array:
    slopes = np.empty(point.shape)
    for index in np.ndindex(point.shape):
        above, below = point.copy(), point.copy()
        step = eps * max(1.0, abs(float(point[index])))
        above[index] += step
        below[index] -= step
        with np.errstate(all="ignore"):
            rise = (value_at(above) - value_at(below)).sum()
            slopes[index] = rise / (float(above[index]) - float(below[index]))
    return slopes
