"""Draws the tickets of many dropouts in one launch."""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import pick


@triton.jit
def draw_tickets(state: tl.tensor, tickets: tl.tuple, first: tl.tensor, salt: tl.tensor) -> None:
    """A program for each, which is `first` calls and its own number later than the state."""
    seed = tl.load(state).to(tl.uint64, bitcast=True)
    call = (tl.load(state + 1) + first + tl.program_id(0)).to(tl.uint64, bitcast=True)
    zero = tl.full((), 0, tl.uint64)
    w0, w1, _, _ = tl.philox_impl(zero + 1, call, zero, zero, seed, zero)
    ticket = pick(tickets, tl.program_id(0))
    tl.store(ticket, w0.to(tl.int64, bitcast=True) ^ salt)
    tl.store(ticket + 1, w1.to(tl.int64, bitcast=True) ^ salt)
