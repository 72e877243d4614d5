"""Dropout, whose mask is a function of a ticket, so that backward can make it again.

A ticket (2,), i64, is drawn from a generator, and is read as a state of `Random`. Element i is kept
if the stream's 16-bit word i, counting each 64-bit word's low bits first, is at least `threshold`.
"""

from dataclasses import dataclass

from gputensor.core.primitives import Primitive

WORD_VALUES = 2**16
WORDS_PER_BLOCK = 16


@dataclass(frozen=True)
class Dropout(Primitive):
    """x, ticket; the scalars threshold and gain -> x * gain where it is kept, and 0 elsewhere."""
