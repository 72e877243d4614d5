"""The persistent kernel, padded operands, and the choice among a product's candidates."""

import numpy as np
import pytest

from gputensor.backends.cuda.audit import audit, serializes_products
from gputensor.backends.cuda.compiling.compiler import compile_launch
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.plan import Plan
from gputensor.backends.cuda.planners import matmul as planner
from gputensor.backends.cuda.planners.matmul_choice import (
    HOPPER_SPECIALIZED,
    Choice,
    MatmulProblem,
    candidates,
    choose_config,
    persistent_configs,
    ranked,
)
from gputensor.core.dtypes import bf16, bool_, f16, f32
from gputensor.core.layout import Layout, broadcast, permute, row_major
from gputensor.core.primitives import MatmulWithRowSums, PaddedMatmul
from gputensor.core.tensor import alias
from tests.backends.cuda.planners.harness import (
    argument,
    assert_close,
    fetch,
    plan_for,
    run,
    shrunk,
    signature,
    variants,
)
from tests.backends.cuda.planners.test_chains import (
    MATMUL,
    added,
    affine_and_gelu,
    drawn,
    epilogue,
    gelu_in_f64,
    product_and_extra,
)
from tests.backends.cuda.planners.test_matmul import case, check
from tests.compile_check import collecting_launches

H100 = KNOWN_GPUS["h100"]
HOPPER = persistent_configs(H100, bf16)
PERSISTENT = "matmul_persistent"
TRANSPOSES = {a + b: (a == "t", b == "t") for a in "nt" for b in "nt"}


def laid_out(shape, transposed, gap=0):
    """A stack whose matrices are transposed or not, with `gap` elements after each line."""
    *batch, rows, columns = shape
    lines, length = (columns, rows) if transposed else (rows, columns)
    *outer, leading, _ = row_major((*batch, lines, length + gap)).strides
    return Layout(shape, (*outer, *((1, leading) if transposed else (leading, 1))), 0)


@pytest.fixture
def persistent(monkeypatch):
    """Prefers the persistent candidates that pass `wanted`, however small the product is."""

    def prefer(wanted=lambda choice: choice.splits == 1):
        def choose(plan, problem):
            valid = candidates(plan.gpu, problem)
            preferred = [choice for choice in valid if choice.config.resident and wanted(choice)]
            return ranked(plan.gpu, problem, preferred or valid)[0]

        monkeypatch.setattr(planner, "choose_config", choose)

    prefer()
    return prefer


@pytest.fixture
def device(kernel_device, persistent):
    """Its two multiprocessors make each program take several tiles."""
    device = shrunk(kernel_device)
    gpu = device._backend.runtime.gpu
    if not 90 <= gpu.arch < 120:
        pytest.skip("these blocks are for sm_90 and sm_100")
    device._backend.forget_plans()  # it remembers other tests' choices
    with collecting_launches(gpu) as launches:
        yield device
    assert PERSISTENT in [launch.kernel.__name__ for launch in launches]


@pytest.mark.parametrize("transposes", TRANSPOSES.values(), ids=TRANSPOSES)
@pytest.mark.parametrize("config", HOPPER[1:3], ids=lambda config: str(config[:5]))
def test_ragged_tiles_in_every_transpose(device, persistent, config, transposes):
    persistent(lambda choice: choice == (config, 1))
    m, n, k = 264, 296, 72
    check(device, m, n, k, bf16, layouts=tuple(map(laid_out, ((m, k), (k, n)), transposes)))


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_may_end_anywhere_if_they_start_on_16_bytes(device, transposed):
    layouts = laid_out((131, 67), transposed, 5), laid_out((67, 40), transposed, 13 * transposed)
    check(device, 131, 40, 67, f16, layouts=layouts, out_dtype=f32)


@pytest.mark.parametrize("shared", ["a", "b", None])
def test_a_tile_ends_with_its_own_matrix(device, shared):
    a, b = laid_out((3, 24, 16), True, 8), row_major((3, 16, 40))
    a = broadcast(row_major((24, 16)), a.shape) if shared == "a" else a
    b = broadcast(row_major((16, 40)), b.shape) if shared == "b" else b
    check(device, 24, 40, 16, bf16, batch=(3,), layouts=(a, b))


@pytest.mark.parametrize("splits", [1, 4])
def test_a_last_split_that_runs_past_k_adds_zeros(device, persistent, splits):
    persistent(lambda choice: choice.splits == splits)
    (a, a64), (b, b64) = (
        drawn((136, 1032), bf16, device, "transposed"),
        drawn((1032, 24), bf16, device),
    )
    results = run(MatmulWithRowSums(MATMUL), (a, b), [((136, 24), bf16), ((136,), f32)])
    assert_close(results[0], a64 @ b64, bf16, 32)
    assert_close(results[1], a64.sum(1), f32, 32)
    check(device, 16, 24, 1032, bf16, batch=(2,))


def two_outputs(*inputs):
    return affine_and_gelu(*inputs)[:2]


@pytest.mark.parametrize("splits", [1, 2])
def test_an_epilogue_stores_through_descriptors(device, persistent, splits):
    persistent(lambda choice: choice.splits == splits)
    shape = (2 * 72, 136)
    (a, a64), (b, b64) = drawn((2, 72, 520), bf16, device), drawn((2, 520, 136), bf16, device)
    sizes = enumerate([shape[1:], (shape[0], 1), (), shape], 2)
    extras = [drawn(size, bf16, device, seed=seed, repeated_to=shape) for seed, size in sizes]
    gapped, _ = drawn(shape, bf16, device, laid_out(shape, False, 8))
    primitive = epilogue(two_outputs, bf16, (bf16,) * 4 + (None,), (bf16, f32))

    got = run(primitive, (a, b, *(x for x, _ in extras)), [gapped, (shape, f32)], [0.25])

    bias, by_row, gain, residual = (values for _, values in extras)
    expected = ((a64 @ b64).reshape(shape) + bias) * by_row * gain + residual - 0.25
    assert_close(got[0], expected, bf16, 0.1)
    assert_close(got[1], gelu_in_f64(expected), f32, 100)


def test_an_output_may_be_an_extra(device):
    (a, a64), (b, b64) = drawn((136, 16), bf16, device), drawn((16, 264), bf16, device, seed=1)
    total, total64 = drawn((136, 264), f32, device, seed=2)
    (got,) = run(epilogue(added, bf16, (f32,), (f32,)), (a, b, total), [total])
    assert_close(got, a64 @ b64 + total64, f32, 4)

    swapping = epilogue(product_and_extra, bf16, (f32,), (f32, f32))
    np.testing.assert_array_equal(run(swapping, (a, b, total), [(got.shape, f32), total])[0], got)
    assert_close(fetch(total), a64 @ b64, f32, 4)


def names(gpu, *problem):
    return [launch.kernel.__name__ for launch in plan_for(gpu, *problem).launches]


def with_output(layout, dtype=bf16):
    extra, (_, a, b, _) = signature((64, 64), f32), case(64, 64, 64)
    return epilogue(added, bf16, (f32,), (dtype,)), a, b, extra, signature((64, 64), dtype, layout)


REFUSED = {
    "f32": case(64, 64, 64, f32, tf32=True),
    "a start off 16 bytes": case(64, 64, 64, layouts=("offset", "contiguous")),
    "a stride off 16 bytes": case(64, 64, 64, layouts=("contiguous", laid_out((64, 64), False, 4))),
    "a batch stride off 16 bytes": case(
        64, 64, 64, batch=(2,), layouts=(Layout((2, 64, 64), (4100, 64, 1), 0), "contiguous")
    ),
    "a stride of 2**40 bytes": case(
        2, 64, 64, layouts=(Layout((2, 64), (2**39, 1), 0), "contiguous")
    ),
    "no stride of 1": case(64, 64, 64, layouts=(Layout((64, 64), (128, 2), 0), "contiguous")),
    "repeated rows": case(64, 64, 64, layouts=("contiguous", "broadcast")),
    "two batch dims": case(
        8, 8, 8, batch=(2, 2), layouts=("contiguous", Layout((2, 2, 8, 8), (0, 64, 8, 1), 0))
    ),
    "a size past i32": case(2**31, 8, 8),
    "output rows that end within 16 bytes": case(64, 60, 64, layouts=("contiguous", "transposed")),
    "a transposed output": with_output("transposed"),
    "an output off 16 bytes": with_output("offset"),
}


@pytest.mark.parametrize("problem", REFUSED.values(), ids=REFUSED)
def test_what_the_tma_cannot_take_goes_by_pointers(persistent, problem):
    assert names("h100", *with_output("contiguous")) == [PERSISTENT]
    assert names("h100", *problem) == ["matmul"]


def test_large_products_are_persistent_where_there_is_a_tma():
    large = case(4096, 4096, 4096)
    assert [names(gpu, *large) for gpu in ("a100", "h100", "b200")] == [
        ["matmul"],
        [PERSISTENT],
        [PERSISTENT],
    ]
    (launch,) = plan_for("h100", *large).launches
    assert (launch.programs, launch.scratch_per_program) == (132, 3 * 128)
    assert names("h100", *case(64, 64, 64)) == ["matmul"]


def test_no_variant_depends_on_a_size():
    first, *others = (
        variants("h100", *case(m, n, k, batch=batch))
        for m, n, k, batch in [
            (4096, 4096, 4096, ()),
            (8191, 8200, 1000, ()),
            (2048,) * 3 + ((4,),),
        ]
    )
    assert others == [first] * 2


@pytest.mark.parametrize("gpu", [KNOWN_GPUS[name] for name in ("a100", "h100", "rtx5090")])
def test_the_choice_is_a_candidate_and_no_split_is_empty(gpu):
    for m, n, k in np.random.default_rng(0).integers(2, 5000, (50, 3)).tolist():
        problem = MatmulProblem(bf16, 1, m, n, k, describable=True)
        valid = candidates(gpu, problem)
        assert choose_config(Plan(gpu, 3), problem) in valid
        assert any(config.resident for config, _ in valid) == (gpu.arch >= 90)
        for config, splits in valid:
            assert (splits - 1) * -(-k // (splits * config.k)) * config.k < k


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("transposes", TRANSPOSES.values(), ids=TRANSPOSES)
@pytest.mark.parametrize(("batch", "n"), [((), 72), ((2,), 67)])
def test_odd_operands_are_padded(kernel_device, monkeypatch, gpu, transposes, batch, n):
    monkeypatch.setattr(planner, "_PADDING_REUSE", 0)
    monkeypatch.setattr(planner, "_PADDING_MULTIPLY_ADDS", 0)
    device, (m, k) = shrunk(kernel_device, gpu), (37, 261)
    a = broadcast(laid_out((m, k), transposes[0]), (*batch, m, k))
    with collecting_launches(device._backend.runtime.gpu) as launches:
        check(device, m, n, k, bf16, batch, (a, laid_out((*batch, k, n), transposes[1])))
    assert launches[0].kernel.__name__ == "pad_rows"


def test_padded_operands_go_through_descriptors(device, monkeypatch):
    monkeypatch.setattr(planner, "_PADDING_REUSE", 0)
    monkeypatch.setattr(planner, "_PADDING_MULTIPLY_ADDS", 0)
    check(device, 37, 24, 75, bf16, layouts=("transposed", "stepped"))


def test_only_an_operand_that_is_used_often_is_padded():
    assert names("h100", *case(16384, 768, 50257))[:2] == ["pad_rows", PERSISTENT]
    assert "pad_rows" not in names("h100", *case(16384, 16, 50257))
    assert "pad_rows" not in names("h100", *case(301, 301, 301))


def assert_compiles_well(gpu, problem, config):
    launch = plan_for(gpu, *problem).launches[0]
    found = audit(launch, KNOWN_GPUS[gpu])
    assert (found.kernel, launch.stages, launch.warps) == (PERSISTENT, config.stages, config.warps)
    assert (found.tma_loads, found.tma_stores, found.spill_bytes) == (True, True, 0), found
    # Triton says nothing when it gives up pipelining, and then holds one stage.
    stage = (config.m + config.n) * config.k * 2
    assert found.shared_memory >= (config.stages - (gpu == "rtx5090")) * stage
    assert config.resident * (found.shared_memory + 1024) <= KNOWN_GPUS[gpu].shared_memory + 1024
    assert not serializes_products(launch, KNOWN_GPUS[gpu])
    return found


@pytest.mark.parametrize(
    ("gpu", "config", "transposes"),
    [
        *(("h100", HOPPER[0], transposes) for transposes in TRANSPOSES),
        *(("h100", config, "nt") for config in HOPPER[1:]),
        *((gpu, persistent_configs(KNOWN_GPUS[gpu], bf16)[0], "tn") for gpu in ("b200", "rtx5090")),
    ],
    ids=str,
)
def test_compiled_blocks(persistent, gpu, config, transposes):
    persistent(lambda choice: choice == (config, 1))
    layouts = [laid_out((4096, 4096), each) for each in TRANSPOSES[transposes]]
    found = assert_compiles_well(gpu, case(4096, 4096, 4096, layouts=layouts), config)
    instructions = {"h100": "wgmma", "b200": "tcgen05", "rtx5090": "mma.sync"}
    assert found.matrix_instruction == instructions[gpu]


def busy_problem(outputs):
    shape = (4096, 4096)
    repeated = [signature(shape, bf16, Layout(shape, s, 0)) for s in ((0, 1), (1, 0), (0, 0))]
    formula = two_outputs if len(outputs) == 2 else affine_and_gelu
    primitive = epilogue(formula, bf16, (bf16,) * 4 + (None,), outputs)
    whole = [signature(shape, dtype) for dtype in (bf16, *outputs)]
    return primitive, *case(4096, 4096, 4096)[1:3], *repeated, *whole


def test_a_busy_epilogue_leaves_the_loop_pipelined():
    assert_compiles_well("h100", busy_problem((bf16, f32)), HOPPER[1])
    assert names("h100", *busy_problem((bf16, bf16, bool_))) == ["matmul"]


def test_offsets_of_extras_past_2_to_the_31_are_64_bit():
    whole = signature((65536, 50304), f32)
    problem = epilogue(added, bf16, (f32,), (f32,)), *case(65536, 50304, 4096)[1:3], whole, whole
    assert str(argument(plan_for("h100", *problem).launches[0], "INDEX").value) == "int64"
    assert_compiles_well("h100", problem, HOPPER[1])


@pytest.mark.parametrize("transposed", [False, True])
def test_specialized_warps_are_offered_to_the_tuner_and_give_the_product(
    kernel_device, monkeypatch, transposed
):
    layouts = "contiguous", laid_out((72, 296), transposed)
    problem = case(264, 296, 72, layouts=layouts)
    (decision,) = plan_for("h100", *problem).decisions
    specialized = Choice(HOPPER_SPECIALIZED, 1)
    assert repr(specialized) in decision.candidates[1:]

    monkeypatch.setattr(planner, "choose_config", lambda *_: specialized)
    (launch,) = plan_for("h100", *problem).launches
    assert compile_launch(launch, H100).threads == 3 * 128  # Triton may ignore the request
    assert audit(launch, H100).spill_bytes == 0
    device = shrunk(kernel_device)
    if device._backend.runtime.gpu.arch == 90:
        device._backend.forget_plans()
        check(device, 264, 296, 72, bf16, layouts=layouts)
        device._backend.forget_plans()


@pytest.mark.parametrize("describable", [False, True])
def test_a_factor_may_lack_rows_or_columns_of_zeros(kernel_device, persistent, describable):
    persistent(lambda choice: describable and choice.splits == 1)
    device = shrunk(kernel_device)
    device._backend.forget_plans()
    weight, weight64 = drawn((37, 24), bf16, device)
    padded = np.pad(weight64, ((0, 27), (0, 0)))
    for b, b64 in ((weight, padded), (alias(weight, permute(weight._layout, (1, 0))), padded.T)):
        a, a64 = drawn((9, len(b64)), bf16, device, seed=1)
        (got,) = run(PaddedMatmul(MATMUL), (a, b), [((9, b64.shape[1]), f32)])
        assert_close(got, a64 @ b64, f32, 8)
