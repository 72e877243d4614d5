"""The check of an argument that is one of a few words."""

from collections.abc import Sequence

from gputensor.core.errors import ShapeError


def check_choice(op: str, what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ShapeError(f"{op}: {what} must be one of {listed}, not {value!r}")
