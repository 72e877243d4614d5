"""ResNet's training step as a GPU runs it."""

import numpy as np
import pytest
import torch

import gputensor as gt
from benchmarks import resnet_step, torch_resnet
from gputensor.models import ResNet, ResNetConfig
from tests.nn.twins import assert_close, placed, to_torch


def test_a_compiled_step_matches_pytorch(device):
    sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
    torch.manual_seed(0)
    peer = torch_resnet.ResNet(**sizes, classes=4)
    model = ResNet(ResNetConfig(**sizes, num_classes=4))
    model.load_state_dict({name: gt.tensor(t.numpy()) for name, t in peer.state_dict().items()})
    images = placed(np.random.default_rng(0).normal(size=(8, 3, 12, 9)))

    @gt.compile
    def gradients(images):
        grads = model(images).sin().sum().backward()
        return {name: grads[parameter] for name, parameter in model.named_parameters()}

    peer.double()(to_torch(images)).sin().sum().backward()
    for name, grad in gradients(images).items():
        assert_close(grad, peer.get_parameter(name).grad, gt.f16)  # small batches amplify rounding
    for name, buffer in model.named_buffers():
        assert_close(buffer, peer.get_buffer(name))


@pytest.mark.parametrize(
    ("compiled", "launches", "gigabytes"), [(True, 360, 24.5), (False, 415, 28)]
)
def test_resnet18_keeps_to_its_launches_and_bytes(compiled, launches, gigabytes):
    """One more copy of each activation, to another layout, would be 2.5 GB."""
    report = resnet_step.count("h100", batch=256, compiled=compiled)
    assert report.launches <= launches and report.bytes_moved <= gigabytes * 1e9
    assert report.graph_replays == compiled and report.peak_bytes < 3e9
