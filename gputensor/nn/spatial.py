"""The options that layers over images give for each spatial dim."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from gputensor.core.errors import ShapeError
from gputensor.ops.checks import as_size, has_dims

Sizes: TypeAlias = int | Sequence[int]


def for_each_dim(op: str, what: str, value: Any, dims: int) -> tuple[Any, ...]:
    """One value, alone or in a sequence, stands for all the dims."""
    values = tuple(value) if isinstance(value, tuple | list) or has_dims(value) else (value,)
    if len(values) not in (1, dims):
        each = f", or {dims} of them" if dims > 1 else ""
        raise ShapeError(f"{op}: {what} must be one number{each}, not {value}")
    return values * (dims // len(values))


def as_sizes(op: str, what: str, value: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    return tuple([as_size(op, what, size, least) for size in for_each_dim(op, what, value, dims)])
