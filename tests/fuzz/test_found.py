"""The smallest case of each fault that the fuzzer has found."""

import pytest

import gputensor as gt


@pytest.mark.parametrize("rows", [2, 3000])
def test_a_fused_reduction_of_a_map_that_uses_none_of_its_inputs(device, rows):
    def gradient(x, seed):
        return x.broadcast_as((rows, 64)).floor().backward(seed)[x]

    compiled, arguments = (
        gt.compile(gradient),
        (gt.ones(64, requires_grad=True), gt.ones((rows, 64))),
    )
    assert "PointwiseThenReduce" in str(compiled.explain(*arguments))
    assert compiled(*arguments).tolist() == [0.0] * 64
    with gt.dry_run("h100", compile_kernels=True):
        compiled(gt.ones(64, requires_grad=True), gt.ones((rows, 64)))
