"""Makes symbolic methods from the eager ones, and says why the rest have no such form."""

import difflib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gputensor.core.errors import KindError
from gputensor.core.tensor import KIND_CLASSES
from gputensor.symbolic.node import Sizes, as_tensor
from gputensor.tensors.hints import WrongKindError

Result = TypeVar("Result")
_TENSORS_ONLY = ("Self", "IntTensor", "BoolTensor")


def eager_member(name: str) -> Any:
    return next((getattr(cls, name) for cls in KIND_CLASSES.values() if hasattr(cls, name)), None)


class Lifted(Generic[Result]):
    """In a class body, `exp = ln = Lifted(build)` defines a method under each of the names.

    Each has the eager method's parameters and docstring, and calls `build(name, run, *arguments)`,
    where `run` calls the eager method. Type checkers see the names and what `build` gives.
    """

    def __init__(self, build: Callable[..., Result]) -> None:
        self.build = build

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> Callable[..., Result]: ...

    def __set_name__(self, owner: type, name: str) -> None:
        eager, build = eager_member(name), self.build
        signature = inspect.signature(eager)
        parameters = signature.parameters.values()
        tensors = {"self", *(p.name for p in parameters if p.annotation in _TENSORS_ONLY)}

        def run(*args: Any, **kwargs: Any) -> Any:
            bound, on_sizes = signature.bind(*args, **kwargs), isinstance(args[0], int | float)
            for key in tensors:
                if key == "self" or isinstance(bound.arguments[key], Sizes) or on_sizes:
                    bound.arguments[key] = as_tensor(bound.arguments[key])
            return getattr(bound.args[0], name)(*bound.args[1:], **bound.kwargs)

        def method(*args: Any, **kwargs: Any) -> Result:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise KindError(f"{name}: {error}") from None
            return build(name, run, *bound.args, **bound.kwargs)

        method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
        method.__doc__, method.__module__ = eager.__doc__, owner.__module__
        untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        vars(method)["__signature__"] = inspect.Signature(untyped)
        setattr(owner, name, method)


_PURE_FORM = "nodes never change; use the form without `_`, or symbolic.assign for a variable"
_SIZES = "use shape(), rank() or size(), which are symbolic"
_ONE_DEVICE = "a call runs on one device; move the result of eval(), and use cast for a dtype"
_FIXES = {
    **dict.fromkeys(("dim", "dims", "ndim", "numel", "element_count"), _SIZES),
    **dict.fromkeys(("to", "to_device", "cpu", "cuda"), _ONE_DEVICE),
    **dict.fromkeys(
        ("backward", "backward_into", "requires_grad", "requires_grad_", "set_requires_grad"),
        "use symbolic.grad(ys, xs)",
    ),
}


def missing_attribute(name: str, known: list[str]) -> AttributeError:
    if not name.startswith("_") and eager_member(name) is not None:
        fix = _PURE_FORM if name.endswith("_") else "it has no value yet; call eval() first"
        return WrongKindError(f"a symbolic tensor has no {name!r}: {_FIXES.get(name, fix)}")
    close = difflib.get_close_matches(name, known, 1, 0.8)
    return AttributeError(
        f"a symbolic tensor has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
    )
