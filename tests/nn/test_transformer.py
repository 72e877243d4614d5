import itertools
import pickle

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from tests.nn.twins import assert_close, assert_same_call, normal, twins

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:enable_nested")


def hiding(*shape):
    """A Bool mask that leaves every query its first key."""
    hidden = normal(*shape).numpy() > 0.3
    hidden[..., 0] = False
    return gt.tensor(hidden)


def causal(size):
    return nn.Transformer.generate_square_subsequent_mask(size, dtype=gt.f64)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "kdim": 3, "vdim": 5}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_attention_matches_pytorch_under_every_pair_of_masks(options, need_weights):
    ours, theirs = twins("MultiheadAttention", 6, 2, dtype=gt.f64, **options)
    shapes = (3, 2, 6), (4, 2, ours.kdim), (4, 2, ours.vdim)
    inputs = [normal(*((b, n, w) if ours.batch_first else (n, b, w))) for n, b, w in shapes]
    for padding, mask in itertools.product(
        (None, hiding(2, 4), normal(2, 4)), (None, hiding(3, 4), hiding(4, 3, 4), normal(4, 3, 4))
    ):
        assert_same_call(ours, theirs, *inputs, padding, need_weights, mask, mask is None)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("padded", [True, False])
def test_causal_self_attention(device, padded, need_weights):
    ours, theirs = twins("MultiheadAttention", 8, 2)
    x = normal(3, 2, 8).cast(gt.f32) / 4
    options = {"key_padding_mask": hiding(2, 3) if padded else None, "need_weights": need_weights}
    assert_same_call(ours, theirs, x, x, x, attn_mask=causal(3) < 0, is_causal=True, **options)
    expected = ours(x, x, x, attn_mask=causal(3).cast(gt.f32), **options)[0].numpy()
    np.testing.assert_allclose(
        ours(x, x, x, is_causal=True, **options)[0].numpy(), expected, atol=1e-4
    )


def test_attention_drops_weights_only_in_training():
    gt.manual_seed(0)
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), gt.randn((20, 4))
    dropped, fused = layer(x, x, x)[1], layer(x, x, x, need_weights=False)[0]
    out, weights = layer.eval()(x, x, x)
    assert set((dropped / weights).numpy().round(4).flat) == {0, 2}
    assert (fused - out).abs().max().item() > 0.01


def test_a_layer_stores_no_scores():
    pytest.importorskip("triton")
    with gt.dry_run("h100") as report:
        layer = nn.TransformerEncoderLayer(128, 2, 128, dtype=gt.bf16)
        x, padding = gt.zeros((8192, 1, 128), dtype=gt.bf16), gt.falses((1, 8192))
        layer(x, src_key_padding_mask=padding, is_causal=True).sum().backward()
    assert report.peak_bytes < 8192**2 * 2


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"norm_first": True, "bias": False}])
def test_the_transformer_matches_pytorch(options):
    ours, theirs = twins("Transformer", 4, 2, 2, 2, 6, 0.0, dtype=gt.f64, **options)
    assert_close(causal(3).exp(), theirs.generate_square_subsequent_mask(3).exp())
    masks = hiding(5, 5), causal(3), hiding(3, 5), hiding(2, 5), hiding(2, 3), hiding(2, 5)
    ours = pickle.loads(pickle.dumps(ours))
    assert_same_call(ours, theirs, normal(5, 2, 4), normal(3, 2, 4), *masks)


def test_initial_values_are_spread_as_pytorchs():
    gt.manual_seed(0), torch.manual_seed(0)
    for name, args in (
        ("Transformer", (256, 2, 1, 1, 256)),
        ("MultiheadAttention", (256, 2, 0.0, True, True, False, 32)),
    ):
        expected = getattr(torch.nn, name)(*args).state_dict()
        for key, tensor in getattr(nn, name)(*args).state_dict().items():
            assert tensor.std().item() == pytest.approx(expected[key].std().item(), rel=0.2), key


def test_a_compiled_transformer_replays():
    model, x = nn.Transformer(4, 2, 1, 1, 6).eval(), gt.randn((3, 2, 4))
    fast, masks = gt.compile(model), {"src_key_padding_mask": hiding(2, 3), "tgt_is_causal": True}
    for _ in range(3):
        np.testing.assert_allclose(
            fast(x, x, **masks).numpy(), model(x, x, **masks).numpy(), atol=1e-5
        )
    assert fast.explain(x, x, **masks).why_python is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: nn.MultiheadAttention(5, 2), "divide"),
        (lambda layer, x: layer(x, x[:, :1], x[:, :1]), "one batch size"),
        (lambda layer, x: layer(x, x, x[:2]), "a value for each key"),
        (lambda layer, x: layer(x, x[0], x[0]), "rank 3"),
        (lambda layer, x: layer(x, x, x, gt.falses((3, 2))), r"shape \(2, 3\)"),
        (lambda layer, x: layer(x, x, x, gt.ones((2, 3), dtype=gt.i64)), "must be Bool"),
        (lambda layer, x: layer(x, x, x, attn_mask=gt.falses((2, 3, 3))), r"or \(4, 3, 3\)"),
        (lambda layer, x: nn.TransformerEncoderLayer(4, 2, activation="silu"), "activation"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gt.Error, match=message):
        call(nn.MultiheadAttention(4, 2), gt.zeros((3, 2, 4)))
