"""Estimates the clocks of attention's launches, for `time_model`.

A step's products and its other instructions are added up, because within a program each waits for
the other. What a program's start and end cost is then what is left of the one published time:
Triton's tutorial, with 281 instructions for 32 scores, reaches 291 TFLOP/s on an H100 in a causal
forward pass of 16 x 12 x 1024 x 64. Nothing here has been timed.
"""

from typing import Any, NamedTuple

from gputensor.backends.cuda.gpus import Gpu, speeds_of
from gputensor.backends.cuda.time_model import Instructions
from gputensor.core.layout import Shape, ceil_div
from gputensor.triton_kernels.attention import attention
from gputensor.triton_kernels.attention_backward import (
    attention_key_gradients,
    attention_query_gradient,
)
from gputensor.triton_kernels.attention_tiles import Form


class _Score(NamedTuple):
    """What a kernel spends on each score."""

    key_products: int
    value_products: int
    instructions: float


# Instructions are counted in the sm_90 code of Triton 3.6, in bf16.
_SCORES = {
    attention: _Score(1, 1, 4.9),
    attention_query_gradient: _Score(2, 1, 5.4),
    attention_key_gradients: _Score(2, 2, 7.3),
}
# More instructions for each score, in the kernels that do these things.
RISING_PEAK, MASK, DRAWN_FLAG, LOADED_FLAG, SOFT_CAP = 2.7, 3.7, 15.5, 2.9, 13
_STEP, _STEP_PER_COLUMN = 60, 0.25  # a thread's instructions for addresses, loads and barriers
_PROGRAM_CLOCKS = 1700
_PLAIN_RATE = 30  # multiply-adds a clock without tensor cores, as in a matmul of small blocks


def walks(kernel: Any, form: Form, sizes: Shape, offset: int, window: int | None) -> list[int]:
    """The steps that each of a head's programs takes, if no document or padding shortens them."""
    _, _, group, queries, keys = sizes
    shift = offset if form.causal and not form.packed else keys
    back = -queries if window is None else offset - window + 1
    if kernel is attention_key_gradients:
        return [
            group * _blocks(first - shift, min(first + form.keys - back, queries), form.queries)
            for first in range(0, keys, form.keys)
        ]
    return [
        _blocks(
            back if form.packed else first + back,
            min(min(first + form.queries, queries) + shift, keys),
            form.keys,
        )
        for first in range(0, queries, form.queries)
    ]


def _blocks(start: int, stop: int, size: int) -> int:
    return max(ceil_div(stop, size) - max(start, 0) // size, 0)


def step_clocks(gpu: Gpu, kernel: Any, form: Form, warps: int, slices: int, more: float) -> float:
    """For one block of scores, each of which takes `more` instructions than a plain one."""
    score, scores = _SCORES[kernel], form.queries * form.keys
    columns = score.key_products * form.key_width + score.value_products * form.value_width
    # Each slice's program takes the products of rows over the whole head.
    columns += (slices - 1) * form.key_width * (1 if kernel is attention else 2)
    instructions = step_instructions(kernel, form, warps, slices) + more
    return scores * columns / _rate(gpu, form) + Instructions(instructions, 1).clocks(scores)


def step_instructions(kernel: Any, form: Form, warps: int, slices: int) -> float:
    """For each score of a plain step."""
    stepping = _STEP + _STEP_PER_COLUMN * slices * (form.key_width + form.value_width)
    return _SCORES[kernel].instructions + stepping * warps * 32 / (form.queries * form.keys)


def launch_clocks(gpu: Gpu, programs: int, steps: list[int], each_step: float) -> float:
    """The longest walks start first, so the multiprocessors finish together, or wait for one."""
    waves = ceil_div(programs, gpu.multiprocessors)
    return waves * _PROGRAM_CLOCKS + each_step * max(waves * sum(steps) / len(steps), *steps)


def _rate(gpu: Gpu, form: Form) -> float:
    if gpu.arch < 80 or not (form.half or form.precision == "tf32"):
        return _PLAIN_RATE
    return speeds_of(gpu).tensor_rate / (1 if form.half else 2)
