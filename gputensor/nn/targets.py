"""Choosing a model's layers by name, and putting others in their place."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gputensor.core.errors import ArgumentError, KindError
from gputensor.nn.hooks import is_hooked
from gputensor.nn.module import Module

HEAD = "lm_head"
_WEIGHTS = "weight", "codes", "gate_up_proj", "down_proj"  # of Linear, NF4Linear and Experts


def is_named(name: str, target: str) -> bool:
    """Whether the target is this dotted name, or the end of it."""
    return f".{name}".endswith(f".{target}")


def chosen_layers(
    op: str, model: Module, kinds: tuple[type[Module], ...], targets: str | Iterable[str] | None
) -> list[str]:
    """None means all but a language model's output layer, and layers whose weight is tied."""
    layers = {name: layer for name, layer in model._walk() if name and isinstance(layer, kinds)}
    tied = tied_layers(model, layers)
    if targets is None:
        chosen = [name for name in layers if name not in tied and not is_named(name, HEAD)]
    else:
        targets = [targets] if isinstance(targets, str) else list(targets)
        for target in targets:
            if not any(is_named(name, target) for name in layers):
                endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
                raise ArgumentError(
                    f"{op}: no Linear layer is named {target!r}; there are: {endings}"
                )
        chosen = [name for name in layers if any(is_named(name, end) for end in targets)]
        refuse_tied(op, [name for name in chosen if name in tied])
    if not chosen:
        raise ArgumentError(f"{op}: found no Linear layer to change in {type(model).__name__}")
    for name in chosen:
        refuse_hooked(op, name, layers[name])
        refuse_normed(op, name, layers[name])
    return chosen


def refuse_hooked(op: str, name: str, layer: Module) -> None:
    if is_hooked(layer):
        raise KindError(f"{op}: {name} would lose its hooks; register them afterwards")


def refuse_normed(op: str, name: str, layer: Module) -> None:
    """Such a weight is computed at each read, so a write to it would be lost."""
    if hasattr(layer, "_normed"):
        raise KindError(f"{op}: {name} has weight norm; call nn.utils.remove_weight_norm first")


def tied_layers(model: Module, layers: Mapping[str, Module]) -> list[str]:
    uses = Counter(tensor for _, tensor in model._tensors("parameter", "buffer"))
    return [
        name
        for name, layer in layers.items()
        if any(uses[getattr(layer, weight, None)] > 1 for weight in _WEIGHTS)
    ]


def refuse_tied(op: str, names: list[str]) -> None:
    if names:
        raise KindError(
            f"{op}: the weight of {names[0]} is tied, so its other uses would change too or part "
            "from it; leave that layer out, or give it nn.Parameter(weight.copy())"
        )


def layer_at(model: Module, name: str) -> Module:
    """`get_submodule` of a name that exists, without a walk over the whole model."""
    for part in filter(None, name.split(".")):
        model = getattr(model, part)
    return model


def replace_layer(model: Module, name: str, layer: Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(layer_at(model, parent), attribute, layer)
