import numpy as np
import pytest
from torch.nn.utils import rnn as their_rnn

import gputensor as gt
from gputensor import nn
from gputensor.nn.utils import rnn
from tests.nn.twins import assert_close, assert_same_call, normal, to_torch, twins

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = [
    ("RNN", {**DEEP, "nonlinearity": "relu"}),
    ("GRU", {**DEEP, "batch_first": True}),
    ("GRU", {"bias": False}),
    ("LSTM", {**DEEP, "proj_size": 2, "batch_first": True}),
    ("LSTM", {"num_layers": 3, "bias": False}),
]


def state_for(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    h = normal(count, *batch, layer.proj_size or 4)
    return (h, normal(count, *batch, 4)) if isinstance(layer, nn.LSTM) else h


@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layers_match_pytorch(name, options):
    ours, theirs = twins(name, 3, 4, dtype=gt.f64, **options)
    assert repr(ours) == repr(theirs) or name == "RNN"  # PyTorch's hides the nonlinearity
    batch = 5 if ours.batch_first else 2
    assert_same_call(ours, theirs, normal(5, 2, 3))
    assert_same_call(ours, theirs, normal(5, 2, 3), state_for(ours, batch))
    assert_same_call(ours, theirs, normal(5, 3), state_for(ours))


@pytest.mark.parametrize(("name", "dtype"), [("LSTM", gt.f32), ("GRU", gt.f32), ("RNN", gt.f64)])
def test_layers_on_kernels(kernel_device, name, dtype):
    assert_same_call(*twins(name, 3, 4, dtype=dtype), normal(2, 2, 3).cast(dtype))


@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 4, 1, 3]])
def test_packed_sequences_match_pytorch(name, options, lengths):
    def through_packing(layer, utils):
        def call(x, state):
            packed = utils.pack_padded_sequence(x, lengths, True, enforce_sorted=lengths[0] == 5)
            out, state = layer(packed, state)
            return out, utils.pad_packed_sequence(out, name == "GRU", -1.0, total_length=6), state

        call.named_parameters = layer.named_parameters
        return call

    ours, theirs = twins(name, 3, 4, dtype=gt.f64, **options)
    calls = through_packing(ours, rnn), through_packing(theirs, their_rnn)
    assert_same_call(*calls, normal(4, 5, 3), state_for(ours, 4))


@pytest.mark.parametrize("dtype", [gt.f32, gt.i64, gt.bool])
def test_padding_and_packing_lists(device, dtype):
    ours = [(normal(length, 2) * 3).cast(dtype) for length in (2, 4, 1)]
    theirs = [to_torch(x) for x in ours]
    for options in ({}, {"batch_first": True, "padding_value": 1.0, "padding_side": "left"}):
        assert_close(rnn.pad_sequence(ours, **options), their_rnn.pad_sequence(theirs, **options))
    unpacked = rnn.unpack_sequence(rnn.pack_sequence(ours, enforce_sorted=False))
    assert [x.tolist() for x in unpacked] == [x.tolist() for x in ours]


def test_initial_values_are_uniform_within_pytorchs_bound():
    gt.manual_seed(0)
    for layer in (nn.LSTM(9, 100, proj_size=20), nn.GRUCell(9, 100)):
        for parameter in layer.parameters():
            assert 0.09 < parameter.abs().max().item() <= 0.1


def test_dropout_acts_only_between_layers_and_in_training():
    ours, theirs = twins("GRU", 3, 4, 2, dropout=1.0, dtype=gt.f64)
    for training in (True, False):
        assert_same_call(ours.train(training), theirs.train(training), normal(3, 2, 3))
    with pytest.warns(UserWarning, match="between layers"):
        nn.GRU(3, 4, dropout=0.5)


@pytest.mark.parametrize(("kind", "per_step"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_a_step_takes_few_launches(kind, per_step):
    pytest.importorskip("triton")

    def launches(steps):
        with gt.dry_run("h100") as report:
            layer, x = kind(64, 64, dtype=gt.bf16), gt.zeros((steps, 32, 64), dtype=gt.bf16)
            report.reset()
            layer(x)
        return report.launches

    assert launches(6) - launches(5) == per_step


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_compiled_step_replays(kind):
    layer, x = kind(3, 4, **DEEP), gt.randn((3, 2, 3))

    def gradient(x):
        return layer(x)[0].sqr().sum().backward()[layer.weight_hh_l0_reverse]

    fast = gt.compile(gradient)
    for _ in range(3):
        np.testing.assert_allclose(fast(x).numpy(), gradient(x).numpy(), atol=1e-5)
    assert fast.explain(x).why_python is None


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_autocast_takes_a_state_in_either_dtype(kind):
    layer, x = kind(3, 4, **DEEP), gt.randn((3, 2, 3))
    expected = layer(x, layer(x, state := layer(x)[1])[1])[0]
    with gt.autocast(gt.bf16):
        out = layer(x, layer(x, state)[1])[0]
    assert out.dtype is gt.bf16
    np.testing.assert_allclose(out.cast(gt.f32).numpy(), expected.numpy(), atol=0.03)
    assert out.sum().backward()[layer.weight_hh_l0].dtype is gt.f32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.LSTM(4, 4)(x), "last dim is 4"),
        (lambda x: nn.LSTM(3, 4)(x, gt.zeros((2, 2, 4))), "pair"),
        (lambda x: nn.GRU(3, 4)(x, gt.zeros((1, 1, 4))), r"shape \(1, 2, 4\)"),
        (lambda x: nn.GRU(3, 4)(x, gt.zeros((1, 2, 4), dtype=gt.f64)), "dtypes"),
        (lambda x: nn.GRU(3, 4)(x[:0]), "at least one step"),
        (lambda x: nn.GRUCell(3, 4)(x), "rank 1 or 2"),
        (lambda x: nn.GRU(3, 4, proj_size=2), "proj_size"),
        (lambda x: nn.RNN(3, 4, nonlinearity="gelu"), "nonlinearity"),
        (lambda x: rnn.pack_padded_sequence(x, [2, 3]), "enforce_sorted=False"),
        (lambda x: rnn.pack_padded_sequence(x, [6, 3]), "from 0 to 5"),
        (lambda x: rnn.pack_padded_sequence(x, [3, 0]), "sequence 1 is empty"),
        (lambda x: rnn.pack_padded_sequence(x, [3]), "1 lengths for 2"),
        (lambda x: rnn.pad_packed_sequence(rnn.pack_sequence([x]), total_length=4), "total_length"),
        (lambda x: rnn.pad_sequence([x, x[:, 0]]), "differ only in length"),
        (lambda x: rnn.pad_sequence([x.cast_int()], padding_value=0.5), "cannot take"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gt.Error, match=message):
        call(gt.zeros((5, 2, 3)))
