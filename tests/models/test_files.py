"""Loading and saving: the forms that checkpoints take, and the faults that they have."""

import json
import os
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

import gputensor as gt
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, folders
from gputensor.models.tokenizer import ByteTokenizer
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
        ("llama", {"model_type": "mamba"}, "model_type='mamba'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": -2}}, "factor"),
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
    assert "not from torch.save" in refusal(tmp_path)
    (tmp_path / "pytorch_model.bin").unlink()
    assert "has no model.safetensors or pytorch_model.bin" in refusal(tmp_path)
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
    with pytest.warns(UserWarning, match="without the changes made to ln_f;") as caught:
        plain = gt.models.load(tmp_path)
    assert caught[0].filename == __file__
    plain.save(tmp_path)
    gt.models.load(tmp_path)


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


def byte_llama(**options):
    return Llama(LlamaConfig(**tiny.LLAMA | {"vocab_size": 256} | options))


def with_tokenizer(folder, reverse=False):
    byte_llama().save(folder)
    ByteTokenizer().save(folder)
    if reverse:
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        model["vocab"] = {token: 255 - id_ for token, id_ in model["vocab"].items()}
        tiny.edit_json(folder / "tokenizer.json", model=model)
    return folder


@pytest.mark.parametrize("other", ["another vocabulary", "another config", "a ResNet"])
def test_another_models_tokenizer_is_set_aside(tmp_path, other):
    folder = with_tokenizer(tmp_path / "out")
    (folder / "merges.txt").write_text("a b")
    old = contents(folder)
    model = {
        "another vocabulary": lambda: gt.models.load(with_tokenizer(tmp_path / "b", reverse=True)),
        "another config": lambda: byte_llama(num_hidden_layers=1),
        "a ResNet": lambda: gt.models.ResNet(
            gt.models.ResNetConfig(layers=(1,) * 4, channels=(1,) * 4)
        ),
    }[other]()
    with pytest.warns(UserWarning, match="was another model's") as caught:
        model.save(folder)
    assert caught[0].filename == __file__
    new = contents(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "merges.txt"):
        assert name not in new and new[f"{name}.replaced"] == old[name]
    assert ("generation_config.json" in new) == (other != "a ResNet")


@pytest.mark.filterwarnings("error")
def test_a_models_own_tokenizer_stays(tmp_path):
    home = with_tokenizer(tmp_path / "home")
    model = gt.models.load(home)
    model.save(home)
    byte_llama().save(home)  # as a script does that builds its model in code
    edited = shutil.copytree(home, tmp_path / "edited")
    tiny.edit_json(edited / "tokenizer.json", post_processor=None)
    tiny.edit_json(edited / "config.json", rope_theta=5.0)
    model.save(edited)
    ByteTokenizer().save(first := tmp_path / "first")
    byte_llama().save(first)
    assert all((folder / "tokenizer.json").exists() for folder in (home, edited, first))


def test_a_tokenizer_leaves_no_file_of_the_one_that_it_replaces(tmp_path):
    with_tokenizer(tmp_path, reverse=True)
    (tmp_path / "added_tokens.json").write_text('{"<old>": 256}')
    with pytest.warns(UserWarning, match="added_tokens.json.replaced"):
        ByteTokenizer().save(tmp_path)
    assert "added_tokens.json" not in contents(tmp_path)
    (tmp_path / "vocab.json").write_text("{}")
    ByteTokenizer().save(tmp_path)
    assert "vocab.json" in contents(tmp_path)


def test_a_tokenizer_keeps_a_copy_of_what_it_removes(tmp_path):
    old = {name: name.encode() for name in ("vocab.json", "merges.txt", "tokenizer.model")}
    for name, data in old.items():
        (tmp_path / name).write_bytes(data)
    with pytest.warns(UserWarning, match="files of another tokenizer") as caught:
        ByteTokenizer().save(tmp_path)
    assert caught[0].filename == __file__
    aside = {f"{name}.replaced": data for name, data in old.items()}
    assert contents(tmp_path) == ByteTokenizer().files() | aside


def test_nothing_that_was_set_aside_is_overwritten(tmp_path):
    byte_llama().save(tmp_path)
    savers = byte_llama(num_hidden_layers=1), byte_llama(num_hidden_layers=3), ByteTokenizer()
    for number, saver in enumerate(savers):
        (tmp_path / "tokenizer.model").write_text(str(number))
        with pytest.warns(UserWarning, match="tokenizer.model.replaced"):
            saver.save(tmp_path)
    aside = {file.suffix: file.read_text() for file in tmp_path.glob("tokenizer.model*")}
    assert aside == {".replaced": "0", ".2": "1", ".3": "2"}


@pytest.mark.filterwarnings("error")
def test_a_tokenizer_that_is_saved_first_belongs_to_the_next_model_alone(tmp_path):
    for layers in (1, 2):
        ByteTokenizer().save(tmp_path)
        byte_llama(num_hidden_layers=layers).save(tmp_path)
        assert ByteTokenizer().files().items() <= contents(tmp_path).items()
    with pytest.warns(UserWarning, match="was another model's"):
        byte_llama(num_hidden_layers=3).save(tmp_path)


@pytest.mark.filterwarnings("ignore:the tokenizer in")
@pytest.mark.parametrize("writer", ["nobody", "save", "another library"])
@pytest.mark.parametrize("vocabulary", [256, 100])
def test_over_an_earlier_programs_pair_only_a_new_tokenizer_stays(tmp_path, writer, vocabulary):
    folder = shutil.copytree(with_tokenizer(tmp_path / "a", reverse=True), tmp_path / "b")
    for file in folder.iterdir():
        os.utime(file, (0, 2000 if "tokenizer" in file.name else 1000))
    if writer == "save":
        ByteTokenizer().save(folder)
    elif writer == "another library":
        (folder / "tokenizer.json").write_bytes(ByteTokenizer().files()["tokenizer.json"])
    byte_llama(num_hidden_layers=1, vocab_size=vocabulary).save(folder)
    assert (folder / "tokenizer.json").exists() == (writer != "nobody" and vocabulary == 256)


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_loaded(saved, tmp_path, name):
    base = saved("llama")
    weights = gt.load(tmp_path / "model.safetensors")
    gt.save(tmp_path / name, {k: w * 2 for k, w in weights.items()}, metadata={"format": "pt"})
    tiny.edit_json(tmp_path / "config.json", transformers_weights=name)
    reference = tiny.read_back(tmp_path)
    assert np.abs(tiny.logits_of(reference) - tiny.logits_of(base)).max() > 1
    assert_loads_as(tmp_path, reference)
    for bad in ("../tuned.safetensors", "adapter_model.bin", 3):
        tiny.edit_json(tmp_path / "config.json", transformers_weights=bad)
        assert "transformers_weights" in refusal(tmp_path)


def test_a_folder_with_an_adapter_is_neither_loaded_without_it_nor_saved_under_it(saved, tmp_path):
    saved("llama")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    old = contents(tmp_path)
    assert "holds an adapter too" in refusal(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        gt.models.from_scratch(tmp_path).save(tmp_path)
    assert contents(tmp_path) == old


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (Llama, LlamaConfig(**tiny.LLAMA)),
        (gt.models.ResNet, gt.models.ResNetConfig(layers=(1,) * 4, channels=(1,) * 4)),
    ],
)
def test_a_model_that_computes_something_else_is_not_saved_as_its_family(tmp_path, family, config):
    class Doubled(family):
        def forward(self, x):
            return 2 * super().forward(x)

    class Described(family):
        def describe(self):
            return "mine"

    patched = family(config)
    patched.forward = lambda x: x
    for model in (Doubled(config), patched):
        with pytest.raises(gt.KindError, match="has its own forward"):
            model.save(tmp_path)
    assert not contents(tmp_path)
    model = Described(config)
    model.forward = gt.compile(model.forward)
    model.save(tmp_path)
    assert type(gt.models.load(tmp_path)) is family


def test_save_checks_every_method_that_a_result_passes_through():
    resnet = gt.models.ResNet(gt.models.ResNetConfig(layers=(1,) * 4, channels=(1,) * 4))
    gpt2 = GPT2(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1))
    ids, methods, before = gt.tensor([[1, 2]]), set(), sys.getprofile()

    def note(frame, event, result):
        if (
            event == "return"
            and isinstance(result, gt.Tensor)
            and frame.f_locals.get("self") is model
        ):
            methods.add(frame.f_code.co_name)

    for model, x in ((byte_llama(), ids), (gpt2, ids), (resnet, gt.ones((2, 3, 32, 32)))):
        sys.setprofile(note)
        try:
            model(x)
        finally:
            sys.setprofile(before)
    assert methods == set(folders._COMPUTING)


def test_a_link_to_nothing_is_not_an_absent_file(saved, tmp_path):
    saved("llama")
    (link := tmp_path / "generation_config.json").unlink()
    link.symlink_to("../../blobs/gone")
    assert "generation_config.json is a link" in refusal(tmp_path)


def test_a_load_that_a_save_overtakes_mixes_nothing(tmp_path, monkeypatch):
    byte_llama().save(tmp_path)
    open_tensors = folders.files.open_tensors

    def save_and_open(path):
        byte_llama(rope_theta=5.0).save(tmp_path)
        return open_tensors(path)

    monkeypatch.setattr(folders.files, "open_tensors", save_and_open)
    assert "was saved to while it was read" in refusal(tmp_path)


def test_private_weights_stay_private_under_other_names(tmp_path, monkeypatch):
    byte_llama().save(tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    byte_llama(rope_theta=5.0).save(tmp_path)
    monkeypatch.setattr(folders.files, "SHARD_BYTES", 30_000)
    byte_llama().save(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("model*")} == {0o600}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("adapted", [None, "q_proj"])
def test_4_bit_layers_are_saved_as_plain_ones(tmp_path, adapted):
    model = gt.nn.quantize_nf4(Llama(LlamaConfig(**tiny.LLAMA, attention_bias=True)))
    (gt.nn.add_lora(model, adapted) if adapted else model).save(tmp_path)
    assert_close(gt.models.load(tmp_path)(gt.tensor(IDS)), model(gt.tensor(IDS)).numpy())
