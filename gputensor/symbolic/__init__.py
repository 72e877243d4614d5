"""Graphs that are built now and evaluated later, by the ordinary ops and gradient rules."""

from gputensor.symbolic.functions import (
    assign,
    constant,
    eval,
    matmul,
    ones,
    placeholder,
    stop_gradient,
    variable,
    zeros,
)
from gputensor.symbolic.gradients import grad
from gputensor.symbolic.hooks import Hook
from gputensor.symbolic.tensor import Builder, Tensor

__all__ = [
    "Builder",
    "Hook",
    "Tensor",
    "assign",
    "constant",
    "eval",
    "grad",
    "matmul",
    "ones",
    "placeholder",
    "stop_gradient",
    "variable",
    "zeros",
]
