"""Loading straight into 4 bits, and loading an adapter's folder."""

import tracemalloc

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.io import files
from gputensor.models import from_scratch, load, load_tokenizer, save_adapter
from tests.models import tiny

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "Llama": SIZES | {"intermediate_size": 40, "attention_bias": True},
    "Mixtral": SIZES | {"intermediate_size": 40, "num_key_value_heads": 1, "num_local_experts": 3},
    "GPT2": {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 2},
}
IDS = [[5, 9, 2, 77, 4, 100]]


def fresh(family="Llama", **options):
    cls = getattr(gt.models, family)
    return cls(cls.config_class(**CONFIGS[family] | options))


def tuned(model):
    for parameter in nn.add_lora(model, rank=2).parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.1)
    return model


def with_peak(f, *args, **kwargs):
    tracemalloc.start()
    try:
        return f(*args, **kwargs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def state_of(model):
    return {name: (x.dtype, x.to_bytes()) for name, x in model.state_dict().items()}


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("make", [load, from_scratch])
def test_quantizing_on_the_way_gives_what_quantizing_afterwards_does(tmp_path, family, make):
    fresh(family).save(tmp_path)
    gt.manual_seed(0)
    expected = nn.quantize_nf4(make(tmp_path, gt.bf16))
    gt.manual_seed(0)
    model = make(tmp_path, gt.bf16, quantize="nf4")
    assert state_of(model) == state_of(expected)
    assert {x.training for x in model.modules()} == {make is from_scratch}
    assert model.eval()(gt.tensor(IDS)).tolist() == expected.eval()(gt.tensor(IDS)).tolist()
    assert not any(isinstance(x, nn.Experts) for x in model.modules())


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_the_whole_model_is_never_in_host_memory(tmp_path, monkeypatch, family):
    fresh(family, num_hidden_layers=16, hidden_size=128, intermediate_size=256).save(tmp_path)
    whole = (tmp_path / "model.safetensors").stat().st_size
    model, peak = with_peak(load, tmp_path, device="cpu", quantize="nf4")
    assert whole * 4.5 / 32 < peak < whole / 3

    monkeypatch.setattr(files, "SHARD_BYTES", whole // 16)
    _, peak = with_peak(tuned(model).save, tmp_path / "merged")
    assert whole / 16 < peak < whole / 3
    assert (load(tmp_path / "merged")(gt.tensor(IDS)) - model(gt.tensor(IDS))).abs().max() < 1e-3


@pytest.mark.parametrize("make", [load, from_scratch])
def test_the_whole_model_is_never_on_the_device(tmp_path, make):
    fresh("Mixtral", num_hidden_layers=16, hidden_size=128, intermediate_size=256).save(tmp_path)
    whole = (tmp_path / "model.safetensors").stat().st_size
    with gt.dry_run("h100") as report:
        make(tmp_path, quantize="nf4")
    assert whole * 4.5 / 32 < report.peak_bytes < whole / 3


def test_a_config_is_enough_for_meta_weights(tmp_path):
    fresh("Mixtral").save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with nn.meta_parameters():
        state = from_scratch(tmp_path, quantize="nf4").state_dict()
    assert "layers.1.mlp.experts.down_proj.codes" in state
    assert all(tensor.is_meta for tensor in state.values())


def test_what_cannot_be_quantized_is_refused(tmp_path):
    gt.models.ResNet(gt.models.ResNetConfig(layers=(1,) * 4, channels=(1,) * 4)).save(tmp_path)
    for make in load, from_scratch:
        with pytest.raises(gt.ArgumentError, match="must be 'nf4' or None, not 'int8'"):
            make(tmp_path, quantize="int8")
        with pytest.raises(gt.FormatError, match="it is a ResNet"):
            make(tmp_path, quantize="nf4")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_an_adapter_loads_over_its_base_and_its_parent_as_merged(tmp_path, family, quantize):
    base, out, ids = tmp_path / "base", tmp_path / "out", gt.tensor(IDS)
    fresh(family).save(base)
    model = tuned(load(base, quantize=quantize))
    save_adapter(model, out / "adapter", base)
    model.save(out)
    again, merged = load(out / "adapter"), load(out)
    assert state_of(again) == state_of(model)
    assert not any(x.training for x in again.modules())
    assert merged.state_dict().keys() == load(base).state_dict().keys()
    assert (merged(ids) - model(ids)).abs().max() < 1e-4 < (load(base)(ids) - model(ids)).max()
    assert from_scratch(out / "adapter").config == model.config


def test_an_adapter_finds_its_base_from_anywhere_or_says_where_it_looked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh().save("base")
    gt.models.ByteTokenizer().save("base")
    save_adapter(tuned(load("base")), "adapter", "base")
    monkeypatch.chdir("adapter")
    assert isinstance(load(".").layers[0].mlp.up_proj, nn.LoRALinear)
    assert load_tokenizer(".").encode("a") == [97]

    (tmp_path / "base").rename(tmp_path / "moved")
    for base, kind, message in (
        (str(tmp_path / "base"), OSError, "is an adapter for .*base': there is no folder"),
        ("./moved", OSError, "no such folder is in .*adapter.*base_model_name_or_path"),
        (".", gt.FormatError, "that is an adapter too"),
        (None, gt.FormatError, "names no base_model_name_or_path"),
    ):
        tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=base)
        for read in load, load_tokenizer:
            with pytest.raises(kind, match=message):
                read(".")
    gt.models.ByteTokenizer().save(".")
    assert load_tokenizer(".").encode("a") == [97]


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("dtype", [gt.f32, gt.bf16, gt.f16])
def test_an_adapter_knows_its_base_in_any_dtype_and_refuses_the_merged_model(
    tmp_path, family, quantize, dtype
):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    gt.manual_seed(0)
    fresh(family).save(base)
    model = tuned(load(base, dtype, quantize=quantize))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # most updates are then under half a gap of bf16
            parameter.detach().copy_(parameter.detach() * 0.005)
    save_adapter(model, adapter, base)
    for other in gt.f32, gt.bf16, gt.f16:
        assert load(adapter, other).dtype is other
    load(base, dtype).save(base)
    assert state_of(load(adapter)) == state_of(model)

    model.save(base)
    with pytest.raises(gt.FormatError, match=r"weight is not the one .* merged .* load_adapter"):
        load(adapter)
    assert nn.lora_state_dict(gt.models.load_adapter(load(base), adapter))


def test_an_adapter_stops_where_its_folder_says(tmp_path):
    fresh(eos_token_id=2).save(tmp_path)
    save_adapter(tuned(load(tmp_path)), tmp_path / "adapter", tmp_path)
    assert load(tmp_path / "adapter").stop_ids == (2,)
    (tmp_path / "adapter/generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    assert load(tmp_path / "adapter").stop_ids == (7, 2)
