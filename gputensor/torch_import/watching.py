"""Watches a model while it is traced, for what an export would drop or freeze without a sign."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from gputensor.autograd.trees import is_plain
from gputensor.core.errors import ExportError
from gputensor.torch_import.inputs import is_same


class Watcher(torch.overrides.TorchFunctionMode):
    """Make it just before the forward, enter it for the forward, and then call `finish`."""

    def __init__(self, model: Any) -> None:
        self.custom_backward: set[str] = set()
        self._model, self._state, self._host_draws = model, _state(model), _host_draws()
        self._buffers = dict(model.named_buffers(remove_duplicate=False))
        self._changed: dict[str, Any] = {}  # the old values
        self._draws: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = torch.Tensor
        if func == tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # the same, but torch.export can trace it
        if func == tensor.data.__set__:  # type: ignore[attr-defined]
            raise ExportError("it assigns to a tensor's .data; use copy_")
        if func is tensor.register_hook:
            self.custom_backward.add("a hook on a tensor")
        # LayerDrop asks if a draw is under its rate, which torch.export refuses even if that is 0.
        is_draw = func in (tensor.__lt__, tensor.lt) and any(args[0] is x for x in self._draws)
        if is_draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **kwargs or {})
        if func is torch.rand and not result.ndim:
            self._draws.append(result)
        return result

    def finish(self, outputs: list[Any]) -> None:
        """Still within the trace. It may put copies in place of the outputs."""
        if _host_draws() != self._host_draws:
            raise ExportError(
                "it draws from Python's or NumPy's random numbers, and every call would repeat "
                "those draws; draw with torch, or turn that part off (in transformers' speech "
                "models, with apply_spec_augment=False)"
            )
        state = _state(self._model)
        for name, old in self._state.items():
            if not (old is state.get(name) or is_same(old, state.get(name))):
                self._changed[name] = old
        self._changed |= dict.fromkeys(_write_assignments(self._model, self._buffers, outputs))
        self._find_custom_backward(outputs)

    def refuse_frozen_state(self, read: Collection[str]) -> None:
        """`read` names the graph's tensors. One that is replaced and never read is no state."""
        for name, old in self._changed.items():
            if not isinstance(old, torch.Tensor) or name in read:
                raise ExportError(
                    f"its forward changes the attribute {name}, which an export would freeze. If "
                    "only the first call does, call the model once before the import; otherwise "
                    "keep the value in a buffer of a fixed shape"
                )

    def _find_custom_backward(self, outputs: list[Any]) -> None:
        """An export holds only the forward half of a `torch.autograd.Function`."""
        pending, seen = [getattr(x, "grad_fn", None) for x in outputs], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [before for before, _ in node.next_functions]
                name = type(node).__name__
                is_op = name.startswith("GeneratedBackwardFor_")  # which stays whole in the graph
                if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_op:
                    self.custom_backward.add(name.removesuffix("Backward"))


def _state(model: Any) -> dict[str, Any]:
    """What a forward might change, by name, but for its buffers."""
    state = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            key = f"{path}.{name}".lstrip(".")
            if is_plain(value) or isinstance(value, torch.Tensor):
                state[key] = value
            elif isinstance(value, list | dict | set) and not name.startswith("_"):
                state[key] = len(value)
    return state


def _write_assignments(model: Any, before: dict[str, Any], outputs: list[Any]) -> list[str]:
    """torch.export drops `self.buffer = new`, so make it a write. Gives those that cannot be."""
    after = dict(model.named_buffers(remove_duplicate=False))
    assigned = [name for name in before | after if before.get(name) is not after.get(name)]
    fitting = {
        name: after[name].detach().clone()
        for name in assigned
        if name in before.keys() & after.keys()
        and (before[name].shape, before[name].dtype) == (after[name].shape, after[name].dtype)
    }
    if fitting:
        outputs[:] = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
    for name, values in fitting.items():
        before[name].detach().copy_(values)
    return [name for name in assigned if name not in fitting]


def _host_draws() -> Any:
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]
