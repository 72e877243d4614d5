"""Errors for methods and operators that a tensor lacks, which point to what does work."""

import difflib
from typing import Any, NoReturn

from gputensor.core.dtypes import Kind
from gputensor.core.errors import KindError
from gputensor.core.record import KIND_CLASSES, Record
from gputensor.ops.checks import kind_name

_GRADS = (
    "gradients are in the store that backward gives: `grads = loss.backward()`, then `grads[w]`"
)

_HABITS = {
    "grad": _GRADS,
    "grad_fn": "use `op`",
    "retain_grad": "to get the gradient by an inner value, use gt.grad on a function of it",
    "data": "use detach(), or write inside `with gt.no_grad():`",
    "float": "use cast_float()",
    "double": "use cast(gt.f64)",
    "half": "use cast(gt.f16)",
    "bfloat16": "use cast(gt.bf16)",
    "long": "use cast_int()",
    "int": "use cast(gt.i32)",
    "bool": "use cast_bool()",
    "astype": "use cast(dtype)",
    "type": "use cast(dtype), or read `dtype`",
    "type_as": "use cast(other.dtype)",
    "t": "use `T`",
    "repeat": "use repeat_dim(dim, times) to tile, or repeat_interleave(times, dim)",
    "expand_as": "use broadcast_as(other.shape)",
    "view_as": "use view(other.shape)",
    "ravel": "use flatten_all()",
    "where": "use mask.pick(on_true, on_false)",
    "clip": "use clamp(min, max)",
    "square": "use sqr()",
    "reciprocal": "use recip()",
    "amax": "use max(dim), which gives values only",
    "amin": "use min(dim), which gives values only",
    "mm": "use `@`",
    "bmm": "use `@`",
    "dot": "use `@`",
    "scatter": "assign with x[indices] = values, or use scatter_add(indices, src, dim)",
    "scatter_": "assign with x[indices] = values",
    "masked_fill_": "assign with x[mask] = value",
    "normal_": "use copy_(x.randn_like(mean, std))",
    "uniform_": "use copy_(x.rand_like(lo, hi))",
    "is_cuda": "use device.type == 'cuda'",
}
_FUNCTION_HABITS = {
    "array": "use gt.tensor(data)",
    "from_numpy": "use gt.asarray(array), or gt.tensor(array) for a copy",
    "as_tensor": "use gt.asarray(data)",
    "full_like": "use gt.full(x.shape, value, dtype=x.dtype, device=x.device)",
    "normal": "use gt.randn(mean, std, shape)",
    "concatenate": "use gt.cat(tensors, dim)",
    "device": "use gt.Device(name)",
    "cuda": "see gt.default_device(), gt.synchronize() and gt.memory_stats()",
    "get_rng_state": "use gt.default_generator.state_dict()",
    "set_rng_state": "use gt.default_generator.load_state_dict(state)",
    "inference_mode": "use gt.no_grad()",
    "enable_grad": "use gt.set_grad_enabled(True)",
    "long": "use gt.i64",
    "float": "use gt.f32",
    "double": "use gt.f64",
    "half": "use gt.f16",
}
_MASK_FIXES = {"sum": "count with true_count(), or use cast_int().sum()"}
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
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}


class WrongKindError(KindError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class Refused:
    """Stands where PyTorch code assigns, as in `w.grad = None`, to point to what works here."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, x: Record | None, owner: type) -> NoReturn:
        raise AttributeError(self.name)

    def __set__(self, x: Record, value: object) -> NoReturn:
        raise missing_attribute(x, self.name)


def missing_attribute(x: Record, name: str) -> AttributeError:
    if name in _HABITS:
        return AttributeError(f"a gputensor tensor has no {name!r}; {_HABITS[name]}")
    if not name.startswith("_"):
        if any(hasattr(cls, name) for cls in KIND_CLASSES.values()):
            return _wrong_kind(x, name, name)
        if close := difflib.get_close_matches(name, dir(x), 1, 0.8):
            return AttributeError(f"a tensor has no {name!r}; did you mean {close[0]!r}?")
    return AttributeError(f"{type(x).__name__!r} object has no attribute {name!r}")


def missing_function(name: str) -> AttributeError:
    """For `gt.sum` and the like, which are functions in PyTorch and NumPy."""
    message = f"module 'gputensor' has no attribute {name!r}"
    if name in _FUNCTION_HABITS:
        message += f"; {_FUNCTION_HABITS[name]}"
    elif not name.startswith("_") and any(hasattr(cls, name) for cls in KIND_CLASSES.values()):
        message += f"; it belongs to tensors, as in x.{name}"
    return AttributeError(message)


def _wrong_kind(
    x: Record, name: str, shown: str, owners: list[Kind] | None = None
) -> WrongKindError:
    owners = owners or [kind for kind, cls in KIND_CLASSES.items() if hasattr(cls, name)]
    if owners == [Kind.BOOL]:
        fix = "make a mask with a comparison, or with cast_bool()"
    else:
        fix = f"convert it with cast_{owners[0]}()"
    if x.dtype.kind is Kind.BOOL:
        fix = _MASK_FIXES.get(name, f"{fix}, or choose values with mask.pick(x, 0)")
    return WrongKindError(
        f"{shown}: needs a tensor of {' or '.join(map(kind_name, owners))}, and this one is "
        f"{kind_name(x.dtype.kind)} ({x.dtype}); {fix}"
    )


def refuse_missing_operators() -> None:
    """Python looks operators up on the class, so `__getattr__` never hears of those it lacks."""
    for name, symbol in _OPERATORS.items():
        for method in (f"__{name}__", f"__r{name}__"):
            owners = [kind for kind, cls in KIND_CLASSES.items() if _defines(cls, method)]

            def refuse(
                self: Record, *other: Any, symbol: str = symbol, owners: list[Kind] = owners
            ) -> NoReturn:
                raise _wrong_kind(self, symbol, f"`{symbol}`", owners)

            for kind, cls in KIND_CLASSES.items():
                if owners and kind not in owners:
                    setattr(cls, method, refuse)


def _defines(cls: type, method: str) -> bool:
    return any(method in vars(base) for base in cls.__mro__[:-1])
