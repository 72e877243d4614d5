"""Runs torch.export on a model, and refuses whatever an export would get wrong without a sign."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import io
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind

from gputensor.autograd.trees import is_plain
from gputensor.core.device import Device, StandIn
from gputensor.core.errors import ArgumentError, ExportError, KindError, UnsupportedOpError
from gputensor.core.tensor import empty
from gputensor.ops.checks import describe
from gputensor.tensors.interop.importing import asarray
from gputensor.torch_import import inputs
from gputensor.torch_import.converting import DTYPES, Converter
from gputensor.torch_import.graph import Ref
from gputensor.torch_import.inputs import Expected, Input, Path, Size, name_of
from gputensor.torch_import.program import Export, LeftOut, ModelOutput

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def imported_tensor(name: str, tensor: Any, device: Device) -> Any:
    """A copy of our own. A dry run needs no values, so there a meta tensor becomes a full one."""
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise UnsupportedOpError([f"{tensor.dtype} tensors in {tensor.layout} layout ({name})"])
    is_dry = isinstance(device, StandIn)
    if tensor.is_meta or is_dry:
        return empty(tuple(tensor.shape), DTYPES[tensor.dtype], device, meta=not is_dry)
    return asarray(tensor.detach().contiguous(), device=device, copy=True)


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


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees each torch call that the model makes while it is traced."""

    def __init__(self) -> None:
        self.custom_backward: set[str] = set()
        self._draws: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = torch.Tensor
        if func == tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # the same, but torch.export can trace it
        if func == tensor.data.__set__:  # type: ignore[attr-defined]
            raise ExportError("from_torch: the model assigns to a tensor's .data; use copy_")
        if func is tensor.register_hook:
            self.custom_backward.add("a hook on a tensor")
        # LayerDrop asks if a draw is under its rate, which torch.export refuses even if that is 0.
        is_draw = func in (tensor.__lt__, tensor.lt) and any(args[0] is x for x in self._draws)
        if is_draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and not result.ndim:
            self._draws.append(result)
        return result

    def find_custom_backward(self, outputs: list[Any]) -> None:
        """An export holds only the forward half of a `torch.autograd.Function`."""
        pending, seen = [getattr(x, "grad_fn", None) for x in outputs], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [before for before, _ in node.next_functions]
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    self.custom_backward.add(type(node).__name__.removesuffix("Backward"))


def _attributes(model: Any) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if is_plain(value) or isinstance(value, torch.Tensor)
    }


def _host_draws() -> Any:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _template(value: Any, outputs: list[Any]) -> Any:
    """The result's structure. Its tensors go to `outputs`, and leave their places there behind."""
    if isinstance(value, (torch.Tensor, *_SYMBOLIC)):
        outputs.append(value)
        return Ref(len(outputs) - 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields |= value if isinstance(value, Mapping) else {}
        return ModelOutput(**{name: _template(item, outputs) for name, item in fields.items()})
    if isinstance(value, Mapping):
        return {key: _template(item, outputs) for key, item in value.items()}
    if isinstance(value, list | tuple):
        kind: Any = tuple if isinstance(value, torch.Size) else type(value)
        return getattr(kind, "_make", kind)([_template(item, outputs) for item in value])
    return value if is_plain(value) else LeftOut(type(value).__name__)


@contextlib.contextmanager
def _prepared(model: Any, training: bool) -> Iterator[None]:
    """In that mode, and with every gradient tracked, so that any custom backward shows."""
    modes = {module: module.training for module in model.modules()}
    frozen = [p for p in model.parameters() if p.is_floating_point() and not p.requires_grad]
    try:
        model.train(training)
        for parameter in frozen:
            parameter.requires_grad_(True)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


def export(model: Any, example: Example, training: bool, constants: dict[Any, Any]) -> Export:
    """`constants` keeps our copies of the model's other tensors, for the next export to share."""
    watcher, found = _Watcher(), dict[str, Any]()

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: dict[str, Any]) -> Any:
            args, kwargs = example.with_tensors(inputs)
            before, draws, outputs = _attributes(model), _host_draws(), list[Any]()
            with watcher:
                found["template"] = _template(self.model(*args, **kwargs), outputs)
            after = _attributes(model)
            found["changed"] = {
                name: value for name, value in before.items() if _differ(value, after.get(name))
            }
            found["draws"] = draws != _host_draws()
            watcher.find_custom_backward(outputs)
            return outputs

    mode, is_meta = "train" if training else "eval", any(p.is_meta for p in model.parameters())
    with _prepared(model, training):
        tensors = {name_of(path): _fresh(x, is_meta) for path, x in example.tensors.items()}
        dims = {name_of(path): part for path, part in example.dims.items()}
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the whole graph
                program = torch.export.export(
                    Flat(), (tensors,), dynamic_shapes=(dims,), strict=False
                )
        except (ExportError, MemoryError):
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise ExportError(
                f"from_torch: torch.export cannot trace the model in {mode} mode. {reason}"
            ) from error
    _refuse_frozen_state(program, mode, found["changed"], found["draws"])
    graph, expected = _converted(program, example, constants)
    return Export(graph, expected, found["template"], sorted(watcher.custom_backward))


def _fresh(x: Any, is_meta: bool) -> Any:
    """A tensor of its own, since torch.export takes one that is passed twice for one input."""
    x = x.detach().to("meta" if is_meta else x.device).contiguous().clone()
    return x.requires_grad_().clone() if x.is_floating_point() else x


def _differ(a: Any, b: Any) -> bool:
    return a is not b and not inputs.is_same(a, b)


def _refuse_frozen_state(program: Any, mode: str, changed: dict[str, Any], draws: bool) -> None:
    if draws:
        raise ExportError(
            f"from_torch: in {mode} mode the model draws from Python's or NumPy's random numbers, "
            "and every call would repeat those draws; draw with torch, or turn that part off "
            "(for a transformers speech model, with apply_spec_augment=False)"
        )
    specs = program.graph_signature.input_specs
    read = {spec.target for spec in specs if spec.kind is InputKind.CONSTANT_TENSOR}
    for name, value in changed.items():
        if not isinstance(value, torch.Tensor) or f"model.{name}" in read:
            raise ExportError(
                f"from_torch: in {mode} mode the model's forward changes its attribute {name}, "
                "which an export would freeze. If only the first call does, call the model once "
                "before the import; otherwise keep the value in a buffer, and change it in place"
            )


def _converted(program: Any, example: Example, constants: dict[Any, Any]) -> Any:
    converter, sources, fakes = Converter(), [], []
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        fake = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            sources.append(converter.source("input", len(fakes), fake))
            fakes.append(fake)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            sources.append(converter.source("weight", spec.target.partition(".")[2], fake))
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            tensor = program.constants[spec.target]
            if tensor not in constants and tensor.dtype in DTYPES:
                constants[tensor] = imported_tensor(spec.target, tensor, Device("cpu"))
            sources.append(converter.source("constant", constants.get(tensor), fake))
        else:
            raise UnsupportedOpError([f"an input of kind {spec.kind.name}"])
    graph = converter.finish(converter.inline(program.graph_module, sources))
    if converter.lacking:
        raise UnsupportedOpError(converter.lacking)
    return graph, _expected(program, example, fakes)


def _expected(program: Any, example: Example, fakes: list[Any]) -> Expected:
    """Call this last: converting a graph may add conditions on its sizes."""
    tensors, environment = [], None
    for (path, dims), fake in zip(example.dims.items(), fakes, strict=True):
        shape: list[int | Size] = []
        dims = dims if isinstance(dims, Mapping) else dict(enumerate(dims or ()))
        for dim, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                environment = size.node.shape_env
                size = _size(size.node.expr, environment, getattr(dims.get(dim), "min", None))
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
    least = int(bounds.lower) if bounds.lower > 2 else 1 + ((asked or 0) > factor + offset)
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
