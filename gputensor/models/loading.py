"""Models from a folder or from the Hugging Face hub."""

from typing import Any

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dtypes import DTypeLike
from gputensor.core.errors import FormatError
from gputensor.models import weights
from gputensor.models.config import require_supported, token_ids
from gputensor.models.gpt2 import GPT2
from gputensor.models.language_model import LanguageModel
from gputensor.models.llama import Llama
from gputensor.models.source import Name, Source, locate, read_json
from gputensor.nn.parameter import meta_parameters

_FAMILIES: dict[str, type[LanguageModel[Any]]] = {"llama": Llama, "gpt2": GPT2}


def load(
    name_or_folder: Name, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> LanguageModel[Any]:
    """A trained model in eval mode, from a folder or else by its name on Hugging Face.

    It keeps the checkpoint's dtype unless one is given. Weights pass through the host one at a
    time. Only a download needs the `hub` extra.
    """
    device, source = usable_device(device), locate(name_or_folder)
    with meta_parameters():
        model = _build(source, dtype, device)
    weights.fill(model, source, dtype)
    return model.eval()


def from_scratch(
    name_or_folder: Name, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> LanguageModel[Any]:
    """That model's architecture with fresh weights, f32 by default, in training mode.

    Only its configs are read or downloaded.
    """
    return _build(locate(name_or_folder), dtype, device)


def _build(
    source: Source, dtype: DTypeLike | None, device: DeviceLike | None
) -> LanguageModel[Any]:
    options = read_json(source.get("config.json"))
    generation = read_json(source.find("generation_config.json"))
    try:
        require_supported("model_type", options.get("model_type"), tuple(_FAMILIES))
        family = _FAMILIES[options["model_type"]]
        config = family._config_class.from_dict(options)
        token_ids("eos_token_id", generation.get("eos_token_id"))
    except FormatError as error:
        raise FormatError(f"cannot load {source.name}: {error}") from None
    model = family(config, dtype, device)
    model._generation_config = generation
    return model
