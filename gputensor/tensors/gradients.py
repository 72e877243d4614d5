"""A Float tensor's place in the graph."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

from gputensor.autograd.engine import root_of, sorted_nodes
from gputensor.autograd.grad_store import GradStore, backward
from gputensor.core.errors import AutogradError, warn_if_dropped
from gputensor.core.tensor import Node, TensorImpl

Store = TypeVar("Store", bound=GradStore[Any])


class Differentiable(TensorImpl, Generic[Store]):
    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded. Assigning to it is `set_requires_grad`."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.set_requires_grad(mode)

    def set_requires_grad(self, mode: bool) -> Self:
        """Say whether this leaf gets a gradient, and give it back."""
        if self._node is None:
            if mode:
                self._base = None  # a leaf's history is its own, even if it began as a view
            else:
                self._moved_from = None
            self._requires_grad = bool(mode)
        elif not mode:
            raise AutogradError(
                f"set_requires_grad: this is the result of {self._node.name}, not a leaf; "
                "use detach()"
            )
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """`set_requires_grad`."""
        return self.set_requires_grad(requires_grad)

    def backward(
        self, grad: Self | None = None, retain_graph: bool = False, create_graph: bool = False
    ) -> Store:
        """The gradients of the leaves that require grad, seeded with `grad` or with ones.

        What the graph saved is freed as it goes, unless `retain_graph` is set. With
        `create_graph` the gradients can be differentiated in turn.
        """
        store: Any = GradStore()
        backward(self, grad, store, retain_graph, create_graph)
        warn_if_dropped(
            "backward", "tensors have no .grad here, so write optimizer.step(loss.backward())"
        )
        out: Store = store
        return out

    def backward_into(
        self, store: Store, grad: Self | None = None, retain_graph: bool = False
    ) -> Store:
        """`backward`, adding to the gradients in `store`, which it gives back."""
        backward(self, grad, store, retain_graph, create_graph=False)
        return store

    def sorted_nodes(self) -> list[Node]:
        """The graph: this tensor's node first, and each node before its inputs."""
        return sorted_nodes(root_of(self))
