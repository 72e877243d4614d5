"""The graph for a model with only some of its modules in eval mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gputensor.core.errors import ExportError
from gputensor.torch_import.graph import KEPT, Export, Graph, Node, Ref, resolved


def mixed(train: Export, eval: Export, modes: Mapping[str, bool]) -> Graph:
    """Each op gets its settings from the graph for its own module's mode.

    That needs two graphs with the same ops, wired alike, as with dropout and batch norm.
    """
    training, evaluation = train.graph, eval.graph
    ours, theirs = (graph.pruned(KEPT - {"write"}).nodes for graph in (training, evaluation))
    refs = {other: Ref(id) for other, id in zip(theirs, ours)}
    if train.flags != eval.flags or not len(ours) == len(theirs) == len(evaluation.nodes):
        raise _refusal("", modes)
    if resolved(evaluation.outputs, refs.get) != training.outputs:
        raise _refusal("", modes)
    nodes = dict(training.nodes)
    for (id, node), other in zip(ours.items(), theirs.values()):
        kwargs = {key: resolved(value, refs.get) for key, value in other.kwargs.items()}
        other = other._replace(args=resolved(other.args, refs.get), kwargs=kwargs)
        if _wiring(node) != _wiring(other):
            raise _refusal("", modes)
        if _settings(node) != _settings(other) and not _is_training(node.module, modes):
            nodes[id] = other
    for id, node in training.nodes.items():
        if node.op == "write" and not _is_training(node.module, modes):
            del nodes[id]
    return Graph(nodes, training.outputs)


def _wiring(node: Node) -> Any:
    return node.op, node.module, list(node.refs())


def _settings(node: Node) -> Any:
    """As text, in which NaN equals itself. A weight or a constant belongs to the whole model."""
    if node.op == "constant":
        return node.dtype, node.shape, node.args[0].is_meta or node.args[0].to_bytes()
    return repr(node)


def _is_training(module: str, modes: Mapping[str, bool]) -> bool:
    """An op of a module may come from a method of any module within it, so all must agree."""
    prefix = module and f"{module}."
    found = {mode for name, mode in modes.items() if f"{name}.".startswith(prefix)}
    if len(found) != 1:
        raise _refusal(module, modes)
    return found.pop()


def _refusal(module: str, modes: Mapping[str, bool]) -> ExportError:
    inside = [name for name, mode in modes.items() if not mode and name.startswith(module)]
    whole = module or "the model"
    return ExportError(
        f"from_torch: {min(inside, key=len, default='') or 'the model'} is in eval mode, and other "
        f"parts of {whole} are not. Its code depends on the mode in a way that cannot be told "
        f"apart by module, so call train() or eval() on all of {whole}"
    )
