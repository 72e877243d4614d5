"""Errors for methods and operators that a tensor lacks, which point to what does work."""

from typing import Any, NoReturn

from gputensor.core.dtypes import Kind
from gputensor.core.errors import KindError
from gputensor.core.tensor import KIND_CLASSES, TensorImpl
from gputensor.ops.checks import kind_name

_GRADS = (
    "gradients are in the store that backward gives: `grads = loss.backward()`, then `grads[w]`"
)

_HABITS = {
    "grad": _GRADS,
    "grad_fn": "use `op`",
    "retain_grad": "to get the gradient by an inner value, use gt.grad on a function of it",
    "astype": "use cast(dtype)",
}
_FUNCTION_HABITS = {
    "array": "use gt.tensor(data)",
    "cuda": "see gt.default_device(), gt.synchronize() and gt.memory_stats()",
    "get_rng_state": "use gt.default_generator.state_dict()",
    "set_rng_state": "use gt.default_generator.load_state_dict(state)",
    "inference_mode": "use gt.no_grad()",
    "enable_grad": "use gt.set_grad_enabled(True)",
}
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "neg": "-",
    "abs": "abs",
    "and": "&",
    "or": "|",
    "xor": "^",
    "invert": "~",
    "lshift": "<<",
    "rshift": ">>",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}


class WrongKindError(KindError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class _Missing:
    """Stands for an attribute that a tensor lacks, to say what works in its place."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, x: TensorImpl | None, owner: type) -> NoReturn:
        if x is None:
            raise AttributeError(f"type object {owner.__name__!r} has no attribute {self.name!r}")
        if self.name in _HABITS:
            raise AttributeError(f"a gputensor tensor has no {self.name!r}; {_HABITS[self.name]}")
        raise _wrong_kind(x, self.name, self.name)


class _Refused(_Missing):
    """For what PyTorch code assigns to, as in `w.grad = None`."""

    def __set__(self, x: TensorImpl, value: object) -> NoReturn:
        self.__get__(x, type(x))


class _Listed(type):
    def __dir__(cls) -> list[str]:
        return [name for name in super().__dir__() if hasattr(cls, name)]


class Hinted(TensorImpl, metaclass=_Listed):
    """A tensor's last base class, which has a `_Missing` for each name that it is known to lack.

    `__getattr__` would be simpler, but on Python 3.11 it makes every op a quarter slower.
    """

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [*dir(type(self)), *getattr(self, "__dict__", ())]


def explain_missing_attributes() -> None:
    names = {name for cls in KIND_CLASSES.values() for name in dir(cls) if name[0] != "_"}
    for name in (names | _HABITS.keys()) - set(dir(TensorImpl)):
        setattr(Hinted, name, _Refused(name) if name == "grad" else _Missing(name))


def missing_function(name: str) -> AttributeError:
    """For `gt.sum` and the like, which are functions in PyTorch and NumPy."""
    message = f"module 'gputensor' has no attribute {name!r}"
    if name in _FUNCTION_HABITS:
        message += f"; {_FUNCTION_HABITS[name]}"
    elif not name.startswith("_") and any(hasattr(cls, name) for cls in KIND_CLASSES.values()):
        message += f"; it belongs to tensors, as in x.{name}"
    return AttributeError(message)


def _wrong_kind(
    x: TensorImpl, name: str, shown: str, owners: list[Kind] | None = None
) -> WrongKindError:
    owners = owners or [kind for kind, cls in KIND_CLASSES.items() if hasattr(cls, name)]
    if owners == [Kind.BOOL]:
        fix = "make a mask with a comparison, or with cast_bool()"
    else:
        fix = f"convert it with cast_{owners[0]}()"
    if x.dtype.kind is Kind.BOOL:
        fix = f"{fix}, or choose values with mask.pick(x, 0)"
    return WrongKindError(
        f"{shown}: needs a tensor of {' or '.join(map(kind_name, owners))}, and this one is "
        f"{kind_name(x.dtype.kind)} ({x.dtype}); {fix}"
    )


def refuse_missing_operators() -> None:
    """Python's own error would name neither the kind that has the operator, nor the fix."""
    for name, symbol in _OPERATORS.items():
        for method in (f"__{name}__", f"__r{name}__"):
            owners = [kind for kind, cls in KIND_CLASSES.items() if _defines(cls, method)]

            def refuse(
                self: TensorImpl, *other: Any, symbol: str = symbol, owners: list[Kind] = owners
            ) -> NoReturn:
                raise _wrong_kind(self, symbol, f"`{symbol}`", owners)

            for kind, cls in KIND_CLASSES.items():
                if owners and kind not in owners:
                    setattr(cls, method, refuse)


def _defines(cls: type, method: str) -> bool:
    return any(method in vars(base) for base in cls.__mro__[:-1])
