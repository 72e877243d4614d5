"""`gputensor generate`: continues a prompt, and prints the text as it comes."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from gputensor.cli import flags
from gputensor.core.device import usable_device
from gputensor.data.corpus import started
from gputensor.models import LanguageModel, load
from gputensor.models.language_model import continuation
from gputensor.models.source import locate, read_json
from gputensor.models.tokenizer import Tokenizer, load_tokenizer
from gputensor.ops.generator import Generator
from gputensor.train.checkpoints import RunFolder
from gputensor.train.recipe import TUNED_ON_CHATS, UsageError

# A terminal would obey these, also behind `tee` or `ssh`. Most have a picture in Unicode.
_PICTURES = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"}
_PICTURES |= dict.fromkeys(range(0x7F, 0xA0), ord("\N{REPLACEMENT CHARACTER}"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print a prompt and its continuation or, in a chat, the answer alone."
    add = parser.add_argument
    add("prompt", metavar="PROMPT")
    add_model_arguments(parser)
    add("--chat", action=argparse.BooleanOptionalAction, help="put the prompt in the model's chat "
        "template (default: if `train` tuned it on chats)")  # fmt: skip
    add("--max-new-tokens", type=flags.count, default=200, metavar="N", help="(default: 200)")
    add("--temperature", type=flags.not_negative, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-k", type=flags.count, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=flags.probability, metavar="P", help="or from those that hold this share")
    add("--seed", type=flags.seed, metavar="N", help="repeat a sample (default: a new one)")
    flags.add_eager(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, type=flags.name, metavar="NAME_OR_FOLDER", help="or an adapter")
    flags.add_device(parser)
    add("--dtype", type=flags.float_dtype, help="(default: the model's own; f32 on the CPU)")


def model_and_tokenizer(
    arguments: argparse.Namespace,
) -> tuple[Callable[[], LanguageModel[Any]], Tokenizer]:
    """The model is loaded when it is called for, after any quicker checks."""
    device, name = usable_device(arguments.device), arguments.model
    RunFolder(Path(name)).check_finished()
    tokenizer = load_tokenizer(name)
    # NumPy has no half-precision arithmetic, so halves would be widened again for every token.
    dtype = arguments.dtype or ("f32" if device.type == "cpu" else None)
    return partial(load, name, dtype, device, expect=LanguageModel), tokenizer


def run(arguments: argparse.Namespace) -> int:
    loaded, tokenizer = model_and_tokenizer(arguments)
    if arguments.chat is None:
        generation = read_json(locate(arguments.model).find("generation_config.json"))
        arguments.chat = bool(generation.get(TUNED_ON_CHATS))
    if arguments.chat:
        messages = [{"role": "user", "content": arguments.prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    else:
        text = tokenizer.encode(arguments.prompt, add_special_tokens=False)
        prompt = started(text, tokenizer.start_ids)
    if not prompt:
        if tokenizer.bos_id is None:
            raise UsageError("the prompt is empty, and this model has no token to start a text")
        prompt = [tokenizer.bos_id]
    model = loaded()
    if len(prompt) >= model.max_positions:
        raise UsageError(
            f"the prompt has {len(prompt)} tokens, which leaves none of the model's "
            f"{model.max_positions} positions for new ones; shorten it"
        )
    # Training teaches the tokenizer's end, which a model's own files do not always name.
    taught = tokenizer.chat_end_id if arguments.chat else tokenizer.eos_id
    ids = continuation(
        model,
        prompt,
        arguments.max_new_tokens,
        arguments.temperature,
        Generator(arguments.seed),
        stop_ids=model.stop_ids if taught is None else (*model.stop_ids, taught),
        compiled=not arguments.eager,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
    )
    echo = [] if arguments.chat else [arguments.prompt]
    show(chain(echo, tokenizer.decode_stream(ids, prompt)))
    return 0


def show(pieces: Iterable[str], file: TextIO | None = None) -> None:
    for piece in pieces:
        print(visible(piece), end="", flush=True, file=file)
    print(file=file)


def visible(text: str) -> str:
    return text.translate(_PICTURES)
