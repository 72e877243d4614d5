"""The reference step with transformers' GPT-2 imported, beside ours, in dry runs for an H100.

python -m benchmarks.imported_step
"""

from typing import Any

import torch
import transformers

import gputensor as gt
from benchmarks import reference_step
from benchmarks.reference_step import BATCH, CONTEXT


def counts(has_loss: bool = True) -> dict[str, float]:
    """With `has_loss` the model gets the labels, and otherwise the loss is taken of its logits."""
    options: dict[str, Any] = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    with torch.device("meta"):
        model: Any = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(use_cache=False, **options)
        )
        ids = torch.zeros(BATCH, CONTEXT, dtype=torch.long)

    def build() -> tuple[reference_step.Step, list[gt.IntTensor]]:
        imported = gt.from_torch(model.bfloat16(), (ids,), {"labels": ids} if has_loss else {})

        def loss(ids: gt.IntTensor, targets: gt.IntTensor) -> Any:
            if has_loss:
                return imported(ids, labels=targets).loss
            logits = imported(ids).logits
            return gt.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

        batch = [gt.randint(0, model.config.vocab_size, (BATCH, CONTEXT)) for _ in range(2)]
        return reference_step.step_of(imported, loss=loss), batch

    return reference_step.counts("compiled", build)


if __name__ == "__main__":
    rows = {
        "ours": reference_step.counts("compiled"),
        "imported": counts(),
        "imported, loss outside": counts(False),
    }
    for name, row in rows.items():
        print(
            f"{name}: {row['bytes moved'] / 1e9:.1f} GB moved, {row['peak memory'] / 1e9:.1f} GB "
            f"peak, {row['launches']} launches, an estimated {row['estimated time'] * 1e3:.1f} ms"
        )
