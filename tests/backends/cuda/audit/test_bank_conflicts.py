"""The counter, on one access in PTX whose passes follow from 32 banks of four bytes."""

import pytest

from gputensor.backends.cuda.audit import shared_accesses
from gputensor.backends.cuda.compiling.ptxas import assemble, choose_ptxas, target_name
from gputensor.backends.cuda.compiling.sass import disassemble

KERNEL = """
.version 8.7
.target {target}
.address_size 64
.extern .shared .align 128 .b8 buffer[];
.visible .entry probe(.param .u64 pointer) {{
    .reg .b32 lane, at, start, a, b, c, d;
    .reg .b64 out;
    .reg .pred p;
    ld.param.u64 out, [pointer];
    mov.u32 lane, %tid.x;
    mov.u32 start, buffer;
    mov.u32 a, lane; mov.u32 b, lane; mov.u32 c, lane; mov.u32 d, lane;
    {address};
    add.u32 at, at, start;
    {access};
    st.global.v4.b32 [out], {{a, b, c, d}};
    ret;
}}
"""

LOAD = "ld.shared.b32 a, [at]"
STORE = "st.shared.b32 [at], a"
LOAD_8 = "ld.shared.v2.b32 {a, b}, [at]"
LOAD_16 = "ld.shared.v4.b32 {a, b, c, d}, [at]"
STORE_16 = "st.shared.v4.b32 [at], {a, b, c, d}"
MATRICES = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a, b, c, d}, [at]"
ONE_MATRIX = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {a}, [at]"


def stride(nbytes):
    return f"mul.lo.u32 at, lane, {nbytes}"


# The address, the access, and its passes with and without conflicts.
CASES = {
    "a row": (stride(4), LOAD, (1, 1)),
    "every other word": (stride(8), LOAD, (2, 1)),
    "an odd stride": (stride(12), LOAD, (1, 1)),
    "a column": (stride(128), LOAD, (32, 1)),
    "a column stored": (stride(128), STORE, (32, 1)),
    "a padded column": (stride(132), LOAD, (1, 1)),
    "a broadcast": ("and.b32 at, lane, 0x60", LOAD, (1, 1)),
    "four words of one bank": ("shr.u32 at, lane, 3; shl.b32 at, at, 7", LOAD, (4, 1)),
    "halves that share words": (stride(2), "ld.shared.u16 a, [at]", (1, 1)),
    "five lanes of a column": (stride(128), f"setp.lt.u32 p, lane, 5; @p {STORE}", (5, 1)),
    "a row of pairs": (stride(8), LOAD_8, (2, 2)),
    "a row of vectors": (stride(16), LOAD_16, (4, 4)),
    "every other vector": (stride(32), STORE_16, (8, 4)),
    "a column of vectors": (stride(128), LOAD_16, (32, 4)),
    "matrices in plain rows": (stride(128), MATRICES, (32, 4)),
    "one matrix in plain rows": (stride(128), ONE_MATRIX, (8, 1)),
    "swizzled matrices": (
        f"{stride(128)}; and.b32 a, lane, 7; shl.b32 a, a, 4; xor.b32 at, at, a",
        MATRICES,
        (4, 4),
    ),
    "addresses that are data": (
        "mad.wide.u32 out, lane, 16, out; ld.global.u32 at, [out]",
        LOAD,
        None,
    ),
}


@pytest.mark.parametrize(("address", "access", "passes"), CASES.values(), ids=CASES)
def test_passes_through_shared_memory(address, access, passes):
    ptx = KERNEL.format(target=target_name(90), address=address, access=access)
    cubin, _ = assemble(choose_ptxas(90), ptx, [f"--gpu-name={target_name(90)}"])
    assert list(shared_accesses(disassemble(cubin)).values()) == [passes]
