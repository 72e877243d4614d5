"""`gputensor eval`: a model's loss and perplexity on some data."""

import argparse
import json
import math
import sys

from tqdm import tqdm

from gputensor.cli import flags
from gputensor.cli.generate import add_model_arguments, model_and_tokenizer, show
from gputensor.core.dtypes import f64
from gputensor.core.errors import Error
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import ceil_div
from gputensor.data import prepare
from gputensor.train.recipe import check_context
from gputensor.train.run_data import LONGEST_CONTEXT, Inputs, snug_context

_BATCH_TOKENS = 2048
_LARGEST_LOSS = math.log(sys.float_info.max)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print the mean loss of the tokens that `train` would train on."
    add = parser.add_argument
    add("files", nargs="+", type=flags.path, metavar="DATA", help="files, folders, or -")
    add_model_arguments(parser)
    add("--text-field", metavar="NAME", help="the column of the records to use")
    add("--context", type=flags.count, metavar="N", help="tokens a sequence (default: up to 2048)")
    add("--batch", type=flags.batch, metavar="N", help="sequences at once (default: 2048 tokens)")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    inputs, field = Inputs(arguments.files), arguments.text_field
    inputs.check(field)
    loaded, tokenizer = model_and_tokenizer(arguments)
    model = loaded()
    context = arguments.context or min(LONGEST_CONTEXT, model.max_positions)
    check_context(context, model.max_positions, arguments.model)
    options = {"text_field": field, "vocab_size": model.config.vocab_size}
    data = prepare(inputs.files, tokenizer, context, exclude=inputs.excluded(), **options)
    for note in data.summary.notes:
        show([f"gputensor: note: {note}"], sys.stderr)
    # Padding changes no result, so there need be little.
    data.context = (
        snug_context([data], context) if len(data) else min(context, data.summary.targets)
    )
    rows = ceil_div(data.summary.tokens, data.context)
    rows = arguments.batch or max(min(_BATCH_TOKENS // data.context, rows), 1)
    total = 0.0
    with no_grad():
        for ids, targets, positions in tqdm(
            data.evaluation(rows, device=model.device), unit="batch", delay=5, disable=None
        ):
            # Unlike `loss`, these have no auxiliary term, which would be no part of a perplexity.
            total -= model.log_probs(ids, targets, position_ids=positions).to(f64).sum().item()
    tokens = data.summary.targets
    if not (loss := total / tokens) < _LARGEST_LOSS:
        raise Error(f"the loss is {loss}; the model is broken, or needs a wider --dtype")
    if arguments.json:
        print(json.dumps({"loss": loss, "perplexity": math.exp(loss), "tokens": tokens}))
    else:
        print(f"Loss {loss:.4f} and perplexity {math.exp(loss):,.2f}, over {tokens:,} tokens")
    return 0
