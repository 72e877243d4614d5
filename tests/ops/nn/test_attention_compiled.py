"""What attention's kernels compile to."""

import pytest

import gputensor as gt
from gputensor.core.primitives import Attention, AttentionBackward, AttentionForm
from gputensor.nn.functional.transformer import scaled_dot_product_attention as attention
from tests.backends.cuda.planners.harness import argument, plan_for, signature
from tests.compile_check import check_compiles, collecting_launches, distinct_variants
from tests.ops.nn.attention_reference import qkv

CPU = gt.Device("cpu")
CAUSAL = AttentionForm(
    masked=False, offset_on_device=False, drops=False, causal=True, allow_tf32=False
)


def launches_of_a_step(gpu, dtype, width, length=32, **options):
    q, k, v = qkv(CPU, dtype, length, length, width)
    with collecting_launches(gpu) as launches:
        attention(q, k, v, **options).backward(q.detach())
    return [launch for launch in launches if launch.kernel.__name__.startswith("attention")]


def audits_of_a_step(gpu, *arguments, **options):
    audited = check_compiles(launches_of_a_step(gpu, *arguments, **options), gpu)
    assert len(audited) == 3
    return [found for _, found in audited]


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(("gpu", "instruction"), [("h100", "wgmma"), ("a100", "mma.sync")])
def test_production_kernels(gpu, instruction, width):
    for found in audits_of_a_step(gpu, gt.bf16, width, is_causal=True):
        assert (found.matrix_instruction, found.uses_cp_async) == (instruction, True)
        assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)


def test_a_mask_and_dropout():
    mask = gt.ones((32, 32)) > 0
    for found in audits_of_a_step("h100", gt.bf16, 64, attn_mask=mask, dropout_p=0.1):
        assert (found.matrix_instruction, found.spill_bytes) == ("wgmma", 0)


def test_f32_stays_off_the_tensor_cores():
    for found in audits_of_a_step("h100", gt.f32, 64, is_causal=True):
        assert (found.matrix_instruction, found.spill_bytes) == (None, 0)


def test_tf32_is_used_once_allowed():
    gt.set_matmul_precision("tf32")
    try:
        launches = launches_of_a_step("h100", gt.f32, 64)
    finally:
        gt.set_matmul_precision("f32")
    assert [argument(launch, "FORM").value.precision for launch in launches] == ["tf32"] * 3


def test_wide_heads_fit_the_least_shared_memory():
    audits_of_a_step("t4", gt.f64, 150, attn_mask=gt.zeros(32, dtype=gt.f64))


def test_decoding_spreads_over_the_gpu():
    inputs = qkv(CPU, gt.bf16, 1, 4096, 64, heads=(9, 3))
    with collecting_launches("h100") as launches:
        attention(*inputs, is_causal=True, enable_gqa=True, query_offset=gt.tensor(7))
    launches = [launch for launch in launches if "FORM" in launch.kernel.arg_names]
    assert launches[0].programs >= 132
    for _, found in check_compiles(launches, "h100"):
        assert (found.widest_load, found.spill_bytes) == (16, 0)


def test_lengths_and_offsets_share_their_kernels():
    launches = [
        launch
        for length in (17, 64, 130)
        for launch in launches_of_a_step(
            "h100", gt.bf16, 64, length, is_causal=True, query_offset=length
        )
    ]
    assert len(distinct_variants(launches)) == 3


def test_a_batch_of_65536_with_offsets_past_32_bits():
    x, statistics = signature((65536, 8, 128, 64), gt.bf16), signature((2, 65536, 8, 128), gt.f32)
    launches = [
        *plan_for("h100", Attention(CAUSAL), x, x, x, x, statistics).launches,
        *plan_for("h100", AttentionBackward(CAUSAL), x, x, x, x, statistics, x, x, x, x).launches,
    ]
    for launch, _ in check_compiles(launches, "h100"):
        assert launch.programs >= 65536 * 8
        assert argument(launch, "FORM").value.index.is_int64()
