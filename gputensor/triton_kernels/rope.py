"""Rotary position embedding: each element is read once and written once.

A tensor is (pointer, strides), over `sizes`. One that is rotated comes as its low and high halves.
"""

import triton
import triton.language as tl

from gputensor.triton_kernels.common import report_fault, strided_offset, widen
from gputensor.triton_kernels.indexing import wrap_row


@triton.jit
def rope(parts: tl.tuple, row: tl.tuple, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    """Several tensors in one launch, such as a decoding step's query, key and value.

    A part is (its first program, its count of elements or pairs, its `sizes`, its inputs, its
    outputs, whether it is rotated, its direction, whether it is scattered, the stride between its
    target's rows). A scattered one goes to the `row`: (pointer to its number, how many there are,
    the fault record, the site). Triton 3.6 cannot take a None in a nested tuple.
    """
    for PART in tl.static_range(len(parts)):
        count, sizes = parts[PART][1], parts[PART][2]
        number = tl.program_id(0).to(INDEX) - parts[PART][0]
        if (number >= 0) & (number < tl.cdiv(count, BLOCK)):
            position = number * BLOCK + tl.arange(0, BLOCK)
            inside, shift = position < count, 0
            values = [
                widen(tl.load(_address(x, position, sizes), inside, 0)) for x in parts[PART][3]
            ]
            if parts[PART][5]:
                low, high, cosine, sine = values
                sine *= parts[PART][6]
                values = [low * cosine - high * sine, high * cosine + low * sine]
            if parts[PART][7]:
                given = tl.load(row[0])
                chosen, valid = wrap_row(given, row[1], INDEX)
                if valid:
                    valid = tl.load(row[2]) == 0
                else:
                    report_fault(row[2], row[3], inside, given, row[1])
                inside, shift = inside & valid, chosen * parts[PART][8]
            for OUT in tl.static_range(len(values)):
                tl.store(
                    _address(parts[PART][4][OUT], position, sizes) + shift, values[OUT], inside
                )


@triton.jit
def _address(x: tl.tuple, pair: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    return x[0] + strided_offset(pair, sizes, x[1])
