"""How `d165dc2/` was made: by running this with the release of that commit, in an empty folder.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE GPUTENSOR_DEVICE=cpu python write.py

The files stand for those that users hold, so they are never made again. `expected.json` has what
the release itself computed from them.
"""

import json
import os
import pickle
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import tokenizers

import gputensor as gt
from gputensor import nn
from gputensor.cli.main import main
from gputensor.io import files
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, ResNet, ResNetConfig
from gputensor.train import Trainer

IDS = [[3, 1, 4, 1, 5]]


def images():
    return gt.arange(3 * 32 * 32).cast(gt.f32).sin().reshape(1, 3, 32, 32)


def scrambled(model):
    with gt.no_grad():
        for parameter in model.parameters():
            parameter += 0.5 * gt.randn(parameter.shape)
    return model


def write_models():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    llama = Llama(LlamaConfig(vocab_size=8, num_attention_heads=2, eos_token_id=[2, 7], **sizes))
    with mock.patch.object(files, "SHARD_BYTES", 500):
        scrambled(llama).save("llama")
    sizes = {"n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 2}
    scrambled(GPT2(GPT2Config(vocab_size=12, eos_token_id=0, **sizes))).save("gpt2")
    vocabulary = {token: id_ for id_, token in enumerate(["<end>", *"0123456789", "12"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    tokenizer.save("gpt2/tokenizer.json", pretty=False)
    resnet = scrambled(ResNet(ResNetConfig(layers=(1,) * 4, channels=(2,) * 4, num_classes=3)))
    resnet(images().expand(2, 3, 32, 32))  # moves the running statistics
    resnet.to(gt.f16).save("resnet")
    return {
        "llama": gt.models.load("llama")(gt.tensor(IDS)).tolist(),
        "gpt2": gt.models.load("gpt2")(gt.tensor(IDS)).tolist(),
        "resnet": gt.models.load("resnet", gt.f32)(images()).tolist(),
    }


def write_runs():
    """One run twice: to its end, and stopped after step 3. Its base model is then gone."""

    def take_step(self, number, windows, plain=Trainer.take_step):
        if number == 3:
            signal.raise_signal(signal.SIGINT)
        return plain(self, number, windows)

    Path("text.txt").write_text("".join(map(str, range(150))))
    with tempfile.TemporaryDirectory() as base:
        shutil.copytree("gpt2", base, dirs_exist_ok=True)
        command = f"train text.txt --model {base} --lora --lora-rank 1 --steps 6 --lr 0.1 --out"
        assert main([*command.split(), "finished"]) == 0
        with mock.patch.object(Trainer, "take_step", take_step):
            assert main([*command.split(), "stopped"]) == 130
    return {"finished": gt.models.load("finished")(gt.tensor(IDS)).tolist()}


def write_tensors():
    weight = gt.tensor([[1.5, -2.0]], dtype=gt.bf16)
    tensors = {"embed": weight, "head": weight, "steps": gt.arange(3), "mask": weight > 0}
    gt.save("set.safetensors.index.json", tensors, max_shard_bytes=8, metadata={"step": "7"})
    steps = tensors["steps"]
    gt.save("tied.npz", {"a": steps, "b": steps})
    pickled = tensors | {"trained": gt.ones(2, requires_grad=True), "meta": gt.phantom((2, 3))}
    Path("tensors.pickle").write_bytes(pickle.dumps(pickled))


def write_modules():
    tied = nn.Sequential(
        nn.Embedding(8, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 8)
    )
    tied[4].weight = tied[0].weight
    modules = {
        "tied": nn.add_lora(tied, rank=1, alpha=3),
        "llama": gt.models.load("llama"),
        "gpt2": gt.models.load("gpt2"),
        "resnet": gt.models.load("resnet"),
    }
    scrambled(tied)
    Path("modules.pickle").write_bytes(pickle.dumps(modules))
    return {"tied": tied(gt.tensor(IDS)).tolist()}


def write_generator():
    generator = gt.Generator(5)
    gt.rand(3, generator=generator)
    gt.save("generator.safetensors", generator.state_dict())
    Path("generator.pickle").write_bytes(pickle.dumps(generator))
    return {"draws": gt.rand(3, generator=generator).tolist()}


def write_tuning():
    from tests.backends.cuda.tuning.test_tuner import (
        DEVICE_TYPES,
        Clocked,
        CudaBackend,
        DeviceType,
        product,
    )

    runtime = Clocked()
    DEVICE_TYPES["clocked"] = DeviceType(lambda device: CudaBackend(device, runtime))
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        gt.set_tuning(True)
        product(gt.Device("clocked"), runtime)
        [entry] = Path(os.environ["TRITON_CACHE_DIR"]).glob("gputensor-tuning/*")
        shutil.copy(entry, "tuning.json")


if __name__ == "__main__":
    gt.manual_seed(0)
    expected = write_models() | write_runs() | write_modules() | write_generator()
    write_tensors()
    write_tuning()
    Path("expected.json").write_text(json.dumps(expected) + "\n")
