"""Reads an example call with its `dynamic_shapes`, and what torch.export made of their sizes."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gputensor.autograd.trees import is_plain
from gputensor.core.errors import ArgumentError, ExportError, KindError
from gputensor.ops.checks import describe
from gputensor.torch_import import inputs
from gputensor.torch_import.building import DTYPES
from gputensor.torch_import.inputs import Expected, Input, Path, Size, name_of


class Example:
    """A call of the model, taken apart into its tensors and its other values."""

    def __init__(self, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping):
            raise KindError(
                "from_torch: args must be a tuple, such as (x,), and kwargs a dict, not "
                f"{describe(args)} and {describe(kwargs)}"
            )
        self.call = tuple(args), dict(kwargs)
        self.signature = _plain_signature(model.forward)
        named = inputs.named_arguments(self.signature, *self.call)
        self.tensors: dict[Path, Any] = {}
        self.fixed: dict[Path, Any] = {}
        for path, leaf in inputs.leaves_by_path(named):
            if not (isinstance(leaf, torch.Tensor) or inputs.is_fixed(leaf)):
                raise KindError(
                    f"from_torch: the example's {name_of(path)} is {describe(leaf)}; it must be a "
                    "torch tensor, a number, text or None, alone or in lists, tuples and dicts"
                )
            (self.tensors if isinstance(leaf, torch.Tensor) else self.fixed)[path] = leaf
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # such as a ShapesCollection
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *self.call)
        self.dims = dict(self._dims(dynamic_shapes))

    def _dims(self, spec: Any) -> Iterator[tuple[Path, Any]]:
        """Each tensor's part of `dynamic_shapes`."""
        names = list(self.signature.bind(*self.call[0], **self.call[1]).arguments)
        spread = [p.name for p in self.signature.parameters.values() if p.kind is p.VAR_KEYWORD]
        names = [n for n in names if n not in spread] + [n for n in self.call[1] if n not in names]
        if isinstance(spec, list | tuple) and len(spec) == len(names):
            spec = dict(zip(names, spec))
        if not (spec is None or (isinstance(spec, Mapping) and spec.keys() <= {*names})):
            raise ArgumentError(
                "from_torch: dynamic_shapes must be a dict by the names of the example's "
                f"arguments, or a tuple in their order: {', '.join(names)}"
            )
        for path in self.tensors:
            part = spec
            for key in path:
                part = part.get(key) if isinstance(part, Mapping) else part and part[key]
            yield path, part

    def with_tensors(self, tensors: Mapping[str, Any]) -> Any:
        bound = self.signature.bind(*self.call[0], **self.call[1])

        def swapped(value: Any, path: Path) -> Any:
            if isinstance(value, torch.Tensor):
                return tensors[name_of(path)]
            if isinstance(value, Mapping):
                items = {key: swapped(item, (*path, key)) for key, item in value.items()}
                return type(value)(**items) if dataclasses.is_dataclass(value) else items
            if isinstance(value, list | tuple):
                parts = [swapped(item, (*path, place)) for place, item in enumerate(value)]
                return getattr(type(value), "_make", type(value))(parts)
            return value

        args, kwargs = self.call
        names = iter(bound.arguments)
        spread = [p for p in self.signature.parameters.values() if p.kind is p.VAR_POSITIONAL]
        paths: list[Path] = []
        while len(paths) < len(args):
            name = next(names)
            is_spread = bool(spread) and name == spread[0].name
            paths += [(name, n) for n in range(len(args) - len(paths))] if is_spread else [(name,)]
        return [swapped(*pair) for pair in zip(args, paths)], swapped(kwargs, ())


def _plain_signature(forward: Any) -> inspect.Signature:
    """With no annotations, and no defaults that would hold on to PyTorch's objects."""
    return inspect.Signature(
        [
            inspect.Parameter(
                p.name,
                p.kind,
                default=p.default if p.default is p.empty or is_plain(p.default) else ...,
            )
            for p in inspect.signature(forward).parameters.values()
        ]
    )


def expected_inputs(example: Example, fakes: list[Any]) -> Expected:
    """Call this last: converting a graph may add conditions on its sizes."""
    tensors, environment = [], None
    for (path, dims), fake in zip(example.dims.items(), fakes, strict=True):
        shape: list[int | Size] = []
        dims = dims if isinstance(dims, Mapping) else dict(enumerate(dims or ()))
        for dim, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                environment, asked = size.node.shape_env, dims.get(dim, dims.get(dim - fake.ndim))
                size = _size(size.node.expr, environment, getattr(asked, "min", None))
            shape.append(size)
        tensors.append(Input(path, DTYPES[fake.dtype], tuple(shape)))
    guards = (
        [environment.replace(guard.expr) for guard in environment.guards] if environment else []
    )
    return Expected(tensors, [(_expression(x), str(x)) for x in dict.fromkeys(guards) if x.args])


def _size(expression: Any, environment: Any, asked: int | None) -> int | Size:
    if expression.is_number:
        return int(expression)
    symbol, *others = expression.free_symbols
    offset, factor = expression.subs(symbol, 0), expression.coeff(symbol)
    if others or not factor.is_Integer or factor * symbol + offset != expression:
        raise ExportError(
            f"from_torch: an input's size came out as {expression}, and must be of the form "
            "a * n + b; say how the sizes are related with torch.export.Dim"
        )
    bounds = environment.var_to_range[symbol]
    # Tracing assumes sizes of 2 or more. As in PyTorch, 1 is allowed unless it was ruled out.
    least = int(bounds.lower) if bounds.lower > 2 else 1 + bool((asked or 0) > factor + offset)
    most = int(bounds.upper) if bounds.upper.is_Integer else math.inf
    return Size(str(symbol), int(factor), int(offset), int(least), most)


def _expression(x: Any) -> inputs.Expression:
    if x.is_Symbol:
        return str(x)
    if not x.args:
        return int(x) if x.is_Integer else float(x) if x.is_Number else bool(x)
    if type(x).__name__ not in inputs.FUNCTIONS:
        raise ExportError(f"from_torch: the export's condition on sizes cannot be checked: {x}")
    return type(x).__name__, *map(_expression, x.args)
