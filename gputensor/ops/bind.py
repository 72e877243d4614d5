"""`bind`, the one way to apply an op, and the place where transforms stand."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, overload

from gputensor.core.concurrency import setting
from gputensor.core.grad_mode import hooking, mode
from gputensor.core.tensor import AnyKind, TensorImpl
from gputensor.ops.op import Detach, Op, ShapePreserving, View, tensors_in
from gputensor.ops.specialize import specialize

# interceptor(op, *inputs) gives the op's results. To carry on with an op, it calls `bind`.
Interceptor: TypeAlias = Callable[..., Any]

_MOST_SIGNATURES = 8192
_MOST_INPUTS = 8


class _Interceptors(threading.local):
    stack: tuple[Interceptor, ...] = ()
    last: Interceptor | None = None
    needs_ops = False


_interceptors = _Interceptors()

# By op and signature. None marks one that has run once: many, such as a moving slice, never recur.
_specialized: dict[tuple[Any, ...], Callable[..., Any] | None] = {}


@overload
def bind(op: View | Detach | ShapePreserving, x: AnyKind, /, *others: Any) -> AnyKind: ...
@overload
def bind(op: Op, *inputs: Any) -> Any: ...
def bind(op: Op, *inputs: Any) -> Any:
    """Apply the op, or hand it to the innermost interceptor."""
    count = len(inputs)
    if mode.hooked or count > _MOST_INPUTS:
        return _bind_uncached(op, inputs)
    # The usual two cases are written out, because a loop and `*inputs` would double their cost.
    # A device's backend stands for it: that hashes sooner, and a specialized op is written for it.
    key: tuple[Any, ...]
    if count == 1 and isinstance(x := inputs[0], TensorImpl):
        key = op, mode.enabled, x._layout, x._dtype, x._requires_grad, x._storage.device._started
        if run := _specialized.get(key):
            return run(x)
    elif (
        count == 2
        and isinstance(x := inputs[0], TensorImpl)
        and isinstance(y := inputs[1], TensorImpl)
    ):
        key = (
            op, mode.enabled,
            x._layout, x._dtype, x._requires_grad, x._storage.device._started,
            y._layout, y._dtype, y._requires_grad, y._storage.device._started,
        )  # fmt: skip
        if run := _specialized.get(key):
            return run(x, y)
    else:
        key = op, mode.enabled
        for x in inputs:
            if isinstance(x, TensorImpl):
                key += x._layout, x._dtype, x._requires_grad, x._storage.device._started
            else:
                key += (type(x),)
        if run := _specialized.get(key):
            return run(*inputs)
    return _bind_cold(op, inputs, key)


def _bind_cold(op: Op, inputs: tuple[Any, ...], key: tuple[Any, ...]) -> Any:
    # Meta tensors need no backend, and specializing would start one.
    if key in _specialized and not any(x.is_meta for x in tensors_in(inputs)):
        run = _specialized[key] = specialize(op, inputs) or op.apply
        return run(*inputs)
    out = op.apply(*inputs)
    if len(_specialized) >= _MOST_SIGNATURES:
        _specialized.clear()
    _specialized[key] = None
    return out


def _bind_uncached(op: Op, inputs: tuple[Any, ...]) -> Any:
    if mode.autocast is not None:
        return mode.autocast.bind(op, inputs)
    stack = _interceptors.stack
    if not stack:
        last = _interceptors.last
        return op.apply(*inputs) if last is None else last(op, *inputs)
    try:
        _interceptors.stack = stack[:-1]
        return stack[-1](op, *inputs)
    finally:
        _interceptors.stack = stack


def is_intercepted() -> bool:
    return bool(_interceptors.stack or _interceptors.last or _interceptors.needs_ops)


def uncompiled() -> AbstractContextManager[None]:
    """Have compiled functions bind their ops in this thread, as they do for an interceptor."""
    return setting(_interceptors, needs_ops=True)


def intercepting_last(interceptor: Interceptor) -> AbstractContextManager[None]:
    """Put `interceptor` in the place of `Op.apply`. It gets the ops that it binds itself too."""
    return hooking(_interceptors, last=interceptor)


def intercepting(interceptor: Interceptor) -> AbstractContextManager[None]:
    """Hand each op of this thread to `interceptor`, those of a backward pass included.

    The ops that it binds itself go to the next interceptor out, so that transforms compose.
    """
    return hooking(_interceptors, stack=(*_interceptors.stack, interceptor))
