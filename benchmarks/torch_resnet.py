"""ResNet in plain PyTorch, with timm's state dict: the peer of `gt.models.ResNet`."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Block(nn.Module):
    """Two 3x3 convolutions; or with a `middle` width, a 3x3 between two 1x1."""

    def __init__(self, inputs: int, outputs: int, stride: int, middle: int, groups: int) -> None:
        super().__init__()
        if middle:
            sizes = [(inputs, middle, 1), (middle, middle, 3, stride, groups), (middle, outputs, 1)]
        else:
            sizes = [(inputs, outputs, 3, stride), (outputs, outputs, 3)]
        self.steps = [(_conv(*each), nn.BatchNorm2d(each[1])) for each in sizes]
        for number, (conv, norm) in enumerate(self.steps, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != outputs:
            self.downsample.extend([_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv, norm in self.steps[:-1]:
            y = norm(conv(y)).relu_()
        conv, norm = self.steps[-1]
        residual: Tensor = norm(conv(y))
        return residual.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    """ResNet-18 by default. A bottleneck's `width` is that of each group in a stage of 64."""

    def __init__(
        self,
        layers: Sequence[int] = (2, 2, 2, 2),
        channels: Sequence[int] = (64, 128, 256, 512),
        classes: int = 1000,
        width: int = 0,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.stages, inputs = [], 64
        for number, (count, size) in enumerate(zip(layers, channels), 1):
            outputs, middle = 4 * size if width else size, size * width // 64 * groups
            stage = nn.Sequential()
            for index in range(count):
                stride = 2 if number > 1 and index == 0 else 1
                stage.append(Block(inputs, outputs, stride, middle, groups))
                inputs = outputs
            self.add_module(f"layer{number}", stage)
            self.stages.append(stage)
        self.fc = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
        logits: Tensor = self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits
