"""Functions that run before and after a module's `forward`.

`gt.compile` watches this file, unlike `module.py`, and so guards the hooks and all that they use.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from gputensor.core.errors import KindError
from gputensor.ops.checks import describe


@dataclass(eq=False)
class RemovableHandle:
    """One registered hook. As a `with` block, it removes the hook at the end."""

    _among: list[RemovableHandle]
    _hook: Callable[..., Any]
    _with_kwargs: bool
    _always_call: bool

    def remove(self) -> None:
        """Stop calling the hook. A second call does nothing."""
        if self in self._among:
            self._among.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"RemovableHandle({self._hook!r})"


class Hooks:
    """Those of one module. They do not refer to it, so a handle keeps no weights alive."""

    def __init__(self) -> None:
        self.before: list[RemovableHandle] = []
        self.after: list[RemovableHandle] = []

    def add(
        self, hook: Callable[..., Any], after: bool, prepend: bool, with_kwargs: bool, always: bool
    ) -> RemovableHandle:
        if not callable(hook):
            raise KindError(f"a hook must be a function, not {describe(hook)}")
        among = self.after if after else self.before
        handle = RemovableHandle(among, hook, with_kwargs, always)
        among.insert(0 if prepend else len(among), handle)
        return handle

    def call(
        self, module: object, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        output, called = None, []

        def run_after(handle: RemovableHandle) -> Any:
            called.append(handle)
            inputs = (args, kwargs) if handle._with_kwargs else (args,)
            result = handle._hook(module, *inputs, output)
            return output if result is None else result

        try:
            for handle in tuple(self.before):  # a hook may remove itself
                args, kwargs = _run_before(handle, module, args, kwargs)
            output = forward(*args, **kwargs)
            for handle in tuple(self.after):
                output = run_after(handle)
        except Exception:
            for handle in tuple(self.after):
                if handle._always_call and handle not in called:
                    output = run_after(handle)
            raise
        return output


def is_hooked(module: Any) -> bool:
    """Whether code that reads its weights, in place of calling it, would skip a hook."""
    hooks = module._call_hooks
    return hooks is not None and bool(hooks.before or hooks.after)


def _run_before(handle: RemovableHandle, module: object, args: Any, kwargs: Any) -> Any:
    inputs = (args, kwargs) if handle._with_kwargs else (args,)
    result = handle._hook(module, *inputs)
    if result is None:
        return args, kwargs
    if not handle._with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise KindError(
            f"a pre-hook with kwargs must return None or (args, kwargs), not {describe(result)}"
        )
    return result
