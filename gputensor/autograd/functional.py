"""Gradients as functions of functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from copy import copy as shallow_copy
from typing import TYPE_CHECKING, Any

from gputensor.autograd.engine import is_live_leaf, propagate, root_of, seed_for, sorted_nodes
from gputensor.core.dtypes import Kind
from gputensor.core.errors import AutogradError, IndexRangeError
from gputensor.core.grad_mode import mode, set_grad_enabled
from gputensor.core.graph import Node, deferring, edge_of, is_stale, tracked
from gputensor.core.layout import MAX_PIECES
from gputensor.core.record import Record, alias
from gputensor.ops import views
from gputensor.ops.checks import as_ints, check_tensor
from gputensor.ops.elementwise import copy, filled

if TYPE_CHECKING:
    from gputensor.tensors import FloatTensor


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to whatever lies inside nested lists, tuples and dicts."""
    if isinstance(tree, dict):
        mapped = shallow_copy(tree)  # which keeps a subclass, and a defaultdict's factory
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)


def value_and_grad(
    f: Callable[..., FloatTensor], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[FloatTensor, Any]]:
    """A function that gives f's value, and the gradient of its sum by f's first argument.

    That argument is a Float tensor, or lists, tuples and dicts of them, and the gradient has the
    same form. `argnums` picks another argument, or a tuple of them. The results can be
    differentiated again wherever they depend on a tensor that requires grad.
    """
    numbers = as_ints("grad", "argnums", argnums, MAX_PIECES)

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[FloatTensor, Any]:
        arguments = list(args)
        variables: dict[int, Node | None] = {}
        own_leaves: list[Record] = []
        witnesses: list[Record] = []  # views that go out of date if f writes to its argument

        def as_variable(x: Any) -> Record:
            check_tensor("grad", x, Kind.FLOAT, "an argument to differentiate by")
            variable: Record = views.reshape(x, x.shape, "grad") if tracked(x) else alias(x)
            if not variable._requires_grad:
                variable._requires_grad = True
                own_leaves.append(variable)
            else:
                witnesses.append(views.reshape(x, x.shape))
            variables[variable._id] = edge_of(variable)
            return variable

        if not all(-len(args) <= number < len(args) for number in numbers):
            raise IndexRangeError(f"grad: argnums is {argnums}, with {len(args)} arguments given")
        for number in {number % len(args) for number in numbers}:
            arguments[number] = map_leaves(as_variable, args[number])
        # This graph is used at once, so a checkpoint around the call has nothing to defer.
        with set_grad_enabled(True), deferring(None):
            value = f(*arguments, **kwargs)
        if any(map(is_stale, witnesses)):
            raise AutogradError(
                "grad: the function wrote in place to an argument that it is differentiated by; "
                "write to a copy()"
            )
        check_tensor("grad", value, Kind.FLOAT, "the function's result")

        nodes = sorted_nodes(root_of(value))
        targets = {node for node in variables.values() if node}
        nested = mode.enabled and any(is_live_leaf(n) and n not in targets for n in nodes)
        found: dict[Node | None, Record] = {}
        if nodes:
            seed = seed_for(value, None)
            propagate(
                nodes, seed, targets, found.__setitem__, retain_graph=False, create_graph=nested
            )
        for leaf in own_leaves:  # so that an outer backward does not count them among its own
            leaf._requires_grad = False

        def gradient(variable: Record) -> Record:
            total = found.get(variables[variable._id])
            return filled(variable, 0) if total is None else copy(total)

        grads = tuple(map_leaves(gradient, arguments[number]) for number in numbers)
        result = value if nested else alias(value)
        return result, grads if isinstance(argnums, Sequence) else grads[0]

    return differentiated


def grad(f: Callable[..., FloatTensor], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value. `gt.grad(gt.grad(f))` is the second derivative."""
    both = value_and_grad(f, argnums)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient
