import pytest

import gputensor as gt
from tests.compile_check import check_compiles, collecting_launches


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_the_kernels_are_lean_and_their_largest_stream_is_wide(gpu):
    with gt.dry_run(gpu), collecting_launches(gpu) as launches:
        layer = gt.nn.NF4Linear(gt.nn.Linear(4096, 4096, False, dtype=gt.bf16))
        layer.dequantize(), layer(gt.zeros(4096, dtype=gt.bf16))
    own = [launch for launch in launches if launch.kernel.__name__.endswith("nf4")]
    audits = {found.kernel: found for _, found in check_compiles(own, gpu)}
    assert all(found.spill_bytes == 0 and found.registers <= 64 for found in audits.values())
    assert audits["quantize_nf4"].widest_load == audits["dequantize_nf4"].widest_store == 16
    # More would be a change of layout for each word.
    assert audits["matvec_nf4"].shared_memory <= 64 and not audits["dequantize_nf4"].shared_memory
