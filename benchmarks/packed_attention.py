"""Counts the multiply-adds that attention's kernels execute, packed beside causal.

The kernels run on the emulator, with an H100's tiles. It needs no GPU, and times nothing. The
command fails if packing 16 documents into 8192 tokens leaves more than a tenth of the arithmetic.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import gputensor as gt
from gputensor.backends.cuda.emulator.builder import BUILDER
from gputensor.nn import functional as F

TOKENS, DOCUMENTS, TARGET = 8192, 16, 0.1


@contextmanager
def counting_dots() -> Iterator[list[int]]:
    """Yield a list of the multiply-adds of each `tl.dot` that the emulator executes."""
    counts, dot = [], BUILDER.create_dot

    def counted(a: Any, b: Any, *rest: Any) -> Any:
        counts.append(a.data.size * b.data.shape[-1])
        return dot(a, b, *rest)

    with mock.patch.object(BUILDER, "create_dot", counted):
        yield counts


def equal_documents(tokens: int, documents: int, device: str) -> gt.IntTensor:
    length = tokens // documents
    return (gt.arange(tokens, device=device) // length * length)[None]


def multiply_adds(tokens: int, width: int = 64, **options: Any) -> tuple[int, int]:
    """Forward and backward, for one head of causal attention in bf16."""
    shape = (1, 1, tokens, width)
    q, k, v = (gt.randn(shape, dtype=gt.bf16, device="emulated") for _ in range(3))
    with counting_dots() as forward:
        out = F.scaled_dot_product_attention(q.requires_grad_(), k, v, is_causal=True, **options)
    with counting_dots() as backward:
        _ = out.backward(v)
    return sum(forward), sum(backward)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.packed_attention", description=__doc__
    )
    parser.add_argument("--head-dim", type=int, default=128)
    width = parser.parse_args(argv).head_dim
    starts = equal_documents(TOKENS, DOCUMENTS, "emulated")
    packed = multiply_adds(TOKENS, width, document_starts=starts)
    causal = multiply_adds(TOKENS, width)
    print(f"Multiply-adds counted for {TOKENS} tokens, in one head of {width}:")
    for name, ours, whole in zip(("forward", "backward"), packed, causal):
        print(f"{name}: {ours:,} in {DOCUMENTS} documents, {whole:,} causal: {ours / whole:.3f}")
    return int(any(ours > TARGET * whole for ours, whole in zip(packed, causal)))


if __name__ == "__main__":
    sys.exit(main())
