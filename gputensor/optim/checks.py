"""Checks of settings and of saved state."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gputensor.core.device import usable_device
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import AnyDType, f64, u8
from gputensor.core.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    KindError,
    MetaTensorError,
    ShapeError,
)
from gputensor.core.layout import Shape
from gputensor.core.tensor import TensorImpl, alias
from gputensor.ops.checks import as_scalar, check_tensor, describe, first_few
from gputensor.ops.host import to_device, to_numpy
from gputensor.ops.indexing.writes import store
from gputensor.ops.pointwise import functions

LOAD = "load_state_dict"
SETTINGS = "settings"
FORMAT_VERSION = 2  # version 1 has no settings

Expected: TypeAlias = tuple[Shape, AnyDType]


def as_setting(
    op: str, name: str, value: object, *, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number that is at least 0."""
    number = float(as_scalar(f"{op}: {name}", f64, value))
    if not (0 <= number < below and number <= most):
        upper = f"at most {most}" if most < below else f"below {below}"
        raise ArgumentError(f"{op}: {name} must be at least 0 and {upper}, not {number}")
    return number


def as_flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise KindError(f"{op}: {name} must be True or False, not {describe(value)}")
    return value


def as_tuple(op: str, name: str, value: object, length: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list) or len(value) != length:
        raise ArgumentError(f"{op}: {name} must be {length} numbers, not {value!r}")
    return tuple(value)


def check_mapping(state: object) -> None:
    if not isinstance(state, Mapping):
        raise KindError(f"{LOAD}: needs a dict of tensors, not {describe(state)}")


def check_state(owner: object, state: Mapping[str, Any], forms: Mapping[str, Expected]) -> None:
    """That `state` has just these keys, with tensors of these shapes and dtypes; or SETTINGS."""
    check_mapping(state)
    fix = f"build the {type(owner).__name__} as the one that was saved"
    missing = [key for key in forms if key not in state]
    unknown = [key for key in state if key not in forms and key != SETTINGS]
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


def restore(target: TensorImpl, source: TensorImpl) -> None:
    """Copy a checked tensor from any device."""
    store(LOAD, functions.copy, (target,), to_device(alias(source), target.device))


def settings_tensor(owner: object, settings: Any) -> Any:
    """JSON as u8 on the CPU, since a state dict holds only tensors."""
    text = json.dumps({"version": FORMAT_VERSION, "class": _class_of(owner), SETTINGS: settings})
    return upload(np.frombuffer(text.encode(), np.uint8), usable_device("cpu"))


def saved_settings(owner: object, state: Mapping[str, Any], own: Any) -> Any:
    """What `settings_tensor` was given, in the form of `own`; or `own`, if the state lacks it."""
    check_mapping(state)
    if SETTINGS not in state:
        return own
    check_tensor(LOAD, state[SETTINGS], what=repr(SETTINGS))
    try:
        if state[SETTINGS].dtype is not u8:
            raise TypeError(f"it is {state[SETTINGS].dtype}, not u8")
        saved = json.loads(to_numpy(LOAD, state[SETTINGS]).tobytes())
        is_newer, name, settings = (
            saved["version"] > FORMAT_VERSION,
            saved["class"],
            saved[SETTINGS],
        )
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{LOAD}: {SETTINGS!r} is damaged: {error!r}") from None
    if is_newer:
        raise FormatError(
            f"{LOAD}: the state has format version {saved['version']}, and this gputensor reads up "
            f"to {FORMAT_VERSION}; upgrade it"
        )
    if name != _class_of(owner):
        raise FormatError(
            f"{LOAD}: the state was saved by {name}, and {_class_of(owner)} would misread it; "
            f"load it into {name}"
        )
    if _names_in(settings) != _names_in(own):
        raise FormatError(
            f"{LOAD}: {SETTINGS!r} holds {settings}, which does not fit {own}; build the {name} as "
            "the one that was saved"
        )
    return settings


def _class_of(owner: object) -> str:
    """A user's subclass counts as the class that it extends."""
    ours = (each for each in type(owner).__mro__ if each.__module__.startswith("gputensor."))
    return next(ours).__name__


def _names_in(settings: object) -> object:
    if isinstance(settings, list):
        return list(map(_names_in, settings))
    return set(settings) if isinstance(settings, dict) else None
