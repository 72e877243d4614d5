"""Gradients as functions of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gputensor.autograd import engine
from gputensor.autograd.trees import leaves_in, map_leaves, with_leaves
from gputensor.core.batched import mapping
from gputensor.core.dtypes import Kind
from gputensor.core.errors import AutogradError, IndexRangeError, KindError
from gputensor.core.grad_mode import mode, set_grad_enabled
from gputensor.core.graph import deferring, edge_of, is_stale, record_vjp, tracked
from gputensor.core.layout import MAX_PIECES
from gputensor.core.tensor import Floats, Node, TensorImpl, alias, empty, tensor_ids
from gputensor.ops.batching.levels import per_sample
from gputensor.ops.checks import as_ints, check_tensor, describe, is_float_tensor
from gputensor.ops.indexing import views
from gputensor.ops.pointwise.elementwise import copy, filled


class Recording:
    """One run of `f(arguments)`, whose graph leads from its `variables` to its `outputs`.

    `result` and `aux` keep their history only if they depend on some other tensor that requires
    grad, and so do the gradients. That is how transforms nest.
    """

    def __init__(self, op: str, f: Callable[[Any], Any], arguments: Any, has_aux: bool) -> None:
        self._op = op
        self._own_leaves: list[TensorImpl] = []
        self._witnesses: list[TensorImpl] = []  # views that go out of date if f writes to one
        sources = list(map(self._source, leaves_in(arguments)))
        try:
            # A checkpoint around the call would have to run it again within its own backward.
            with set_grad_enabled(True), deferring(None):
                each = [per_sample(x, mapping.active) for x in sources]
                self.variables = [views.reshape(x, x.shape, op) for x in each]
                self._targets = list(map(edge_of, self.variables))
                first_id = next(tensor_ids)
                returned = f(with_leaves(arguments, self.variables))
            result, aux = self._parts(returned, has_aux)
            self.outputs = list(map(_as_it_is, leaves_in(result)))
            self._nodes = _nodes_behind(self.outputs)
            made_within = [n._leaf for n in self._nodes if n._leaf is not None and n.id > first_id]
            engine.check_not_moved(op, made_within, {x._id for x in self.variables})
        finally:
            for leaf in self._own_leaves:  # so that an outer backward does not count them
                leaf._requires_grad = False
        self.result = result if _is_nested(self._nodes) else map_leaves(alias, result)
        is_nested = has_aux and _is_nested(_nodes_behind(leaves_in(aux)))
        self.aux = aux if is_nested else map_leaves(_constant, aux)

    def _source(self, x: Any) -> TensorImpl:
        check_tensor(self._op, x, Kind.FLOAT, "an argument to differentiate by")
        if tracked(x):
            self._witnesses.append(views.reshape(x, x.shape))
            return x  # type: ignore[no-any-return]
        self._own_leaves.append(leaf := alias(x))
        leaf._requires_grad = True
        return leaf  # type: ignore[no-any-return]

    def _parts(self, returned: Any, has_aux: bool) -> tuple[Any, Any]:
        if any(map(is_stale, self._witnesses)):
            raise AutogradError(
                f"{self._op}: the function wrote in place to an argument that it is differentiated "
                "by; write to a copy()"
            )
        if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
            raise KindError(
                f"{self._op}: with has_aux the function must give (result, aux), not "
                f"{describe(returned)}"
            )
        result, aux = returned if has_aux else (returned, None)
        for x in leaves_in(result):
            check_tensor(self._op, x, Kind.FLOAT, "the function's result")
        return result, aux

    def depends_on_variables(self, output: TensorImpl) -> bool:
        return not set(self._targets).isdisjoint(engine.sorted_nodes(output._node))

    def gradients(self, seeds: Sequence[TensorImpl | None], retain_graph: bool = True) -> list[Any]:
        """Each variable's, from a gradient or None for each output."""
        pairs = [(y, seed) for y, seed in zip(self.outputs, seeds) if seed is not None and y._node]
        found: dict[Node | None, TensorImpl] = {}
        if pairs:
            outputs, given = zip(*pairs)
            root = _joint(outputs, lambda *_: given)
            assert root._node is not None
            engine.propagate(
                [root._node, *self._nodes],
                alias(root),
                {node for node in self._targets if node},
                found.__setitem__,
                retain_graph=retain_graph,
                create_graph=_is_nested(self._nodes) or tracked(*given),
            )
        return [
            copy(found[node]) if node in found else filled(x, 0)
            for x, node in zip(self.variables, self._targets)
        ]


def _as_it_is(x: TensorImpl) -> TensorImpl:
    """With its present history, which a later write to x leaves alone."""
    held = alias(x)
    held._node = engine.root_of(x)
    held._requires_grad = held._node is not None
    return held


def _constant(value: Any) -> Any:
    return alias(value) if isinstance(value, TensorImpl) and value._requires_grad else value


def _joint(tensors: Sequence[TensorImpl], vjp: Any) -> TensorImpl:
    root: TensorImpl = empty((), tensors[0]._dtype, tensors[0].device, meta=True)
    record_vjp("grad", root, tensors, vjp)
    return root


def _nodes_behind(values: Sequence[Any]) -> list[Node]:
    tensors = list(filter(is_float_tensor, values))
    return engine.sorted_nodes(_joint(tensors, None)._node)[1:] if tensors else []


def _is_nested(nodes: Sequence[Node]) -> bool:
    return mode.enabled and any(map(engine.is_live_leaf, nodes))


class Chosen:
    """A call of f as a function of the arguments that `argnums` names."""

    def __init__(self, op: str, f: Any, argnums: Any, args: Any, kwargs: Any) -> None:
        numbers = as_ints(op, "argnums", argnums, MAX_PIECES)
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise IndexRangeError(f"{op}: argnums is {argnums}, with {len(args)} arguments given")
        self._f, self._args, self._kwargs = f, args, kwargs
        self._numbers = [number % len(args) for number in numbers]
        self._is_many = isinstance(argnums, Sequence)
        self.arguments = {number: args[number] for number in self._numbers}

    def __call__(self, arguments: dict[int, Any]) -> Any:
        return self._f(*[arguments.get(n, x) for n, x in enumerate(self._args)], **self._kwargs)

    def arranged(self, leaves: Sequence[Any]) -> Any:
        """Something for each leaf of the arguments, in the form that `argnums` asks for."""
        by_number = with_leaves(self.arguments, leaves)
        chosen = tuple(by_number[number] for number in self._numbers)
        return chosen if self._is_many else chosen[0]


def value_and_grad(
    f: Callable[..., Floats | tuple[Floats, Any]],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives f's value, and the gradient of its sum by f's first argument.

    That argument is a Float tensor, or lists, tuples and dicts of them, and the gradient has the
    same form. `argnums` picks another argument, or a tuple of them. The results can be
    differentiated again wherever they depend on a tensor that requires grad. With `has_aux`, f
    gives `(value, aux)`, and this gives `((value, aux), gradient)`.
    """
    as_ints("grad", "argnums", argnums, MAX_PIECES)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = Chosen("grad", f, argnums, args, kwargs)
        run = Recording("grad", chosen, chosen.arguments, has_aux)
        check_tensor("grad", run.result, Kind.FLOAT, "the function's result")
        grads = chosen.arranged(run.gradients([filled(run.result, 1)], retain_graph=False))
        return (run.result, run.aux) if has_aux else run.result, grads

    return differentiated


def grad(
    f: Callable[..., Floats | tuple[Floats, Any]],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value. `gt.grad(gt.grad(f))` is the second derivative.

    With `has_aux`, f gives `(value, aux)`, and this gives `(gradient, aux)`.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient
