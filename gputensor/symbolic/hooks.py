"""Nodes that pass a value through and report it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gputensor.symbolic.node import Op, as_tensor


class Hook(enum.Enum):
    """What `with_hook` prints: `Hook.Print` the value, `Hook.PrintShape` its shape."""

    Print = enum.auto()
    PrintShape = enum.auto()


@dataclass
class Watch(Op):
    action: Hook | Callable[[Any], object]
    name = "hook"

    def compute(self, inputs: Sequence[Any]) -> Any:
        value = as_tensor(inputs[0]).detach()
        if isinstance(self.action, Hook):
            print(value if self.action is Hook.Print else value.shape)
        else:
            self.action(value.copy())  # its own, to keep or to change
        return inputs[0]

    def sketch(self, inputs: Sequence[Any], any_size: int) -> Any:
        return inputs[0]
