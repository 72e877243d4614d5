"""Language models in bf16 beside PyTorch's. On the emulator they are tiny, and it uses its CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as torch_functional
import transformers

import gputensor as gt
from benchmarks import reference_step
from benchmarks.timing import Workload, check_close, to_torch
from gputensor.models import GPT2Config, Llama, LlamaConfig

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
_TINY_LLAMA = LlamaConfig(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    tie_word_embeddings=True,
)


def reference_training(device: str, compiled: bool) -> Workload:
    """The peer has f32 weights under autocast, flash attention and fused AdamW."""
    tiny = device == "emulated"
    config = reference_step.config(1, 33, 16, 1) if tiny else reference_step.config()
    shape = (2, 8) if tiny else (reference_step.BATCH, reference_step.CONTEXT)
    with gt.Device(device):
        model = gt.models.GPT2(config, dtype=gt.bf16)
        batch = [gt.randint(0, config.vocab_size, shape) for _ in range(2)]
    weights = {
        name: to_torch(weight, device, torch.float32).requires_grad_()
        for name, weight in model.named_parameters()
    }
    loss_of: Callable[..., torch.Tensor] = partial(_gpt2_loss, config, weights)
    lr = 1e-3 if tiny else 1e-4  # the loss must fall steadily, by far more than bf16's rounding
    step = reference_step.step_of(model, lr)
    if compiled:
        step = gt.compile(step)
        loss_of = torch.compile(loss_of, backend="eager" if tiny else "inductor")
    their_batch = [to_torch(ids, device) for ids in batch]
    optimizer = torch.optim.AdamW(weights.values(), lr, fused=True)

    def theirs() -> torch.Tensor:
        with torch.autocast(their_batch[0].device.type, torch.bfloat16):
            loss = loss_of(*their_batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    # How far the loss falls shows the gradients and the updates.
    ours = partial(step, *batch)
    first, *_, last = [(ours().detach(), theirs()) for _ in range(4)]
    check_close(first[0], first[1], 5e-3)
    check_close(first[0] - last[0], first[1] - last[1], 0.1)
    return Workload(ours, theirs)


def _gpt2_loss(config: GPT2Config, weights: dict[str, Any], ids: Any, targets: Any) -> torch.Tensor:
    def linear(name: str, x: Any) -> Any:
        return torch_functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: Any) -> Any:
        affine = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return torch_functional.layer_norm(x, x.shape[-1:], *affine)

    table = weights["wte.weight"]
    x = torch_functional.embedding(ids, table) + weights["wpe.weight"][: ids.shape[1]]
    for layer in range(config.n_layer):
        block = f"h.{layer}"
        joined = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = (t.unflatten(2, (config.n_head, -1)).transpose(1, 2) for t in joined.chunk(3, 2))
        mixed = torch_functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{block}.attn.c_proj", mixed.transpose(1, 2).flatten(2))
        inner = linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x = x + linear(f"{block}.mlp.c_proj", torch_functional.gelu(inner, approximate="tanh"))
    logits = torch_functional.linear(norm("ln_f", x), table)
    return torch_functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def decoding(device: str) -> Workload:
    """Greedy `generate` at batch 1. In bf16 the choices may part, so logits are compared."""
    config, count = (_TINY_LLAMA, 4) if device == "emulated" else (SMOLLM2, NEW_TOKENS)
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
