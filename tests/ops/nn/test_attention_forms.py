"""Windows, soft caps and packed documents."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.ops.op import decomposed
from tests.backends.cuda.planners.harness import place, random_array
from tests.ops.nn.attention_reference import check_attention, leaf, qkv

CPU = gt.Device("cpu")


def starts_of(*rows):
    """For rows of documents with these lengths."""
    return np.array([np.repeat(np.cumsum([0, *lengths[:-1]]), lengths) for lengths in rows])


def check_everything_at_once(device, dtype, mask, offset):
    starts = place(starts_of([7, 1, 11], [12, 7]).astype(np.int32), device)
    inputs = qkv(device, dtype, 19, 21, heads=(4, 2), batch=2)
    check_attention(
        *inputs, mask, offset=offset, p=0.2, window=6, softcap=1.5, document_starts=starts
    )


@pytest.mark.parametrize("dtype", [gt.f32, gt.f64, gt.bf16], ids=str)
def test_everything_at_once(device, dtype):
    check_everything_at_once(device, dtype, place(random_array((2, 1, 1, 21), gt.bool), device), 2)


def test_the_decomposition():
    with decomposed():
        check_everything_at_once(CPU, gt.f64, leaf((19, 21), gt.f64, CPU), gt.tensor(2))
