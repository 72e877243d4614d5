"""`gt.custom_op`: an op whose gradient the user writes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from gputensor.autograd.trees import leaves_in, map_leaves
from gputensor.core.batched import Level, levels_of, mapping
from gputensor.core.concurrency import setting
from gputensor.core.dispatch import observing
from gputensor.core.errors import AutogradError, DTypeError, KindError, ShapeError
from gputensor.core.grad_mode import mode
from gputensor.core.graph import edge_of, record_vjp, record_vjp_of_many, tracked
from gputensor.core.tensor import TensorImpl, alias, empty, storage_serials
from gputensor.core.tracing import tracing
from gputensor.ops.batching.interceptor import rule_for
from gputensor.ops.batching.levels import per_sample, per_sample_if_tracked, stacked, unstacked
from gputensor.ops.bind import bind
from gputensor.ops.checks import check_same_device, describe, is_float_tensor
from gputensor.ops.op import Op, tensors_in
from gputensor.ops.pointwise.elementwise import contiguous, copy, filled

P = ParamSpec("P")
T = TypeVar("T")


def custom_op(
    forward: Callable[P, tuple[T, tuple[Any, ...]]],
    backward: Callable[..., Any],
    *,
    name: str | None = None,
    higher_order: bool = False,
    batchable: bool = False,
) -> Callable[P, T]:
    """A function that runs `forward`, and whose gradient is `backward`.

    `forward(*args)` gives `(result, saved)`: a tensor or a tuple of them, and a tuple of what
    backward needs. `backward(grad, *saved)` gets a contiguous grad in the result's form, and gives
    one gradient for each argument; None for those that are no Float tensors, or nothing at the end.
    A second derivative raises, unless `higher_order` promises that backward is differentiable.
    `gt.vmap` maps both functions op by op, unless `batchable` promises that they take tensors with
    one more dim in front, and treat its entries apart; a kernel of your own needs that.
    """
    for role, function in (("forward", forward), ("backward", backward)):
        if not callable(function):
            raise KindError(f"custom_op: {role} must be a function, not {describe(function)}")
    return _CustomOp(forward, backward, name, higher_order, batchable)


class CustomCall(Op):
    """Its inputs are the user's op and its arguments, of which the last have these `keywords`."""

    name: str
    keywords: tuple[str, ...]

    def apply(self, *inputs: Any) -> Any:
        return inputs[0].run(inputs[1:], self.keywords)


@rule_for(CustomCall)
def _batched_call(op: CustomCall, level: Level, custom: Any, *given: Any) -> Any:
    if not custom.batchable:
        return op.apply(custom, *given)
    return _on_stacks(partial(bind, op, custom), [level], given)


def _on_stacks(function: Callable[..., Any], levels: Sequence[Level], given: Sequence[Any]) -> Any:
    if not levels:
        return function(*given)
    *outer, level = levels

    def each_tensor(change: Callable[[TensorImpl], TensorImpl], tree: Any) -> Any:
        return map_leaves(lambda x: change(x) if isinstance(x, TensorImpl) else x, tree)

    def stack(x: TensorImpl) -> TensorImpl:
        return contiguous(stacked(x, level))

    def unstack(x: TensorImpl) -> TensorImpl:
        if x.shape[:1] != (level.size,):
            raise ShapeError(
                f"vmap: a batchable op must keep the first dim, of {level.size}, and it gave shape "
                f"{x.shape}"
            )
        return unstacked(x, level)

    return each_tensor(unstack, _on_stacks(function, outer, each_tensor(stack, given)))


class _CustomOp(Generic[P, T]):
    def __init__(
        self,
        forward: Callable[P, Any],
        backward: Any,
        name: str | None,
        higher_order: bool,
        batchable: bool,
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.__name__: str = name or getattr(forward, "__name__", "custom_op")
        self.forward, self.backward, self.higher_order = forward, backward, higher_order
        self.batchable = batchable
        self._signature = inspect.signature(forward)

    def __repr__(self) -> str:
        return f"gt.custom_op({self.__name__})"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if tracing.tracer is not None:
            tracing.tracer.depend_on_object(self)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        op = CustomCall(self.__name__, tuple(bound.kwargs))
        out: T = bind(op, self, *bound.args, *bound.kwargs.values())
        return out

    def run(self, given: Sequence[Any], keywords: Sequence[str]) -> Any:
        name = self.__name__
        places = [place for place, value in enumerate(given) if is_float_tensor(value)]
        inputs = [given[place] for place in places]
        recording = tracked(*inputs)
        if tracked(*(x for value in given for x in _tensors_within(value))):
            raise AutogradError(
                f"{name}: a tensor inside a list, tuple or dict could get no gradient; "
                "pass it as an argument of its own, or detach() it"
            )

        # Forward gets constants, so whatever still requires grad did not come from an argument.
        seen = [
            alias(x) if recording and is_float_tensor(x) and x._requires_grad else x for x in given
        ]
        originals = {id(constant): x for constant, x in zip(seen, given)}
        versions = [x._storage._version for x in inputs]
        first_serial, count = next(storage_serials), len(given) - len(keywords)
        forward: Callable[..., Any] = self.forward
        used = _Used(name, first_serial)
        with observing(used.in_forward, must_see_all=False):
            returned = forward(*seen[:count], **dict(zip(keywords, seen[count:])))
        result, saved = _parts(name, returned)
        results = result if isinstance(result, tuple) else (result,)
        if mode.enabled and any(x._requires_grad for x in results):
            raise AutogradError(
                f"{name}: forward used a tensor that requires grad and is not one of its own "
                "arguments, so it could get no gradient; pass it directly, or detach() it"
            )
        if recording and any(
            x._requires_grad and x._storage._version != was for x, was in zip(inputs, versions)
        ):
            raise AutogradError(
                f"{name}: forward wrote in place to an argument that requires grad; "
                "write to a copy() or a new tensor"
            )
        outputs = _unshared(results, first_serial)
        levels = levels_of(*given, *results, *saved)
        if recording and levels:
            # The node is of one sample, so each needs its own inputs and results.
            inputs = per_sample_if_tracked(inputs, levels)
            outputs = [
                x if levels_of(x) == levels else copy(per_sample(x, levels)) for x in outputs
            ]
        floats = list(filter(is_float_tensor, outputs))
        if recording and floats:
            if len(floats) == 1:
                originals = dict(zip(map(id, results), outputs)) | originals
            kept = [self._kept(value, originals, inputs) for value in saved]
            forms = tuple(map(_without_values, outputs))
            call = _Call(
                self, forms if isinstance(result, tuple) else forms[0], given, places, used, levels
            )
            record_vjp_of_many(name, floats, inputs, call.vjp, *kept)
        whole: Any = getattr(result, "_make", tuple)(outputs) if results is result else outputs[0]
        return whole

    def _kept(self, value: Any, originals: dict[int, Any], inputs: Sequence[TensorImpl]) -> Any:
        """A saved value, with the history that a second derivative would follow."""
        if not is_float_tensor(value):
            return value
        if id(value) in originals:
            return originals[id(value)]
        cause = (
            "its backward uses a value that forward computed; save the arguments, and compute it "
            "again in backward"
        )
        return _barred(self.__name__, cause, value, inputs)


class _Used:
    """What forward read or made. Backward may reach it through a closure, and not as `saved`."""

    def __init__(self, name: str, first_serial: int) -> None:
        self._name, self._first_serial = name, first_serial
        self._versions: dict[int, int | None] = {}  # by serial; None where the op keeps its state

    def in_forward(
        self, _: object, inputs: Sequence[TensorImpl], outputs: Sequence[TensorImpl], *rest: object
    ) -> None:
        for x in inputs:
            self._versions.setdefault(x._storage._serial, x._storage._version)
        for x in outputs:
            is_new = x._storage._serial > self._first_serial
            self._versions[x._storage._serial] = x._storage._version if is_new else None

    def in_backward(
        self, _: object, inputs: Sequence[TensorImpl], outputs: Sequence[TensorImpl], *rest: object
    ) -> None:
        for x in outputs:
            self._versions.pop(x._storage._serial, None)
        for x in inputs:
            if self._versions.get(x._storage._serial) not in (None, x._storage._version):
                raise AutogradError(
                    f"{self._name}: backward read a tensor of shape {x.shape} that has been "
                    "written in place since forward used it; save a copy() of it"
                )


class _Call:
    """What backward must know of one call. It holds no values: those go through `saved`."""

    def __init__(
        self,
        op: Any,
        result: Any,
        given: Sequence[Any],
        places: Sequence[int],
        used: _Used,
        levels: Sequence[Level],
    ) -> None:
        self._op, self._name, self._result, self._places = op, op.__name__, result, places
        self._count, self._used, self._levels = len(given), used, levels
        self._inputs = [_without_values(given[place]) for place in places]
        for stand_in, place in zip(self._inputs, places):
            stand_in._node = edge_of(given[place])
            stand_in._requires_grad = stand_in._node is not None

    def vjp(
        self, grads: Sequence[TensorImpl | None], needed: Sequence[bool], *saved: Any
    ) -> list[TensorImpl | None]:
        name, is_tuple = self._name, isinstance(self._result, tuple)
        reached, rest = [grad for grad in grads if grad is not None], iter(grads)
        seeds = [
            _seed(next(rest), form, reached[0]) if is_float_tensor(form) else None
            for form in (self._result if is_tuple else (self._result,))
        ]
        is_opaque = mode.enabled and not self._op.higher_order
        if is_opaque:
            seeds, saved = list(map(_constant, seeds)), tuple(map(_constant, saved))
        storages = {seed._storage: seed._storage._version for seed in seeds if seed is not None}
        first_serial = next(storage_serials)
        # Backward is of one sample, as forward was, even if that vmap has returned.
        active = tuple(dict.fromkeys([*self._levels, *mapping.active]))
        with observing(self._used.in_backward, must_see_all=False), setting(mapping, active=active):
            levels = levels_of(*seeds) if self._op.batchable else ()
            given = tuple(seeds) if is_tuple else seeds[0], *saved
            returned = _on_stacks(self._op.backward, levels, given)
        if any(storage._version != version for storage, version in storages.items()):
            raise AutogradError(
                f"{name}: backward wrote in place to its grad, which other ops may share; "
                "write to a new tensor"
            )
        found: list[TensorImpl | None] = []
        for grad, need in zip(self._checked(returned, needed), needed):
            if need and grad._storage._serial < first_serial and grad._storage not in storages:
                grad = copy(grad)  # an optimizer may write to a gradient
            if need and is_opaque:
                cause = "if its backward is made of differentiable ops, pass higher_order=True"
                grad = _barred(name, cause, grad, [*self._inputs, *reached])
            found.append(grad if need else None)
        return found

    def _checked(self, returned: Any, needed: Sequence[bool]) -> list[Any]:
        """The gradients of the Float arguments."""
        name, least = self._name, self._places[-1] + 1
        grads = returned if isinstance(returned, tuple | list) else (returned,)
        if not least <= len(grads) <= self._count:
            raise AutogradError(
                f"{name}: backward must give a gradient or None for each of forward's "
                f"{self._count} arguments, and gave {len(grads)}"
            )
        for place, grad in enumerate(grads):
            if place not in self._places and grad is not None:
                raise AutogradError(
                    f"{name}: argument {place} is no Float tensor, so backward must give None "
                    f"for it, not {describe(grad)}"
                )
        for place, x, need in zip(self._places, self._inputs, needed):
            grad, what = grads[place], f"{name}: the gradient of argument {place}"
            if grad is None and not need:
                continue
            if not isinstance(grad, TensorImpl):
                raise AutogradError(
                    f"{what} is {describe(grad)}; give a tensor, or detach() the argument"
                )
            if grad.shape != x.shape:
                raise ShapeError(
                    f"{what} has shape {grad.shape}, not the argument's {x.shape}; "
                    "sum it over the dims that were broadcast"
                )
            if grad.dtype not in (x.dtype, x.dtype._compute):
                raise DTypeError(f"{what} is {grad.dtype}, not the argument's {x.dtype}; cast it")
            check_same_device(what, x, grad)
        return [grads[place] for place in self._places]


def _parts(name: str, returned: Any) -> tuple[Any, tuple[Any, ...]]:
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], tuple):
        result, saved = returned
        results = result if isinstance(result, tuple) else (result,)
        if any(map(_tensors_within, saved)):
            raise KindError(
                f"{name}: a write to a tensor inside a saved list, tuple or dict would go "
                "unnoticed; save each tensor directly"
            )
        if all(isinstance(x, TensorImpl) for x in results):
            return result, saved
    raise KindError(
        f"{name}: forward must give (result, saved), where the result is a tensor or a tuple of "
        f"them and saved is a tuple, as in `return y, (x,)`; it gave {describe(returned)}"
    )


def _tensors_within(value: object) -> list[TensorImpl]:
    return [] if isinstance(value, TensorImpl) else tensors_in(leaves_in(value))


def _unshared(results: Sequence[TensorImpl], first_serial: int) -> list[TensorImpl]:
    """Each in memory of its own, or a write to it would change another behind the graph's back."""
    outputs: list[TensorImpl] = []
    for x in map(alias, results):
        is_older = x._storage._serial < first_serial
        is_shared = is_older or any(x._storage is other._storage for other in outputs)
        outputs.append(copy(x) if is_shared else x)
    return outputs


def _without_values(x: TensorImpl) -> TensorImpl:
    out: TensorImpl = empty(x.shape, x.dtype, x.device, meta=True)
    return out


def _constant(value: Any) -> Any:
    return alias(value) if isinstance(value, TensorImpl) else value


def _seed(grad: TensorImpl | None, form: TensorImpl, like: TensorImpl) -> TensorImpl:
    return filled(like, 0, form.shape, form.dtype) if grad is None else contiguous(grad)


def _barred(name: str, cause: str, value: TensorImpl, sources: Sequence[TensorImpl]) -> TensorImpl:
    """The value, known to depend on `sources` in a way that cannot be differentiated."""
    barred: TensorImpl = alias(value)
    record_vjp(name, barred, sources, partial(_refuse, name, cause))
    return barred


def _refuse(name: str, cause: str, *_: object) -> NoReturn:
    raise AutogradError(f"backward: {name} has no second derivative; {cause}")
