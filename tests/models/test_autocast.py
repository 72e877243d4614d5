"""Models with f32 weights train under autocast."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.models import loading
from tests.compiler.test_python_runs import python_runs as python_runs
from tests.models.test_fast_path import CHANGES, OPTIONS


def assert_trains_as_in_f32(model, loss_of, tolerance):
    trained = [p for p in model.parameters() if p.requires_grad]
    losses = loss_of(), gt.autocast(gt.bf16)(loss_of)()
    assert 0 < abs(losses[0].item() - losses[1].item()) < 0.02 * losses[0].item()
    exact, cast = (
        np.concatenate([grads.get(p).numpy().ravel() for p in trained])
        for grads in (loss.backward() for loss in losses)
    )
    assert cast.dtype == np.float32
    assert np.linalg.norm(cast - exact) < tolerance * np.linalg.norm(exact)


def built(name, changes):
    gt.manual_seed(0)
    family = loading._FAMILIES[name]
    model = family(family.config_class.from_dict(OPTIONS[name]))
    for change in CHANGES[changes]:
        change(model)
    return model.eval()


@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("name", OPTIONS)
def test_a_language_model_has_the_gradients_of_f32(name, changes):
    model, ids = built(name, changes), gt.randint(0, 32, (2, 8))
    assert_trains_as_in_f32(model, lambda: model.loss(ids, ids), 0.1)
    with gt.autocast():
        assert model(ids).dtype is gt.bf16
        assert model.generate(ids, 2, stop_ids=(), compiled=False).shape == (2, 10)


def test_resnet_has_the_gradients_of_f32():
    gt.manual_seed(0)
    model = gt.models.ResNet(gt.models.ResNetConfig(num_classes=4)).eval()
    images, labels = gt.randn((2, 3, 32, 32)), gt.tensor([0, 3])
    assert_trains_as_in_f32(
        model, lambda: gt.nn.functional.cross_entropy(model(images), labels), 0.2
    )


@pytest.mark.parametrize(("name", "changes"), [("gpt2", "plain"), ("mixtral", "tuned")])
def test_a_compiled_step_replays(python_runs, name, changes):
    with gt.dry_run("h100"):
        model, ids = built(name, changes).train(), gt.zeros((2, 8), dtype=gt.i64)
        optimizer = gt.optim.AdamW([p for p in model.parameters() if p.requires_grad])

        @gt.compile
        def step(ids):
            with gt.autocast(gt.bf16):
                loss = model.loss(ids, ids)
            optimizer.step(loss.backward())

        for _ in range(3):
            step(ids)
    assert len(python_runs) == 2
