"""Writes, views, grad modes and promotion keep PyTorch's meaning."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gputensor as gt
from tests.torch_import.comparing import Of, assert_close, assert_same_call, check, ours


def through_a_slice(y, m):
    early = y[1:]
    y[:, 1] = y[:, 0] * 3
    return y, early


def through_a_reshape_of_a_transpose(y, m):
    z = y.t().contiguous().t()  # so that only its transpose reshapes as a view
    z.t().reshape(-1)[::2] *= 2
    z.reshape(-1).zero_()  # a copy
    return z


def through_a_split(y, m):
    a, b = (y + 0).chunk(2, 1)
    a += b
    return a, b


def through_a_diagonal(y, m):
    y.diagonal(1).fill_(1)
    torch.einsum("ii->i", y[:, :3]).mul_(0.5)
    return y


def through_a_cast_that_does_nothing(y, m):
    y.float().add_(1)
    y.to(torch.float32, copy=True).add_(1)
    return y


def to_one_of_several_results(y, m):
    best, places = y.detach().topk(2)
    best /= best.sum(-1, keepdim=True)
    return y[:, :2] * best, places


def by_mask_and_index(y, m):
    y[y > 0.5] = 0
    y[torch.tensor([2, 0]), torch.tensor([1, 1])] += y[0, :2]
    y[:, torch.tensor([True, False, False, True])] = -1
    return y


def unseen_by_the_gradient(y, m):
    y = y + 0
    y.detach().mul_(2)
    y.data[0] += 1
    with torch.no_grad():
        y[1].clamp_(min=0)
    return y.sin()


def under_no_grad(y, m):
    with torch.no_grad():
        scale, view = y.abs().amax(), y[0]
        with torch.enable_grad():
            tracked = y * 2
    return y / scale + tracked + y.detach() * y + view.detach()


def with_other_ways_to_stop_the_gradient(y, m):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        first = y * 2
    with torch.inference_mode():
        second = y * 3
    return y * first * second.clone()


def through_a_strided_view(y, m):
    z = y @ y.T
    early = z.as_strided((2,), (3,))
    z.fill_diagonal_(0)
    return z, early + 1


def through_a_view_of_a_decomposed_op(y, m):
    z = torch.kron(y, y)
    z[0] = 1
    return z


def as_out(y, m):
    with torch.no_grad():
        F.normalize(y[0], dim=0, out=m.total)
    m.gain.data *= 0.5
    return y * m.total * m.gain


def to_a_buffer(y, m):
    before = m.total.clone()
    m.total.data.mul_(0.9).add_(y.detach().mean(0))
    m.total[0] = 2
    return y * m.total + before


def by_assigning_a_buffer(y, m):
    before, m.total = m.total, m.total + y.detach().sum(0)
    return y * m.total, before


def to_a_parameter(y, m):
    with torch.no_grad():
        m.gain.clamp_(max=0.5)
    return y * m.gain


def to_the_shape(y, m):
    z = y + 1
    z.unsqueeze_(0).transpose_(0, 1)
    return z.relu_()


def in_autocast(y, m):
    with torch.autocast("cpu", torch.bfloat16):
        half = y.detach().round() @ y.detach().round().T
    return y, half


def strided(y, m):
    return y.t().as_strided((2, 3), (1, 2), 1), y.unfold(1, 2, 1)


def on_the_bounds_of_a_clamp(y, m):
    return (y - y.detach()).clamp(0, 1), y.var(1), y.max(1)


@pytest.mark.parametrize(
    "function",
    [
        through_a_slice,
        through_a_reshape_of_a_transpose,
        through_a_split,
        through_a_diagonal,
        through_a_cast_that_does_nothing,
        to_one_of_several_results,
        by_mask_and_index,
        unseen_by_the_gradient,
        under_no_grad,
        with_other_ways_to_stop_the_gradient,
        through_a_strided_view,
        through_a_view_of_a_decomposed_op,
        as_out,
        to_a_buffer,
        by_assigning_a_buffer,
        to_a_parameter,
        to_the_shape,
        in_autocast,
        strided,
        on_the_bounds_of_a_clamp,
    ],
)
def test_it_does_what_pytorch_does(function):
    if function is through_a_split:  # PyTorch allows such a write only without a gradient
        function = torch.no_grad(function)
    model = Of(
        lambda m, x: function(m.layer(x), m),
        layer=nn.Linear(4, 4),
        gain=nn.Parameter(torch.rand(4)),
        total=nn.Buffer(torch.ones(4)),
    )
    imported = check(model, torch.randn(3, 4))
    assert_same_call(imported, model, torch.randn(3, 4))
    assert_close(imported.gain, model.gain)


def test_a_write_to_an_input_reaches_the_caller():
    imported = gt.from_torch(Of(lambda m, a, b: a.relu_() + b), (torch.randn(2), torch.randn(2)))
    x = gt.tensor([-1.0, 2.0])
    assert imported(x, gt.zeros(2)).tolist() == x.tolist() == [0, 2]
    with pytest.raises(gt.ArgumentError, match="shares memory"):
        imported(x, x)


def test_batch_norm_within_autocast_keeps_its_statistics():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.norm(x.bfloat16()).detach()

    check(Of(forward, norm=nn.BatchNorm1d(4)), torch.randn(3, 4), tolerance=0.02)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, bias=False, batch_first=True),
        lambda: nn.RNN(3, 4, 2, "relu", batch_first=True),
        lambda: Of(
            lambda m, x: m.lstm(m.gru(x[:, 0])), gru=nn.GRUCell(3, 2), lstm=nn.LSTMCell(2, 3)
        ),
    ],
)
def test_recurrent_layers_take_any_batch(make):
    model = Of(lambda m, x: m.layer(x), layer=make())
    dims = {"args": ({0: torch.export.Dim("batch")},)}
    imported = gt.from_torch(model, (torch.randn(2, 4, 3),), dynamic_shapes=dims)
    assert_same_call(imported, model, torch.randn(5, 4, 3))


def test_types_are_promoted():
    def mixed(m, floats, halves, ints, bools):
        small, point = ints.to(torch.uint8), floats[0].double()
        small += ints
        return (
            *(ints * 0.5, ints / 2, ints.exp(), ints // 2, ints % -2, 2 ** ints.abs(), 1 - ints),
            *(floats + halves, halves * point, halves * ints, floats * bools, halves == 0.1),
            *(bools + bools, bools * True, bools + 1, bools.sum(), bools.cumsum(0), bools == 0),
            *(
                ints > 0.5,
                ints < floats,
                ints.half() / torch.tensor(1e5),
                small,
                small.sum(),
                small + ints,
                floats.mean(dtype=torch.double),
            ),
            *(torch.cat([ints, halves, torch.tensor([])]), torch.where(bools, ints, 0.5)),
            *(
                torch.where(bools, 1, 0),
                ints.masked_fill(bools, -100.0),
                bools.masked_fill(bools, 0),
            ),
            *(F.pad(ints, (0, 1), value=-100), ints.clamp(min=0.5), torch.full_like(ints, 2.5)),
            *(floats.bool(), floats.long(), ~bools | True, torch.maximum(bools, ~bools)),
        )

    halves = torch.tensor([0.1, 1, 2]).bfloat16()
    check(Of(mixed), torch.randn(3), halves, torch.tensor([-3, 0, 5]), torch.tensor([1, 0, 1]) > 0)


def test_ops_outside_the_table_are_decomposed():
    layers = {
        "spectral": nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)),
        "attention": nn.TransformerEncoderLayer(4, 2, 8, 0.0),
    }

    def forward(m, x):
        y = m.attention(m.spectral(x))
        return F.normalize(y), F.smooth_l1_loss(y, y.flip(0)), F.elu(y), torch.hypot(y, y)

    check(Of(forward, **layers), torch.randn(3, 2, 3), tolerance=1e-4)


def test_every_lacking_op_is_named_at_once():
    model = Of(lambda m, x: (torch.fft.rfft(x).abs(), torch.special.bessel_j0(x) + 1))
    with pytest.raises(gt.UnsupportedOpError, match=r"_fft_r2c.*bessel_j0.*complex64"):
        gt.from_torch(model, (torch.randn(4),))


def test_sizes_that_depend_on_data():
    model = Of(lambda m, x: (x[x > 0] * m.gain).sum(), gain=nn.Parameter(torch.ones(())))
    imported = check(model, torch.randn(8))
    assert_same_call(imported, model, torch.randn(8))


def test_the_models_own_checks_run():
    def forward(m, x):
        torch._check(x.sum().item() > 0)
        return x * 2

    imported = check(Of(forward), torch.tensor([1, 2]))
    with pytest.raises(gt.ArgumentError, match="a check in the model failed"):
        imported(ours(torch.tensor([-1, 0])))
