"""`F.grouped_mm` beside PyTorch's, at the shapes of two mixtures of experts on 8192 tokens."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import gputensor as gt
from benchmarks.results import Case, Result
from benchmarks.single_ops import Op, _checked
from benchmarks.timing import op_seconds, to_torch
from gputensor.nn import functional as F

# Experts, rows, inputs, outputs, and whether the gradients are timed too.
_PRODUCTS = {
    "Qwen3-30B-A3B's gate_up_proj": (128, 65536, 2048, 1536, False),
    "Qwen3-30B-A3B's down_proj with backward": (128, 65536, 768, 2048, True),
    "Mixtral-8x7B's down_proj": (8, 16384, 14336, 4096, False),
}
_ON_THE_EMULATOR = {"a small product with backward": (3, 64, 16, 32, True)}
_ROWS_AT_A_TIME = 16  # PyTorch may need each group to start on 16 bytes


def cases(device: str) -> dict[str, Case]:
    products = _PRODUCTS if device == "cuda" else _ON_THE_EMULATOR
    named = {f"grouped_mm, {name}": sizes for name, sizes in products.items()}
    return {name: partial(_timed, name, device, *sizes) for name, sizes in named.items()}


def _timed(
    name: str, device: str, groups: int, rows: int, inputs: int, outputs: int, backward: bool
) -> Iterator[Result]:
    """The groups are uneven, as a router's are."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(rows // _ROWS_AT_A_TIME, rng.dirichlet([8] * groups)) * _ROWS_AT_A_TIME
    offs = gt.tensor(sizes.cumsum(), dtype=gt.i32, device=device)
    their_offs = to_torch(offs, device)
    op = Op(
        [(rows, inputs), (groups, outputs, inputs)],
        lambda x, weight: F.grouped_mm(x, weight.transpose(1, 2), offs=offs),
        lambda x, weight: torch.nn.functional.grouped_mm(x, weight.mT, offs=their_offs),
        backward,
    )
    ours, theirs = op_seconds(_checked(op, device), device)
    flops = (3 if backward else 1) * 2 * rows * inputs * outputs
    yield Result(
        name, ours, theirs, "PyTorch's grouped_mm", note=f"{flops / ours / 1e12:.0f} TFLOP/s"
    )
