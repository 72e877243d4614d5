"""Text and conversations to token ids, and back."""

import json
import warnings
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, overload

from gputensor.core.errors import ArgumentError, FormatError, KindError
from gputensor.io.atomic import replacing_files
from gputensor.models import tokenizer_files
from gputensor.models.adapters import base_of, is_adapter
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
from gputensor.models.tokenizer_chat import MARK, ChatTemplate, Conversation, Messages, Span
from gputensor.ops.checks import describe

_TEMPLATE = "chat_template.jinja"
_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _TEMPLATE)
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In transformers these shape the result. As a template's variables they would do nothing.
_NOT_VARIABLES = (
    *("chat_template", "continue_final_message", "max_length", "padding", "truncation"),
    *("return_dict", "return_tensors"),
)


class Tokenizer(ABC):
    """Text to token ids and back. `load_tokenizer` gives a model's.

    `eos_id` ends a text and `bos_id` starts one; either may be None. `start_ids` are what `encode`
    puts before a text. `chat_template` is Jinja source or None, and may be assigned.
    """

    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    start_ids: tuple[int, ...] = ()
    special_ids: frozenset[int] = frozenset()
    chat_template: str | None = None

    def __init__(self) -> None:
        self._controls: dict[str, int] = {}
        self._named_tokens: dict[str, str] = {}
        self._templates: dict[str, str] = {}  # as the files have them, by name
        self._compiled: dict[str, ChatTemplate] = {}

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, by default with what the model expects around it, such as a start."""

    @abstractmethod
    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of a list, array or tensor of ids."""

    @abstractmethod
    def _encode_batch(self, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]:
        """Each text's ids, with none added, and the characters that each stands for."""

    @abstractmethod
    def _own_files(self) -> dict[str, bytes]: ...

    def files(self) -> dict[str, bytes]:
        """What `save` writes, by file name."""
        if self.chat_template and self.chat_template != self._templates.get("default"):
            return self._own_files() | {_TEMPLATE: self.chat_template.encode()}
        return self._own_files()

    @overload
    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: Literal[True] = True,
        return_assistant_tokens_mask: Literal[False] = False,
        **variables: Any,
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: Literal[False],
        **variables: Any,
    ) -> str: ...

    @overload
    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        return_assistant_tokens_mask: Literal[True],
        **variables: Any,
    ) -> dict[str, list[int]]: ...

    def apply_chat_template(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        return_assistant_tokens_mask: bool = False,
        **variables: Any,
    ) -> list[int] | str | dict[str, list[int]]:
        """The ids of a conversation, or with `tokenize=False` its text.

        A message has a `role` and a `content`. `tools` are JSON schemas, and other keywords go to
        the template. Text in a message that looks like a control token is encoded as text.

        With `return_assistant_tokens_mask`, it gives a dict of the `input_ids` that training would
        see, and `assistant_masks`, which is 1 for each token that it would learn.
        """
        op = "apply_chat_template"
        if not (isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)):
            raise KindError(f"{op}: needs a list of messages, each a dict: {describe(messages)}")
        if refused := [name for name in _NOT_VARIABLES if variables.get(name)]:
            raise ArgumentError(f"{op}: has no {refused[0]}; it gives a list of ids, or the text")
        if return_assistant_tokens_mask:
            if add_generation_prompt or not tokenize:
                raise ArgumentError(
                    f"{op}: return_assistant_tokens_mask is for the ids of a finished chat, so it "
                    "takes neither add_generation_prompt nor tokenize=False"
                )
            return self._with_mask(messages, variables | {"tools": tools})
        template = self._template(bool(tools))
        variables = template.as_text(variables | {"tools": tools})
        text = template.render(template.messages(messages), add_generation_prompt, variables)
        _utf8(text)
        return self._encode_batch([text])[0][0] if tokenize else text.replace(MARK, "")

    def _with_mask(self, messages: Messages, variables: Mapping[str, Any]) -> dict[str, list[int]]:
        if not all("role" in message for message in messages):
            raise FormatError("apply_chat_template: each message needs a role")
        chat = self._conversation(messages, variables)
        for note in chat.notes:
            warnings.warn(f"apply_chat_template: some chats {note}", stacklevel=3)
        _utf8(chat.text)
        [(ids, offsets)] = self._encode_batch([chat.text])
        mask = [0] * len(ids)
        for first, last in self._runs(chat.text, chat.targets(len(chat.text)), ids, offsets):
            mask[first:last] = [1] * len(mask[first:last])
        return {"input_ids": ids, "assistant_masks": mask}

    def _runs(
        self, text: str, spans: list[Span], ids: list[int], offsets: list[Span]
    ) -> list[Span]:
        """The tokens that each span of characters covers."""
        runs = []
        for start, end in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # A header's control token may have swallowed the spaces that the answer starts with.
            if first < len(ids) and ids[first] in self.special_ids and offsets[first][0] < start:
                first += 1
            runs.append((first, len(ids) if end == len(text) else bisect_left(offsets, (end,))))
        return runs

    @property
    def chat_end_id(self) -> int | None:
        """The token that ends the assistant's turn: the chat template's, else `eos_id`."""
        with suppress(FormatError):  # there is no template, or it writes only prompts
            if end := self._template(False).habits.last_end:
                return self._controls[end]
        return self.eos_id

    def _conversation(self, messages: Messages, variables: Mapping[str, Any]) -> Conversation:
        return Conversation(self._template(bool(variables.get("tools"))), messages, variables)

    def _template(self, with_tools: bool) -> ChatTemplate:
        if not (source := self.chat_template):
            raise FormatError(
                "this model has no chat template; choose one that has, which is often named "
                f"Instruct, or put a {_TEMPLATE} in its folder"
            )
        if with_tools and source == self._templates.get("default"):
            source = self._templates.get("tool_use", source)
        if source not in self._compiled:
            self._compiled[source] = ChatTemplate(source, self._named_tokens, self._controls)
        return self._compiled[source]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}  # Jinja's templates cannot be pickled

    def decode_stream(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to the prompt, as they arrive, in whole characters.

        Special tokens are left out.
        """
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
        return self.decode(before + ids, True)[len(self.decode(before, True)) :]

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

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(_utf8(text))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return bytes(_listed(ids)).decode(errors="replace")

    def _encode_batch(self, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]:
        return [
            (self.encode(text), [(n, n + 1) for n, c in enumerate(text) for _ in c.encode()])
            for text in texts
        ]

    def _own_files(self) -> dict[str, bytes]:
        config = {"tokenizer_class": "PreTrainedTokenizerFast"}
        return {
            "tokenizer.json": json_text(_byte_level_definition()).encode(),
            "tokenizer_config.json": json_text(config).encode(),
        }


def _listed(ids: Iterable[int]) -> list[int]:
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    return [listed] if isinstance(listed, int) else list(listed)


def _utf8(text: str) -> bytes:
    if not isinstance(text, str):
        raise KindError(f"encode: needs a string, not {describe(text)}")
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
        super().__init__()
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

        config = read_json(paths.get("tokenizer_config.json"))
        older = read_json(paths.get("special_tokens_map.json"))
        # As in transformers, the older file counts unless the newer one lists the added tokens.
        config = older | config if "added_tokens_decoder" in config else config | older
        if template := paths.get(_TEMPLATE):
            config["chat_template"] = read_text(template)
        try:
            self._configure(library, config, read_json(source.find("config.json")))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise FormatError(
                f"the tokenizer_config.json of {source.name} has a malformed token or chat template"
            ) from None

    def _configure(
        self, library: Any, config: dict[str, Any], model_config: dict[str, Any]
    ) -> None:
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        named = {
            name: token
            for name, token in (config | (extra if isinstance(extra, dict) else {})).items()
            if name.endswith("_token") and token and not isinstance(token, bool)
        }
        self._named_tokens = {name: _content(token) for name, token in named.items()}
        specials = [*named.values(), *(() if isinstance(extra, dict) else extra)]
        self._add_tokens(library, config.get("added_tokens_decoder") or {}, specials)

        self.vocab_size = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_ids = frozenset(self._controls.values())
        self.bos_id = self._id_of("bos_token", model_config)
        self.eos_id = self._id_of("eos_token", model_config)
        for name, id_ in (("bos_token", self.bos_id), ("eos_token", self.eos_id)):
            if id_ in self.special_ids:
                self._named_tokens.setdefault(name, added[id_].content)
        sample = self._tokenizer.encode("a")
        self.start_ids = tuple(sample.ids[: [*sample.special_tokens_mask, 0].index(0)])

        templates = config.get("chat_template") or {}
        if isinstance(templates, list):
            templates = {t["name"]: t["template"] for t in templates}
        self._templates = {"default": templates} if isinstance(templates, str) else templates
        self.chat_template = self._templates.get("default")

    def _add_tokens(self, library: Any, numbered: dict[str, Any], specials: list[Any]) -> None:
        """Those that only tokenizer_config.json has, in the order that transformers has."""
        tokens = {
            token.content: {name: getattr(token, name) for name in _TOKEN_OPTIONS}
            for token in self._tokenizer.get_added_tokens_decoder().values()
        }
        before = dict(tokens)
        tokens |= {numbered[id_]["content"]: numbered[id_] for id_ in sorted(numbered, key=int)}
        for token in specials:
            new = token if isinstance(token, dict) else {}
            tokens[_content(token)] = tokens.get(_content(token), new) | {"special": True}
        changed = []
        for content, token in tokens.items():
            options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
            if options != before.get(content):
                changed.append(library.AddedToken(content, **options))
        self._tokenizer.add_tokens(changed)

    def _id_of(self, name: str, model_config: dict[str, Any]) -> int | None:
        """GPT-2's tokenizer files name no tokens; its config.json has their ids."""
        if name in self._named_tokens:
            id_: int | None = self._tokenizer.token_to_id(self._named_tokens[name])
            return id_
        return next(iter(token_ids(f"{name}_id", model_config.get(f"{name}_id"))), None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _utf8(text)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode(_listed(ids), skip_special_tokens=skip_special_tokens)
        return text

    def _encode_batch(self, texts: Sequence[str]) -> list[tuple[list[int], list[Span]]]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        for n, text in enumerate(texts):
            if MARK in text:
                encodings[n] = self._unmarking.encode(text, add_special_tokens=False)
        return [(encoding.ids, encoding.offsets) for encoding in encodings]

    @cached_property
    def _unmarking(self) -> Any:
        """A copy that finds the control tokens first, and then removes the marks in the others."""
        definition = json.loads(self._tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        steps = [step for step in (unmark, definition["normalizer"]) if step]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]
        return type(self._tokenizer).from_str(json.dumps(definition))

    def __getstate__(self) -> dict[str, Any]:
        """Another process has another mark."""
        return {name: v for name, v in super().__getstate__().items() if name != "_unmarking"}

    def _own_files(self) -> dict[str, bytes]:
        return self._files


def _content(token: Any) -> str:
    content = token["content"] if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise TypeError
    return content


def load_tokenizer(name_or_folder: Name) -> Tokenizer:
    """The tokenizer of a model in a folder or on Hugging Face, from its tokenizer.json.

    An adapter that has none of its own has its base model's.
    """
    source = locate(name_or_folder)
    if not source.find("tokenizer.json") and is_adapter(source):
        with base_of(source) as base:
            return _tokenizer_in(base)
    return _tokenizer_in(source)


def _tokenizer_in(source: Source) -> Tokenizer:
    if not source.find("tokenizer.json") and is_from_timm(read_json(source.find("config.json"))):
        raise FormatError(f"{source.name} is an image model, and a language model is needed")
    if _is_plain_bytes(source):  # which needs no extra
        return ByteTokenizer()
    tokenizer = PretrainedTokenizer(source)
    source.check_unchanged()
    return tokenizer


def _is_plain_bytes(source: Source) -> bool:
    return (
        read_json(source.get("tokenizer.json")) == _byte_level_definition()
        and not source.find(_TEMPLATE)
        and read_json(source.find("tokenizer_config.json")).keys() <= {"tokenizer_class"}
    )
