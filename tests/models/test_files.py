"""Loading and saving: the forms that checkpoints take, and the faults that they have."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

import gputensor as gt
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, folders
from tests.models import tiny
from tests.models.tiny import IDS, assert_close


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def assert_loads_as(folder, reference):
    assert_close(gt.models.load(folder)(gt.tensor(IDS)), tiny.logits_of(reference))


def refusal(folder):
    with pytest.raises(gt.Error) as caught:
        gt.models.load(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_model_is_in_eval_mode_trainable_and_keeps_its_dtype(tmp_path, family):
    tiny.reference(family).to(torch.bfloat16).save_pretrained(tmp_path)
    model = gt.models.load(str(tmp_path), device="emulated")
    assert not any(module.training for module in model.modules())
    states = {(p.dtype, p.device.type, p.requires_grad) for p in model.parameters()}
    assert states == {(gt.bf16, "emulated", True)}
    assert gt.models.load(tmp_path, "float16").dtype is gt.f16


def test_loading_draws_nothing_and_holds_little_more_than_the_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    model = Llama(LlamaConfig(**tiny.LLAMA | sizes))
    model.save(tmp_path)
    gt.manual_seed(0)
    tracemalloc.start()
    gt.models.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / sum(4 * p.numel() for p in model.parameters()) < 1.4
    assert gt.rand(3).tolist() == gt.rand(3, generator=gt.Generator(0)).tolist()


def test_shards_load_and_a_missing_one_is_named(saved, tmp_path, family):
    assert_loads_as(tmp_path, saved(family, max_shard_size="30KB"))
    (shard,) = tmp_path.glob("model-00002-*")
    shard.unlink()
    assert f"has no {shard.name}" in refusal(tmp_path)


def test_gpt2_without_its_prefix_and_with_stray_masks(saved, tmp_path):
    reference = saved("gpt2")
    masks = {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), np.uint8),
        "h.1.attn.masked_bias": np.array(-1e4),
    }
    edit_weights(tmp_path, lambda w: {k.removeprefix("transformer."): w[k] for k in w} | masks)
    assert_loads_as(tmp_path, reference)


def test_a_tied_weight_may_have_either_name_or_both(saved, tmp_path):
    reference, embedding = saved("llama"), "model.embed_tokens.weight"
    angles = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}
    edit_weights(tmp_path, lambda w: w | angles | {"lm_head.weight": w[embedding]})
    assert_loads_as(tmp_path, reference)
    edit_weights(tmp_path, lambda w: {k: w[k] for k in w if k != embedding})
    assert_loads_as(tmp_path, reference)
    edit_weights(tmp_path, lambda w: w | {embedding: w["lm_head.weight"] + 1})
    assert "tie_word_embeddings" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("variant", "older"),
    [
        ("llama", {"rope_scaling": None}),
        ("llama-linear", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama-3", {"rope_theta": 100, "rope_scaling": tiny.LLAMA3_ROPE}),
    ],
)
def test_older_spellings(saved, tmp_path, variant, older):
    reference, newer = saved(variant), ("rope_parameters", "dtype", "head_dim")
    tiny.edit_json(tmp_path / "config.json", newer, torch_dtype="float32", **older)
    assert_loads_as(tmp_path, reference)


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama", {"model_type": "mistral"}, "model_type='mistral'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "rope_type='yarn'"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 2]}}, "mrope_section"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"hidden_size": "32"}, "hidden_size"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"num_hidden_layers": 3}, "missing keys layers.2."),
        ("llama", {"num_hidden_layers": 1}, "unexpected keys layers.1."),
        ("llama", {"tie_word_embeddings": False}, "missing keys lm_head.weight"),
        ("gpt2", {"activation_function": "relu"}, "activation_function='relu'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"attn_pdrop": 2}, "attn_pdrop"),
        ("gpt2", {"n_inner": 8}, "c_fc.weight has shape (32, 128), but the config needs (32, 8)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(
    saved, tmp_path, family, options, named
):
    saved(family)
    tiny.edit_json(tmp_path / "config.json", **options)
    assert named in refusal(tmp_path)


def test_damaged_folders(saved, tmp_path):
    saved("llama")
    path, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    edit_weights(tmp_path, lambda w: w | {"model.norm.weight": np.ones(32, np.int8)})
    assert "model.norm.weight is i8" in refusal(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in refusal(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    assert "pickled" in refusal(tmp_path)
    assert "name the folder" in refusal(config)
    for text, message in [("{", "not valid JSON"), ("[]", "JSON object"), ("{}", "model_type")]:
        config.write_text(text)
        assert message in refusal(tmp_path)
    config.unlink()
    assert "has no config.json" in refusal(tmp_path)
    for mistyped in (tmp_path / "typo", str(tmp_path / "typo"), "./typo", ""):
        assert "there is no folder" in refusal(mistyped)


def test_only_a_download_needs_the_hub_extra(saved, tmp_path, monkeypatch):
    reference = saved("llama")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_loads_as(tmp_path, reference)
    assert "pip install 'gputensor[hub]'" in refusal("someone/model")


def test_from_scratch_needs_no_weights(saved, tmp_path, family):
    saved(family)
    config = gt.models.load(tmp_path).config
    (tmp_path / "model.safetensors").unlink()
    model = gt.models.from_scratch(tmp_path)
    assert (model.config, model.training, model.dtype) == (config, True, gt.f32)
    loss = model.loss(gt.tensor(IDS), gt.tensor(IDS[:, ::-1]))
    assert loss.item() == pytest.approx(np.log(tiny.VOCABULARY), rel=0.05)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_transformers_reads_what_is_saved(saved, tmp_path, variant):
    reference = saved(variant)
    tiny.edit_json(tmp_path / "config.json", note={"by": "é"})
    tiny.edit_json(tmp_path / "generation_config.json", eos_token_id=[3, 4])
    gt.models.load(tmp_path).save(tmp_path / "new" / "out")
    reread = tiny.read_back(tmp_path / "new" / "out")
    np.testing.assert_array_equal(tiny.logits_of(reread), tiny.logits_of(reference))
    assert (reread.config.note, reread.generation_config.eos_token_id) == ({"by": "é"}, [3, 4])


def test_a_fresh_half_model_saves(tmp_path):
    model = GPT2(GPT2Config(**tiny.GPT2), dtype=gt.bf16).eval()
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert tiny.read_back(tmp_path).generation_config.eos_token_id is None
    assert gt.models.load(tmp_path)(gt.tensor(IDS)).tolist() == model(gt.tensor(IDS)).tolist()


@pytest.mark.parametrize("variant", ["llama", "llama-untied-biased", "gpt2"])
def test_lora_trains_and_is_merged_in_the_files_only(saved, tmp_path, variant):
    before, ids = tiny.logits_of(saved(variant)), gt.tensor(IDS)
    model = gt.nn.add_lora(gt.models.load(tmp_path), rank=2, alpha=6)
    optimizer = gt.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(3):
        optimizer.step(model.loss(ids, ids).backward())
    assert all(weight.abs().max() > 0 for weight in gt.nn.lora_state_dict(model).values())
    state = {name: tensor.to_bytes() for name, tensor in model.state_dict().items()}
    model.save(tmp_path)
    assert {name: tensor.to_bytes() for name, tensor in model.state_dict().items()} == state
    after = tiny.logits_of(tiny.read_back(tmp_path))
    assert np.abs(after - before).max() > 0.5
    assert_close(model(ids), after)


def test_a_save_replaces_shards_with_one_file_and_back(saved, tmp_path, monkeypatch):
    saved("gpt2", max_shard_size="30KB")
    model = Llama(LlamaConfig(**tiny.LLAMA))
    model.save(tmp_path)
    assert set(contents(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors"}
    monkeypatch.setattr(folders.files, "SHARD_BYTES", 30_000)
    model.save(tmp_path)
    assert "model.safetensors" not in contents(tmp_path)
    assert_close(model(gt.tensor(IDS)), tiny.logits_of(tiny.read_back(tmp_path)))


def test_a_failed_save_leaves_the_old_model(saved, tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    saved("gpt2")
    old = contents(tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        Llama(LlamaConfig(**tiny.LLAMA)).save(tmp_path)
    assert contents(tmp_path) == old


@pytest.mark.filterwarnings("error")
def test_saving_warns_only_of_a_change_that_alters_the_results(saved, tmp_path):
    saved("gpt2")
    model = gt.nn.add_lora(gt.models.load(tmp_path))
    model.drop.p = 0.5
    model.save(tmp_path)
    model.ln_f.eps = 1.0
    with pytest.warns(UserWarning, match="without the changes made to ln_f;") as caught:
        model.save(tmp_path)
    assert caught[0].filename == __file__


def test_a_model_is_saved_only_as_its_config_describes_it(tmp_path):
    model = Llama(LlamaConfig(**tiny.LLAMA | {"tie_word_embeddings": False}))
    model.lm_head.weight = model.embed_tokens.weight
    model.save(tmp_path)
    assert_close(model(gt.tensor(IDS)), tiny.logits_of(tiny.read_back(tmp_path)))
    model.lm_head = gt.nn.Linear(32, 3, bias=False)
    with pytest.raises(gt.ShapeError, match=r"lm_head.weight has shape \(3, 32\)"):
        model.save(tmp_path)


@pytest.mark.parametrize("settings", [b'{"lr": 0.1}', b"lr: 0.1"])
def test_a_config_that_is_not_a_models_is_not_overwritten(tmp_path, settings):
    (tmp_path / "config.json").write_bytes(settings)
    model = GPT2(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    with pytest.raises(FileExistsError, match="is not a model's"):
        model.save(tmp_path)
    assert contents(tmp_path) == {"config.json": settings}
