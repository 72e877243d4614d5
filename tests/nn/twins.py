"""A layer beside PyTorch's, which computes in float64 from the same rounded values."""

import numpy as np
import torch

import gputensor as gt
from gputensor import nn
from gputensor.autograd.trees import leaves_in, map_leaves
from gputensor.ops.indexing.views import is_channels_last

LAYOUTS = ("contiguous", "channels last", "stepped", "reversed dims")
DTYPES = (gt.f32, gt.bf16, gt.f64, gt.f32, gt.f16)
TOLERANCE = {gt.f64: 1e-10, gt.f32: 2e-5, gt.f16: 1e-3, gt.bf16: 8e-3}


def placed(values, dtype=gt.f32, layout="contiguous"):
    rank = values.ndim
    if layout == "stepped":
        return gt.tensor(np.repeat(values, 2, -1)).cast(dtype)[..., 1::2]
    orders = {"channels last": [0, *range(2, rank), 1], "reversed dims": [*range(rank)][::-1]}
    order = orders.get(layout, [*range(rank)])
    stored = gt.tensor(np.ascontiguousarray(values.transpose(order))).cast(dtype)
    return stored.permute(*np.argsort(order).tolist())


def to_torch(tensor):
    wide = tensor.detach().cast(gt.f64) if tensor.dtype.kind is gt.Kind.FLOAT else tensor
    return torch.tensor(wide.cpu().numpy())


def assert_close(ours, theirs, dtype=None):
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape
    tolerance = TOLERANCE.get(dtype or ours.dtype, 0)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(to_torch(ours), expected, rtol=0, atol=tolerance * scale)


def twins(name, *args, dtype=gt.f32, **options):
    """Both layers, with the same random state."""
    ours = getattr(nn, name)(*args, **options).to(dtype)
    theirs = getattr(torch.nn, name)(*args, **options).double()
    rng = np.random.default_rng(0)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, tensor in ours.state_dict().items():
        if tensor.rank:
            low = 0.5 if key == "running_var" else -1.5
            tensor.copy_(placed(rng.uniform(low, 1.5, tensor.shape), dtype))
    theirs.load_state_dict({key: to_torch(tensor) for key, tensor in ours.state_dict().items()})
    return ours, theirs


def assert_same(ours, theirs, x, grad_layout="contiguous"):
    """The result, the gradients of the input and the parameters, and the buffers afterwards."""
    x, their_x = x.detach().requires_grad_(), to_torch(x).requires_grad_()
    out, expected = ours(x), theirs(their_x)
    assert out.dtype is x.dtype
    assert_close(out, expected)
    if x.rank == 4 and is_channels_last(x):
        assert out.permute(0, 2, 3, 1).is_contiguous()
    grad = placed(np.random.default_rng(1).normal(size=out.shape), x.dtype, grad_layout)
    grads = out.backward(grad)
    theirs.zero_grad()
    expected.backward(to_torch(grad))
    assert_close(grads[x], their_x.grad)
    for name, parameter in ours.named_parameters():
        assert_close(grads[parameter], theirs.get_parameter(name).grad, x.dtype)
    for name, buffer in ours.named_buffers():
        assert_close(buffer, theirs.get_buffer(name))


def seeded_cases(device, on_cpu, on_kernels):
    """A generator, a dtype and two layouts for each case. The interpreter is slow."""
    for seed in range(on_cpu if device == gt.Device("cpu") else on_kernels):
        rng = np.random.default_rng(seed)
        yield rng, DTYPES[seed % 5], LAYOUTS[seed % 4], LAYOUTS[rng.integers(4)]


def ints(rng, low, high, count=2):
    """From low to high, both included. Either may give a bound for each."""
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def normal(*shape):
    """f64 draws that depend only on the shape."""
    return gt.tensor(np.random.default_rng(shape).normal(size=shape))


def assert_same_call(ours, theirs, *args, **kwargs):
    """`assert_same` for nested arguments and results. Repeats of a tensor stay one tensor."""
    twin_of = {}

    def twin(x):
        if isinstance(x, gt.Tensor) and x not in twin_of:
            twin_of[x] = to_torch(x)
            if isinstance(x, gt.FloatTensor):
                x.requires_grad_(), twin_of[x].requires_grad_()
        return twin_of[x] if isinstance(x, gt.Tensor) else x

    their_args, their_kwargs = map_leaves(twin, (args, kwargs))
    outputs = leaves_in(ours(*args, **kwargs))
    loss = their_loss = 0
    for out, expected in zip(outputs, leaves_in(theirs(*their_args, **their_kwargs)), strict=True):
        if out is None or expected is None:
            assert out is expected
            continue
        assert_close(out, expected)
        if expected.requires_grad:
            grad = normal(*out.shape).cast(out.dtype)
            loss, their_loss = (
                loss + (out * grad).sum(),
                their_loss + (expected * to_torch(grad)).sum(),
            )
    their_parameters = dict(theirs.named_parameters())
    twin_of |= {parameter: their_parameters[name] for name, parameter in ours.named_parameters()}
    leaves = {x: other for x, other in twin_of.items() if other.requires_grad}
    grads = loss.backward()
    expected = torch.autograd.grad(their_loss, list(leaves.values()), materialize_grads=True)
    for x, their_grad in zip(leaves, expected):
        assert_close(grads[x] if x in grads else x.zeros_like(), their_grad)
