"""A ResNet-18 training step (forward, backward, SGD with momentum) beside PyTorch's eager one.

As a command, it times both: f32 on the CPU, bf16 on a GPU. OMP_NUM_THREADS sets the threads of
both. With --count it counts our bf16 step in a dry run instead.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import gputensor as gt
from benchmarks import torch_resnet
from benchmarks.timing import Workload, median_seconds
from gputensor.models import ResNet, ResNetConfig
from gputensor.nn import functional as F
from gputensor.tensors.dry_runs import DryRunReport

CPU_BATCH, GPU_BATCH, SIDE = 16, 256, 224
_SGD: dict[str, Any] = {"lr": 0.002, "momentum": 0.9, "weight_decay": 1e-4}
_TINY = ResNetConfig(num_classes=8, layers=(1, 1, 1, 1), channels=(8, 8, 8, 8))

Step = Callable[[gt.FloatTensor, gt.IntTensor], gt.FloatTensor]


def our_step(model: ResNet, compiled: bool) -> Step:
    optimizer = gt.optim.SGD(model.parameters(), **_SGD)

    def step(images: gt.FloatTensor, labels: gt.IntTensor) -> gt.FloatTensor:
        loss = F.cross_entropy(model(images), labels)
        optimizer.step(loss.backward())
        return loss

    return gt.compile(step) if compiled else step


def _peer_step(peer: Any, images: Any, labels: Any, halves: bool) -> Callable[[], float]:
    """With PyTorch's fastest layout and SGD. Its halves come from autocast."""
    torch.backends.cudnn.benchmark = True
    peer = peer.to(images.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(peer.parameters(), **_SGD, fused=True)

    def step() -> float:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=halves):
            loss: Any = torch.nn.functional.cross_entropy(peer(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def training(
    device: str = "cpu",
    *,
    batch: int | None = None,
    side: int = SIDE,
    tiny: bool = False,
    compiled: bool = True,
) -> Workload:
    """Warm steps that give their loss, after a check that three in a row agree.

    Both start from the same weights and channels-last images, which are on the device already.
    On `emulated`, which needs the `tiny` net and a small `side`, the peer runs on the CPU.
    """
    place, config = gt.Device(device), _TINY if tiny else ResNetConfig()
    dtype = gt.f32 if device == "cpu" else gt.bf16
    batch = batch or (CPU_BATCH if device == "cpu" else GPU_BATCH)
    gt.manual_seed(0)
    model = ResNet(config, dtype, "cpu")
    for layer in model.modules():
        if isinstance(layer, gt.nn.BatchNorm2d) and layer.weight is not None:
            gt.nn.init.constant_(layer.weight, 0.5)  # a weight of 0 would hide a block's errors
    peer = torch_resnet.ResNet(config.layers, config.channels, config.num_classes)
    state = model.state_dict().items()
    peer.load_state_dict({name: torch.tensor(t.cast(gt.f32).numpy()) for name, t in state})

    rng = np.random.default_rng(0)
    pixels = rng.standard_normal((batch, side, side, 3), np.float32)
    labels = rng.integers(config.num_classes, size=batch)
    images = gt.tensor(pixels, device=place).cast_float(dtype).permute(0, 3, 1, 2)
    step, our_labels = (
        our_step(model.to(place), compiled),
        gt.tensor(labels, dtype=gt.i64, device=place),
    )
    halves, theirs = dtype is gt.bf16, "cpu" if device == "emulated" else device
    their_images = torch.tensor(pixels, device=theirs, dtype=torch.bfloat16 if halves else None)
    workload = Workload(
        lambda: step(images, our_labels).item(),
        _peer_step(
            peer, their_images.permute(0, 3, 1, 2), torch.tensor(labels, device=theirs), halves
        ),
    )
    # Each later loss shows the gradients and the update before it.
    losses = np.array([(workload.ours(), workload.theirs()) for _ in range(3)])
    agree = np.allclose(losses[:, 0], losses[:, 1], rtol=3e-2 if halves else 1e-3, atol=0)
    if not agree or not losses[-1, 0] < losses[0, 0]:
        raise ArithmeticError(f"our losses must fall as PyTorch's do: {losses.tolist()}")
    return workload


def count(gpu: str = "h100", *, batch: int = GPU_BATCH, compiled: bool = True) -> DryRunReport:
    """One warm bf16 step. The peak is that of a later step, too."""
    with gt.dry_run(gpu) as report:
        step = our_step(ResNet(ResNetConfig(), gt.bf16), compiled)
        images = gt.zeros((batch, SIDE, SIDE, 3), dtype=gt.bf16).permute(0, 3, 1, 2)
        labels = gt.zeros(batch, dtype=gt.i64)
        for _ in range(3):
            report.reset()
            step(images, labels)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--count", metavar="GPU", help="such as h100")
    arguments = parser.parse_args()
    for title, flag in (("compiled", True), ("eager", False)):
        if arguments.count:
            print(title, count(arguments.count, batch=arguments.batch or GPU_BATCH, compiled=flag))
        else:
            built = training(arguments.device, batch=arguments.batch, compiled=flag)
            mine, peers = median_seconds(built, arguments.device)
            print(
                f"{title}: {mine * 1e3:.1f} ms, PyTorch {peers * 1e3:.1f} ms, {mine / peers:.2f}x"
            )
