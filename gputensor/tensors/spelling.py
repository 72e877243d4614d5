"""How one implementation answers to PyTorch's spellings too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from gputensor.core.errors import KindError
from gputensor.core.tensor import TensorImpl, published
from gputensor.ops.checks import check_tensor

F = TypeVar("F", bound=Callable[..., Any])

# PyTorch's functions all take these keywords.
_COMMON_NAMES = {"input": "x", "axis": "dim", "keepdims": "keepdim"}


def _renamed(op: str, keywords: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    renamed = {names.get(key, key): value for key, value in keywords.items()}
    if len(renamed) != len(keywords):
        raise KindError(f"{op}: two of the keywords {', '.join(keywords)} name one argument")
    return renamed


def also_named(**names: str) -> Callable[[F], F]:
    """Lets PyTorch's keywords stand for ours, as in `@also_named(diagonal="k")`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            return function(*args, **(keywords and _renamed(function.__name__, keywords, names)))

        out: Any = call
        return out  # type: ignore[no-any-return]

    return decorate


def function_form(method: F, name: str | None = None) -> F:
    """A method as a function of its tensor, with its types: `sum = function_form(Reducing.sum)`.

    The method is looked up on the tensor, so each kind runs its own, or says how to convert.
    """
    own = method.__name__
    name = name or own

    def function(x: TensorImpl, *args: Any, **keywords: Any) -> Any:
        check_tensor(name, x)
        return getattr(x, own)(*args, **keywords)

    function.__name__ = name
    form: Any = also_named(**_COMMON_NAMES)(function)
    first, *others = inspect.signature(method).parameters.values()
    form.__signature__ = inspect.Signature([first.replace(name="x"), *others])
    form.form_of = own
    out: F = published(form, "gputensor", name, f"`x.{own}`, as a function.")
    return out


def dim_first_too(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a method of `(indices, ..., dim)` take PyTorch's `(dim, index, ...)`."""
    named = also_named(index="indices", source="src")(method)

    @functools.wraps(method)
    def call(x: TensorImpl, *args: Any, **keywords: Any) -> Any:
        if args and isinstance(args[0], int) and "dim" not in keywords:
            return named(x, *args[1:], dim=args[0], **keywords)
        return named(x, *args, **keywords)

    return call
