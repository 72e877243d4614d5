"""`--preview`: examples as the model will see them."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby

from gputensor.cli.generate import show
from gputensor.data import Example
from gputensor.data.examples import IGNORED
from gputensor.models import Tokenizer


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
