"""Tensors among arrays' operators, PyTorch's data loader and matplotlib."""

import operator

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

OPERATORS = "add sub mul truediv pow matmul iadd imul lt eq"


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_an_operator_with_an_array_never_leaves_the_graph(name, ones):
    w = gt.ones((2, 2), requires_grad=True)
    for operands in ((ones((2, 2)), w), (w * 1, ones((2, 2)))):
        with pytest.raises(TypeError):
            getattr(operator, name)(*operands)


def test_numpys_scalars_stay_in_the_graph():
    w = gt.ones(2, requires_grad=True)
    assert (np.float64(3) * w + np.float32(1)).backward()[w].tolist() == [3, 3]


def test_pytorch_makes_its_tensors_of_ours():
    x = gt.arange(3.0)
    assert torch.as_tensor(x).tolist() == torch.tensor(x).tolist() == [0, 1, 2]


def batches_of_arrays(inputs, labels):
    return list(zip(np.split(inputs, 4), np.split(labels, 4)))


def data_loader(inputs, labels):
    rows = list(zip(inputs, labels))
    return torch.utils.data.DataLoader(rows, batch_size=16, num_workers=2)


@pytest.mark.parametrize("make_batches", [batches_of_arrays, data_loader])
def test_batches_feed_a_compiled_training_loop(device, make_batches):
    inputs = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    labels = inputs.argmax(1)
    model = nn.Linear(3, 3)
    twin = torch.nn.Linear(3, 3)
    twin.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
    optimizer = gt.optim.SGD(model.parameters(), lr=0.5)
    twins_optimizer = torch.optim.SGD(twin.parameters(), lr=0.5)

    @gt.compile
    def step(x, y):
        optimizer.step(F.cross_entropy(model(x), y).backward())

    for x, y in make_batches(inputs, labels):
        step(gt.asarray(x, device=device), gt.asarray(y, device=device))
        twins_optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(torch.as_tensor(x)), torch.as_tensor(y)).backward()
        twins_optimizer.step()
    np.testing.assert_allclose(model.weight.numpy(), twin.weight.detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16, gt.i64], ids=str)
def test_matplotlib_plots_a_tensor_as_it_is(device, dtype):
    x = gt.arange(6).cast(dtype)
    y = (x if dtype is gt.i64 else x.requires_grad_()) * x
    squares, axes = [0, 1, 4, 9, 16, 25], Figure().subplots()
    assert axes.plot(y)[0].get_xydata().T.tolist() == [x.tolist(), squares]
    assert axes.plot(x, y)[0].get_xydata().T.tolist() == [x.tolist(), squares]
    assert axes.plot(list(y.cast_float()))[0].get_xydata()[:, 1].tolist() == squares
    assert len(axes.plot(y.reshape(3, 2))) == 2
    assert axes.scatter(x, y, c=y).get_offsets()[:, 1].tolist() == squares
    assert [bar.get_height() for bar in axes.bar(x, y)] == squares
    assert axes.hist(y, bins=2)[0].tolist() == [4, 2]
    assert axes.imshow(y.reshape(2, 3)).get_array().ravel().tolist() == squares
    assert axes.pcolormesh(y.reshape(2, 3)).get_array().ravel().tolist() == squares
    axes.fill_between(x, y)
    axes.errorbar(x, y, yerr=x)
    axes.figure.draw_without_rendering()
