"""The loss and its gradient over a whole vocabulary, written over the logits."""

import numpy as np
import pytest
import torch

from gputensor.core.dtypes import bf16, f32
from gputensor.core.primitives import CrossEntropyWithGradient
from tests.backends.cuda.planners.harness import assert_close, place, random_array, run, shrunk
from tests.compile_check import check_compiles, collecting_launches


@pytest.mark.parametrize(
    ("dtype", "classes", "padding"), [(bf16, 16401, 47), (f32, 24576, 0), (bf16, 24570, 6)]
)
def test_against_pytorch(kernel_device, dtype, classes, padding):
    device, labels = shrunk(kernel_device), np.array([0, 8191, 8192, classes - 1, -1, 9000])
    logits = random_array((6, classes + padding), dtype) * dtype._numpy.type(4)
    logits[:, classes:] = logits[4] = np.nan  # neither padding nor an ignored row counts
    logits[5, :8200] = -np.inf
    pulls = np.float32([1, 0.5, 2, -1, 3, 1])
    x = place(logits, device)
    with collecting_launches(device._backend.runtime.gpu._replace(multiprocessors=2)) as launches:
        inputs = place(pulls, device), x, place(labels, device)
        primitive = CrossEntropyWithGradient(False, False, padding)
        losses, gradient = run(primitive, inputs, [((6,), f32), x], [1.0, 0.0])

    theirs = torch.tensor(np.nan_to_num(logits[:, :classes].astype(float), neginf=-np.inf))
    expected = torch.nn.functional.cross_entropy(
        theirs.requires_grad_(), torch.tensor(labels), ignore_index=-1, reduction="none"
    )
    expected.backward(torch.tensor(pulls).double())
    assert_close(losses, expected.detach().numpy(), f32)
    assert_close(gradient, np.pad(theirs.grad.numpy(), ((0, 0), (0, padding))), dtype, 1e-6)
    [(_, found)] = check_compiles(launches, "h100")
    assert (found.kernel, found.uses_cp_async) == ("cross_entropy_long_rows", True)
    assert found.registers <= 64  # so that two programs fit
