"""Low-rank adaptation: trains a small update to frozen Linear layers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gputensor.core.dtypes import f64
from gputensor.core.errors import ArgumentError, KindError, MetaTensorError
from gputensor.nn import init
from gputensor.nn.layers import Dropout, Linear
from gputensor.nn.loading import load_into
from gputensor.nn.module import Module
from gputensor.ops.checks import as_count, as_scalar
from gputensor.ops.pointwise.elementwise import upcast
from gputensor.tensors import FloatTensor, Tensor

M = TypeVar("M", bound=Module)


class LoRALinear(Module):
    """base_layer(x) + lora_B(lora_A(dropout(x))) · alpha / rank. `lora_B` starts at zero.

    It has no `weight`, so code that reads a layer's weight cannot miss the update unnoticed.
    """

    def __init__(
        self, base_layer: Linear, rank: int = 8, alpha: float | None = None, dropout: float = 0.0
    ) -> None:
        self.rank = as_count("LoRA", "rank", rank, 1)
        self.alpha = rank if alpha is None else as_scalar("LoRA: alpha", f64, alpha)
        device, dtype = base_layer.weight.device, base_layer.weight.dtype
        self.base_layer = base_layer
        self.dropout = Dropout(dropout)
        self.lora_A = Linear(base_layer.in_features, rank, False, device, dtype)
        self.lora_B = Linear(rank, base_layer.out_features, False, device, dtype)
        init.zeros_(self.lora_B.weight)
        self.train(base_layer.training)

    def forward(self, input: FloatTensor) -> FloatTensor:
        # Scaling the narrow middle costs the least.
        middle = self.lora_A(self.dropout(input)) * (self.alpha / self.rank)
        return self.base_layer(input) + self.lora_B(middle)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


def add_lora(
    model: M,
    targets: str | Iterable[str] | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
) -> M:
    """Wrap Linear layers in `LoRALinear`, in place, and freeze all but the adapters.

    A target is a layer's dotted name or the end of it, such as "q_proj". None means every Linear
    whose weight is not tied. `alpha` defaults to `rank`.
    """
    if any(isinstance(module, LoRALinear) for module in model.modules()):
        raise KindError("add_lora: the model already has adapters; call merge_lora first")
    layers = {name: layer for name, layer in model._walk() if name and isinstance(layer, Linear)}
    tied = _tied(model, layers)
    chosen = [name for name in layers if name not in tied]
    if targets is not None:
        chosen = _matching(layers, [targets] if isinstance(targets, str) else list(targets))
        _refuse_tied("add_lora", [name for name in chosen if name in tied])
    if not chosen:
        raise ArgumentError(f"add_lora: found no Linear layer to adapt in {type(model).__name__}")
    wrappers = {name: LoRALinear(layers[name], rank, alpha, dropout) for name in chosen}
    model.requires_grad_(False)
    for name, wrapper in wrappers.items():
        _replace(model, name, wrapper)
    return model


def merge_lora(model: M) -> M:
    """Add each adapter's update to its layer's weight, and put the plain layer back, in place.

    The sum is rounded once. The parameters stay frozen until `requires_grad_()`.
    """
    wrappers = _wrappers("merge_lora", model)
    if "" in wrappers:
        raise KindError("merge_lora: needs the module that holds the LoRALinear, to replace it")
    layers = {name: wrapper.base_layer for name, wrapper in wrappers.items()}
    _refuse_tied("merge_lora", _tied(model, layers))
    for name, wrapper in wrappers.items():
        if any(parameter.is_meta for parameter in wrapper.parameters()):
            raise MetaTensorError(f"merge_lora: {name} has meta weights; load them first")
    for name, wrapper in wrappers.items():
        weight, a, b = (
            layer.weight.detach() for layer in (wrapper.base_layer, wrapper.lora_A, wrapper.lora_B)
        )
        update = upcast(b) @ upcast(a) * (wrapper.alpha / wrapper.rank)
        weight.copy_((upcast(weight) + update).cast(weight.dtype))
        _replace(model, name, wrapper.base_layer)
    return model


def lora_state_dict(model: Module) -> dict[str, Tensor]:
    """The adapters' part of `state_dict`. It does not hold `alpha`."""
    return {name: weight.detach() for name, weight in _adapters("lora_state_dict", model).items()}


def load_lora_state_dict(model: Module, state_dict: Mapping[str, Tensor]) -> None:
    """Fill every adapter, with the checks of `load_state_dict`. Call `add_lora` first."""
    op = "load_lora_state_dict"
    load_into(op, _adapters(op, model), state_dict, strict=True, unsaved={})


def _wrappers(op: str, model: Module) -> dict[str, LoRALinear]:
    found = {name: module for name, module in model._walk() if isinstance(module, LoRALinear)}
    if not found:
        raise KindError(f"{op}: the model has no adapters; call add_lora first")
    return found


def _adapters(op: str, model: Module) -> dict[str, Tensor]:
    return {
        f"{name}.{part}.weight".lstrip("."): getattr(wrapper, part).weight
        for name, wrapper in _wrappers(op, model).items()
        for part in ("lora_A", "lora_B")
    }


def _matching(layers: Mapping[str, Linear], targets: list[str]) -> list[str]:
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise ArgumentError(
                f"add_lora: no Linear layer is named {target!r}; there are: {endings}"
            )
    return [name for name in layers if any(f".{name}".endswith(f".{end}") for end in targets)]


def _tied(model: Module, layers: Mapping[str, Linear]) -> list[str]:
    uses = Counter(parameter for _, parameter in model._tensors("parameter"))
    return [name for name, layer in layers.items() if uses[layer.weight] > 1]


def _refuse_tied(op: str, names: list[str]) -> None:
    if names:
        raise KindError(
            f"{op}: the weight of {names[0]} is tied, so merging would change its other uses too; "
            "leave that layer out, or give it nn.Parameter(weight.copy())"
        )


def _replace(model: Module, name: str, module: Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, module)
