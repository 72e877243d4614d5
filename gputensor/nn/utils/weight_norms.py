"""Weight norm. Stored pickles name `_blank` by this module's path, so neither may ever move.

The weight becomes a property, so it is never stale. A property belongs to a class, so the module
gets a subclass of its own class.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from gputensor.core.errors import ArgumentError, KindError
from gputensor.core.grad_mode import no_grad
from gputensor.nn.module import Module
from gputensor.nn.parameter import Parameter
from gputensor.ops.checks import as_dim, describe
from gputensor.ops.pointwise.elementwise import cast, upcast
from gputensor.tensors import FloatTensor

M = TypeVar("M", bound=Module)


def _norm(direction: FloatTensor, shape: tuple[int, ...]) -> FloatTensor:
    """Over the dims that a magnitude of this shape lacks. Halves give f32."""
    wide = upcast(direction)
    if not shape:
        return wide.norm()
    dims = [dim for dim, size in enumerate(shape) if size == 1]
    return wide.norm(2, dims, keepdim=True) if dims else wide.abs()


def _weight(module: Any, name: str) -> FloatTensor:
    if hasattr(module, f"{name}_g"):
        magnitude, direction = getattr(module, f"{name}_g"), getattr(module, f"{name}_v")
    else:
        parts = module.parametrizations[name]
        magnitude, direction = parts.original0, parts.original1
    scale = upcast(magnitude) / _norm(direction, magnitude.shape)
    weight: FloatTensor = cast(upcast(direction) * scale, direction.dtype)
    return weight


@cache
def _normed_class(plain: type, names: frozenset[str]) -> Any:
    def computed(name: str) -> property:
        def refuse(module: Module, value: object) -> None:
            raise KindError(
                f"{plain.__name__}.{name} is computed by weight norm; to assign it, call "
                "nn.utils.remove_weight_norm first"
            )

        return property(lambda module: _weight(module, name), refuse)

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (plain, names), module.__getstate__()

    members = {name: computed(name) for name in names}
    own = {"_normed": (plain, names), "__reduce_ex__": reduce, "__module__": plain.__module__}
    return type(plain.__name__, (plain,), members | own) if names else plain


def _blank(plain: type, names: frozenset[str]) -> Any:
    return object.__new__(_normed_class(plain, names))


def _normed(module: Module) -> tuple[type, frozenset[str]]:
    return getattr(module, "_normed", (type(module), frozenset()))


def split_weight(
    module: M, name: str, dim: int | None, keep: Callable[[FloatTensor, FloatTensor], None]
) -> M:
    """Replace the weight by a magnitude and a direction, which `keep` stores."""
    if not isinstance(module, Module):
        raise KindError(f"weight_norm: needs a Module, not {describe(module)}")
    plain, names = _normed(module)
    if name in names:
        raise ArgumentError(f"weight_norm: {plain.__name__}.{name} already has weight norm")
    weight: Any = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise ArgumentError(f"weight_norm: {plain.__name__} has no parameter {name!r}")
    shape: tuple[int, ...] = ()
    if dim not in (None, -1):  # PyTorch takes -1 for the whole tensor too
        kept = as_dim("weight_norm", weight, dim)
        shape = tuple(size if at == kept else 1 for at, size in enumerate(weight.shape))
    values = weight.detach()
    magnitude = cast(_norm(values, shape), weight.dtype)
    keep(Parameter(magnitude, weight.requires_grad), weight)
    delattr(module, name)
    module.__class__ = _normed_class(plain, names | {name})
    return module


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """`parametrizations.weight_norm`, with the parameters named `<name>_g` and `<name>_v`."""

    def keep(magnitude: FloatTensor, direction: FloatTensor) -> None:
        module.register_parameter(f"{name}_g", magnitude)
        module.register_parameter(f"{name}_v", direction)

    return split_weight(module, name, dim, keep)


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Make the weight a plain Parameter again, with its present values. It undoes either form."""
    plain, names = _normed(module)
    if name not in names:
        raise ArgumentError(f"remove_weight_norm: {plain.__name__}.{name} has no weight norm")
    with no_grad():
        weight = _weight(module, name)
    suffixed = f"{name}_g", f"{name}_v"
    trained = module.get_parameter(module._older_keys.get(suffixed[1], suffixed[1])).requires_grad
    if suffixed[0] in module._older_keys:
        module._older_keys = {k: v for k, v in module._older_keys.items() if k not in suffixed}
        holder = module.get_submodule("parametrizations")
        delattr(holder, name)
        if not list(holder.children()):
            delattr(module, "parametrizations")
    else:
        for part in suffixed:
            delattr(module, part)
    module.__class__ = _normed_class(plain, names - {name})
    setattr(module, name, Parameter(weight, trained))
    return module
