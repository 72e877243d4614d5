"""A family that a user adds."""

import hashlib
from dataclasses import dataclass

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.models import GPT2, GPT2Config, LanguageModel, Llama, LlamaConfig, loading, register


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(loading, "_FAMILIES", dict(loading._FAMILIES))


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(gt.models.Config):
    model_type = "experts"
    architecture = "ExpertsForCausalLM"

    vocab_size: int = 32


class Experts(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(gt.empty((3, 16, 16)))
        self.out = nn.Linear(16, 16)

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.5)
        nn.init.constant_(self.out.bias, 0.25)


class Family(LanguageModel[ExpertsConfig]):
    config_class = ExpertsConfig

    def build(self, config):
        self.max_positions = 16
        self.embedding = nn.Embedding(config.vocab_size, 16)
        self.experts, self.conv = Experts(), nn.Conv1d(2, 2, 3)

    def get_input_embeddings(self):
        return self.embedding

    def run_layers(self, ids, positions, context):
        heads = (gt.models.split_heads(self.embedding(ids) @ w, 8) for w in self.experts.weight)
        return self.experts.out(gt.models.attend(*heads, context, 0))


def test_a_registered_family_saves_loads_and_generates(tmp_path):
    gt.manual_seed(0)
    model, ids = Family(ExpertsConfig(vocab_size=20, initializer_range=1.0)), gt.tensor([[1, 2]])
    model.save(tmp_path)
    with pytest.raises(gt.FormatError, match="'experts' is not supported"):
        gt.models.load(tmp_path)
    assert register(Family) is register(Family) is Family
    loaded = gt.models.load(tmp_path, expect=Family)
    assert loaded.config == gt.models.from_scratch(tmp_path).config == model.config
    for _ in range(4):
        ids = gt.cat([ids, model(ids)[:, -1:].argmax(-1)], 1)
    assert loaded.generate([[1, 2]], 4) == ids.tolist()


def test_each_module_fills_its_own_weights():
    gt.manual_seed(0)
    model = Family(ExpertsConfig())
    assert model.experts.weight.numpy().std() == pytest.approx(0.5, rel=0.1)
    assert model.experts.out.weight.numpy().std() == pytest.approx(0.02, rel=0.2)
    assert model.experts.out.bias.tolist() == [0.25] * 16
    assert model.conv.weight.numpy().all()


@pytest.mark.parametrize("reset", [None, lambda self: None])
def test_a_parameter_that_nothing_fills_is_refused(monkeypatch, reset):
    monkeypatch.setattr(Experts, "reset_parameters", reset)
    with pytest.raises(gt.KindError, match=r"experts\.weight got no values; fill it in Experts"):
        Family(ExpertsConfig())


def test_what_is_no_new_family_is_refused():
    for family, message in (
        (Experts, "needs a subclass of LanguageModel"),
        (type("Bare", (LanguageModel,), {}), "Bare.config_class must be"),
        (type("Mine", (Llama,), {}), "'llama' belongs to Llama"),
    ):
        with pytest.raises(gt.KindError, match=message):
            register(family)


def test_a_seed_gives_the_weights_that_the_first_release_drew():
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = LlamaConfig(**sizes, intermediate_size=8, pad_token_id=3, attention_bias=True)
    gpt2 = GPT2Config.from_dict(sizes | {"n_positions": 4, "tie_word_embeddings": False})
    gt.manual_seed(0)
    models = Llama(llama, gt.bf16, "cpu"), GPT2(gpt2, gt.bf16, "cpu")
    weights = b"".join(p.detach().to_bytes() for model in models for p in model.parameters())
    assert hashlib.sha256(weights).hexdigest()[:16] == "aae636a0cd9d5e81"
