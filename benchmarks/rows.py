"""What is timed. Each row is one piece of work, written once for gputensor and once for PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as torch_functional

import gputensor as gt
from gputensor.nn import functional as F


class Row(NamedTuple):
    """Both functions take random tensors of these shapes. `backward` times the gradients too."""

    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    backward: bool = False


def rows(scale: int, device: str) -> list[Row]:
    """At a `scale` of 4096 the memory-bound rows move 128 MB of bf16, and attention is GPT-2's."""
    n = scale
    wide, square, heads = (4 * n, n), (n, n), (max(n // 256, 1), 12, n // 4, 64)
    targets = gt.randint(0, n, (4 * n,), device=device)
    their_targets = torch.tensor(targets.numpy(), device="cuda" if device == "cuda" else "cpu")

    def same(name: str, shapes: list[tuple[int, ...]], work: Any, backward: bool = False) -> Row:
        return Row(name, shapes, work, work, backward)

    return [
        same("add of 8 elements", [(8,), (8,)], lambda a, b: a + b),
        same("add", [wide, wide], lambda a, b: a + b),
        Row("gelu", [wide], lambda x: x.gelu_erf(), torch_functional.gelu),
        same("sum of rows", [wide], lambda x: x.sum(1)),
        same("sum of columns", [wide], lambda x: x.sum(0)),
        same("softmax", [wide], lambda x: x.softmax(-1)),
        same("softmax, with backward", [wide], lambda x: x.softmax(-1), backward=True),
        Row(
            "rms_norm, with backward",
            [wide, (n,)],
            lambda x, weight: x.rms_norm(weight, 1e-6),
            lambda x, weight: torch_functional.rms_norm(x, (n,), weight, 1e-6),
            backward=True,
        ),
        Row(
            "layer_norm, with backward",
            [wide, (n,), (n,)],
            lambda x, weight, bias: F.layer_norm(x, (n,), weight, bias),
            lambda x, weight, bias: torch_functional.layer_norm(x, (n,), weight, bias),
            backward=True,
        ),
        Row(
            "cross_entropy, with backward",
            [wide],
            lambda x: F.cross_entropy(x, targets),
            lambda x: torch_functional.cross_entropy(x, their_targets),
            backward=True,
        ),
        same("a @ b", [square, square], lambda a, b: a @ b),
        same("a @ b.T", [square, square], lambda a, b: a @ b.T),
        same("a.T @ b", [square, square], lambda a, b: a.T @ b),
        Row(
            "causal attention, with backward",
            [heads] * 3,
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
            lambda q, k, v: torch_functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            backward=True,
        ),
    ]
