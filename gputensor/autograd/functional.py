"""Gradients as functions of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gputensor.autograd import engine
from gputensor.autograd.trees import map_leaves
from gputensor.core.dtypes import Kind
from gputensor.core.errors import AutogradError, IndexRangeError
from gputensor.core.grad_mode import mode, set_grad_enabled
from gputensor.core.graph import deferring, edge_of, is_stale, tracked
from gputensor.core.layout import MAX_PIECES
from gputensor.core.tensor import Floats, Node, TensorImpl, alias, tensor_ids
from gputensor.ops.checks import as_ints, check_tensor
from gputensor.ops.indexing import views
from gputensor.ops.pointwise.elementwise import copy, filled


def value_and_grad(
    f: Callable[..., Floats], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Floats, Any]]:
    """A function that gives f's value, and the gradient of its sum by f's first argument.

    That argument is a Float tensor, or lists, tuples and dicts of them, and the gradient has the
    same form. `argnums` picks another argument, or a tuple of them. The results can be
    differentiated again wherever they depend on a tensor that requires grad.
    """
    numbers = as_ints("grad", "argnums", argnums, MAX_PIECES)

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Floats, Any]:
        arguments = list(args)
        variables: dict[int, Node | None] = {}
        own_leaves: list[TensorImpl] = []
        witnesses: list[TensorImpl] = []  # views that go out of date if f writes to its argument

        def as_variable(x: Any) -> TensorImpl:
            check_tensor("grad", x, Kind.FLOAT, "an argument to differentiate by")
            variable: TensorImpl = views.reshape(x, x.shape, "grad") if tracked(x) else alias(x)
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
        first_id = next(tensor_ids)
        # This graph is used at once, so a checkpoint around the call has nothing to defer.
        with set_grad_enabled(True), deferring(None):
            value = f(*arguments, **kwargs)
        if any(map(is_stale, witnesses)):
            raise AutogradError(
                "grad: the function wrote in place to an argument that it is differentiated by; "
                "write to a copy()"
            )
        check_tensor("grad", value, Kind.FLOAT, "the function's result")

        nodes = engine.sorted_nodes(engine.root_of(value))
        made_within = [n._leaf for n in nodes if n._leaf is not None and n.id > first_id]
        engine.check_not_moved("grad", made_within, variables)
        targets = {node for node in variables.values() if node}
        nested = mode.enabled and any(engine.is_live_leaf(n) and n not in targets for n in nodes)
        found: dict[Node | None, TensorImpl] = {}
        if nodes:
            seed = engine.seed_for(value, None)
            engine.propagate(
                nodes, seed, targets, found.__setitem__, retain_graph=False, create_graph=nested
            )
        for leaf in own_leaves:  # so that an outer backward does not count them among its own
            leaf._requires_grad = False

        def gradient(variable: TensorImpl) -> TensorImpl:
            total = found.get(variables[variable._id])
            return filled(variable, 0) if total is None else copy(total)

        grads = tuple(map_leaves(gradient, arguments[number]) for number in numbers)
        result = value if nested else alias(value)
        return result, grads if isinstance(argnums, Sequence) else grads[0]

    return differentiated


def grad(f: Callable[..., Floats], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value. `gt.grad(gt.grad(f))` is the second derivative."""
    both = value_and_grad(f, argnums)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient
