"""What the families' configs share: checking options, and reading and writing config.json."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Self, TypeAlias, get_args

from gputensor.core.errors import FormatError

_MOST_LAYERS = 4096


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def is_depth(value: Any) -> bool:
    """Layers are built one by one, so no single allocation would refuse an absurd number."""
    return is_count(value) and value <= _MOST_LAYERS


def is_number(value: Any) -> bool:
    return (
        isinstance(value, int | float)
        and type(value) is not bool
        and abs(value) <= sys.float_info.max
    )


def is_positive(value: Any) -> bool:
    return is_number(value) and value > 0


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    """The ids in an option that may be null, one id or a list of them."""
    ids = value if isinstance(value, list | tuple) else () if value is None else (value,)
    require(name, value, all(type(id_) is int for id_ in ids), "an int or a list of ints")
    return tuple(ids)


def require(name: str, value: Any, holds: bool, needed: str) -> None:
    if not holds:
        raise FormatError(f"the config option {name} must be {needed}, not {value!r}")


def require_supported(name: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise FormatError(f"the config option {name}={value!r} is not supported, only {choices}")


def check_options(config: Any) -> None:
    """Apply the test that each field of a dataclass is annotated with."""
    for option in fields(config):
        if hasattr(option.type, "__metadata__"):
            _, test, needed = get_args(option.type)
            value = getattr(config, option.name)
            require(option.name, value, test(value), needed)


def _optional(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


# An option's annotation carries its test, and the words for what passes it.
Count: TypeAlias = Annotated[int, is_count, "a positive int"]
Depth: TypeAlias = Annotated[int, is_depth, "a positive int up to 4096"]
Size: TypeAlias = Annotated[int, lambda n: type(n) is int and n >= 0, "an int, 0 or more"]
OptionalCount: TypeAlias = Annotated[int | None, _optional(is_count), "a positive int or None"]
Positive: TypeAlias = Annotated[float, is_positive, "a positive number"]
OptionalPositive: TypeAlias = Annotated[
    float | None, _optional(is_positive), "a positive number or None"
]
NotNegative: TypeAlias = Annotated[float, lambda x: is_number(x) and x >= 0, "0 or more"]
Rate: TypeAlias = Annotated[float, lambda p: is_number(p) and 0 <= p <= 1, "from 0 to 1"]
Flag: TypeAlias = Annotated[bool, lambda value: type(value) is bool, "true or false"]
TokenId: TypeAlias = Annotated[int | None, _optional(lambda id_: type(id_) is int), "an int"]

# Options that change what a model of any family computes, with the values that change nothing.
# A family supports one by having a field of that name.
_FIXED_IN_EVERY_FAMILY: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (None,),
    "auto_map": (None, {}),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "layer_types": (None,),
    "pruned_heads": (None, {}),
    "quantization_config": (None,),
    "sliding_window": (None,),
}
# In config.json: the layers in which the saved model differed from what its config builds.
CHANGED_LAYERS = "gputensor_changed_layers"
# These describe the files and their writer, so they would be untrue of the next save.
_ABOUT_THE_FILES = (
    CHANGED_LAYERS,
    "_name_or_path",
    "architectures",
    "dtype",
    "model_type",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
)


def _text_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of a model that also reads images. Some options of the whole apply to its text model."""
    text = options.get("text_config") or {}
    require("text_config", text, isinstance(text, Mapping), "a dict")
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
    outer = (*shared, *_FIXED_IN_EVERY_FAMILY)
    return {**text, **{name: options[name] for name in outer if options.get(name) is not None}}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A family's options: a frozen, keyword-only dataclass whose fields are keys of config.json.

    A subclass sets `model_type`, and `architecture`, which is the name of transformers' class.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    _fixed: ClassVar[tuple[tuple[str, tuple[Any, ...]], ...]] = ()  # options, and their values
    _if_absent: ClassVar[tuple[tuple[str, Any], ...]] = ()  # what a file means by leaving one out
    _inside: ClassVar[tuple[str, ...]] = ()  # the model types of which this is the text model

    bos_token_id: TokenId = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: TokenId = None
    initializer_range: Positive = 0.02
    # Keys that have no bearing on the computation. They are written back as they were.
    _other_keys: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        token_ids("eos_token_id", self.eos_token_id)
        check_options(self)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        """From the contents of a config.json. An unsupported option raises `FormatError`."""
        model_type = options.get("model_type", cls.model_type)
        require_supported("model_type", model_type, (cls.model_type, *cls._inside))
        if model_type in cls._inside:
            options = _text_options(options)
        given = {k: v for k, v in options.items() if k not in _ABOUT_THE_FILES}
        rest = cls._respelled(dict(cls._if_absent) | given)
        for name, supported in (_FIXED_IN_EVERY_FAMILY | dict(cls._fixed)).items():
            if name in rest and name not in cls._option_names():
                require_supported(name, rest[name], supported)
        known = {name: rest.pop(name) for name in cls._option_names() if name in rest}
        return cls(**known, _other_keys=rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads."""
        options = {name: getattr(self, name) for name in self._option_names()}
        identity = {"architectures": [self.architecture], "model_type": self.model_type}
        return {**self._other_keys, **options, **identity}

    @classmethod
    def _option_names(cls) -> list[str]:
        return [option.name for option in fields(cls) if not option.name.startswith("_")]

    @classmethod
    def _respelled(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The options under the names of this class's fields."""
        return options
