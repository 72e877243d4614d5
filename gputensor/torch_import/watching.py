"""Watches a model while it is traced, for what an export would drop or freeze without a sign."""

from __future__ import annotations

import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.traceback import annotate

from gputensor.autograd.trees import leaves_in
from gputensor.core.errors import ExportError
from gputensor.torch_import.converting import GRAD_MODE
from gputensor.torch_import.inputs import is_fixed, is_same

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_DEPTH = 4  # of containers and objects within a module's attribute


class Watcher(torch.overrides.TorchFunctionMode):
    """Make it just before the forward, enter it for the forward, and then call `finish`."""

    def __init__(self, model: Any) -> None:
        self.custom_backward: set[str] = set()
        self.changed: list[str] = []  # the plain values that the forward has changed
        self.settings: dict[Any, dict[str, Any]] = {}  # each module's plain values, afterwards
        self.flags: list[bool] = []  # that modules were called with
        self._model, self._state, self._host_draws = model, _state(model), _host_draws()
        self._buffers = dict(model.named_buffers(remove_duplicate=False))
        self._unread = {id(x) for x in self._state.values() if isinstance(x, torch.Tensor)}
        self._draws: list[Any] = []
        self._data: dict[Any, Any] = {}  # each result of `.data`, and its tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor: Any = torch.Tensor
        self._unread.difference_update(map(id, leaves_in((args, kwargs))))
        if func == tensor.data.__get__:  # torch.export cannot trace it
            self._data[data := args[0].detach()] = args[0]
            return data
        if func == tensor.data.__set__:
            if self._data.get(args[1]) is args[0]:  # the end of `x.data *= y`
                return None
            raise ExportError("it assigns to a tensor's .data; use copy_")
        is_switch = func in (tensor.requires_grad_, tensor.requires_grad.__set__)
        if is_switch and isinstance(args[0], torch.nn.Parameter):
            raise ExportError("its forward freezes or thaws a parameter; use detach() or no_grad()")
        if func is tensor.register_hook:
            self.custom_backward.add("a hook on a tensor")
        # LayerDrop asks if a draw is under its rate, which torch.export refuses even if that is 0.
        is_draw = func in (tensor.__lt__, tensor.lt) and any(args[0] is x for x in self._draws)
        if is_draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        # The export's own record of it misses inference mode, and no_grad within autocast.
        with annotate({GRAD_MODE: torch.is_grad_enabled()}):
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
        self._unread.difference_update(map(id, outputs))
        state, absent = _state(self._model), object()
        with annotate({GRAD_MODE: True}):
            if assigned := _write_assignments(self._model, self._buffers, outputs):
                raise changed_state(assigned[0])
        for name in self._state | state:
            old, new = self._state.get(name, absent), state.get(name, absent)
            # A tensor that is replaced without being read is no state.
            if not (old is new or is_same(old, new) or id(old) in self._unread):
                if torch.is_tensor(old) or torch.is_tensor(new):
                    raise changed_state(name)
                self.changed.append(name)
        for module in self._model.modules():
            self.settings[module] = {k: v for k, v in own_attributes(module).items() if is_fixed(v)}
        self._find_custom_backward(outputs)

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


def changed_state(name: str) -> ExportError:
    return ExportError(
        f"its forward changes the attribute {name}, which an export would freeze. If only the "
        "first call does, call the model once before the import; otherwise keep the value in a "
        "buffer of a fixed shape"
    )


def backward_hooks(model: Any) -> list[str]:
    """Those that were registered beforehand. torch has no public way to ask for them."""
    return [
        f"a hook on {name or 'the model'}"
        for name, x in (*model.named_parameters(), *model.named_modules())
        if getattr(x, "_backward_hooks", None) or getattr(x, "_post_accumulate_grad_hooks", None)
    ]


def own_attributes(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}


def _state(model: Any) -> dict[str, Any]:
    """What a forward might change, by name, but for its buffers."""
    state, seen = dict(model.named_parameters(remove_duplicate=False)), set[int]()
    for path, module in model.named_modules():
        for name, value in own_attributes(module).items():
            state.update(_leaves(f"{path}.{name}".lstrip("."), value, seen, _DEPTH))
    return state


def _leaves(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Any]]:
    if is_fixed(value) or isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, _GENERATORS):
        yield name, pickle.dumps(value)
    elif depth and not (id(value) in seen or callable(value) or isinstance(value, ModuleType)):
        if isinstance(value, Mapping | list | tuple | deque):
            pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
            parts = {f"{name}[{key!r}]": item for key, item in pairs}
        else:
            seen.add(id(value))  # such as the config that every layer holds
            parts = {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
        for part, item in parts.items():
            yield from _leaves(part, item, seen, depth - 1)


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
    return random.getstate(), pickle.dumps(np.random.get_state())
