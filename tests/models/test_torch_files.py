"""Folders whose weights are from `torch.save`."""

import peft
import pytest
import torch

import gputensor as gt
from gputensor.io.torch_files import TorchReader
from tests.io.test_torch_files import LEGACY, Marker
from tests.models import tiny
from tests.models.test_files import assert_loads_as, refusal
from tests.models.test_resnet import write_checkpoint


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_a_model_loads_and_frees_the_files_tensors(tmp_path, monkeypatch, family, shards, options):
    tiny.save_with_torch(reference := tiny.reference(family), tmp_path, shards, **options)
    array, held = TorchReader._array, []

    def watched(reader, name):
        held.append(len(reader._stored))
        return array(reader, name)

    monkeypatch.setattr(TorchReader, "_array", watched)
    assert_loads_as(tmp_path, reference)
    assert held[-1] <= 2 < max(held)  # the last weight, and a tied one


def test_a_tie_that_the_config_lacks_gives_two_weights(tmp_path):
    tiny.save_with_torch(reference := tiny.reference("llama"), tmp_path)
    tiny.edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    assert_loads_as(tmp_path, reference)


def test_what_is_saved_over_them_is_what_loads(tmp_path):
    tiny.save_with_torch(tiny.reference("llama").bfloat16(), tmp_path)
    model = gt.models.load(tmp_path)
    assert model.dtype is gt.bf16
    model.norm.weight.detach().fill_(7)
    model.save(tmp_path)
    assert set(gt.models.load(tmp_path).norm.weight.tolist()) == {7}


def test_a_missing_shard_and_code_are_refused(tmp_path):
    tiny.save_with_torch(tiny.reference("llama"), tmp_path, shards=2)
    (shard := tmp_path / "pytorch_model-00002-of-00002.bin").unlink()
    assert f"has no {shard.name}" in refusal(tmp_path)
    torch.save({"x": Marker(tmp_path / "marker")}, shard)
    assert "weights-only loader refuses" in refusal(tmp_path)
    assert not (tmp_path / "marker").exists()


def test_a_resnet(tmp_path):
    state = write_checkpoint(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    loaded = gt.models.load(tmp_path).state_dict()
    assert {k: x.tolist() for k, x in loaded.items()} == {k: x.tolist() for k, x in state.items()}


def test_an_adapter(saved, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    reference = peft.get_peft_model(saved("llama"), config).eval()
    reference.save_pretrained(folder := tmp_path / "adapter", safe_serialization=False)
    assert not list(folder.glob("*.safetensors"))
    model = gt.models.load_adapter(gt.models.load(tmp_path), folder)
    tiny.assert_close(model(gt.tensor(tiny.IDS)), tiny.logits_of(reference))
