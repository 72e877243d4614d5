"""`--preview`: examples as the model will see them."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

from gputensor.cli import settings
from gputensor.cli.generate import show
from gputensor.core.device import Device
from gputensor.data import Example, preview
from gputensor.data.examples import IGNORED
from gputensor.models import ByteTokenizer, Tokenizer, load_tokenizer
from gputensor.train.recipe import outline_of
from gputensor.train.run_data import longest_example


def run(arguments: argparse.Namespace) -> int:
    """It reads the model's config and tokenizer, and no more of the data than it shows."""
    asked, inputs = settings.asked(arguments), settings.inputs(arguments)
    outline, chosen = outline_of(settings.for_new_run(arguments, Device("cpu")), asked)
    tokenizer = load_tokenizer(chosen.model) if chosen.model else ByteTokenizer()
    examples, notes = preview(
        inputs.files,
        tokenizer,
        longest_example(chosen, asked, outline.max_positions),
        arguments.preview,
        text_field=chosen.text_field,
        exclude=inputs.excluded(),
        window=chosen.context,
    )
    show_examples(examples, tokenizer, arguments.json)
    for note in notes:
        show([f"gputensor: note: {note}"], sys.stderr)
    return 0


def show_examples(
    examples: Iterable[tuple[str, Example]], tokenizer: Tokenizer, as_json: bool
) -> None:
    for where, (ids, labels) in examples:
        if as_json:
            print(json.dumps({"ids": ids.tolist(), "labels": labels.tolist()}))
            continue
        trained = (labels[1:] != IGNORED).sum()
        show([f"--- {where}: {len(ids):,} tokens, {trained:,} trained, between [[ and ]]"])
        show(_marked(ids.tolist(), labels.tolist(), tokenizer))


def _marked(ids: list[int], labels: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    end, shown = 0, 0
    for is_trained, run in groupby(label != IGNORED for label in labels):
        end += len(list(run))
        text = tokenizer.decode(ids[:end])  # a token's text can depend on what precedes it
        yield f"[[{text[shown:]}]]" if is_trained else text[shown:]
        shown = len(text)
