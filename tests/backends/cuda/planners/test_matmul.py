import numpy as np
import pytest
import triton.language as tl

from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.planners import matmul as planner
from gputensor.backends.cuda.planners.matmul_choice import Choice, configs
from gputensor.core.device import Device
from gputensor.core.dtypes import ALL_DTYPES, Kind, bf16, bool_, f16, f32, f64, i32
from gputensor.core.layout import Layout, broadcast, permute, row_major
from gputensor.core.primitives import Matmul
from tests.backends.cuda.planners.harness import (
    LAYOUTS,
    argument,
    assert_close,
    audits,
    far_apart,
    fetch,
    place,
    plan_for,
    random_array,
    run,
    shrunk,
    signature,
    variants,
)

NUMBERS = [dtype for dtype in ALL_DTYPES if dtype is not bool_]
EXACT = Matmul(allow_tf32=False)


def check(device, m, n, k, dtype=f32, batch=(), layouts=("contiguous",) * 2, out_dtype=None):
    a = place(random_array((*batch, m, k), dtype, 0), device, layouts[0])
    b = place(random_array((*batch, k, n), dtype, 1), device, layouts[1])
    (out,) = run(EXACT, [a, b], [((*batch, m, n), out_dtype or dtype)])
    if dtype.kind is Kind.INT:
        np.testing.assert_array_equal(out, fetch(a) @ fetch(b), strict=True)
    else:
        expected = fetch(a).astype(np.float64) @ fetch(b).astype(np.float64)
        assert_close(out, expected, out_dtype or dtype, scale=k**0.5)


def case(m, n, k, dtype=bf16, batch=(), layouts=("contiguous",) * 2, tf32=False):
    a, b = (
        signature((*batch, m, k), dtype, layouts[0]),
        signature((*batch, k, n), dtype, layouts[1]),
    )
    return Matmul(tf32), a, b, signature((*batch, m, n), dtype)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("m", [1, 33])
def test_dtypes(kernel_device, dtype, m):
    check(kernel_device, m, 24, 40, dtype)


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
@pytest.mark.parametrize("m", [1, 33])
def test_halves_to_f32(kernel_device, dtype, m):
    check(kernel_device, m, 24, 40, dtype, out_dtype=f32)


@pytest.mark.parametrize("a_layout", LAYOUTS)
@pytest.mark.parametrize("b_layout", LAYOUTS)
def test_layouts(kernel_device, a_layout, b_layout):
    check(kernel_device, 8, 12, 20, layouts=(a_layout, b_layout))
    check(kernel_device, 5, 3, 7, batch=(2, 2), layouts=(a_layout, b_layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (1, 1, 300), (1, 5, 576), (1, 130, 20), (36, 1, 132), (5, 4, 1)]
)
def test_vectors(kernel_device, m, n, k, layout):
    check(kernel_device, m, n, k, layouts=(layout, layout))
    check(kernel_device, m, n, k, batch=(2,), layouts=("contiguous", layout))


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((2, 3), ()), ((), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (2, 1)), ((2, 3), (3,))],
    ids=str,
)
def test_broadcast_batches(kernel_device, a_batch, b_batch, m):
    a = broadcast(row_major((*a_batch, m, 7)), (2, 3, m, 7))
    b = broadcast(row_major((*b_batch, 7, 4)), (2, 3, 7, 4))
    check(kernel_device, m, 4, 7, batch=(2, 3), layouts=(a, b))


def test_tile_order_covers_a_ragged_last_group(kernel_device):
    check(kernel_device, 10 * 64 + 1, 65, 3, i32)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(20, 24, 4100, f32), (20, 24, 8200, bf16), (3, 5, 520, i32), (1, 3, 17000, f32)],
    ids=str,
)
def test_split_along_k(kernel_device, m, n, k, dtype):
    assert len(plan_for("h100", *case(m, n, k, dtype, (2,))).launches) == 2
    check(kernel_device, m, n, k, dtype, batch=(2,))


def test_f32_keeps_every_bit(kernel_device):
    identity = np.eye(16, dtype=np.float32)
    a, b = place((1 + 2**-12) * identity, kernel_device), place(identity, kernel_device)
    assert run(EXACT, [a, b], [((16, 16), f32)])[0][3, 3] == 1.000244140625


def test_rows_far_apart(kernel_device, force):
    force(configs(KNOWN_GPUS["a10"], f16, False, wide_loads=False, wide_stores=False)[0])
    for n in (1, 5):
        check(kernel_device, 2, n, 3, f16, layouts=(far_apart(3), "contiguous"))


@pytest.fixture
def force(monkeypatch):
    def use(config, splits=1):
        monkeypatch.setattr(planner, "choose_config", lambda *problem: Choice(config, splits))

    return use


def table(gpu, dtype, tf32=False):
    return [
        pytest.param(gpu, dtype, tf32, config, id=f"{gpu}-{dtype}{'-tf32' * tf32}-{config[:3]}")
        for config in configs(KNOWN_GPUS[gpu], dtype, tf32, wide_loads=True, wide_stores=True)
    ]


@pytest.mark.parametrize(
    ("gpu", "dtype", "tf32", "config"),
    [*table("h100", bf16), *table("a100", f16), *table("h100", f32), *table("t4", f16)],
)
def test_sizes_about_each_block(kernel_device, force, gpu, dtype, tf32, config):
    force(config)
    if kernel_device != "emulated" and KNOWN_GPUS[gpu].shared_memory > (
        kernel_device._backend.runtime.gpu.shared_memory
    ):
        pytest.skip("these blocks are for a GPU with more shared memory")
    for extra in (-8, 0, 8):
        m, n, k = (size + extra for size in config[:3])
        check(shrunk(kernel_device, gpu), m, n, k, dtype)


def test_a_shared_weight_makes_one_tall_product():
    weight = broadcast(permute(row_major((768, 768)), (1, 0)), (4096, 768, 768))
    plan = plan_for("h100", *case(4, 768, 768, batch=(4096,), layouts=("contiguous", weight)))
    (launch,) = plan.launches
    assert (argument(launch, "batches").value, argument(launch, "m").value) == (1, 16384)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_small_weight_gradient_fills_the_gpu(gpu):
    plan = plan_for(gpu, *case(768, 768, 16384, layouts=("transposed", "contiguous")))
    product, _ = plan.launches
    assert product.programs >= 0.8 * plan.gpu.multiprocessors


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 4096), (4096, 1), (8, 4096)])
def test_64_mb_times_a_few_vectors_fill_the_gpu(m, n, layout):
    plan = plan_for("h100", *case(m, n, 2**25 // max(m, n), layouts=(layout, layout)))
    assert plan.launches[0].programs >= 0.95 * plan.gpu.multiprocessors


@pytest.mark.parametrize(("n", "k"), [(576, 576), (1536, 576), (576, 1536), (2304, 768)])
def test_decoding_loads_a_small_weight_in_one_step_on_every_multiprocessor(n, k):
    (launch,) = plan_for("h100", *case(1, n, k, layouts=("contiguous", "transposed"))).launches
    assert (launch.kernel.__name__, argument(launch, "steps").value) == ("matvec", 1)
    assert launch.programs >= 132


def test_a_batch_of_65536_is_one_launch():
    (launch,) = plan_for("h100", *case(4, 4, 4, batch=(65536,))).launches
    assert launch.programs == 65536


@pytest.mark.gpu
def test_a_batch_of_65536():
    check(Device("cuda"), 4, 4, 4, batch=(65536,))


def test_offsets_past_2_to_the_31_are_64_bit():
    far_rows = Layout((32769, 64), (65536, 1), 0)
    for huge in (case(32769, 64, 64, layouts=(far_rows, "contiguous")), case(65536, 50304, 64)):
        (launch,) = plan_for("h100", *huge).launches
        assert argument(launch, "INDEX").value == tl.int64
        assert audits("h100", *huge)[0].spill_bytes == 0


def test_a_new_batch_size_compiles_nothing():
    weight_gradient = ("transposed", "contiguous")
    for cases in (
        [case(tokens, 3072, 768) for tokens in (16384, 16383, 16200)],
        [case(768, 768, tokens, layouts=weight_gradient) for tokens in (16384, 16383, 16200)],
        [case(128, 128, 64, batch=(batch,)) for batch in (1, 3, 16)],
    ):
        first, *others = (variants("h100", *each) for each in cases)
        assert others == [first] * 2


TRANSPOSES = {
    "nn": ("contiguous", "contiguous"),
    "nt": ("contiguous", "transposed"),
    "tn": ("transposed", "contiguous"),
}


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize(
    ("gpu", "dtype", "tf32", "config"),
    [
        entry
        for gpu in ("a100", "h100")
        for dtype, tf32 in ((bf16, False), (f32, True), (f32, False))
        for entry in table(gpu, dtype, tf32)
    ],
)
def test_compiled_blocks(force, gpu, dtype, tf32, config, transposes):
    force(config)
    *copies, kernel = audits(gpu, *case(4096, 4096, 4096, dtype, (), TRANSPOSES[transposes], tf32))
    assert len(copies) == (dtype is f32 and not tf32 and transposes == "nt")
    # wgmma reads TF32 only along K, so two operands that lie across it are copied word by word.
    widest_load = 4 if (gpu, tf32, transposes) == ("h100", True, "tn") else 16
    thread_bytes = config.m * config.n * dtype.size_in_bytes // (32 * config.warps)
    assert (kernel.widest_load, kernel.widest_store) == (widest_load, min(thread_bytes, 16))
    assert kernel.spill_bytes == 0
    assert kernel.uses_cp_async
    tensor_cores = "wgmma" if gpu == "h100" and config.m >= 64 else "mma.sync"
    assert kernel.matrix_instruction == (tensor_cores if dtype is bf16 or tf32 else None)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize(
    ("problem", "widest_load"),
    [
        (case(1, 4096, 4096), 16),
        (case(1, 576, 576, layouts=TRANSPOSES["nt"]), 16),
        (case(1, 49152, 576, layouts=TRANSPOSES["nt"]), 16),
        (case(768, 768, 16384, layouts=TRANSPOSES["tn"]), 16),
        (case(16384, 50257, 768, layouts=TRANSPOSES["nt"]), 16),
        (case(16384, 768, 50257), 16),
        (case(50257, 768, 16384, layouts=TRANSPOSES["tn"]), 16),
        (case(4095, 4095, 4095), 16),
        (case(4095, 63, 4095), 2),
        (case(4095, 4095, 4095, f32), 4),
        (case(1024, 1024, 1024, f64), 16),
        (case(1024, 1024, 1024, i32), 4),
    ],
)
def test_compiled_shapes(gpu, problem, widest_load):
    kernels = audits(gpu, *problem)
    product = next(kernel for kernel in kernels if kernel.kernel.startswith("mat"))
    assert product.widest_load >= widest_load
    assert not any(k.spill_bytes or k.has_float_atomics for k in kernels)
