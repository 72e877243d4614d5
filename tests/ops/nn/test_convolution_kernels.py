"""Every block of the CUDA backend's convolutions, and what they plan and compile to."""

import numpy as np
import pytest
import triton.language as tl

import gputensor as gt
from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.planners import convolution as planner
from gputensor.backends.cuda.planners.convolution import candidates, configs, divisor_of
from gputensor.backends.cuda.planners.matmul_choice import MatmulProblem
from gputensor.nn import functional as F
from gputensor.triton_kernels.convolution import convolve, correlate
from tests.backends.cuda.planners.harness import argument, shrunk
from tests.compile_check import check_compiles, collecting_launches, distinct_variants
from tests.ops.nn.against_torch import planning, unwritten
from tests.ops.nn.test_convolution import check, leaf

# (channels, filters, the input's side, the kernel's, stride)
STEM = (3, 64, 224, 7, 2)
RESNET_18 = [STEM, (64, 64, 56, 3, 1)]
for channels, side in (64, 56), (128, 28), (256, 14):
    RESNET_18 += [(channels, 2 * channels, side, kernel, 2) for kernel in (3, 1)]
    RESNET_18 += [(2 * channels, 2 * channels, side // 2, 3, 1)]


def launches_of(gpu, layer, batch=256, dtype=gt.bf16, groups=1, bias=False):
    """Those of the layer and its gradients, on channels-last images."""
    channels, filters, side, kernel, stride = layer
    with planning(gpu) as launches:
        x = unwritten((batch, side, side, channels), dtype, layer is not STEM)
        weight = unwritten((filters, channels // groups, kernel, kernel), dtype, True)
        offsets = unwritten((filters,), dtype) if bias else None
        out = F.conv2d(x.permute(0, 3, 1, 2), weight, offsets, stride, kernel // 2, 1, groups)
        out = out.permute(0, 2, 3, 1)
        out.backward(unwritten(out.shape, dtype))
    return launches


def products(launches):
    return [launch for launch in launches if launch.multiply_adds]


def table_length(gpu, dtype, tf32=False):
    kinds = (MatmulProblem(dtype, 1, 1, 1, 1, tf32, (weights, False)) for weights in (False, True))
    return max(len(configs(KNOWN_GPUS[gpu], problem)) for problem in kinds)


@pytest.fixture
def force(monkeypatch):
    """Take the block of this number in each table, and the most splits."""

    def use(number):
        def choose(plan, problem):
            table, choices = configs(plan.gpu, problem), candidates(plan.gpu, problem)
            config = table[min(number, len(table) - 1)]
            return [choice for choice in choices if choice.config == config][-1]

        monkeypatch.setattr(planner, "choose_config", choose)

    return use


@pytest.mark.parametrize(
    ("gpu", "dtype", "number"),
    [
        (gpu, dtype, number)
        for gpu, dtype in (("h100", gt.bf16), ("a100", gt.f16), ("h100", gt.f32))
        for number in range(table_length(gpu, dtype))
    ],
    ids=str,
)
def test_sizes_past_each_block(kernel_device, force, gpu, dtype, number):
    force(number)
    device = shrunk(kernel_device, gpu, 3)
    size = (264, 136, 72)[min(number + (dtype is gt.f32), 2)]  # the largest blocks come first
    # Plans are cached by shape, so each block has a width of its own.
    x = leaf((2, size, 3, 45 + number), dtype, device, "channels last")
    weight, bias = leaf((size, size, 1, 2), dtype, device, seed=1), leaf((size,), dtype, device)
    check("conv2d", x, weight, bias, stride=(1, 2), padding=(0, 1))


@pytest.mark.parametrize(("groups", "width"), [(1, 8), (2, 5), (8, 1), (2, 3)])
def test_a_weights_gradient_in_splits(kernel_device, force, groups, width):
    force(-1)
    shapes = (3, groups * width, 21, 19), (groups * width, width, 2, 1)
    x, weight = (leaf(shape, gt.f32, kernel_device, "channels last") for shape in shapes)
    with planning("h100") as launches:
        planned = unwritten(weight.shape, gt.f32, True)
        F.conv2d(unwritten(x.shape, gt.f32), planned, groups=groups).backward()
    assert argument(products(launches)[-1], "out").operand.shape[0] > 1
    check("conv2d", x.detach(), weight, groups=groups)


def test_reciprocals_divide_exactly():
    rng = np.random.default_rng(0)
    about_powers = [2**power + step for power in range(1, 30) for step in (-1, 0, 1)]
    for divisor in *range(1, 300), *about_powers:
        _, reciprocal, shift = divisor_of(divisor)
        assert reciprocal < 2**31
        multiples = np.append(rng.integers(1, 2**30 // divisor + 1, 50), 2**30 // divisor) * divisor
        x = np.concatenate([multiples - 1, multiples - divisor, [2**30 - 1]])
        np.testing.assert_array_equal(x * reciprocal >> shift, x // divisor)


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("layer", RESNET_18, ids=str)
def test_resnet_fills_the_gpu_wastes_no_products_and_copies_no_image(gpu, layer):
    channels, filters, side, kernel, stride = layer
    launches = launches_of(gpu, layer)
    kernels = [convolve, correlate] if layer is STEM else [convolve, convolve, correlate]
    assert [launch.kernel for launch in products(launches)] == kernels
    exact = 256 * (side // stride) ** 2 * filters * channels * kernel**2
    for launch in products(launches):
        assert launch.multiply_adds == exact
        assert launch.programs >= 0.8 * KNOWN_GPUS[gpu].multiprocessors
        assert argument(launch, "INDEX").value == tl.int32
        given = ["source", "out" if launch.kernel is convolve else "features"][layer is STEM :]
        assert all(argument(launch, name)[0].operand.slot <= 2 for name in given)


def test_a_dry_run_counts_each_product_once():
    with gt.dry_run("h100") as run:
        x, weight = (gt.zeros(shape, requires_grad=True) for shape in ((2, 8, 6, 6), (4, 8, 2, 2)))
        F.conv2d(x, weight, stride=2).backward()
    assert run.flops == 3 * 2 * (2 * 3 * 3) * 4 * 8 * 2 * 2


def test_a_new_batch_size_compiles_nothing():
    first, *others = (
        [*map(variant_of, launches_of("h100", RESNET_18[2], batch))] for batch in (256, 255, 250)
    )
    assert others == [first] * 2


@pytest.mark.parametrize("groups", [1, 64])
def test_an_image_past_2_to_the_31_has_64_bit_offsets(groups):
    launches = products(launches_of("h100", (64, 64, 6000, 3, 2), 1, groups=groups))
    assert [argument(launch, "INDEX").value for launch in launches] == [tl.int64] * 3
    check_compiles(launches, "h100")


def test_a_batch_past_2_to_the_31_goes_in_pieces():
    launches = products(launches_of("h100", (64, 64, 512, 3, 2), 129))
    assert [argument(launch, "INDEX").value for launch in launches] == [tl.int32] * 15
    assert sum(launch.multiply_adds for launch in launches) == 3 * 129 * 256**2 * 64**2 * 9


@pytest.mark.parametrize(("groups", "width"), [(1, 8), (3, 1)])
def test_pieces_of_a_batch(kernel_device, monkeypatch, groups, width):
    shapes = (5, groups * width, 17, 7), (groups * width, width, 2, 3)
    monkeypatch.setattr(planner, "_PIECE_ELEMENTS", 2 * np.prod(shapes[0][1:]).item())
    x, weight = (leaf(shape, gt.f32, kernel_device, "channels last") for shape in shapes)
    with collecting_launches("h100") as launches:
        check("conv2d", x, weight, stride=(1, 2), groups=groups)
    assert len(products(launches)) == 3 * 3


@pytest.mark.gpu
def test_the_last_image_past_2_to_the_31():
    with gt.Device("cuda"):
        x = gt.zeros((129, 512, 512, 64), dtype=gt.bf16)
        x[-1] = 1
        weight = gt.ones((8, 64, 1, 1), dtype=gt.bf16, requires_grad=True)
        out = F.conv2d(x.permute(0, 3, 1, 2), weight, stride=64)
        assert out[:, 0, -1, -1].tolist() == [0] * 128 + [64]
        assert out.backward()[weight].reshape(-1).tolist() == [64] * 512


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_depthwise_accesses_are_wide(gpu):
    launches = products(launches_of(gpu, (96, 96, 112, 3, 2), groups=96))
    audits = [found for _, found in check_compiles(launches, gpu)]
    assert [(found.widest_load, found.spill_bytes) for found in audits] == [(16, 0)] * 3
    assert [found.widest_store for found in audits if found.kernel == "convolve_thin"] == [16] * 2


def assert_at_the_limit(launches, gpu):
    for launch in distinct_variants(products(launches)):
        found = audit(launch, KNOWN_GPUS[gpu])
        tall = gpu == "h100" and argument(launch, "BLOCK_M").value >= 64
        assert found.matrix_instruction == ("wgmma" if tall else "mma.sync")
        assert (found.widest_load, found.widest_store, found.spill_bytes) == (16, 16, 0)
        assert found.uses_cp_async and not found.has_float_atomics


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_resnets_kernels_pass_the_audit(gpu):
    launches = [launch for layer in RESNET_18 for launch in launches_of(gpu, layer)]
    assert_at_the_limit(launches, gpu)
    assert not any(found.spill_bytes for _, found in check_compiles(launches, gpu))


def test_f32_takes_tensor_cores_only_when_allowed():
    def instructions():
        launches = products(launches_of("a100", RESNET_18[1], 1, gt.f32))
        return {found.matrix_instruction for _, found in check_compiles(launches, "a100")}

    assert instructions() == {None}
    gt.set_matmul_precision("tf32")
    try:
        assert instructions() == {"mma.sync"}
    finally:
        gt.set_matmul_precision("f32")


@pytest.mark.parametrize("gpu", ["t4", "a10", "b200", "rtx5090"])
def test_other_gpus_compile(gpu):
    assert len(check_compiles(products(launches_of(gpu, RESNET_18[5], bias=True)), gpu)) == 3


@pytest.mark.parametrize("gpu", ["t4", "a100", "a10", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("dtype", [gt.bf16, gt.f32, gt.f64], ids=str)
def test_every_block_compiles(request, force, gpu, dtype):
    if not request.config.option.full:
        pytest.skip("takes minutes: run it with --full")
    for number in range(table_length(gpu, dtype)):
        force(number)
        launches = products(launches_of(gpu, RESNET_18[5], dtype=dtype, bias=True))
        check_compiles(launches, gpu)
        if gpu in ("a100", "h100") and dtype is gt.bf16:
            assert_at_the_limit(launches, gpu)
