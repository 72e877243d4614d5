"""An imported model's program as plain data, so that its classes can move and gain fields.

Later releases must open it. So no key of `aten.TABLE` or `inputs.FUNCTIONS` may go, or change its
arguments, and no class below may lose a field, without a new format and a migration here.
"""

from __future__ import annotations

import inspect
from typing import Any

from gputensor.core.errors import FormatError
from gputensor.torch_import.graph import Export, Graph, Node, Ref
from gputensor.torch_import.inputs import Expected, Input, Size

_FORMAT = 1
_RECORDS = {kind.__name__: kind for kind in (Export, Graph, Node, Expected, Input, Size)}


def encode(state: Any) -> tuple[int, Any]:
    return _FORMAT, _encoded(state)


def decode(stored: tuple[int, Any]) -> Any:
    if stored[0] != _FORMAT:
        raise FormatError(f"this imported model is in format {stored[0]}; upgrade gputensor")
    return _decoded(stored[1])


def _encoded(value: Any) -> Any:
    """Every tuple in the result begins with a tag."""
    kind = type(value)
    if kind in _RECORDS.values():
        return kind.__name__, _encoded(value._asdict())
    if kind is Ref:
        return "Ref", value.id
    if kind is inspect.Signature:
        parameters = value.parameters.values()
        return "Signature", [
            [p.name, p.kind.name, [] if p.default is p.empty else [p.default]] for p in parameters
        ]
    if kind is dict:
        return {key: _encoded(item) for key, item in value.items()}
    if kind is tuple:
        return "tuple", _encoded(list(value))
    return list(map(_encoded, value)) if kind is list else value


def _decoded(value: Any) -> Any:
    if type(value) is dict:
        return {key: _decoded(item) for key, item in value.items()}
    if type(value) is not tuple:
        return list(map(_decoded, value)) if type(value) is list else value
    tag, content = value
    if tag == "Signature":
        make = inspect.Parameter
        return inspect.Signature(
            [make(n, getattr(make, k), default=[*d, make.empty][0]) for n, k, d in content]
        )
    if tag in _RECORDS:
        return _RECORDS[tag](**_decoded(content))
    return Ref(content) if tag == "Ref" else tuple(_decoded(content))
