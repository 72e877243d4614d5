"""Language models in bf16 beside PyTorch's. On the emulator they are tiny, and it uses its CPU."""

import math
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import gputensor as gt
from benchmarks import reference_step, torch_gpt2
from benchmarks.timing import Workload, check_close, to_torch
from gputensor.models import GPT2, Llama, LlamaConfig

NEW_TOKENS = 256

# SmolLM2-135M's sizes. The weights are random, since a GPU host may have no network.
SMOLLM2 = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
TINY_LLAMA = LlamaConfig(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    tie_word_embeddings=True,
)


def reference_model(device: str, dropout: float = 0.0) -> tuple[GPT2, list[gt.IntTensor]]:
    """The model, and a batch of ids and targets."""
    tiny = device == "emulated"
    config = reference_step.config(1, 33, 16, 1) if tiny else reference_step.config()
    config = replace(config, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout)
    shape = (2, 8) if tiny else (reference_step.BATCH, reference_step.CONTEXT)
    with gt.Device(device):
        model = GPT2(config, dtype=gt.bf16)
        return model, [gt.randint(0, config.vocab_size, shape) for _ in range(2)]


def reference_training(device: str, mode: str | None, dropout: float = 0.0) -> tuple[Workload, str]:
    """Both steps, and how the peer's attention runs. `mode` is `torch.compile`'s; None is eager."""
    tiny = device == "emulated"
    model, batch = reference_model(device, dropout)
    start = {name: to_torch(x, device, torch.float32) for name, x in model.named_parameters()}
    their_batch = [to_torch(ids, device) for ids in batch]
    lr = 1e-3 if tiny else 1e-4  # the loss must fall steadily, by far more than bf16's rounding
    step = reference_step.step_of(model, lr)
    ours = partial(gt.compile(step) if mode else step, *batch)
    our_losses = [ours().item() for _ in range(4)]

    torch.manual_seed(0)
    compiling = ({"backend": "eager"} if tiny else {"mode": mode}) if mode else None
    seconds = torch_gpt2.attention_seconds(model.config, their_batch[0], device)
    times = ", ".join(f"{name} {spent * 1e6:.0f} µs" for name, spent in seconds.items())
    failed = ""
    for backend in seconds:
        peer = torch_gpt2.training_step(model.config, start, lr, backend, compiling)
        theirs = partial(peer, *their_batch)
        try:
            their_losses = [theirs().item() for _ in range(4)]
        except RuntimeError:
            if backend == list(seconds)[-1]:
                raise
            traceback.print_exc()
            failed = f"; the step failed with {backend}"
        else:
            break
    # The two draw other dropout masks, which move a token's loss by less than the logits' spread.
    spread = model.config.initializer_range * math.sqrt(model.config.n_embd)
    noise = 5 * spread / math.sqrt(batch[0].numel()) if dropout else 0
    check_falls_alike(our_losses, their_losses, noise)
    return Workload(ours, theirs), f"{backend} attention (one layer: {times}{failed})"


def check_falls_alike(
    ours: list[float], theirs: list[float], noise: float = 0, share: float = 0.1
) -> None:
    """How far the loss falls shows the gradients and the updates."""
    starts_alike = math.isclose(ours[0], theirs[0], rel_tol=5e-3, abs_tol=noise)
    falls = (losses[0] - losses[-1] for losses in (ours, theirs))
    if not (starts_alike and math.isclose(*falls, rel_tol=share, abs_tol=noise)):
        raise ArithmeticError(f"our losses are {ours}, and PyTorch's {theirs}")


def decoding(device: str) -> Workload:
    """Greedy `generate` at batch 1. In bf16 the choices may part, so logits are compared."""
    import transformers  # here, so that the other cases run without it

    config, count = (TINY_LLAMA, 4) if device == "emulated" else (SMOLLM2, NEW_TOKENS)
    model = Llama(config, dtype=gt.bf16, device=device).eval()
    prompt = gt.randint(0, config.vocab_size, (1, 8), device=device)
    their_prompt = to_torch(prompt, device)
    options = config.to_dict() | {"eos_token_id": None}
    factory: Any = transformers.AutoModelForCausalLM
    peer = factory.from_config(transformers.LlamaConfig.from_dict(options), dtype=torch.bfloat16)
    peer.model.load_state_dict({k: to_torch(v, "cpu") for k, v in model.state_dict().items()})
    peer.to(their_prompt.device).eval()
    mask = torch.ones_like(their_prompt)
    ours = partial(model.generate, prompt, count, stop_ids=())
    theirs = partial(peer.generate, their_prompt, attention_mask=mask, max_new_tokens=count)

    ids = ours()
    with gt.no_grad(), torch.no_grad():
        logits = peer(to_torch(ids, device)).logits[0].float()
        check_close(model(ids)[0], logits, 0.1)
    chosen = logits[7:-1].gather(1, to_torch(ids, device)[0, 8:, None])[:, 0]
    if (logits[7:-1].amax(1) - chosen).max() > 0.5 * logits.std() or theirs().shape != ids.shape:
        raise ArithmeticError("the tokens that we generate are not transformers' likeliest")
    return Workload(ours, theirs)
