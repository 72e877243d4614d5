"""Runs torch.export on a model, and converts the result."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from gputensor.autograd.trees import is_plain
from gputensor.core.device import Device, StandIn
from gputensor.core.errors import ExportError, UnsupportedOpError
from gputensor.core.tensor import empty
from gputensor.tensors.interop.importing import asarray
from gputensor.torch_import.converting import DTYPES, SYMBOLIC, Converter
from gputensor.torch_import.examples import Example, expected_inputs
from gputensor.torch_import.graph import Ref
from gputensor.torch_import.inputs import name_of
from gputensor.torch_import.program import Export, LeftOut, ModelOutput
from gputensor.torch_import.watching import Watcher


def imported_tensor(name: str, tensor: Any, device: Device) -> Any:
    """A copy of our own. A dry run needs no values, so there a meta tensor becomes a full one."""
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise UnsupportedOpError([f"{tensor.dtype} tensors in {tensor.layout} layout ({name})"])
    is_dry = isinstance(device, StandIn)
    if tensor.is_meta or is_dry:
        return empty(tuple(tensor.shape), DTYPES[tensor.dtype], device, meta=not is_dry)
    return asarray(tensor.detach().contiguous(), device=device, copy=True)


def export(model: Any, example: Example, training: bool, constants: dict[Any, Any]) -> Export:
    """`constants` keeps our copies of the model's other tensors, for the next export to share."""
    try:
        with _in_mode(model, training):
            try:
                program, watcher, template = _traced(model, example, tracks_all=True)
            except RuntimeError:  # some tensors, such as class weights, may not require grad
                program, watcher, template = _traced(model, example, tracks_all=False)
        specs = program.graph_signature.input_specs
        watcher.refuse_frozen_state(
            {spec.target.partition(".")[2] for spec in specs if spec.target}
        )
    except Exception as error:
        cause = str(error)
        if not isinstance(error, ExportError):
            cause = f"torch.export raised {type(error).__name__}: {error}"
        mode = "train" if training else "eval"
        raise ExportError(f"from_torch: cannot export the model in {mode} mode: {cause}") from error
    graph, expected = _converted(program, example, constants)
    return Export(graph, expected, template, sorted(watcher.custom_backward))


@contextlib.contextmanager
def _in_mode(model: Any, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.train(training)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


def _traced(model: Any, example: Example, tracks_all: bool) -> tuple[Any, Watcher, Any]:
    """With `tracks_all`, every Float tensor requires grad, so that any custom backward shows."""
    found: list[Any] = []

    class Flat(torch.nn.Module):
        """Takes and gives only tensors, so the model's own classes need not be known to torch."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: dict[str, Any]) -> Any:
            (args, kwargs), outputs = example.with_tensors(inputs), list[Any]()
            with Watcher(model) as watcher:
                found[:] = watcher, _template(self.model(*args, **kwargs), outputs)
            watcher.finish(outputs)
            return outputs

    is_meta, tensors = any(p.is_meta for p in model.parameters()), {}
    for path, x in example.tensors.items():
        # A copy, since torch.export takes a tensor that is passed twice for one input.
        is_tracked = x.requires_grad or (tracks_all and x.is_floating_point())
        x = x.detach().to("meta" if is_meta else x.device).contiguous().clone()
        tensors[name_of(path)] = x.requires_grad_(is_tracked).clone()
    dims = {name_of(path): part for path, part in example.dims.items()}
    with contextlib.ExitStack() as stack:
        for parameter in model.parameters():
            if tracks_all and parameter.is_floating_point() and not parameter.requires_grad:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))  # a failure prints the graph
        program = torch.export.export(Flat(), (tensors,), dynamic_shapes=(dims,), strict=False)
    return program, found[0], found[1]


def _template(value: Any, outputs: list[Any]) -> Any:
    """The result's structure. Its tensors go to `outputs`, and leave their places there behind."""
    if isinstance(value, (torch.Tensor, *SYMBOLIC)):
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


def _converted(program: Any, example: Example, constants: dict[Any, Any]) -> Any:
    converter, sources, fakes = Converter(), [], list[Any]()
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
    return graph, expected_inputs(example, fakes)
