"""Nested state as named tensors and a JSON outline, which holds all that is no tensor."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gputensor.core.errors import FormatError, KindError
from gputensor.ops.checks import describe, python_number
from gputensor.tensors import Tensor

OUTLINE_KEY = "gputensor.nested"
VERSION = 1
_MOST_DEPTH = 64
_MOST_BYTES = 16 * 2**20  # safetensors opens no header of over 100 MB, and escapes what it holds


def is_flat(state: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) and isinstance(x, Tensor) for key, x in state.items())


def flattened(state: object) -> tuple[dict[str, Tensor], str]:
    """The tensors, named by their paths, and the outline."""
    tensors: dict[str, Tensor] = {}

    def outline(value: object, path: tuple[str, ...]) -> object:
        if len(path) > _MOST_DEPTH:
            raise FormatError(f"save: {path[0]} holds itself, or is over {_MOST_DEPTH} levels deep")
        if isinstance(value, Tensor):
            name = "/".join(path)
            while name in tensors:  # as for the keys 1 and "1"
                name += "+"
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str | int):
                    raise KindError(f"save: a key must be text or an int, not {describe(key)}")
            return {"dict": [[key, outline(x, (*path, str(key)))] for key, x in value.items()]}
        if isinstance(value, list | tuple):
            items = [outline(x, (*path, str(place))) for place, x in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if value is None or isinstance(value, str):
            return value
        if (number := python_number(value)) is None:
            raise KindError(
                f"save: {'/'.join(path)} is {describe(value)}; a file holds tensors, numbers, text "
                "and None, in dicts, lists and tuples. For a model or optimizer, pass state_dict()"
            )
        is_json = isinstance(number, int) or math.isfinite(number)
        return number if is_json else {"float": str(number)}

    text = json.dumps({"version": VERSION, "state": outline(state, ())})
    if len(text) > _MOST_BYTES:
        raise FormatError(
            f"save: the numbers and text take over {_MOST_BYTES >> 20} MiB; store long lists as "
            "tensors"
        )
    return tensors, text


def rebuilt(path: Path, text: str, tensors: Mapping[str, Tensor]) -> Any:
    unused = set(tensors)

    def value_of(node: object) -> Any:
        match node:
            case None | int() | float() | str():
                return node
            case list():
                return [value_of(item) for item in node]
            case {"tensor": str(name)}:
                unused.discard(name)
                return tensors[name]
            case {"dict": list(pairs)}:
                return {key: value_of(item) for key, item in pairs}
            case {"tuple": list(items)}:
                return tuple(value_of(item) for item in items)
            case {"float": str(number)}:
                return float(number)
        raise ValueError("an unknown entry")

    try:
        outline = json.loads(text)
        is_newer = outline["version"] > VERSION
        state = None if is_newer else value_of(outline["state"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"cannot load {path}: {OUTLINE_KEY!r} is damaged: {error!r}") from None
    if is_newer:
        raise FormatError(
            f"cannot load {path}: its nested state has format version {outline['version']}, and "
            f"this gputensor reads up to {VERSION}; upgrade it"
        )
    if unused:
        raise FormatError(f"cannot load {path}: {OUTLINE_KEY!r} has no place for {min(unused)!r}")
    return state
