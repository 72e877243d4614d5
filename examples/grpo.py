"""Group relative policy optimization (GRPO) of a chat model's LoRA adapters.

Run it with `python examples/grpo.py [--model NAME] [--data questions.jsonl]`. A record has a
`prompt`, as text or as messages, and an `answer`. Without a file, it practices sums.
Start by putting your own check in `reward`.
"""

import argparse
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gputensor as gt
from gputensor import nn

Model = gt.models.LanguageModel[Any]
Batch = tuple[gt.IntTensor, gt.IntTensor, gt.FloatTensor]  # ids, targets, each row's advantage

SUMS: list[dict[str, Any]] = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b}
    for a in range(2, 20)
    for b in range(2, 20)
]


def reward(completion: str, answer: object) -> float:
    """1 if the completion ends with the same number or word as the answer."""
    given, right = (
        re.findall(r"-?\d+(?:\.\d+)?|\w+", re.sub(r"(?<=\d),(?=\d{3})", "", text.lower()))[-1:]
        for text in (completion, str(answer))
    )
    return float(bool(right) and given == right)


def grpo_loss(model: Model, batch: Batch, beta: float) -> gt.FloatTensor:
    """The sum over the completions' tokens. Elsewhere both log probabilities are 0."""
    ids, targets, advantages = batch
    with gt.no_grad(), nn.disable_adapter(model):  # the reference shares the frozen weights
        reference = model.log_probs(ids, targets)
    log_probs = model.log_probs(ids, targets)
    # Samples serve one update, so this is 1 and needs no clipping. Only its gradient matters.
    ratio = (log_probs - log_probs.detach()).exp()
    kl = (reference - log_probs).expm1() - (reference - log_probs)
    return (beta * kl - ratio * advantages[:, None]).masked_fill(targets == -100, 0).sum()


def collate(
    prompts: list[list[int]], rows: list[list[int]], rewards: NDArray[np.float32], length: int
) -> Batch:
    """`rows` are prompts with their completions, and `rewards` is (groups, generations)."""
    spread = rewards.std(1, ddof=1, keepdims=True) + 1e-4
    advantages = (rewards - rewards.mean(1, keepdims=True)) / spread
    # One length, so that one compiled step serves all. Padding on the right needs no mask.
    ids, labels = np.zeros((len(rows), length), np.int64), np.full((len(rows), length), -100)
    for n, (prompt, row) in enumerate(zip(prompts, rows)):
        ids[n, : len(row)] = row
        labels[n, len(prompt) : len(row)] = row[len(prompt) :]
    inputs, targets = gt.tensor(ids[:, :-1]).into_int(), gt.tensor(labels[:, 1:]).into_int()
    return inputs, targets, gt.tensor(advantages.ravel()).into_float()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", help="JSON Lines, JSON, CSV or Parquet")
    parser.add_argument("--out", type=Path, default="grpo-adapter")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2, help="prompts in a step")
    parser.add_argument("--num-generations", type=int, default=8, help="samples for each prompt")
    parser.add_argument("--max-completion-length", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--beta", type=float, default=0.04, help="the weight of the KL penalty")
    args = parser.parse_args(argv)
    if args.num_generations < 2:
        parser.error("--num-generations must be at least 2, since samples are compared")
    args.out.mkdir(parents=True, exist_ok=True)
    if any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty; choose another --out")

    tokenizer = gt.models.load_tokenizer(args.model)
    tasks = [
        (tokenizer.apply_chat_template(r["prompt"], add_generation_prompt=True), r["answer"])
        for r in (gt.data.read_prompts(args.data, "answer") if args.data else SUMS)
    ]
    length = max(len(prompt) for prompt, _ in tasks) + args.max_completion_length
    size = min(args.batch_size, len(tasks))
    loader = gt.data.DataLoader(tasks, size, shuffle=True, drop_last=True, collate_fn=list)

    gt.manual_seed(0)
    model = gt.models.load(args.model, gt.f32 if gt.default_device().type == "cpu" else gt.bf16)
    nn.add_lora(model, rank=16, alpha=32).train()
    for layer in model.children():  # dropout would score another policy than the one that sampled
        layer.eval()
    stop_ids = [id_ for id_ in (*model.stop_ids, tokenizer.chat_end_id) if id_ is not None]

    def rollout(step: int) -> Batch:
        group = [task for task in loader.batch(step) for _ in range(args.num_generations)]
        prompts = [prompt for prompt, _ in group]
        rows = model.generate(prompts, args.max_completion_length, 1.0, stop_ids=stop_ids)
        texts = [tokenizer.decode(row[len(p) :], True) for p, row in zip(prompts, rows)]
        rewards = np.array([reward(t, answer) for t, (_, answer) in zip(texts, group)], np.float32)
        print(f"step {step}: reward {rewards.mean():.3f}, such as {texts[0]!r}", flush=True)
        return collate(prompts, rows, rewards.reshape(-1, args.num_generations), length)

    trainer = gt.train.Trainer(
        model,
        partial(grpo_loss, beta=args.beta),
        gt.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.lr),
        normalize_by=lambda batch: batch[1] != -100,
        max_grad_norm=1.0,
    )
    with suppress(gt.train.Stopped):  # after Ctrl-C, keep what was learned
        trainer.fit(rollout, args.steps, progress=False)
    gt.models.save_adapter(model, args.out, base=args.model)
    print(f"saved {args.out}")


if __name__ == "__main__":
    main()
