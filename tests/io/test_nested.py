import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gputensor as gt

STORED = Path(__file__).parents[1] / "released_files/nested-1.safetensors"


def state():
    weight = gt.tensor([1.0, 2.0])
    return {
        "model": {"head": weight, "embed": weight, 1: gt.tensor([3]), "1": gt.tensor([True])},
        "model/head": gt.tensor(0.5, dtype=gt.bf16),
        "step": 2**70,
        "notes": ["é\0\n", None, True, 0.1, -0.0, (math.inf, math.nan, ()), {}, {"tensor": "x"}],
    }


@pytest.mark.parametrize("name", ["s.safetensors", "s.safetensors.index.json"])
def test_state_comes_back_with_its_types_order_and_ties(tmp_path, name):
    gt.save(tmp_path / name, state(), metadata={"by": "me"})
    loaded = gt.load(tmp_path / name)
    assert repr(loaded) == repr(state())
    assert loaded["model"]["head"] is loaded["model"]["embed"]
    assert gt.load_metadata(tmp_path / name) == {"by": "me"}


def test_a_file_of_version_1_opens():
    assert repr(gt.load(STORED)) == repr(state())


def test_a_list_of_numpy_numbers_comes_back_as_pythons(tmp_path):
    gt.save(tmp_path / "s.safetensors", [np.float32(0.5), np.int64(3), np.float64("-inf")])
    assert repr(gt.load(tmp_path / "s.safetensors")) == "[0.5, 3, -inf]"


def test_a_flat_dict_is_stored_as_the_library_stores_it(tmp_path):
    gt.save(tmp_path / "a.safetensors", {"w": gt.ones(2)})
    save_file({"w": np.ones(2, np.float32)}, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_other_libraries_see_tensors_by_their_paths(tmp_path):
    gt.save(tmp_path / "s.safetensors", {"model": {"fc.weight": gt.ones(2)}, "step": 3})
    assert list(load_file(tmp_path / "s.safetensors")) == ["model/fc.weight"]


def test_state_that_holds_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(gt.FormatError, match="loop holds itself"):
        gt.save(tmp_path / "s.safetensors", {"loop": loop})


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ({"version": 2, "state": {"new": 1}}, "version 2.*upgrade"),
        ({"version": 1, "state": {"tensor": "gone"}}, "damaged"),
        ({"version": 1, "state": {"dict": [[[], 1]]}}, "damaged"),
        ({"version": 1, "state": [{"object": "os"}]}, "damaged"),
        ({"version": 1, "state": []}, "no place for 'w'"),
        ([], "damaged"),
    ],
)
def test_an_outline_that_does_not_fit_is_refused(tmp_path, outline, message):
    path = tmp_path / "s.safetensors"
    save_file({"w": np.ones(2)}, path, {"gputensor.nested": json.dumps(outline)})
    with pytest.raises(gt.FormatError, match=message):
        gt.load(path)
