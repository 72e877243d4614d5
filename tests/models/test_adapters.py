"""Adapters go to peft and come from it, with the same logits."""

import json

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import gputensor as gt
from gputensor import nn
from gputensor.models import load_adapter, save_adapter
from tests.models import test_built_in_families as families
from tests.models import tiny
from tests.models.tiny import IDS, assert_close

UNTIED = "llama-untied-biased"
CONFIG = "adapter_config.json"


def trained(model):
    gt.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(0.1 * gt.randn(parameter.shape, dtype=parameter.dtype))
    return model


def logits_under_peft(base, adapter):
    return tiny.logits_of(peft.PeftModel.from_pretrained(tiny.read_back(base), adapter))


def from_peft(base, folder, **options):
    """Saves an adapter that changes the logits, and gives them."""
    before = tiny.logits_of(base)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | options))
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    logits = tiny.logits_of(model.eval())
    assert np.abs(logits - before).max() > 0.05
    return logits


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("variant", "targets", "thawed"),
    [
        ("llama", None, []),
        ("gpt2", None, []),
        ("gpt2", ["attn.c_proj", "h.1.mlp.c_fc"], ["h.0.mlp.c_fc", "ln_f"]),
        (UNTIED, ["q_proj", "lm_head"], []),
        (UNTIED, ["v_proj"], ["lm_head", "embed_tokens", "norm", "layers.0.self_attn.v_proj"]),
    ],
)
def test_peft_loads_what_we_save(saved, tmp_path, variant, targets, thawed):
    saved(variant)
    model = nn.add_lora(gt.models.load(tmp_path), targets, rank=3, alpha=7.5, dropout=0.1)
    for name in thawed:
        model.get_submodule(name).requires_grad_()
    save_adapter(trained(model), tmp_path / "adapter", tmp_path)
    expected = model(gt.tensor(IDS))
    by_name = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(expected, tiny.logits_of(by_name))
    again = load_adapter(gt.models.load(tmp_path), tmp_path / "adapter")
    assert again(gt.tensor(IDS)).tolist() == expected.tolist()


PATTERNS = {
    "target_modules": ["q_proj", "up_proj"],
    "rank_pattern": {"^q_proj": 1, "layers.1.self_attn.q_proj": 2, "^model.layers.0.mlp.*": 5},
    "alpha_pattern": {r"1\..*proj": 20, "q_proj": 3, "proj": 100},
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"lora_alpha": 32, "lora_dropout": 0.5}),
        ("gpt2", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_fc", "ln_f"]}),
        ("llama", {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "init_lora_weights": False}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}),
        ("llama", {"layers_to_transform": [1], "task_type": None}),
        ("llama", PATTERNS),
        ("llama", PATTERNS | {"use_rslora": True}),
        (UNTIED, {"target_modules": ["k_proj", "lm_head"]}),
        (UNTIED, {"modules_to_save": ["lm_head", "embed_tokens"]}),
    ],
)
def test_we_load_what_peft_saves_and_can_give_it_back(saved, tmp_path, variant, options):
    expected = from_peft(saved(variant), tmp_path / "theirs", **options)
    model = load_adapter(gt.models.load(tmp_path), tmp_path / "theirs")
    assert_close(model(gt.tensor(IDS)), expected)
    save_adapter(model.requires_grad_(False), tmp_path / "ours")
    assert_close(model(gt.tensor(IDS)), logits_under_peft(tmp_path, tmp_path / "ours"))


def assert_refused(base, adapter, message):
    model = gt.models.load(base)
    before = repr(model), model(gt.tensor(IDS)).tolist()
    with pytest.raises(gt.Error, match=message):
        load_adapter(model, adapter)
    assert (repr(model), model(gt.tensor(IDS)).tolist()) == before
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head, which is tied"),
        ({"modules_to_save": ["embed_tokens"]}, "embed_tokens.weight is tied"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(saved, tmp_path, options, message):
    from_peft(saved("llama"), tmp_path / "adapter", **options)
    assert_refused(tmp_path, tmp_path / "adapter", message)


@pytest.fixture
def adapted(saved, tmp_path):
    saved("llama")
    model = trained(nn.add_lora(gt.models.load(tmp_path), ["q_proj", "v_proj"], rank=2))
    save_adapter(model, tmp_path / "adapter", "some/base")
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a_future_option": 3}, "a_future_option=3"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 10**12}, "config's rank"),
        ({"r": "2"}, "option r must be"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern must be a regular"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its target_modules"),
    ],
)
def test_an_edited_config_is_checked(adapted, tmp_path, changes, message):
    tiny.edit_json(tmp_path / "adapter" / CONFIG, **changes)
    assert_refused(tmp_path, tmp_path / "adapter", message)


def test_another_models_adapter_is_refused(adapted, tmp_path):
    tiny.reference(UNTIED).save_pretrained(tmp_path / "other")
    assert_refused(tmp_path / "other", tmp_path / "adapter", "lora_B.weight has shape")


def test_a_save_that_fails_or_is_refused_loses_nothing(adapted, tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        raise OSError("no space left")

    folder = tmp_path / "adapter"
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert before.keys() == {CONFIG, "adapter_model.safetensors"}
    assert json.loads(before[CONFIG])["target_modules"] == ["q_proj", "v_proj"]
    with pytest.raises(FileExistsError, match="holds a model"):
        save_adapter(adapted, tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        save_adapter(adapted, folder, "another/base")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_an_adapter_names_its_base_and_the_layers_that_were_in_4_bits(saved, tmp_path):
    saved("llama")
    model = nn.quantize_nf4(gt.models.load(tmp_path, gt.bf16), ["q_proj", "up_proj"])
    save_adapter(trained(nn.add_lora(model, "q_proj")), tmp_path / "adapter", tmp_path)
    again = gt.models.load(tmp_path / "adapter", gt.bf16)
    assert again(gt.tensor(IDS)).tolist() == model(gt.tensor(IDS)).tolist()
    tiny.edit_json(tmp_path / "adapter" / CONFIG, revision="v2")
    with pytest.raises(gt.FormatError, match="revision 'v2'"):
        gt.models.load(tmp_path / "adapter")


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_familys_adapter_goes_both_ways(tmp_path, name):
    base = families.randomized(transformers.AutoConfig.for_model(**families.options_of(name)))
    base.save_pretrained(tmp_path)
    model = trained(nn.add_lora(gt.models.load(tmp_path), rank=2, alpha=5))
    save_adapter(model, tmp_path / "ours")
    theirs, expected = (
        peft.PeftModel.from_pretrained(base, tmp_path / "ours"),
        model(gt.tensor(IDS)),
    )
    assert_close(expected, tiny.logits_of(theirs))
    theirs.save_pretrained(tmp_path / "theirs")
    again = load_adapter(gt.models.load(tmp_path), tmp_path / "theirs")
    assert again(gt.tensor(IDS)).tolist() == expected.tolist()


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_adapter_of_a_gemma_that_reads_images_goes_both_ways(tmp_path):
    families.gemma_with_images().save_pretrained(tmp_path)
    model = trained(nn.add_lora(gt.models.load(tmp_path), rank=2))
    save_adapter(model, tmp_path / "ours", tmp_path)
    assert_close(model(gt.tensor(IDS)), logits_under_peft(tmp_path, tmp_path / "ours"))
    expected = from_peft(tiny.read_back(tmp_path), tmp_path / "theirs", target_modules=["v_proj"])
    assert_close(gt.models.load(tmp_path / "theirs")(gt.tensor(IDS)), expected)


def test_what_came_with_a_merged_adapter_is_the_base_of_the_next(saved, tmp_path):
    expected = from_peft(saved(UNTIED), tmp_path / "theirs", modules_to_save=["lm_head"])
    model = nn.merge_lora(load_adapter(gt.models.load(tmp_path), tmp_path / "theirs"))
    with nn.disable_adapter(trained(nn.add_lora(model))):
        assert_close(model(gt.tensor(IDS)), expected)
