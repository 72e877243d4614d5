"""The kernels that take many tensors in one launch."""

import numpy as np
import pytest

import gputensor as gt
from gputensor import optim
from gputensor.backends.cuda.compiling.compiler import packed_sizes, variant_of
from gputensor.backends.cuda.launch import Access, Address
from gputensor.backends.cuda.planners.elementwise import MAP_BLOCK, NORM_BLOCK
from gputensor.core.dispatch import observing
from gputensor.core.primitives import GlobalNorm, PointwiseEach
from gputensor.ops.tensor_lists import global_norm
from tests import fake_driver
from tests.backends.cuda.planners.harness import (
    argument,
    fetch,
    place,
    plan_for,
    random_array,
    signature,
)
from tests.compile_check import check_compiles, collecting_launches, spill_budget
from tests.optim.helpers import gradients, parameters, tensor


def around(block):
    return [(size,) for size in (1, 15, 16, 0, 17, block - 1, block, block + 1, 2 * block + 19)]


def exact_norm(tensors):
    return np.sqrt(sum((fetch(x).astype(np.float64) ** 2).sum() for x in tensors))


@pytest.mark.parametrize("shapes", [around(MAP_BLOCK), [(1 + n % 3,) for n in range(110)]])
def test_each_element_is_updated_once(kernel_device, shapes):
    params = parameters(shapes)
    grads = gradients(params, 0)
    expected = [fetch(p) - fetch(grads[p]) for p in params]
    optim.SGD(params, 1.0, momentum=0.5).step(grads)
    for p, values in zip(params, expected):
        assert np.array_equal(fetch(p), values)


@pytest.mark.parametrize("dtypes", [[gt.f32], [gt.bf16, gt.f32, gt.f16], [gt.f64, gt.bf16]])
def test_norm_and_clipping(device, dtypes):
    shapes = [*around(NORM_BLOCK)[:-1], ()]
    params = [p for i, d in enumerate(dtypes) for p in parameters(shapes[i :: len(dtypes)], d)]
    grads = gradients(params, 0)
    before = [grads[p] for p in params]
    expected = exact_norm(before)
    norm = grads.clip_grad_norm(2.0)
    assert norm.item() == pytest.approx(expected, rel=1e-14 if gt.f64 in dtypes else 5e-7)
    assert exact_norm(before) == expected  # tensors that the caller holds are not written
    for p, old in zip(params, before):
        tolerance = 2**-8 if p.dtype.size_in_bytes == 2 else 1e-6
        values = fetch(old).astype(np.float64) * 2 / expected
        assert grads[p].dtype is p.dtype
        np.testing.assert_allclose(fetch(grads[p]).astype(np.float64), values, tolerance, 1e-7)


def test_norm_of_odd_tensors(device):
    values = random_array((5, 7), gt.f32)
    tensors = [place(values, device, name) for name in ("offset", "stepped", "contiguous")]
    assert global_norm(tensors).item() == pytest.approx(exact_norm(tensors), rel=5e-7)
    assert global_norm([tensor([300, 400], gt.f16)]).item() == 500
    assert global_norm([tensor([])]).item() == 0
    assert np.isnan(global_norm([tensor([np.inf]), tensor([np.nan])]).item())


def test_norm_of_a_long_tensor_stays_accurate():
    assert global_norm([gt.full((4_000_000,), 0.1)]).item() == pytest.approx(200, rel=1e-6)


def test_clipping_has_gradients(device):
    a, b = tensor([3.0]).requires_grad_(), tensor([4.0]).requires_grad_()
    grads = (0.5 * (a * a + b * b)).sum().backward(create_graph=True)
    norm = grads.clip_grad_norm(1.0)
    assert norm.backward(retain_graph=True)[a].item() == pytest.approx(0.6)
    assert grads[a].sum().backward()[b].item() == pytest.approx(-12 / 125)


def launches_of_step(shapes, dtype, gpu="h100", make=optim.AdamW):
    """What clipping and a step would launch. The kernels are planned but not run."""
    with gt.Device("emulated") as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(device._backend, "run", lambda *_: None)
        params = parameters(shapes, dtype)
        opt, grads = make(params), gradients(params, 0)
        with collecting_launches(gpu) as launches:
            grads.clip_grad_norm(1.0)
            opt.step(grads)
    return launches


def test_the_launches_for_148_tensors():
    launches = launches_of_step([(n + 1,) for n in range(148)], gt.bf16)
    assert [launch.kernel.__name__ for launch in launches] == [
        *("write_table", "sum_squares", "root_of_sum"),
        *("write_table", "clip_each_kernel"),
        *("write_table", "write_table", "write_table", "adam_each_kernel", "count_step_kernel"),
    ]
    assert all(sum(packed_sizes(launch.arguments)) <= 4096 for launch in launches)
    entries = [entry for launch in launches[5:8] for entry in argument(launch, "entries")]
    declared = launches[8].indirect
    assert {e.operand for e in entries if isinstance(e, Address)} == {p.operand for p in declared}
    assert sum(Access.WRITE in pointer.access for pointer in declared) == 4 * 148


def test_variants_do_not_depend_on_the_number_or_sizes_of_tensors():
    few, many = (
        set(map(variant_of, launches_of_step(shapes, gt.bf16)))
        for shapes in ([(3,), (64, 64)], [(), (1, 1), *[(n, 7) for n in range(91)]])
    )
    assert few == many


def test_a_table_counts_past_two_to_the_32():
    rows = [signature((2**32 + 1,), gt.bf16), signature((5,), gt.bf16)]
    fill, sums, _ = plan_for("h100", GlobalNorm(), *rows, signature((), gt.f32)).launches
    assert [end.value for end in argument(fill, "entries")[:2]] == [2**32 + 1, 2**32 + 8192 + 5]
    assert sums.programs == 2**19 + 2


@pytest.mark.parametrize(
    ("gpu", "dtype", "make"),
    [
        ("h100", gt.bf16, optim.AdamW),
        ("a100", gt.bf16, optim.AdamW),
        ("h100", gt.f32, optim.AdamW),
        ("h100", gt.bf16, lambda params: optim.SGD(params, momentum=0.9)),
        ("h100", gt.bf16, lambda params: optim.RMSprop(params, momentum=0.9, centered=True)),
        ("h100", gt.bf16, optim.Muon),
    ],
)
def test_compiled_kernels_use_wide_accesses_and_do_not_spill(gpu, dtype, make):
    launches = launches_of_step([(64, 64), (64, 64)], dtype, gpu, make)
    for launch, found in check_compiles(launches, gpu):
        assert found.spill_bytes <= spill_budget(found.kernel), found
        if launch.indirect:
            assert found.widest_load == 16, found
            assert found.widest_store == 16 or found.kernel == "sum_squares", found


def test_a_step_neither_reads_nor_uploads_and_repeats_its_scalars(kernel_device, monkeypatch):
    params = a, b = parameters([(4, 4), (4,)], gt.f16)
    optimizers = [optim.Muon([a], ns_steps=1), optim.AdamW([b])]
    schedule, scaler = optim.CosineSchedule(optimizers[1], 10), optim.LossScaler(2.0)
    before = [fetch(p) for p in params]
    steps = []
    with monkeypatch.context() as patch:
        for name in ("download", "upload", "synchronize"):
            patch.setattr(kernel_device._backend.runtime, name, None)
        for _ in range(2):
            steps.append([])
            with observing(
                lambda primitive, _, __, scalars: steps[-1].append((primitive, scalars))
            ):
                grads = scaler.backward((a @ b).sum())
                grads.clip_grad_norm(1.0)
                scaler.step(optimizers, grads)
                schedule.step()
    assert steps[0] == steps[1]  # so that replaying the first would give the second
    assert any(isinstance(primitive, PointwiseEach) for primitive, _ in steps[0])
    assert not any(np.array_equal(fetch(p), old) for p, old in zip(params, before))


TRAINING = """
import gputensor as gt
from gputensor import optim

def train(device):
    with gt.Device(device):
        params = [gt.full((n,), n / 64, dtype=gt.f16).requires_grad_() for n in (3, 40, 16)]
        opt, scaler = optim.AdamW(params, 0.05), optim.LossScaler(2.0**16)
        schedule = optim.CosineSchedule(opt, 4)
        for _ in range(3):
            grads = scaler.backward(sum((p * p).cast(gt.f32).sum() for p in params))
            grads.clip_grad_norm(1.0)
            scaler.step(opt, grads)
            schedule.step()
        return [p.tolist() for p in params], opt.state_dict()["step"].tolist()

weights, counts = train("cuda")
assert (weights, counts) == train("cpu") and counts == [2, 2, 2], (weights, counts)
"""


def test_training_on_the_stand_in_driver():
    result = fake_driver.run("-c", TRAINING)
    assert result.returncode == 0, result.stderr
