"""Text to token ids and back, for the command line."""

import json
import re
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from gputensor.core.errors import FormatError
from gputensor.io.atomic import replacing_files
from gputensor.models import tokenizer_files
from gputensor.models.config import token_ids
from gputensor.models.folders import is_from_timm
from gputensor.models.source import (
    Name,
    Source,
    import_extra,
    json_text,
    locate,
    read_json,
    read_text,
)

Messages: TypeAlias = Sequence[Mapping[str, str]]

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(ABC):
    """`eos_id` ends a text and `bos_id` starts one; either may be None."""

    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    special_ids: frozenset[int] = frozenset()

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """With `add_special_tokens`, also what the model expects around a text, such as a start."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What `save` writes, by file name."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The prompt for the assistant's next turn. A message has a `role` and a `content`."""
        raise FormatError("this model has no chat template; give it a plain prompt")

    def decode_stream(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to the prompt, as they arrive, in whole characters."""
        # A token's text can depend on what precedes it, so the last piece is decoded with it.
        before, pending = list(prompt), []
        for id_ in ids:
            pending.append(id_)
            piece = self._added_text(before, pending)
            if piece and not piece.endswith(_UNFINISHED):
                yield piece
                before, pending = pending, []
        if piece := self._added_text(before, pending).rstrip(_UNFINISHED):
            yield piece

    def _added_text(self, before: list[int], ids: list[int]) -> str:
        return self.decode(before + ids)[len(self.decode(before)) :]

    def save(self, folder: Name) -> None:
        """Write the files that `load_tokenizer` and transformers read, replacing another's.

        Those of the old one that are not written over get `.replaced` added to their names.
        """
        folder, files, key = Path(folder).expanduser(), self.files(), "tokenizer.json"
        stale: list[str] = []
        with replacing_files(folder, key, lambda: stale) as new:
            for name, contents in files.items():
                (new / name).write_bytes(contents)
            # The same tokenizer keeps its other forms, such as a vocab.json.
            same = (folder / key).exists() and (folder / key).read_bytes() == files[key]
            old = _FILES if same else tokenizer_files.TOKENIZER_FILES
            stale += [name for name in old if name not in files]
            aside = tokenizer_files.set_aside(folder, stale, new)
            paired = tokenizer_files.is_unpaired(folder, "model")
        tokenizer_files.note_save(folder, "tokenizer", paired)
        if aside:
            warnings.warn(
                f"{folder} held files of another tokenizer, which are now {', '.join(aside)}",
                stacklevel=2,
            )


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is the token of that number. It needs no other package."""

    vocab_size = 256

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(_utf8(text))

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        return {
            "tokenizer.json": json_text(_byte_level_definition()).encode(),
            "tokenizer_config.json": json_text(config).encode(),
        }


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"the text is not UTF-8, at character {error.start}") from None


def _byte_level_definition() -> dict[str, Any]:
    """A byte-pair encoding with no merges, in the format of `tokenizers`."""
    # That format spells a byte as its Latin-1 character if that is visible, else from U+0100 on.
    unseen = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    vocab = {chr(256 + unseen.index(b) if b in unseen else b): b for b in range(256)}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": step,
        "post_processor": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


class PretrainedTokenizer(Tokenizer):
    """A model's tokenizer.json, run by the `tokenizers` package."""

    def __init__(self, source: Source) -> None:
        library = import_extra("tokenizers", f"the tokenizer of {source.name}")
        paths = {name: path for name in _FILES if (path := source.find(name))}
        self._files = {name: path.read_bytes() for name, path in paths.items()}
        try:
            self._tokenizer = library.Tokenizer.from_str(read_text(paths["tokenizer.json"]))
        except Exception as error:  # the library raises nothing narrower
            raise FormatError(f"{paths['tokenizer.json']} is not a tokenizer: {error}") from None
        # The file may hold the settings of whoever saved it, which would cut a corpus short.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self._specials = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_ids = frozenset(self._specials.values())

        config = read_json(paths.get("special_tokens_map.json"))
        config |= read_json(paths.get("tokenizer_config.json"))
        if template := paths.get("chat_template.jinja"):
            config["chat_template"] = read_text(template)
        try:
            self._configure(config, read_json(source.find("config.json")))
        except (KeyError, TypeError):
            raise FormatError(
                f"the tokenizer_config.json of {source.name} has a malformed token or chat template"
            ) from None

    def _configure(self, config: dict[str, Any], model_config: dict[str, Any]) -> None:
        self._named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := config.get(name))
        }
        self.bos_id = self._id_of("bos_token", model_config)
        self.eos_id = self._id_of("eos_token", model_config)
        self._template = config.get("chat_template")
        if isinstance(self._template, list):
            self._template = {t["name"]: t["template"] for t in self._template}.get("default")

    def _id_of(self, name: str, model_config: dict[str, Any]) -> int | None:
        """GPT-2's tokenizer files name no tokens; its config.json has their ids."""
        if name in self._named_tokens:
            id_: int | None = self._tokenizer.token_to_id(self._named_tokens[name])
            return id_
        return next(iter(token_ids(f"{name}_id", model_config.get(f"{name}_id"))), None)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        _utf8(text)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return text

    def files(self) -> dict[str, bytes]:
        return self._files

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._template:
            return super().encode_chat(messages)
        # Only the template may write special tokens. A message's look-alikes are broken up by a
        # mark while it is rendered, and then encoded as the text that they are.
        longest_first = sorted(self._specials, key=len, reverse=True)
        special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        mark = uuid.uuid4().hex
        marked = [
            {**m, "content": special.sub(lambda s: s[0][0] + mark + s[0][1:], m["content"])}
            for m in messages
        ]
        text = _render_chat(self._template, marked, self._named_tokens)
        if mark not in text:
            return self.encode(text)
        ids: list[int] = []
        self._tokenizer.encode_special_tokens = True
        try:
            for index, piece in enumerate(special.split(text)):
                ids += (
                    [self._specials[piece]] if index % 2 else self.encode(piece.replace(mark, ""))
                )
        finally:
            self._tokenizer.encode_special_tokens = False
        return ids


def load_tokenizer(name_or_folder: Name) -> Tokenizer:
    """The tokenizer that goes with a model. One that `ByteTokenizer` saved needs no extra."""
    source = locate(name_or_folder)
    if not source.find("tokenizer.json") and is_from_timm(read_json(source.find("config.json"))):
        raise FormatError(f"{source.name} is an image model, and a language model is needed")
    if read_json(source.get("tokenizer.json")) == _byte_level_definition():
        return ByteTokenizer()
    tokenizer = PretrainedTokenizer(source)
    source.check_unchanged()
    return tokenizer


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render_chat(template: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The conversation as the model expects it, up to where the assistant's answer starts."""
    # A template comes with a model, and so runs in a sandbox.
    sandbox = import_extra("jinja2.sandbox", "a chat template")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    try:
        text: str = environment.from_string(template).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **special_tokens,
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise FormatError(f"the chat template failed: {' '.join(str(error).split())}") from None
    return text
