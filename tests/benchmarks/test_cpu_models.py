"""The CPU's model benchmarks agree with their peer, and notice when they do not."""

from functools import partial

import pytest

import gputensor as gt

pytest.importorskip("transformers")
from benchmarks import cpu_models


@pytest.fixture
def tiny_llama(tmp_path):
    gt.manual_seed(0)
    config = gt.models.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.5,
    )
    gt.models.Llama(config, device="cpu").save(tmp_path)
    return str(tmp_path)


def test_the_default_step_follows_pytorchs():
    ours, theirs = cpu_models.default_training()
    assert ours() == pytest.approx(theirs(), rel=1e-4)


@pytest.mark.parametrize(
    "build", [cpu_models.smollm2_training, partial(cpu_models.smollm2_decoding, new_tokens=4)]
)
def test_a_loaded_model_is_checked_against_its_peer(build, tiny_llama, monkeypatch):
    build(name=tiny_llama)
    peer_of = cpu_models._peer_of

    def wrong_peer(model):
        peer = peer_of(model)
        peer.model.norm.weight.data.neg_()
        return peer

    monkeypatch.setattr(cpu_models, "_peer_of", wrong_peer)
    with pytest.raises(ArithmeticError):
        build(name=tiny_llama)
