"""Checks of settings and of saved state."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from gputensor.core.dtypes import AnyDType, f64
from gputensor.core.errors import DTypeError, FormatError, KindError, MetaTensorError, ShapeError
from gputensor.core.layout import Shape
from gputensor.core.record import Record, alias
from gputensor.ops import functions
from gputensor.ops.checks import as_scalar, check_tensor, describe, first_few
from gputensor.ops.host import to_device
from gputensor.ops.writes import store

LOAD = "load_state_dict"

Form: TypeAlias = tuple[Shape, AnyDType]


def as_setting(
    op: str, name: str, value: object, *, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number that is at least 0."""
    number = float(as_scalar(f"{op}: {name}", f64, value))
    if not (0 <= number < below and number <= most):
        upper = f"at most {most}" if most < below else f"below {below}"
        raise ShapeError(f"{op}: {name} must be at least 0 and {upper}, not {number}")
    return number


def as_flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise KindError(f"{op}: {name} must be True or False, not {describe(value)}")
    return value


def as_tuple(op: str, name: str, value: object, length: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise ShapeError(f"{op}: {name} must be {length} numbers, not {value!r}")
    return tuple(value)


def check_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise KindError(f"{LOAD}: needs a dict of tensors, not {describe(state)}")


def check_state(owner: object, state: Mapping[str, Any], forms: Mapping[str, Form]) -> None:
    """That `state` has just these keys, with tensors of these shapes and dtypes."""
    check_mapping(state)
    fix = f"build the {type(owner).__name__} as the one that was saved"
    missing = [key for key in forms if key not in state]
    unknown = [key for key in state if key not in forms]
    problems = [
        f"{what} {first_few(list(map(repr, keys)), 3)}"
        for what, keys in (("lacks", missing), ("has the unknown", unknown))
        if keys
    ]
    if problems:
        raise FormatError(f"{LOAD}: the state {', and '.join(problems)}; {fix}")
    for key, (shape, dtype) in forms.items():
        value = state[key]
        check_tensor(LOAD, value, what=repr(key))
        if value.shape != shape:
            raise ShapeError(f"{LOAD}: {key!r} has shape {value.shape}, not {shape}; {fix}")
        if value.dtype is not dtype:
            raise DTypeError(f"{LOAD}: {key!r} is {value.dtype}, not {dtype}; {fix}")
        if value.is_meta:
            raise MetaTensorError(f"{LOAD}: {key!r} is a meta tensor, which has no values")


def restore(target: Record, source: Record) -> None:
    """Copy a checked tensor from any device."""
    store(LOAD, functions.copy, (target,), to_device(alias(source), target.device))
