"""Activation checkpointing of a model's blocks, switched on from outside its family."""

from functools import partial
from typing import Any, Literal, TypeVar

from gputensor import nn
from gputensor.autograd.checkpoint import checkpoint
from gputensor.core.errors import ArgumentError, KindError
from gputensor.ops.checks import as_count, describe

M = TypeVar("M", bound=nn.Module)


class TransformerBlock(nn.Module):
    """One of a model's repeated layers. Deriving from this class lets `recompute` find it."""

    _recomputed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(checkpoint, self.forward) if self._recomputed else self.forward
        if self._call_hooks is None:
            return forward(*args, **kwargs)
        return self._call_hooks.call(self, forward, args, kwargs)


def blocks_of(model: nn.Module) -> list[TransformerBlock]:
    """The model's blocks, in order."""
    if not isinstance(model, nn.Module):
        raise KindError(f"needs a Module, not {describe(model)}")
    return [module for module in model.modules() if isinstance(module, TransformerBlock)]


def recompute(model: M, blocks: int | Literal["all", "none"] = "all") -> M:
    """Make the first `blocks` blocks keep only their inputs, and run again in backward. In place.

    The other blocks keep their activations. The gradients do not change.
    """
    found = blocks_of(model)
    if not found and blocks not in (0, "none"):
        raise KindError(
            f"recompute: {type(model).__name__} has no blocks; derive its repeated layer from "
            "gt.models.TransformerBlock, or call gt.checkpoint yourself"
        )
    if isinstance(blocks, str):
        count = {"all": len(found), "none": 0}.get(blocks)
    else:
        count = as_count("recompute", "blocks", blocks)
    if count is None or count > len(found):
        raise ArgumentError(
            f"recompute: blocks must be 'all', 'none' or 0 to {len(found)}, not {blocks!r}"
        )
    # Backward reaches the first blocks last, when the others' activations have made room.
    for number, block in enumerate(found):
        block._recomputed = number < count
    return model
