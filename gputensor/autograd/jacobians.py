"""Products with a Jacobian from either side, and whole Jacobians.

Forward mode has no rules of its own. A backward pass is a linear function of its seeds, the
Jacobian's transpose, so the backward pass of that is the Jacobian itself.
"""

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gputensor.autograd.functional import Chosen, Recording
from gputensor.autograd.trees import with_leaves
from gputensor.autograd.vmap import Randomness, check_callable, vmap
from gputensor.core.batched import mapping
from gputensor.core.concurrency import setting
from gputensor.core.errors import ArgumentError, AutogradError, KindError
from gputensor.core.tensor import TensorImpl
from gputensor.ops import checks
from gputensor.ops.batching.rules import moved
from gputensor.ops.bind import uncompiled
from gputensor.ops.indexing.joining import band
from gputensor.ops.indexing.views import in_shape
from gputensor.ops.pointwise.elementwise import contiguous, filled


def _record(op: str, f: Callable[[Any], Any], arguments: Any, has_aux: bool) -> Recording:
    """A compiled function's backward can be neither batched nor differentiated."""
    with uncompiled():
        return Recording(op, f, arguments, has_aux)


def _transposed(op: str, run: Recording) -> Recording:
    """The backward pass, whose `gradients` take the variables' tangents to the outputs'."""
    return _record(op, run.gradients, [filled(y, 0) for y in run.outputs], False)


def _matched(op: str, what: str, given: Any, like: Any) -> list[TensorImpl]:
    """The leaves of `given`, in the order of those of `like`, whose form it must have."""
    if isinstance(like, TensorImpl):
        checks.check_tensor(op, given, what=f"each {what}")
        checks.check_same_dtype(op, like, given)
        checks.check_same_device(op, like, given)
        checks.check_same_shape(op, like, given, f"a {what} has the shape of its tensor")
        return [given]
    if isinstance(like, dict) and isinstance(given, dict) and like.keys() == given.keys():
        pairs = [(given[key], like[key]) for key in like]
    elif isinstance(like, Sequence) and isinstance(given, list | tuple) and len(like) == len(given):
        pairs = list(zip(given, like))
    else:
        raise KindError(
            f"{op}: needs a {what} for each item of a {type(like).__name__} of {len(like)}, in the "
            f"same form, not {checks.describe(given)}"
        )
    return [leaf for pair in pairs for leaf in _matched(op, what, *pair)]


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from a gradient of that to a tuple of the primals'.

    Arguments and results are Float tensors, or lists, tuples and dicts of them. With `has_aux`,
    func gives `(result, aux)`, and aux comes third.
    """
    check_callable("vjp", func)
    run = _record("vjp", lambda arguments: func(*arguments), primals, has_aux)

    def pull_back(cotangents: Any, retain_graph: bool = True) -> Any:
        seeds = _matched("vjp", "cotangent", cotangents, run.result)
        return with_leaves(primals, run.gradients(seeds, retain_graph))

    return (run.result, pull_back, run.aux)[: 3 if has_aux else 2]


def jvp(
    func: Callable[..., Any],
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative in the direction of `tangents`: forward mode.

    With `strict`, a result that does not depend on the primals raises. With `has_aux`, func gives
    `(result, aux)`, and aux comes third.
    """
    check_callable("jvp", func)
    if not (isinstance(primals, tuple) and isinstance(tangents, tuple)):
        raise KindError("jvp: primals and tangents must be tuples, as in jvp(f, (x,), (v,))")
    run = _record("jvp", lambda arguments: func(*arguments), primals, has_aux)
    seeds = _matched("jvp", "tangent", tangents, primals)
    if strict and not all(map(run.depends_on_variables, run.outputs)):
        raise AutogradError("jvp: a result does not depend on the primals, and strict is True")
    pushed = with_leaves(run.result, _transposed("jvp", run).gradients(seeds))
    return (run.result, pushed, run.aux)[: 3 if has_aux else 2]


def _rows(run: Recording, number: int, chunk_size: int | None = None) -> list[TensorImpl]:
    """Each variable's gradients by the elements of one output, along dim 0."""
    y = run.outputs[number]
    count = prod(y.shape)
    basis = band((count, count), 0, 0, y.dtype, y.device, y.is_meta)

    def row(seed: TensorImpl) -> Any:
        return run.gradients([seed if n == number else None for n in range(len(run.outputs))])

    rows: list[TensorImpl] = vmap(row, chunk_size=chunk_size)(in_shape(basis, (count, *y.shape)))
    return rows


def _assembled(chosen: Chosen, run: Recording, blocks: Sequence[Any], has_aux: bool) -> Any:
    """From a block for each output and variable."""
    jacobians = [
        chosen.arranged([in_shape(b, (*y.shape, *x.shape)) for b, x in zip(row, run.variables)])
        for row, y in zip(blocks, run.outputs)
    ]
    whole = with_leaves(run.result, jacobians)
    return (whole, run.aux) if has_aux else whole


def jacrev(
    func: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives func's Jacobian, of shape `(*result.shape, *argument.shape)`.

    It runs backward for all the result's elements at once, or for `chunk_size` at a time.
    `argnums` and `has_aux` are as in `gt.grad`. Nested results hold the nested arguments' blocks.
    """
    check_callable("jacrev", func)

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen = Chosen("jacrev", func, argnums, args, kwargs)
        run = _record("jacrev", chosen, chosen.arguments, has_aux)
        blocks = [_rows(run, number, chunk_size) for number in range(len(run.outputs))]
        return _assembled(chosen, run, blocks, has_aux)

    return jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    randomness: Randomness = "error",
) -> Callable[..., Any]:
    """Like `jacrev`, in forward mode: cheaper where the arguments are smaller than the results.

    func runs once. Random draws in it raise, unless `randomness` is "same".
    """
    check_callable("jacfwd", func)
    if randomness not in ("error", "same"):
        raise ArgumentError(
            f"jacfwd: randomness must be 'error' or 'same', not {randomness!r}; for a draw in each "
            "column, use gt.vmap over gt.jvp"
        )

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen = Chosen("jacfwd", func, argnums, args, kwargs)
        forbids = "jacfwd" if randomness == "error" else mapping.forbids_draws
        with setting(mapping, forbids_draws=forbids):
            run = _record("jacfwd", chosen, chosen.arguments, has_aux)
        linear = _transposed("jacfwd", run)
        columns = [_rows(linear, number) for number in range(len(run.variables))]
        blocks = [
            [contiguous(moved(column[n], 0, len(y.shape))) for column in columns]
            for n, y in enumerate(run.outputs)
        ]
        return _assembled(chosen, run, blocks, has_aux)

    return jacobian


def hessian(func: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives func's second derivatives: `jacfwd(jacrev(func))`."""
    return jacfwd(jacrev(func, argnums), argnums)
