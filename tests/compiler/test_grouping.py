"""Weight gradients that are put off and launched together."""

from itertools import pairwise

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.compiler.passes import pipeline
from tests.backends.cuda.planners.harness import shrunk
from tests.compiler.rewrites import assert_close, audited, ops_of


def network(widths, bias):
    gt.manual_seed(0)
    layers = (part for sizes in pairwise(widths) for part in (nn.Linear(*sizes, bias), nn.Tanh()))
    return nn.Sequential(*layers).to(gt.bf16)


def gradients_of(model, parts=1):
    def gradients(x):
        grads = gt.GradStore(gt.f32 if parts > 1 else None)
        for part in x.chunk(parts, 0):
            model(part).sqr().sum_all().backward_into(grads)
        return [grads[parameter] for parameter in model.parameters()]

    return gradients


@pytest.fixture
def device(kernel_device):
    with gt.Device(shrunk(kernel_device, multiprocessors=4)) as device:
        if device._backend.runtime.gpu.arch < 90:
            pytest.skip("groups need the TMA")
        yield device


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("bias", [False, True])
def test_a_users_network_is_grouped_and_gives_eager_gradients(device, bias, parts):
    gradients = gradients_of(network((24, 136, 264, 40, 72, 56, 16), bias), parts)
    x, compiled = gt.randn((520 * parts, 24)).cast(gt.bf16), gt.compile(gradients)
    first, again = compiled(x), compiled(x)
    assert_close(first, gradients(x), gt.bf16)
    assert [grad.tolist() for grad in first] == [grad.tolist() for grad in again]
    assert sum(op.startswith("MatmulGroup") for op in ops_of(compiled, x)) >= parts


def test_a_product_does_not_wait_past_a_write_to_its_factor_or_a_use_of_its_result(device):
    def step(a, b, c):
        first = a.T @ b
        b += 1
        second = a.T @ b
        return first, second, (a.T @ c).softmax(-1), c.T @ a, c.T @ b

    gt.manual_seed(0)
    ours = [gt.randn((1024, 128)).cast(gt.bf16) for _ in range(3)]
    theirs = [x.copy() for x in ours]
    assert_close([*gt.compile(step)(*ours), *ours], [*step(*theirs), *theirs], gt.bf16)
    assert "MatmulGroup(Matmul)" in ops_of(gt.compile(step), *ours)


def test_groups_save_time_and_bytes_and_cost_no_memory(monkeypatch):
    def planned():
        with gt.dry_run("h100"):
            gradients = gradients_of(network((768, *[3072, 768] * 8), True))
            return gt.compile(gradients).explain(gt.zeros((16384, 768), dtype=gt.bf16))

    grouped = planned()
    monkeypatch.setattr(pipeline, "grouped", lambda calls, *_: calls)
    apart = planned()
    assert grouped.launches <= apart.launches - 16
    assert grouped.bytes_moved < 0.9 * apart.bytes_moved
    assert grouped.estimated_seconds < apart.estimated_seconds
    assert grouped.peak_bytes <= 1.02 * apart.peak_bytes


@pytest.mark.parametrize(("bias", "parts"), [(True, 1), (False, 2)])
def test_the_kernel_compiles_well(bias, parts):
    def build():
        gradients = gradients_of(network((768, *[3072, 768] * 3), bias), parts)
        x = gt.zeros((16384, 768), dtype=gt.bf16)
        return lambda: gradients(x)

    for found in audited(build, "matmul_grouped"):
        assert (found.tma_loads, found.tma_stores, found.spill_bytes) == (True, True, 0), found
        assert found.shared_memory >= 96 * 1024, found  # or the loop is not pipelined
