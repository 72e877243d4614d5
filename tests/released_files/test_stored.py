"""What the first release stored opens whole. write.py says how the files were made."""

import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.tuning import cache
from tests.backends.cuda.tuning.test_tuner import FAVOURED, GPU, product, start  # noqa: F401
from tests.cli.commands import call, contents, losses_in, refusal, succeed
from tests.released_files.write import IDS, images

STORED = Path(__file__).parent / "d165dc2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
LOG = "training-state/log.jsonl"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "copy"))


def unpickled(name):
    return pickle.loads(Path(name).read_bytes())


def assert_computes(model, name):
    result = model.to(gt.f32)(images() if name == "resnet" else gt.tensor(IDS))
    np.testing.assert_allclose(result.numpy(), EXPECTED[name], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet", "finished"])
def test_model_folders_load_and_save_again(name):
    model = gt.models.load(name)
    assert_computes(model, name)
    model.save(name)
    assert_computes(gt.models.load(name), name)
    assert Path(name, "tokenizer.json").exists() == (name in ("gpt2", "finished"))
    assert name != "llama" or model.stop_ids == (2, 7)


@pytest.mark.parametrize("has_text", [True, False])
def test_a_checkpoint_resumes_to_the_losses_of_the_unbroken_run(has_text):
    if not has_text:
        Path("text.txt").unlink()
    status, out, err = call("train", "--resume", "--out", "stopped")
    assert status == 0 and "Resuming after step 3 of 6" in out
    assert ("can be checked only against the text" in err) != has_text
    assert losses_in(f"stopped/{LOG}") == pytest.approx(losses_in(f"finished/{LOG}"), abs=1e-5)
    assert_computes(gt.models.load("stopped"), "finished")


@pytest.mark.parametrize("damage", ["zeroed", "replaced", "replaced bytes"])
def test_a_checkpoint_without_a_digest_of_its_tokens_refuses_others_too(damage):
    run = Path("stopped")
    if damage == "replaced bytes":
        run = shutil.copytree(STORED.parents[1] / "cli/checkpoint_v1/run", Path("bytes"))
    if damage != "replaced":
        Path("text.txt").unlink()
    data = (tokens := run / "training-state/tokens.bin").read_bytes()
    tokens.write_bytes(bytes(len(data)) if damage == "zeroed" else data[::-1])
    assert "tokens.bin is damaged" in refusal("train", "--resume", "--out", run)


def test_a_finished_run_generates_and_resuming_it_takes_only_its_tokens_away():
    before = contents("finished")
    assert succeed("generate", "--model", "finished", "12", "--max-new-tokens", 3).startswith("12")
    out = succeed("train", "--resume", "--out", "finished")
    assert f"Validation loss: {losses_in(f'finished/{LOG}')[-1]:.4f}" in out
    del before["training-state/tokens.bin"]
    assert contents("finished") == before | {"training-state/.gitignore": b"*\n"}


@pytest.mark.parametrize("name", ["set.safetensors.index.json", "tensors.pickle"])
def test_tensors_keep_their_values_dtypes_and_ties(name):
    tensors = unpickled(name) if name.endswith("pickle") else gt.load(name)
    assert tensors.pop("head") is tensors["embed"]
    if name.endswith("pickle"):
        trained, meta = tensors.pop("trained"), tensors.pop("meta")
        assert trained.sum().backward()[trained].tolist() == [1, 1]
        assert (meta.is_meta, meta.shape) == (True, (2, 3))
    else:
        assert gt.load_metadata(name) == {"step": "7"}
    assert {key: (x.dtype.name, x.tolist()) for key, x in tensors.items()} == {
        "embed": ("bf16", [[1.5, -2]]),
        "steps": ("i64", [0, 1, 2]),
        "mask": ("bool", [[True, False]]),
    }


def test_an_npz_keeps_its_ties():
    tensors = gt.load("tied.npz")
    assert tensors["a"] is tensors["b"] and tensors["a"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_pickled_models_compute_and_save(name):
    model = unpickled("modules.pickle")[name]
    assert_computes(model, name)
    model.save("again")
    assert_computes(gt.models.load("again"), name)


def test_a_pickled_module_keeps_its_ties_and_trains_its_adapters():
    model = unpickled("modules.pickle")["tied"]
    assert model[4].weight is model[0].weight
    assert_computes(model, "tied")
    grads = model(gt.tensor(IDS)).sum().backward()
    trained = [name for name, parameter in model.named_parameters() if parameter in grads]
    assert trained == ["2.lora_A.weight", "2.lora_B.weight"]


def test_a_generator_goes_on_where_it_was():
    loaded = gt.Generator(0)
    loaded.load_state_dict(gt.load("generator.safetensors"))
    for generator in (loaded, unpickled("generator.pickle")):
        assert gt.rand(3, generator=generator).tolist() == EXPECTED["draws"]


def test_a_tuned_choice_is_followed(start):  # noqa: F811
    """A file's name depends on the kernels' source, so it is put under today's."""
    path = cache.path_of(GPU, json.loads(Path("tuning.json").read_text())["problem"])
    path.parent.mkdir()
    shutil.copy("tuning.json", path)
    device, runtime = start()
    assert (product(device, runtime), runtime.timings) == (FAVOURED, 0)


def test_every_public_name_is_where_a_pickle_looks_for_it():
    """Each line has a name of the release, then the module and the name that it was pickled by."""
    for line in (STORED / "pickled_names.txt").read_text().splitlines():
        public, module, name = line.split()
        wanted = pkgutil.resolve_name(":".join(public.rsplit(".", 1)))
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is wanted
