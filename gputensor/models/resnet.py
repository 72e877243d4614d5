"""ResNet, with the layers, names and files of timm's.

Activations are channels-last in memory. Elementwise ops and sums of gradients give row-major
results, so they are done on `pixels`: the view whose last dim is the channels.
"""

from pathlib import Path
from typing import Any

from gputensor import nn
from gputensor.core.device import Device, DeviceLike, usable_device
from gputensor.core.dtypes import AnyDType, DTypeLike, Kind, f32
from gputensor.core.errors import DTypeError, KindError, ShapeError
from gputensor.core.grad_mode import autocast_dtype
from gputensor.core.layout import Shape
from gputensor.models import folders
from gputensor.models.resnet_config import Design, ResNetConfig
from gputensor.models.source import Name, Source
from gputensor.nn.hooks import is_hooked
from gputensor.nn.lora import merged_state
from gputensor.ops.checks import as_size, check_tensor, describe, dtype_of_kind
from gputensor.ops.indexing.views import channels_to_end, channels_to_front
from gputensor.tensors import FloatTensor

_STEM = 64


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _relu(x: FloatTensor) -> FloatTensor:
    return channels_to_front(channels_to_end(x).relu())


def _global_pool() -> nn.Sequential:
    return nn.Sequential({"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()})


class Block(nn.Module):
    """relu(residual(x) + x). The last norm's weight starts at 0, so a new block adds nothing."""

    downsample: nn.Sequential | None = None

    def _add_shortcut(self, inputs: int, last: nn.BatchNorm2d, stride: int) -> None:
        assert last.weight is not None
        nn.init.zeros_(last.weight)
        if inputs != (outputs := last.num_features) or stride > 1:
            self.downsample = nn.Sequential(
                _conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
            )

    def _residual(self, x: FloatTensor) -> FloatTensor:
        raise NotImplementedError

    def forward(self, x: FloatTensor) -> FloatTensor:
        pixels = channels_to_end(x)
        residual = channels_to_end(self._residual(channels_to_front(pixels)))
        if self.downsample is not None:
            pixels = channels_to_end(self.downsample(channels_to_front(pixels)))
        return channels_to_front((residual + pixels).relu())


class BasicBlock(Block):
    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        self.conv1, self.bn1 = _conv(inputs, channels, 3, stride), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = _conv(channels, channels, 3), nn.BatchNorm2d(channels)
        self._add_shortcut(inputs, self.bn2, stride)

    def _residual(self, x: FloatTensor) -> FloatTensor:
        return self.bn2(self.conv2(_relu(self.bn1(self.conv1(x)))))


class Bottleneck(Block):
    def __init__(self, inputs: int, channels: int, stride: int, design: Design) -> None:
        middle = channels * design.width // 64 * design.groups
        self.conv1, self.bn1 = _conv(inputs, middle, 1), nn.BatchNorm2d(middle)
        self.conv2 = _conv(middle, middle, 3, stride, design.groups)
        self.bn2 = nn.BatchNorm2d(middle)
        self.conv3, self.bn3 = _conv(middle, 4 * channels, 1), nn.BatchNorm2d(4 * channels)
        self._add_shortcut(inputs, self.bn3, stride)

    def _residual(self, x: FloatTensor) -> FloatTensor:
        x = _relu(self.bn1(self.conv1(x)))
        return self.bn3(self.conv3(_relu(self.bn2(self.conv2(x)))))


def _stages(config: ResNetConfig) -> list[nn.Sequential]:
    design, inputs, stages = config._design, _STEM, []
    for count, channels, first_stride in zip(config.layers, config.channels, (1, 2, 2, 2)):
        blocks: list[Block] = []
        for stride in [first_stride] + [1] * (count - 1):
            sizes = inputs, channels, stride
            blocks.append(Bottleneck(*sizes, design) if design.bottleneck else BasicBlock(*sizes))
            inputs = 4 * channels if design.bottleneck else channels
        stages.append(nn.Sequential(*blocks))
    return stages


class ResNet(nn.Module):
    """An image classifier with fresh weights, in training mode.

    With a half-precision `dtype` the batch norms stay f32, whose running statistics need it.
    """

    act1: nn.Module
    global_pool: nn.Module
    fc: nn.Module

    def __init__(
        self, config: ResNetConfig, dtype: DTypeLike | None = None, device: DeviceLike | None = None
    ) -> None:
        if not isinstance(config, ResNetConfig):
            raise KindError(f"ResNet: needs a ResNetConfig, not {describe(config)}")
        self.config = config
        with usable_device(device):
            self.conv1, self.bn1 = _conv(config.in_chans, _STEM, 7, 2), nn.BatchNorm2d(_STEM)
            self.act1, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
            self.layer1, self.layer2, self.layer3, self.layer4 = _stages(config)
        self.global_pool, self.fc = _global_pool(), self._new_classifier()
        self._cast(dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles lack two children. Each goes before the child that it feeds."""
        added = {"maxpool": ("act1", nn.ReLU()), "fc": ("global_pool", _global_pool())}
        for name, value in state.items():
            if name in added and added[name][0] not in state:
                setattr(self, added[name][0], added[name][1].train(state.get("training", True)))
            vars(self)[name] = value

    def _new_classifier(self) -> nn.Module:
        if not (classes := self.config.num_classes):
            return nn.Identity()
        return nn.Linear(self.config.num_features, classes, device=self.device, dtype=self.dtype)

    def _cast(self, dtype: DTypeLike | None) -> None:
        chosen = dtype_of_kind("ResNet", f32 if dtype is None else dtype, Kind.FLOAT)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
                layer.to(chosen._compute if isinstance(layer, nn.BatchNorm2d) else chosen)

    @property
    def device(self) -> Device:
        """Where the weights are."""
        return self.conv1.weight.device

    @property
    def dtype(self) -> AnyDType:
        """The dtype of the convolutions' weights, which images must have."""
        return self.conv1.weight.dtype

    def forward(self, images: FloatTensor) -> FloatTensor:
        """Logits (batch, classes) for normalized images (batch, channels, height, width)."""
        logits: FloatTensor = self.fc(self.global_pool(self.forward_features(images)))
        return logits

    def forward_features(self, images: FloatTensor) -> FloatTensor:
        """The last stage's result: `config.num_features` channels, at 1/32 of each size."""
        check_tensor("ResNet", images, Kind.FLOAT, "images")
        if images.rank != 4 or images.shape[1] != self.conv1.in_channels:
            raise ShapeError(
                f"ResNet: images need shape (batch, {self.conv1.in_channels}, height, width), "
                f"not {images.shape}"
            )
        if images.dtype is not self.dtype and autocast_dtype() is None:
            raise DTypeError(
                f"ResNet: the model is {self.dtype} and the images are {images.dtype}; "
                f"convert them with cast({self.dtype!r})"
            )
        x = self.bn1(self.conv1(channels_to_front(channels_to_end(images).contiguous())))
        is_plain = type(self.act1) is nn.ReLU and type(self.maxpool) is nn.MaxPool2d
        if is_plain and not (is_hooked(self.act1) or is_hooked(self.maxpool)):
            x = _relu(self.maxpool(x))  # the same as ReLU first, on a quarter of the values
        else:
            x = self.maxpool(self.act1(x))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return x

    def reset_classifier(self, num_classes: int) -> None:
        """Replace `fc` by a fresh layer for other classes. With 0 the model gives its features."""
        count = as_size("reset_classifier", "num_classes", num_classes)
        self.config = self.config._with_new_classes(count)
        self.fc = self._new_classifier().train(self.training)

    def save(self, folder: Name) -> None:
        """Write the config and the weights, for `gt.models.load` and timm to read.

        A model that is in the folder already is replaced, wholly or not at all.
        """
        folder, config = Path(folder).expanduser(), self.config
        folders.check_replaceable(folder)
        folders.check_computes_as(ResNet, self, folder)
        state = merged_state(self)
        classes = len(state.get("fc.weight", ()))
        if classes != config.num_classes:  # `fc` was assigned
            config = config._with_new_classes(classes)
        with nn.meta_parameters():
            plain = ResNet(config, device="cpu")
        shapes = {name: tensor.shape for name, tensor in state.items()}
        folders.check_fit(plain._shapes(), shapes, f"cannot save to {folder}")
        changed = folders.changed_layers(self, plain)
        folders.write(folder, state, {"config.json": config.to_dict()}, config, changed, level=3)

    def _shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.state_dict().items()}

    def _fill(self, source: Source, dtype: DTypeLike | None) -> None:
        """Give a meta model its weights, after checking every name and shape."""
        with folders.open_weights(source) as reader:
            needed, specs = self._shapes(), reader.specs
            # Old checkpoints do not count their batches.
            counts = {name: () for name in needed if name.endswith(".num_batches_tracked")}
            shapes = counts | {name: spec.shape for name, spec in specs.items()}
            folders.check_fit(needed, shapes, f"cannot load {reader.path}")
            self._cast(specs["conv1.weight"].dtype if dtype is None else dtype)
            self.load_state_dict({name: reader.read(name, "cpu") for name in specs}, strict=False)
