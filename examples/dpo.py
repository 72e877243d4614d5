"""Direct preference optimization (DPO) of a chat model's LoRA adapters.

Run it with `python examples/dpo.py [--model NAME] [--data pairs.jsonl]`. A record has `prompt`,
`chosen` and `rejected`, as text or as messages. Without a file, it learns to prefer short answers.
"""

import argparse
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

Model = gt.models.LanguageModel[Any]
Batch = tuple[gt.IntTensor, gt.IntTensor]  # ids and targets, each (pairs, 2, length)
Tokens = dict[str, list[int]]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
CAPITALS |= {"Italy": "Rome", "Kenya": "Nairobi", "Norway": "Oslo", "Cuba": "Havana"}
PAIRS = [
    {
        "prompt": [{"role": "user", "content": f"What is the capital of {country}?"}],
        "chosen": [{"role": "assistant", "content": f"{city}."}],
        "rejected": [{"role": "assistant", "content": f"The capital of {country} is {city}."}],
    }
    for country, city in CAPITALS.items()
]


def score(model: Model, batch: Batch) -> tuple[gt.FloatTensor, gt.FloatTensor]:
    """For each pair: how much more than the reference policy the model prefers the chosen answer,
    and that answer's mean negative log probability."""
    ids, targets = (x.flatten(0, 1) for x in batch)
    with gt.no_grad(), nn.disable_adapter(model):  # the reference shares the frozen weights
        reference = model.log_probs(ids, targets).sum(-1).reshape(-1, 2)
    policy = model.log_probs(ids, targets).sum(-1).reshape(-1, 2)
    log_ratios, lengths = policy - reference, (batch[1][:, 0] != -100).cast(gt.f32).sum(-1)
    return log_ratios[:, 0] - log_ratios[:, 1], -policy[:, 0] / lengths


def dpo_loss(model: Model, batch: Batch, beta: float, sft_weight: float) -> gt.FloatTensor:
    # The margin alone can grow while both answers get less likely, until the model writes neither.
    margins, chosen_nll = score(model, batch)
    return (sft_weight * chosen_nll - F.logsigmoid(beta * margins)).mean()


def tokenize(pair: dict[str, Any], tokenizer: gt.models.Tokenizer) -> list[Tokens]:
    chats = (pair["prompt"] + pair[side] for side in ("chosen", "rejected"))
    return [tokenizer.apply_chat_template(c, return_assistant_tokens_mask=True) for c in chats]


def collate(pairs: list[list[Tokens]], length: int) -> Batch:
    """Pads to one length, so one compiled step serves all. Padding on the right needs no mask."""
    ids: NDArray[np.int64] = np.zeros((len(pairs), 2, length), np.int64)
    labels = np.full_like(ids, -100)
    for row, pair in enumerate(pairs):
        for side, chat in enumerate(pair):
            tokens = chat["input_ids"]
            ids[row, side, : len(tokens)] = tokens
            labels[row, side, : len(tokens)] = np.where(chat["assistant_masks"], tokens, -100)
    return gt.tensor(ids[..., :-1]).into_int(), gt.tensor(labels[..., 1:]).into_int()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", help="JSON Lines, JSON, CSV or Parquet")
    parser.add_argument("--out", type=Path, default="dpo-adapter")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4, help="pairs in a step")
    parser.add_argument("--max-length", type=int, default=1024, help="longer pairs are left out")
    parser.add_argument("--lr", type=float, help="5e-5, or 5e-4 for the few built-in pairs")
    parser.add_argument("--beta", type=float, default=0.1, help="more stays nearer the reference")
    parser.add_argument("--sft-weight", type=float, default=1.0, help="0 gives plain DPO")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    if any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty; choose another --out")

    tokenizer = gt.models.load_tokenizer(args.model)
    records = gt.data.read_prompts(args.data, "chosen", "rejected") if args.data else PAIRS
    pairs = [tokenize(record, tokenizer) for record in records]
    fitting = [p for p in pairs if all(len(c["input_ids"]) <= args.max_length for c in p)]
    kept = [p for p in fitting if all(any(c["assistant_masks"]) for c in p)]
    too_long, empty = len(pairs) - len(fitting), len(fitting) - len(kept)
    print(f"{len(kept)} pairs; left out {too_long} over --max-length and {empty} with no answer")
    if not kept:
        parser.error("there are no pairs to train on")
    pad = partial(collate, length=max(len(chat["input_ids"]) for pair in kept for chat in pair))
    size = min(args.batch_size, len(kept))
    loader = gt.data.DataLoader(kept, size, shuffle=True, drop_last=True, collate_fn=pad)

    gt.manual_seed(0)
    model = gt.models.load(args.model, gt.f32 if gt.default_device().type == "cpu" else gt.bf16)
    nn.add_lora(model, rank=16, alpha=32).train()
    for layer in model.children():  # dropout would make the policy and its reference differ
        layer.eval()
    lr = (5e-5 if args.data else 5e-4) if args.lr is None else args.lr
    optimizer = gt.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    schedule = gt.optim.LinearSchedule(optimizer, args.steps)
    loss_fn = partial(dpo_loss, beta=args.beta, sft_weight=args.sft_weight)
    with suppress(gt.train.Stopped):  # after Ctrl-C, keep what was learned
        gt.train.Trainer(model, loss_fn, optimizer, schedule, max_grad_norm=1.0).fit(
            loader, args.steps
        )
    gt.models.save_adapter(model, args.out, base=args.model)

    with gt.no_grad():
        margin = args.beta * score(model, loader.batch(1))[0].mean().item()
    print(f"saved {args.out}; the first batch's reward margin went from 0 to {margin:.3f}")


if __name__ == "__main__":
    main()
