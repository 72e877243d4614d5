"""A LoRA step on Llama 3.1 8B with random weights: 1 x 8192 in bf16, every block recomputed.

As a command, it prints what a dry run counts for that step, in bf16 and in nf4.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gputensor as gt
from gputensor import nn
from gputensor.models import Llama, LlamaConfig
from gputensor.tensors.dry_runs import DryRunReport

TOKENS, RANK, ALPHA = 8192, 16, 32

LLAMA_8B = LlamaConfig(
    vocab_size=128256,
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=TOKENS,
    rope_theta=500000.0,
)


def adapted(model: Llama, nf4: bool = False) -> Llama:
    if nf4:
        nn.quantize_nf4(model)
    return gt.models.recompute(nn.add_lora(model, rank=RANK, alpha=ALPHA))


def step_of(model: Llama, lr: float) -> Callable[[gt.IntTensor, gt.IntTensor], gt.FloatTensor]:
    optimizer = gt.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)

    @gt.compile
    def step(ids: gt.IntTensor, targets: gt.IntTensor) -> gt.FloatTensor:
        loss = model.loss(ids, targets)
        grads = loss.backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        return loss

    return step


def counted(gpu: str, nf4: bool, layers: int = LLAMA_8B.num_hidden_layers) -> DryRunReport:
    """Of a warm step."""
    with gt.dry_run(gpu) as report:
        with nn.meta_parameters():
            model = adapted(Llama(replace(LLAMA_8B, num_hidden_layers=layers), gt.bf16), nf4)
        for tensor in model.state_dict().values():
            tensor.copy_(gt.zeros((), dtype=tensor.dtype))
        ids = gt.zeros((1, TOKENS), dtype=gt.i64)
        step = partial(step_of(model, 1e-4), ids, ids)
        step(), step()
        report.reset()
        step()
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", nargs="?", default="rtx4090")
    chosen = parser.parse_args().gpu
    for name in "bf16", "nf4":
        print(name, counted(chosen, name == "nf4"))
