import pickle

import numpy as np
import pytest

import gputensor as gt
from tests.optim.released_runs import FOLDER, RUNS, Run


def under(prefix, tensors):
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", RUNS)
def test_released_state_loads_whole_and_goes_on_as_it_did(device, name):
    stored, run = gt.load(FOLDER / f"{name}.safetensors", device="cpu"), Run(name)
    for part_name, part in run.parts.items():
        part.load_state_dict(under(f"saved/{part_name}/", stored))
    found = run.state("saved")
    run.take_three_steps()
    found |= run.state("later")
    for key, wanted in stored.items():
        got, wanted = (x.cast(gt.f64).numpy() for x in (found[key], wanted))
        np.testing.assert_allclose(got, wanted, 0 if "saved" in key else 1e-5, err_msg=key)


@pytest.fixture
def pickled():
    return pickle.loads((FOLDER / "objects.pickle").read_bytes())


def test_a_pickled_scaler_goes_on_with_its_settings(pickled):
    weight, scaler = pickled["weight"], pickled["scaler"]
    optimizer, scales = gt.optim.SGD([weight], 0.25), []
    for factor in (1, 1, np.inf):
        scaler.step(optimizer, scaler.backward((weight * factor).sum()))
        scales.append(scaler.scale.item())
    assert (scales, weight.tolist()) == ([8, 32, 8], [0.5, 0.5])
    gt.optim.LossScaler().load_state_dict(scaler.state_dict())


@pytest.mark.parametrize("name", ["grads", "wide"])
def test_a_pickled_grad_store_is_added_to_in_f32(pickled, name):
    weight, grads = pickled["weight"], pickled[name]
    for _ in range(2):
        weight.sum().backward_into(grads)
    assert grads[weight].tolist() == [258, 258]


def test_a_pickled_group_is_read_and_assigned(pickled):
    group = pickled["group"]
    assert group["lr"] == 0 and group["params"][0] is pickled["weight"]
    group["lr"] = 0.5
    assert group["lr"] == 0.5
