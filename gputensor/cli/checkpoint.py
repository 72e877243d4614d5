"""The files of a training checkpoint. docs/training.md describes the format."""

from dataclasses import asdict, dataclass
from pathlib import Path

from gputensor.cli.corpus import Corpus
from gputensor.cli.errors import UsageError
from gputensor.cli.settings import Settings
from gputensor.cli.trainer import Trainer, with_adapters
from gputensor.core.device import Device
from gputensor.core.errors import FormatError
from gputensor.io import files
from gputensor.models import from_scratch
from gputensor.models.source import json_text, read_json
from gputensor.models.tokenizer import Tokenizer
from gputensor.nn.parameter import meta_parameters

FORMAT_VERSION = 1

_SUFFIX = ".safetensors.index.json"  # shards bound the host memory that saving takes


@dataclass(frozen=True)
class Manifest:
    """run.json. With the seed, `step` is also the random state and the place in the data."""

    step: int
    settings: Settings
    corpus: Corpus


def read_manifest(folder: Path) -> Manifest:
    path = folder / "run.json"
    stored = read_json(path)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FormatError(
            f"{folder} has format version {version}, and this gputensor reads up to "
            f"{FORMAT_VERSION}; resume it after `pip install --upgrade gputensor`"
        )
    try:
        if version != FORMAT_VERSION or folder.name != f"step-{stored['step']}":
            raise ValueError("its format_version or its step is wrong")
        return Manifest(stored["step"], Settings(**stored["settings"]), Corpus(**stored["corpus"]))
    except (KeyError, TypeError, ValueError, UsageError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def write(folder: Path, manifest: Manifest, trainer: Trainer, tokenizer: Tokenizer) -> None:
    """Step 0 gets no tensors, since the settings make them again."""
    model = trainer.model
    for name, contents in (
        ("run.json", {"format_version": FORMAT_VERSION, **asdict(manifest)}),
        ("config.json", model.config.to_dict()),
        ("generation_config.json", model._generation_config),
    ):
        (folder / name).write_text(json_text(contents), encoding="utf-8")
    tokenizer.save(folder)
    if manifest.step:
        files.save(folder / f"weights{_SUFFIX}", model.state_dict())
        for name, part in trainer.parts.items():
            files.save(folder / f"{name}{_SUFFIX}", part.state_dict())


def read_trainer(folder: Path, settings: Settings, device: Device, shard: bool) -> Trainer:
    """Needs nothing outside the folder: neither the network nor the original model."""
    with meta_parameters():
        model = with_adapters(from_scratch(folder, settings.dtype, device), settings)
    # Through the host, as the device may have no room for a second copy.
    model.load_state_dict(files.load(folder / f"weights{_SUFFIX}", "cpu"))
    trainer = Trainer(model, settings, shard)
    for name, part in trainer.parts.items():
        part.load_state_dict(files.load(folder / f"{name}{_SUFFIX}", "cpu"))
    return trainer
