"""Each kind of save, killed and interrupted at every file operation, leaves the old or the new.

A kill leaves what is on the disk at that moment, so a copy of the folder stands for it.
"""

import builtins
import fcntl
import io
import itertools
import os
import shutil
import warnings
from functools import cache
from pathlib import Path

import pytest
import safetensors.numpy

import gputensor as gt
from gputensor.io import files
from gputensor.models import Llama, LlamaConfig, ResNet, ResNetConfig
from gputensor.models.tokenizer import ByteTokenizer, load_tokenizer
from tests.cli.commands import TINY, call, contents, succeed

OS_OPERATIONS = "open", "fsync", "chmod", "mkdir", "rename", "replace", "unlink", "rmdir"
OPERATIONS = [
    *((os, name) for name in OS_OPERATIONS),
    (fcntl, "flock"),
    (safetensors.numpy, "save_file"),
]
SIZES = {"vocab_size": 256, "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1}


class WatchedFile:
    def __init__(self, file, watched):
        self.file, self.write = file, watched(file.write)
        self.close = watched(file.close)

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self.close()
        finally:
            self.file.close()


def before_each_operation(action, work):
    acting = []

    def watched(operation):
        def act_and_operate(*arguments, **options):
            if not acting:
                acting.append(True)
                try:
                    action()
                finally:
                    acting.clear()
            return operation(*arguments, **options)

        return act_and_operate

    def open_file(path, mode="r", *arguments, plain=io.open, **options):
        if acting or not set(mode) & set("wax+"):
            return plain(path, mode, *arguments, **options)
        return WatchedFile(watched(plain)(path, mode, *arguments, **options), watched)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, watched(getattr(module, name)))
        for module in (io, builtins):
            patch.setattr(module, "open", open_file)
        work()


def killed(folder, work):
    """Runs `work`. Gives a copy of each state of `folder`, by the operation that first saw it."""
    copies, numbers, last = {}, itertools.count(), None

    def copy():
        nonlocal last
        number, state = next(numbers), (sorted(folder.rglob("*")), contents(folder))
        if state != last:
            last = state
            copies[number] = shutil.copytree(folder, f"{folder}-killed-{number}")

    before_each_operation(copy, work)
    copy()
    return {number: Path(copy) for number, copy in copies.items()}


def interrupt(number, work):
    """Runs `work` with a KeyboardInterrupt in place of that operation."""
    numbers = itertools.count()

    def count():
        if next(numbers) == number:
            raise KeyboardInterrupt

    try:
        before_each_operation(count, work)
    except KeyboardInterrupt:
        return True
    return False


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def tensors(name, **options):
    def save(folder, new):
        x = gt.full(3, float(new))
        gt.save(folder / name, x if name.endswith("npy") else {"a": x, "b": x + 2}, **options)

    def read(folder):
        loaded = gt.load(folder / name)
        return {k: x.tolist() for k, x in loaded.items()} if name[-3:] != "npy" else loaded.tolist()

    return save, read


def read_model(folder):
    model = gt.models.load(folder)
    weights = {name: tensor.to_bytes() for name, tensor in model.state_dict().items()}
    return (
        model.config,
        getattr(model, "stop_ids", ()),
        weights,
        (folder / "tokenizer.json").exists(),
    )


def llama(shard_bytes=(10**9, 10**9), same_config=False, tokenizer=False):
    @cache
    def built(new):
        eos = 1 if same_config else 1 + new
        return Llama(LlamaConfig(**SIZES, num_attention_heads=1, eos_token_id=eos))

    def save(folder, new):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(files, "SHARD_BYTES", shard_bytes[new])
            built(new).save(folder)
        if tokenizer and not new:
            ByteTokenizer().save(folder)

    return save, read_model


def resnet():
    @cache
    def built(new):
        return ResNet(ResNetConfig(layers=(1,) * 4, channels=(1,) * 4, num_classes=2 + new))

    return lambda folder, new: built(new).save(folder), read_model


class Templated(ByteTokenizer):
    def files(self):
        spaced = {name: data + b"\n" for name, data in super().files().items()}
        return spaced | {"chat_template.jinja": b"{{ messages }}"}


def tokenizer():
    def read(folder):
        load_tokenizer(folder)
        return visible(folder)

    def save(folder, new):
        with warnings.catch_warnings(action="ignore"):
            (ByteTokenizer() if new else Templated()).save(folder)

    return save, read


KINDS = {
    "npy": tensors("x.npy"),
    "npz": tensors("x.npz"),
    "safetensors": tensors("x.safetensors"),
    "shards": tensors("x.safetensors.index.json", max_shard_bytes=1),
    "model": llama(),
    "new weights alone": llama(same_config=True),
    "sharded model": llama((2500, 2500)),
    "shards to one file": llama((2500, 10**9)),
    "one file to shards": llama((10**9, 2500)),
    "over another's tokenizer": llama(tokenizer=True),
    "ResNet": resnet(),
    "tokenizer": tokenizer(),
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # nothing here cuts the power


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    """How to save and read, a folder with the old contents, and what the old and new read as."""
    save, read = KINDS[request.param]
    (old := tmp_path / "old").mkdir()
    save(old, False)
    save(new := shutil.copytree(old, tmp_path / "new"), True)
    assert read(old) != read(new)
    return save, read, old, [read(old), read(new)]


def test_a_kill_leaves_the_old_or_the_new(kind, tmp_path):
    save, read, folder, whole = kind
    either = visible(folder), visible(tmp_path / "new")
    found = []
    for copy in killed(folder, lambda: save(folder, True)).values():
        if read is read_model and (copy / "config.json").exists():
            assert visible(copy) in either  # what other libraries see
        saved_again = shutil.copytree(copy, f"{copy}-again")
        found.append(whole.index(read(copy)))
        save(Path(saved_again), True)
        assert read(Path(saved_again)) == whole[1]
    assert found == sorted(found) and set(found) == {0, 1}


def test_an_interrupt_leaves_the_old_or_the_new(kind, tmp_path):
    save, read, old, whole = kind
    found = set()
    for number in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(number))
        if not interrupt(number, lambda folder=folder: save(folder, True)):
            break
        found.add(whole.index(read(folder)))
    assert found == {0, 1}


def test_the_load_that_finishes_a_save_may_be_killed_too(tmp_path):
    save, read = KINDS["sharded model"]
    save(folder := tmp_path / "model", False)
    copies = killed(folder, lambda: save(folder, True)).values()
    cut = next(copy for copy in copies if not (copy / "config.json").exists())
    superseded = shutil.copytree(cut, tmp_path / "superseded")
    again = killed(cut, lambda: read(cut)).values()
    assert len(again) > 5 and all(read(copy) == read(folder) for copy in again)

    save(other := tmp_path / "other", False)
    shutil.copytree(other, superseded, dirs_exist_ok=True)  # as another library would save
    assert read(superseded) == read(other)


@pytest.mark.parametrize(("how", "steps"), [("killed", 2), ("interrupted", 1)])
def test_a_training_run_resumes_to_the_same_bits(tmp_path, how, steps):
    (text := tmp_path / "text.txt").write_text("".join(map(str, range(100))))
    flags = text, *TINY, "--width", 2, "--steps", steps, "--save-every", 1, "--eager", "--resume"
    succeed("train", *flags, "--out", whole := tmp_path / "whole")
    (run := tmp_path / "run").mkdir()
    copies = killed(run, lambda: succeed("train", *flags, "--out", run))
    assert len(copies) > 40
    for number, folder in copies.items():
        if how == "interrupted":
            (folder := tmp_path / str(number)).mkdir()
            interrupt(number, lambda folder=folder: call("train", *flags, "--out", folder))
        if (folder / "config.json").exists():
            assert read_model(folder) == read_model(whole)
        succeed("train", *flags, "--out", folder)
        assert visible(folder) == visible(whole), number
