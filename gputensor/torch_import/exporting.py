"""Runs torch.export on a model, and converts the result."""

from __future__ import annotations

import contextlib
import io
import operator
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind
from torch.fx.traceback import preserve_node_meta

from gputensor.core.device import Device, StandIn
from gputensor.core.errors import ExportError, UnsupportedOpError
from gputensor.core.tensor import empty
from gputensor.tensors.interop.importing import asarray
from gputensor.torch_import.building import DTYPES, Builder, Value, aliases
from gputensor.torch_import.converting import SYMBOLIC, Converter
from gputensor.torch_import.examples import Example, expected_inputs
from gputensor.torch_import.graph import Export
from gputensor.torch_import.inputs import name_of
from gputensor.torch_import.results import template_of
from gputensor.torch_import.watching import Watcher, backward_hooks, changed_state, own_attributes


def imported_tensor(name: str, tensor: Any, device: Device) -> Any:
    """A copy of our own. A dry run needs no values, so there a meta tensor becomes a full one."""
    if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
        raise UnsupportedOpError([f"{tensor.dtype} tensors in {tensor.layout} layout ({name})"])
    is_dry = isinstance(device, StandIn)
    if tensor.is_meta or is_dry:
        return empty(tuple(tensor.shape), DTYPES[tensor.dtype], device, meta=not is_dry)
    return asarray(tensor.detach().contiguous(), device=device, copy=True)


def refuse_shared_memory(model: Any) -> None:
    starts: dict[int, str] = {}
    for name, x in *model.named_parameters(), *model.named_buffers():
        if x.numel() and not x.is_meta and starts.setdefault(x.data_ptr(), name) != name:
            raise ExportError(
                f"from_torch: {starts[x.data_ptr()]} and {name} share memory, and their copies "
                "would not; to tie them, assign one Parameter to both, or transpose it in forward"
            )


def export(model: Any, example: Example, training: bool, constants: dict[Any, Any]) -> Export:
    """`constants` keeps our copies of the model's other tensors, for the next export to share."""
    try:
        with _in_mode(model, training):
            first = last = _traced(model, example, {})
            if first.watcher.changed:  # as transformers' classifiers do, in their first call only
                last = _traced(model, example, first.watcher.settings)
                if last.watcher.changed or _text(last.program) != _text(first.program):
                    raise changed_state(first.watcher.changed[0])
    except Exception as error:
        cause = str(error)
        if not isinstance(error, ExportError):
            cause = f"torch.export raised {type(error).__name__}: {error}"
        mode = "train" if training else "eval"
        raise ExportError(f"from_torch: cannot export the model in {mode} mode: {cause}") from error
    program, watcher, template = last
    graph, expected = _converted(model, program, example, constants)
    custom_backward = sorted(watcher.custom_backward) + backward_hooks(model)
    return Export(graph, expected, template, custom_backward, watcher.flags)


class _Trace(NamedTuple):
    program: Any
    watcher: Watcher
    template: tuple[Any, ...]


def _text(program: Any) -> Any:
    parts = [str(part.graph) for part in program.graph_module.modules()]
    return parts, [x.is_meta or repr(x.tolist()) for x in program.constants.values()]


@contextlib.contextmanager
def _in_mode(model: Any, training: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        before = _sums(model)
        model.train(training)
        if _sums(model) != before:  # as where eval() merges an adapter
            raise ExportError("its train() method changes its weights")
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode


def _sums(model: Any) -> str:
    weights = [x.detach() for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    return repr([x.sum().item() for x in weights if x.dtype in DTYPES])


@contextlib.contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """Or what the forward stores, such as fake tensors, would stay in the user's model."""
    attributes = [(module, own_attributes(module)) for module in model.modules()]
    values = [value for _, own in attributes for value in own.values()]
    contents = [(x, x.copy()) for x in values if type(x) in (list, dict, deque)]
    try:
        yield
    finally:
        for module, own in attributes:
            for name in own_attributes(module).keys() - own.keys():
                del vars(module)[name]
            vars(module).update(own)
        for container, items in contents:
            container.clear()
            (container.update if type(container) is dict else container.extend)(items)


def _traced(model: Any, example: Example, settings: dict[Any, Any]) -> _Trace:
    """`settings` holds attributes to give each module meanwhile."""
    try:
        return _traced_once(model, example, settings, tracks_all=True)
    except ExportError:
        raise
    except RuntimeError:  # some tensors, such as class weights, may not require grad
        return _traced_once(model, example, settings, tracks_all=False)


def _traced_once(
    model: Any, example: Example, settings: dict[Any, Any], tracks_all: bool
) -> _Trace:
    """With `tracks_all`, every Float tensor requires grad, so that any custom backward shows."""
    found: list[Any] = []

    def note_flags(module: Any, args: Any, kwargs: Any) -> None:
        found[0].flags += [x for x in (*args, *kwargs.values()) if type(x) is bool]

    class Flat(torch.nn.Module):
        """Takes and gives only tensors, so the model's own classes need not be known to torch."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: dict[str, Any]) -> Any:
            (args, kwargs), outputs = example.with_tensors(inputs), list[Any]()

            def place(value: Any) -> int | None:
                if not isinstance(value, (torch.Tensor, *SYMBOLIC)):
                    return None
                outputs.append(value)
                return len(outputs) - 1

            with Watcher(model) as watcher:
                found[:] = [watcher]
                found.append(template_of(self.model(*args, **kwargs), place))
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
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(note_flags, with_kwargs=True))
        stack.enter_context(_restoring(model))
        for module, attributes in settings.items():
            vars(module).update(attributes)
        stack.enter_context(preserve_node_meta())  # for the watcher's notes
        # A failure prints the whole graph, so the output is passed on only after a success.
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        program = torch.export.export(Flat(), (tensors,), dynamic_shapes=(dims,), strict=False)
    print(printed.getvalue(), end="", file=sys.stderr)
    return _Trace(program, *found)


def _converted(model: Any, program: Any, example: Example, constants: dict[Any, Any]) -> Any:
    builder, sources, fakes = Builder(), [], list[Any]()
    weights: dict[Any, Value] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        fake = node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            sources.append(builder.source("input", len(fakes), fake))
            fakes.append(fake)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            name = spec.target.partition(".")[2]
            if (weight := operator.attrgetter(name)(model)) not in weights:  # unless it is tied
                weights[weight] = builder.source("weight", name, fake)
            sources.append(weights[weight])
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            tensor = program.constants[spec.target]
            if node.users and aliases(tensor, [*model.parameters(), *model.buffers()]):
                raise ExportError(
                    f"from_torch: {spec.target.partition('.')[2]} shares a weight's memory, and "
                    "its copy would not; read the weight itself in forward"
                )
            if tensor not in constants and tensor.dtype in DTYPES:
                constants[tensor] = imported_tensor(spec.target, tensor, Device("cpu"))
            sources.append(builder.source("constant", constants.get(tensor), fake))
        else:
            raise UnsupportedOpError([f"an input of kind {spec.kind.name}"])
    graph = builder.finish(Converter(builder).inline(program.graph_module, sources))
    if builder.lacking:
        raise UnsupportedOpError(builder.lacking)
    return graph, expected_inputs(example, fakes)
