"""Whole models on the CPU, in f32, beside transformers' on PyTorch.

Each function builds a workload for both, checks that they agree, and gives back warm callables.
OMP_NUM_THREADS sets the threads of both.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as torch_functional

import gputensor as gt
from benchmarks.timing import Workload
from gputensor.cli import settings
from gputensor.data.windows import shifted
from gputensor.train.recipe import Settings, new_model, new_trainer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = gt.Device("cpu")


def default_training(*, compiled: bool = True) -> Workload:
    """A step of `gputensor train` with no flags."""
    chosen = settings.for_new_run(argparse.Namespace(), CPU)
    return _training(new_model(chosen, CPU), chosen, compiled)


def smollm2_training(*, compiled: bool = True, name: str = SMOLLM2) -> Workload:
    """A step of `gputensor train --model` on 4 x 128 tokens. The two sides take about 6 GB."""
    chosen = settings.for_new_run(argparse.Namespace(model=name, batch=4, context=128), CPU)
    return _training(new_model(chosen, CPU), chosen, compiled)


def smollm2_decoding(*, new_tokens: int = 32, name: str = SMOLLM2) -> Workload:
    """Greedy `generate` from a prompt of 8 tokens. Each of our calls traces its step anew."""
    model = gt.models.load(name, gt.f32, CPU)
    peer = _peer_of(model).eval()
    peer.generation_config.eos_token_id = None
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, 8)).tolist()
    their_prompt = torch.tensor(prompt)
    options = {"attention_mask": torch.ones_like(their_prompt), "do_sample": False}
    workload = Workload(
        lambda: model.generate(prompt, new_tokens, stop_ids=()),
        lambda: peer.generate(their_prompt, max_new_tokens=new_tokens, **options).tolist(),
    )
    if (ours := workload.ours()) != (theirs := workload.theirs()):
        raise ArithmeticError(f"we generate {ours}, and transformers {theirs}")
    return workload


def _peer_of(model: Any) -> Any:
    """transformers' Llama with a copy of the weights."""
    import transformers  # here, so that the other suites run without it

    peer = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(model.config.to_dict()))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            owner = peer if name.startswith("lm_head") else peer.model
            owner.get_parameter(name).copy_(torch.from_numpy(parameter.detach().numpy()))
    return peer


def _training(model: Any, chosen: Settings, compiled: bool) -> Workload:
    chosen = replace(chosen, warmup_share=0.0, final_lr_share=1.0)  # a constant learning rate
    shape = (chosen.batch, chosen.context + 1)
    windows = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
    theirs = _peer_step(_peer_of(model).train(), chosen, windows)
    trainer = new_trainer(model, chosen, compiled=compiled)
    workload = Workload(
        lambda: trainer.take_step(0, lambda _: shifted(windows, CPU)).item(), theirs
    )
    # Each later loss shows the gradients and the update before it.
    losses = np.array([(workload.ours(), workload.theirs()) for _ in range(3)])
    if not np.allclose(losses[:, 0], losses[:, 1], rtol=1e-3, atol=0):
        raise ArithmeticError(f"our losses differ from PyTorch's: {losses.tolist()}")
    return workload


def _peer_step(peer: Any, chosen: Settings, windows: Any) -> Callable[[], float]:
    """Eager, with PyTorch's fastest AdamW."""
    parameters = list(peer.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups, chosen.lr, chosen.betas, weight_decay=chosen.weight_decay, fused=True
    )

    def step() -> float:
        ids, targets = torch.tensor(windows[:, :-1]), torch.tensor(windows[:, 1:])
        logits = peer(ids, use_cache=False).logits
        loss = torch_functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(parameters, chosen.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "default_training": default_training,
    "smollm2_training": smollm2_training,
    "smollm2_decoding": smollm2_decoding,
}
