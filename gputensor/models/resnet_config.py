"""The options of a ResNet, and timm's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

from gputensor.core.errors import FormatError
from gputensor.core.layout import ceil_div
from gputensor.models.config import (
    CHANGED_LAYERS,
    Count,
    check_options,
    is_count,
    is_depth,
    require,
    require_supported,
)


class Design(NamedTuple):
    """A bottleneck's middle has `groups` of `width` channels for every 64 of its stage's."""

    bottleneck: bool
    layers: tuple[int, ...]
    groups: int = 1
    width: int = 64


DESIGNS = {
    "resnet18": Design(False, (2, 2, 2, 2)),
    "resnet26": Design(True, (2, 2, 2, 2)),
    "resnet34": Design(False, (3, 4, 6, 3)),
    "resnet50": Design(True, (3, 4, 6, 3)),
    "resnet101": Design(True, (3, 4, 23, 3)),
    "resnet152": Design(True, (3, 8, 36, 3)),
    "wide_resnet50_2": Design(True, (3, 4, 6, 3), width=128),
    "wide_resnet101_2": Design(True, (3, 4, 23, 3), width=128),
    "resnext50_32x4d": Design(True, (3, 4, 6, 3), 32, 4),
    "resnext101_32x4d": Design(True, (3, 4, 23, 3), 32, 4),
    "resnext101_32x8d": Design(True, (3, 4, 23, 3), 32, 8),
    "resnext101_64x4d": Design(True, (3, 4, 23, 3), 64, 4),
}

_CHANNELS = (64, 128, 256, 512)
_MODEL_ARGS = ("num_classes", "in_chans", "layers", "channels")
# Arguments of timm's ResNet, with the values that change nothing.
_FIXED = {"global_pool": "avg", "output_stride": 32, "drop_rate": 0, "drop_path_rate": 0}
_ABOUT_THE_CLASSES = ("label_names", "label_descriptions")


def _is_per_stage(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and all(map(is_count, value))


_Classes: TypeAlias = Annotated[int, lambda n: type(n) is int and n >= 0, "an int from 0"]
_PerStage: TypeAlias = Annotated[tuple[int, ...], _is_per_stage, "four positive ints"]
_Object: TypeAlias = Annotated[Mapping[str, Any], lambda value: type(value) is dict, "a dict"]


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The options of `ResNet`, named as in timm. With 0 classes the model gives its features.

    `layers` and `channels` have a number for each of the four stages; `layers` defaults to the
    architecture's. `pretrained_cfg` describes a checkpoint's images: `mean`, `std`, `input_size`.
    """

    architecture: str = "resnet18"
    num_classes: _Classes = 1000
    in_chans: Count = 3
    layers: _PerStage = ()
    channels: _PerStage = _CHANNELS
    pretrained_cfg: _Object = field(default_factory=dict, repr=False, compare=False)
    # Keys that have no bearing on the computation. They are written back as they were.
    _other_keys: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_supported("architecture", self.architecture, tuple(DESIGNS))
        for name, default in (("layers", self._design.layers), ("channels", _CHANNELS)):
            value = getattr(self, name)
            if isinstance(value, list | tuple):
                object.__setattr__(self, name, tuple(value) or default)
        check_options(self)
        require("layers", self.layers, all(map(is_depth, self.layers)), "up to 4096 each")
        least = ceil_div(64, self._design.width)
        require("channels", self.channels, min(self.channels) >= least, f"at least {least} each")

    @property
    def _design(self) -> Design:
        return DESIGNS[self.architecture]

    @property
    def num_features(self) -> int:
        """The channels of the last stage, which the classifier takes."""
        return self.channels[-1] * (4 if self._design.bottleneck else 1)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        """From the contents of timm's config.json. An unsupported option raises `FormatError`."""
        rest = dict(options)
        arguments, pretrained = (rest.pop(key, {}) for key in ("model_args", "pretrained_cfg"))
        for name, value in (("model_args", arguments), ("pretrained_cfg", pretrained)):
            require(name, value, type(value) is dict, "a dict")
        require_supported("architecture", rest.get("architecture"), tuple(DESIGNS))
        require_supported("global_pool", rest.pop("global_pool", "avg"), ("avg",))
        for name in sorted(arguments.keys() - _MODEL_ARGS):
            if name not in _FIXED:
                raise FormatError(f"the config option model_args.{name} is not supported")
            require_supported(name, arguments[name], (_FIXED[name],))
        size = pretrained.get("input_size", [3])
        require("input_size", size, isinstance(size, list | tuple) and bool(size), "a list")
        known = {
            "architecture": rest.pop("architecture"),
            "num_classes": rest.pop("num_classes", pretrained.get("num_classes", 1000)),
            "in_chans": size[0],
        }
        known |= {name: arguments[name] for name in _MODEL_ARGS if name in arguments}
        for derived in ("num_features", "transformers_weights", CHANGED_LAYERS):
            rest.pop(derived, None)
        return cls(**known, pretrained_cfg=pretrained, _other_keys=rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that timm reads."""
        usual = {"in_chans": 3, "layers": self._design.layers, "channels": _CHANNELS}
        arguments = {k: getattr(self, k) for k, value in usual.items() if getattr(self, k) != value}
        if next(iter(self.pretrained_cfg.get("input_size", ())), 3) != 3:  # or that would count
            arguments["in_chans"] = self.in_chans
        return {
            "architecture": self.architecture,
            "num_classes": self.num_classes,
            "num_features": self.num_features,
            **({"model_args": arguments} if arguments else {}),
            **self._other_keys,
            "pretrained_cfg": {**self.pretrained_cfg, "num_classes": self.num_classes},
        }

    def _with_new_classes(self, count: int) -> Self:
        def unlabelled(options: Mapping[str, Any]) -> dict[str, Any]:
            return {k: value for k, value in options.items() if k not in _ABOUT_THE_CLASSES}

        pretrained, rest = unlabelled(self.pretrained_cfg), unlabelled(self._other_keys)
        return replace(self, num_classes=count, pretrained_cfg=pretrained, _other_keys=rest)
