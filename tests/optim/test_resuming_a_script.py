"""A script's own checkpoints, made as docs/optim.md shows."""

import pytest

import gputensor as gt
from gputensor import nn


class Script:
    """Draws from both streams on the device, and from its own on the CPU too."""

    def __init__(self, seed, compiled):
        gt.manual_seed(seed)
        order = gt.Generator(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(gt.bf16)
        opt = gt.optim.AdamW(model.parameters(), lr=0.1)
        schedule = gt.optim.CosineSchedule(opt, 5, warmup_steps=2)

        def step(x):
            loss = model(x + x.rand_like(generator=order)).sqr().mean_all()
            opt.step(loss.backward())
            schedule.step()

        self.order, self.step = order, gt.compile(step) if compiled else step
        self.parts = {"model": model, "opt": opt, "schedule": schedule, "order": order}
        self.parts["random"] = gt.default_generator

    def train(self, steps):
        for _ in range(steps):
            x = gt.randn((3, 4), dtype=gt.bf16, device="cpu", generator=self.order)
            self.step(x.to_device(gt.default_device()))
        return [weight.to_bytes() for weight in self.parts["model"].parameters()]

    def save(self, folder):
        for name, part in self.parts.items():
            gt.save(folder / f"{name}.safetensors", part.state_dict())

    def load(self, folder):
        for name, part in self.parts.items():
            part.load_state_dict(gt.load(folder / f"{name}.safetensors"))


@pytest.mark.parametrize("compiled", [False, True])
def test_resuming_with_dropout_gives_the_same_bits(device, tmp_path, compiled):
    script = Script(2**63 + 1, compiled)
    script.train(2)
    script.save(tmp_path)
    unbroken = script.train(2)
    for resumed in (script, Script(7, compiled)):  # the first has traces, which hold the states
        resumed.load(tmp_path)
        assert resumed.train(2) == unbroken


def test_a_generator_keeps_the_place_of_a_device_that_is_absent_until_it_is_seeded():
    saved = {"seed": 5, "forks": 2, "draws.cuda:7": 9, "draws.cpu": 1}
    generator = gt.Generator()
    generator.load_state_dict({key: gt.tensor(number) for key, number in saved.items()})
    gt.rand(1, device="cpu", generator=generator)

    def place():
        return {key: number.item() for key, number in generator.state_dict().items()}

    assert place() == saved | {"draws.cpu": 2}
    generator.manual_seed(3)
    assert place() == {"seed": 3, "forks": 0, "draws.cpu": 0}


@pytest.mark.parametrize("fault", [{"lr": 1}, {"seed": 1.0}, {"seed": [1]}, {"draws.cpu": -1}])
def test_a_generator_refuses_another_state_and_stays_as_it_was(fault):
    generator = gt.Generator(0)
    state = gt.Generator(1).state_dict() | {key: gt.tensor(value) for key, value in fault.items()}
    with pytest.raises(gt.FormatError, match=next(iter(fault))):
        generator.load_state_dict(state)
    assert generator.state_dict()["seed"].item() == 0
