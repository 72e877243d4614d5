"""An exported program as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gputensor.core.dtypes import AnyDType
from gputensor.torch_import.inputs import Expected

STATEFUL = {"batch_norm.default", "instance_norm.default"}  # which update their statistics
# These stay even if nothing reads their result. A "layer" may have a hook.
EFFECTS = {"write", "check", "layer", *STATEFUL}
# Until the rewrites, any Linear might become a "layer".
KEPT = {"linear.default", *EFFECTS}


@dataclass(frozen=True)
class Ref:
    """The result of the node with this id."""

    id: int


class Node(NamedTuple):
    """One op, which changes none of its arguments unless it is in `EFFECTS`.

    `op` is a key of `aten.TABLE`, or one that `Program.call` provides: "input", "weight",
    "constant", "layer" or "mask". An argument is a `Ref`, a plain value, or a list of those.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = {}
    dtype: AnyDType | None = None  # of the result, if that is one tensor
    shape: tuple[int | None, ...] | None = None  # None for a size that varies
    module: str = ""  # the name of the module whose code it came from
    grad: bool = True  # false inside `torch.no_grad()`
    autocast: bool = True  # false inside a `torch.autocast` block, which settles the dtypes

    def refs(self) -> Iterator[int]:
        return refs_in([*self.args, *self.kwargs.values()])


class Graph(NamedTuple):
    nodes: dict[int, Node]  # in the order in which they run
    outputs: list[Any]

    def pruned(self, effects: Iterable[str]) -> Graph:
        """Without the nodes that lead to no output and no effect."""
        wanted, effects = set(refs_in(self.outputs)), set(effects)
        for id, node in reversed(self.nodes.items()):
            if id in wanted or node.op in effects:
                wanted.update((id, *node.refs()))
        return Graph({id: node for id, node in self.nodes.items() if id in wanted}, self.outputs)


class Export(NamedTuple):
    graph: Graph
    expected: Expected
    template: tuple[Any, ...]  # of the result, from `results.template_of`
    custom_backward: list[str]  # what the model has of its own for the backward pass
    flags: list[bool]  # that its modules were called with, since one may stand for the mode


def refs_in(value: Any) -> Iterator[int]:
    if type(value) is Ref:
        yield value.id
    elif type(value) in (list, tuple):
        for item in value:
            yield from refs_in(item)


def resolved(value: Any, read: Callable[[int], Any]) -> Any:
    """With what `read` gives for its id in place of each `Ref`."""
    if type(value) is Ref:
        return read(value.id)
    if type(value) in (list, tuple):
        return type(value)([resolved(item, read) for item in value])
    return value
