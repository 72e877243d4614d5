"""Attention's kernels skip hidden tiles, as counted from the products that they execute."""

import pytest

import gputensor as gt
from benchmarks.packed_attention import (
    DOCUMENTS,
    TARGET,
    TOKENS,
    counting_dots,
    equal_documents,
    multiply_adds,
)
from gputensor.nn.functional import scaled_dot_product_attention as attention


def planned(tokens, width=64, **options):
    """The multiply-adds that a dry run counts, forward and backward."""
    with gt.dry_run("h100") as run:
        x = gt.zeros((1, 1, tokens, width), dtype=gt.bf16, requires_grad=True)
        out = attention(x, x, x, is_causal=True, **options)
        forward = run.flops // 2
        _ = out.backward(x.detach())
    return forward, run.flops // 2 - forward


@pytest.mark.parametrize("width", [64, 128])
def test_packed_documents_cost_what_they_do_apart(width):
    length = TOKENS // DOCUMENTS
    starts = equal_documents(2 * length, 2, "emulated")
    packed, alone = multiply_adds(2 * length, width, document_starts=starts), planned(length, width)
    for both, one, causal in zip(packed, alone, planned(TOKENS, width)):
        assert 0 < both <= 2 * one
        assert both / 2 * DOCUMENTS <= TARGET * causal


def test_a_dry_run_counts_the_tiles_of_a_window():
    executed = multiply_adds(768, window=100)
    assert executed == planned(768, window=100)
    assert all(part < 0.6 * whole for part, whole in zip(executed, planned(768)))


def test_padding_at_either_end_is_skipped():
    key = gt.arange(512, device="emulated")
    forward, backward = multiply_adds(512, attn_mask=(key >= 128) & (key < 250))
    tiles = 6 + 5  # of 64 by 64: the third and fourth columns, from the diagonal down
    assert (forward, backward) == (2 * tiles * 64**3, 7 * tiles * 64**3)


@pytest.mark.parametrize("window", [128, 640], ids=["one walk", "split"])
def test_decoding_visits_only_the_window(window):
    def decode():
        q, k, v = (gt.zeros((1, 1, rows, 64), dtype=gt.bf16) for rows in (1, 8192, 8192))
        position = gt.tensor(64 * 100 - 1)
        return lambda: attention(q, k, v, is_causal=True, query_offset=position, window=window)

    with gt.Device("emulated"), counting_dots() as counts:
        decode()()
    assert sum(counts) == 2 * 16 * window * 64
    with gt.dry_run("h100") as run:
        work = decode()
        before = run.bytes_moved
        work()
    assert run.bytes_moved - before == pytest.approx(2 * window * 64 * 2, rel=0.05)
    assert run.flops == 4 * (window + 64) * 64  # it cannot know that the window starts a tile
