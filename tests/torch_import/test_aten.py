"""The ops of PyTorch's own database, each imported as a model. `--full` runs all of them."""

import warnings

import numpy as np
import pytest
import torch

import gputensor as gt
from benchmarks import op_survey
from gputensor.autograd.trees import leaves_in, map_leaves, with_leaves
from tests.torch_import.comparing import Of, ours

SAMPLES = 10  # of each op and dtype
NOT_FIXED = {"exponential", "nn.functional.multi_head_attention_forward"}  # they draw
FLOATS_ONLY = "nn.", "topk", "kthvalue"  # of equal Ints, any may be chosen
# Some sample is one that our op refuses, such as a negative eps.
RAISING = {
    *("baddbmm", "masked_select", "as_strided.partial_views", "nn.functional.group_norm"),
    *("nn.functional.layer_norm", "nn.functional.rms_norm", "addmv", "addbmm", "signbit"),
    *("nn.functional.max_unpool2d", "nn.functional.max_unpool3d"),
}
USUAL = [
    *("index_put", "nn.functional.conv_transpose2d", "nn.functional.cross_entropy", "clamp"),
    *("nn.functional.scaled_dot_product_attention", "nn.functional.max_pool2d", "sum", "cat"),
    *("nn.functional.interpolate.bicubic", "nn.functional.batch_norm", "addmm", "gather"),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", op_survey.OPS if metafunc.config.getoption("--full") else USUAL)


def calls_of(op, dtype):
    samples = op.sample_inputs("cpu", dtype, op.supports_autograd and dtype.is_floating_point)
    samples = [sample for sample in samples if not sample.kwargs.get("dropout_p")]
    if op.name.startswith("nn."):  # our layers refuse some empty inputs
        samples = [sample for sample in samples if sample.input.numel()]
    chosen = samples[:: max(len(samples) // SAMPLES, 1)][:SAMPLES]
    return [((sample.input, *sample.args), sample.kwargs) for sample in chosen]


def can_be_in_place(op, x, result):
    fits = torch.is_tensor(x) and torch.is_tensor(result) and not op.name.startswith("as_strided")
    return op.inplace_variant and fits and (x.shape, x.dtype) == (result.shape, result.dtype)


def detached(tree):
    return map_leaves(lambda x: x.detach() if torch.is_tensor(x) else x, tree)


def test_it_gives_pytorchs_values_and_gradients(name):
    op = op_survey.OPS[name]
    if not op_survey.has_fixed_values(op) or op.name in op_survey.UP_TO_SIGN | NOT_FIXED:
        pytest.skip("its values are not fixed")
    if name.startswith("sparse."):
        pytest.skip("we have no sparse tensors")
    with warnings.catch_warnings(action="ignore"):
        dtypes = {torch.float32} if name.startswith(FLOATS_ONLY) else {torch.float32, torch.int64}
        dtypes &= op.supported_dtypes("cpu")
        calls = [call for dtype in sorted(dtypes, key=str) for call in calls_of(op, dtype)]
        tensors = [
            x.detach().clone().requires_grad_(x.requires_grad)
            for x in leaves_in(calls)
            if torch.is_tensor(x)
        ]

        def forward(model, tensors):
            rest = (x.clone() for x in tensors)
            leaves = [next(rest) if torch.is_tensor(x) else x for x in leaves_in(calls)]
            given = with_leaves(calls, leaves)
            results = [op.op(*args, **kwargs) for args, kwargs in given]
            for ((x, *args), kwargs), result in zip(given, list(results)):
                if can_be_in_place(op, x, result):
                    op.inplace_variant(
                        written := x.detach().clone(), *detached(args), **detached(kwargs)
                    )
                    results.append(written)
            return results

        mine = ours(tensors)
        pairs = [(a.requires_grad_(), b) for a, b in zip(mine, tensors) if b.requires_grad]
        try:
            got = leaves_in(gt.from_torch(Of(forward), (tensors,))(mine))
        except gt.Error as error:
            is_refused = isinstance(error, gt.ExportError | gt.UnsupportedOpError)
            if name in USUAL or not (is_refused or name in RAISING):
                raise
            pytest.skip(str(error)[:200])
        expected = leaves_in(forward(None, tensors))
    tracked = []
    for a, b in zip(got, expected, strict=True):
        if torch.is_tensor(b):
            assert (a.shape, a.dtype) == (b.shape, str(b.dtype).removeprefix("torch."))
            np.testing.assert_allclose(a.detach().double().numpy(), b.detach().double(), 1e-3, 1e-3)
            tracked += [(a, b, torch.rand_like(b))] if b.requires_grad else []
        else:
            assert a == b
    if tracked:
        sum((b * weights).sum() for _, b, weights in tracked).backward()
        loss = sum((a * ours(weights)).sum().double() for a, _, weights in tracked)
        grads = loss.backward() if loss.requires_grad else {}
        for a, b in pairs:
            wanted = torch.zeros_like(b) if b.grad is None else b.grad
            found, finite = (
                grads[a] if a in grads else gt.zeros_like(a),
                wanted.isfinite().numpy(force=True),
            )
            np.testing.assert_allclose(
                found.numpy()[finite], wanted.numpy(force=True)[finite], 2e-3, 2e-3
            )
