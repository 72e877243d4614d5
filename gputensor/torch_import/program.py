"""A model's exports for training and for evaluation, and a call of the one that applies."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from gputensor.autograd.custom import custom_op
from gputensor.core.device import Device, StandIn
from gputensor.core.errors import AutogradError, ExportError, FormatError, KindError
from gputensor.core.tensor import empty
from gputensor.core.tracing import traced_by, tracing
from gputensor.nn.layers import Linear
from gputensor.nn.module import Module
from gputensor.tensors import Tensor
from gputensor.torch_import import inputs
from gputensor.torch_import.graph import EFFECTS, Graph, Node, Ref
from gputensor.torch_import.inputs import Expected, Path
from gputensor.torch_import.rewrites import Rewriter
from gputensor.torch_import.running import Runner

_FORMAT = 1  # of pickles
_MOST_RUNNERS = 16


@dataclasses.dataclass(init=False, repr=False, eq=False)  # so that gt.compile can return it
class ModelOutput(Mapping[str, Any]):
    """An imported model's result, read by attribute, key or position as transformers' are.

    A field that is None is only an attribute.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, key: str | int | slice) -> Any:
        present = {name: vars(self)[name] for name in self}
        return present[key] if isinstance(key, str) else tuple(present.values())[key]

    def to_tuple(self) -> tuple[Any, ...]:
        """The fields that are not None."""
        return tuple(self[:])

    def __repr__(self) -> str:
        return f"ModelOutput({', '.join(f'{name}={self[name]!r}' for name in self)})"


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """Stands in a result for an object that is neither a tensor nor a container, as a cache is."""

    class_name: str


class Export(NamedTuple):
    graph: Graph
    expected: Expected
    template: Any  # the result, with a `Ref` to its place among the outputs for each tensor
    custom_backward: list[str]  # what the model has of its own for the backward pass


class Program:
    """What an imported module runs. It never changes, so copies of the module share it.

    Args:
        exports: by the value of `training`; or why the model could not be exported in that mode.
        fixed: the example's arguments that are no tensors.
        layers: the names of the Linear layers, by those of their weight and bias.
        ties: the names of each tensor that has several.
    """

    def __init__(
        self,
        exports: dict[bool, Export | str],
        signature: inspect.Signature,
        fixed: dict[Path, Any],
        layers: dict[tuple[str, str | None], list[str]],
        ties: list[list[str]],
    ) -> None:
        self._exports, self._signature, self._fixed = exports, signature, fixed
        self._layers, self._ties = layers, ties
        self._runners: dict[Any, Runner] = {}
        self._constants: dict[Tensor, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._exports, self._signature, self._fixed, self._layers, self._ties
        return restore, (_FORMAT, *state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self

    def call(self, modules: dict[str, Module], args: Any, kwargs: Any) -> Any:
        """`modules` holds the modules that the PyTorch model had, by name."""
        evaluating = frozenset(name for name, module in modules.items() if not module.training)
        export = self._export(len(evaluating) < len(modules))
        named = inputs.named_arguments(self._signature, args, kwargs)
        given = dict(inputs.leaves_by_path(named))
        inputs.check_arguments(given, export.expected.tensors, self._fixed)
        tensors = export.expected.check(given)
        for first, *others in self._ties:
            for other in others:
                if _weight(modules, other) is not _weight(modules, first):
                    raise KindError(
                        f"from_torch: {first} and {other} were exported as one tensor, and must "
                        "stay tied; untie them in the PyTorch model, before the import"
                    )
        device = (tensors or [*modules[""].parameters(), *modules[""].buffers()])[0].device
        move = partial(self._moved, device)
        outputs = self._runner(modules, evaluating).run(
            device,
            {
                "input": tensors.__getitem__,
                "weight": partial(_weight, modules),
                "constant": move,
                "layer": lambda name, x: modules[name](x),
                "mask": lambda mask, *parts: mask.combined(device, move, *parts),
            },
        )
        if export.custom_backward:
            outputs = [_without_gradient(x, export.custom_backward) for x in outputs]
        return _filled(export.template, outputs)

    def _export(self, training: bool) -> Export:
        if isinstance(export := self._exports[training], str):
            other = "eval" if training else "train"
            raise ExportError(f"{export}\n\nThe imported model can still run after {other}().")
        return export

    def _runner(self, modules: dict[str, Module], evaluating: frozenset[str]) -> Runner:
        names = [name for names in self._layers.values() for name in names]
        plain = frozenset(
            n for n in names if type(modules[n]) is Linear and modules[n]._call_hooks is None
        )
        key = evaluating, plain, tracing.tracer is not None
        if (runner := self._runners.get(key)) is None:
            graph = self._export(len(evaluating) < len(modules)).graph
            if 0 < len(evaluating) < len(modules):
                graph = _partly_evaluating(graph, self._export(False).graph, evaluating)
            runner = Runner(Rewriter(graph, self._layers, *key[1:]).rewritten())
            self._runners = dict([*self._runners.items(), (key, runner)][-_MOST_RUNNERS:])
        return runner

    def _moved(self, device: Device, constant: Tensor) -> Tensor:
        moved = self._constants.get(constant, constant)
        if moved.device is not device:
            with traced_by(None):
                is_dry = isinstance(device, StandIn)
                moved = self._constants[constant] = (
                    empty(constant.shape, constant.dtype, device, meta=not is_dry)
                    if constant.is_meta
                    else constant.to(device)
                )
        return moved


def restore(format: int, *state: Any) -> Program:
    """Stored pickles name this function, so it may never move."""
    if format != _FORMAT:
        raise FormatError(f"this imported model is in format {format}; upgrade gputensor")
    return Program(*state)


def _weight(modules: dict[str, Module], name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    weight = getattr(modules[owner], attribute, None)
    if not isinstance(weight, Tensor):
        raise KindError(
            f"from_torch: the model's code reads {name} itself, and the "
            f"{type(modules[owner]).__name__} there has no such tensor; leave that layer out of "
            "the targets of LoRA or nf4"
        )
    return weight


def _partly_evaluating(training: Graph, evaluation: Graph, modules: frozenset[str]) -> Graph:
    """The training graph, with the settings of the other in the ops of these modules.

    That is exact if the graphs have the same ops, wired alike, as with dropout and batch norm.
    """
    ours, theirs = (graph.pruned(EFFECTS - {"write"}).nodes for graph in (training, evaluation))
    ids = dict(zip(theirs, ours))

    def renumbered(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(renumbered, value))
        return Ref(ids[value.id]) if type(value) is Ref else value

    def wiring(node: Node) -> Any:
        return node.op, node.module, list(node.refs())

    nodes = dict(training.nodes)
    for id, node in zip(ours, theirs.values()):
        kwargs = {key: renumbered(value) for key, value in node.kwargs.items()}
        node = node._replace(args=renumbered(node.args), kwargs=kwargs)
        if wiring(node) != wiring(ours[id]):
            break
        nodes[id] = node if node.module in modules else ours[id]
    else:
        is_same = len(ours) == len(theirs) == len(evaluation.nodes)
        if is_same and renumbered(evaluation.outputs) == training.outputs:
            kept = {i: n for i, n in nodes.items() if n.op != "write" or n.module not in modules}
            return Graph(kept, training.outputs)
    raise ExportError(
        f"from_torch: {min(modules, key=len) or 'the model'} is in eval mode and other modules are "
        "not. Its ops differ between the two modes, so call train() or eval() on all of it"
    )


def _without_gradient(x: Any, causes: list[str]) -> Any:
    def refuse(*_: Any) -> Any:
        raise AutogradError(
            f"from_torch: the model has its own code for the backward pass ({', '.join(causes)}), "
            "which torch.export drops, so its gradients would be wrong; write that part with "
            "plain ops and detach(), or turn gradient checkpointing off"
        )

    if isinstance(x, Tensor) and x.requires_grad:
        return custom_op(lambda x: (x.clone(), ()), refuse, name="from_torch")(x)
    return x


def _filled(template: Any, outputs: list[Any]) -> Any:
    if isinstance(template, ModelOutput):
        return ModelOutput(**_filled(vars(template), outputs))
    if isinstance(template, dict):
        return {key: _filled(item, outputs) for key, item in template.items()}
    if isinstance(template, list | tuple):
        kind = type(template)
        return getattr(kind, "_make", kind)([_filled(item, outputs) for item in template])
    return outputs[template.id] if type(template) is Ref else template
