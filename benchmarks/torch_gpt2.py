"""The reference step in PyTorch, with all that makes it faster there and leaves the loss the same.

- The vocabulary is padded, or cuBLAS would take its unaligned kernels for the logits.
- Weights are f32 and are cast as they are used. Autocast would keep the residual stream in f32.
- AdamW is fused, and applies the clip factor itself.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import op_seconds
from gputensor.models import GPT2Config

BACKENDS = {"flash": [SDPBackend.FLASH_ATTENTION], "cuDNN": [SDPBackend.CUDNN_ATTENTION]}
# For a device that has neither, or with options that neither takes.
_OTHER_BACKENDS = {"memory-efficient or math": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]}
_VOCABULARY_MULTIPLE = 128


def attention(backend: str, q: Any, k: Any, v: Any, dropout: float = 0.0) -> torch.Tensor:
    # Compiled code must choose in here: the key of PyTorch's cache lacks a choice made outside.
    with sdpa_kernel((BACKENDS | _OTHER_BACKENDS)[backend]):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)


def attention_seconds(config: GPT2Config, ids: torch.Tensor, device: str) -> dict[str, float]:
    """One layer's attention with backward, on each backend that can run it. The fastest leads."""
    shape = (*ids.shape, 3 * config.n_embd)
    joined = torch.randn(shape, dtype=torch.bfloat16, device=ids.device)
    q, k, v = (each.requires_grad_() for each in _heads(joined, config))
    seed = torch.randn_like(q)

    def work(backend: str) -> None:
        torch.autograd.grad(attention(backend, q, k, v, config.attn_pdrop), (q, k, v), seed)

    def runs(backend: str) -> bool:
        try:
            work(backend)
        except RuntimeError as error:
            print(f"PyTorch's {backend} attention does not run here: {error}")
            return False
        return True

    names = [*filter(runs, BACKENDS)] or [*_OTHER_BACKENDS]
    seconds = op_seconds([partial(work, name) for name in names], device)
    return dict(sorted(zip(names, seconds), key=lambda pair: pair[1]))


def training_step(
    config: GPT2Config,
    start: Mapping[str, torch.Tensor],
    lr: float,
    backend: str,
    compiling: Mapping[str, Any] | None,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """It trains a copy of `start`, our f32 weights. `compiling` has options for `torch.compile`."""
    padding = -config.vocab_size % _VOCABULARY_MULTIPLE
    table = F.pad(start["wte.weight"], (0, 0, 0, padding))
    # As Parameters, CUDA graphs read them in place.
    weights = {k: torch.nn.Parameter(v.clone()) for k, v in {**start, "wte.weight": table}.items()}
    # The padding's probability and gradient are exactly 0.
    bias = F.pad(table.new_zeros(config.vocab_size), (0, padding), value=-1e4).bfloat16()
    loss_of: Callable[..., torch.Tensor] = partial(_loss, config, weights, bias, backend)
    if compiling is not None:
        loss_of = torch.compile(loss_of, fullgraph=True, dynamic=False, **compiling)
    optimizer: Any = torch.optim.AdamW(weights.values(), lr, fused=True)

    def step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        loss = loss_of(ids, targets)
        torch.autograd.backward(loss)
        gradients: list[Any] = [weight.grad for weight in weights.values()]
        # The fused kernel divides by this, as it does for a GradScaler.
        optimizer.grad_scale = torch.nn.utils.get_total_norm(gradients).clamp(min=1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().clone()  # a graph's next replay overwrites its results

    return step


def _heads(joined: torch.Tensor, config: GPT2Config) -> list[torch.Tensor]:
    return [x.view(*x.shape[:2], config.n_head, -1).transpose(1, 2) for x in joined.chunk(3, 2)]


def _loss(
    config: GPT2Config, weights: dict[str, Any], bias: Any, backend: str, ids: Any, targets: Any
) -> torch.Tensor:
    def halves(name: str) -> tuple[Any, Any]:
        return weights[f"{name}.weight"].bfloat16(), weights[f"{name}.bias"].bfloat16()

    def linear(name: str, x: Any) -> Any:
        return F.linear(x, *halves(name))

    def norm(name: str, x: Any) -> Any:
        return F.layer_norm(x, x.shape[-1:], *halves(name), config.layer_norm_epsilon)

    table = weights["wte.weight"]
    x = (F.embedding(ids, table) + weights["wpe.weight"][: ids.shape[1]]).bfloat16()
    x = F.dropout(x, config.embd_pdrop)
    for layer in range(config.n_layer):
        block = f"h.{layer}"
        q, k, v = _heads(linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)), config)
        mixed = attention(backend, q, k, v, config.attn_pdrop).transpose(1, 2).flatten(2)
        x = x + F.dropout(linear(f"{block}.attn.c_proj", mixed), config.resid_pdrop)
        inner = F.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)), approximate="tanh")
        x = x + F.dropout(linear(f"{block}.mlp.c_proj", inner), config.resid_pdrop)
    logits = F.linear(norm("ln_f", x).flatten(0, 1), table.bfloat16(), bias)
    if torch.compiler.is_compiling():  # free when fused; in eager code it would triple the bytes
        logits = logits.float()
    return F.cross_entropy(logits, targets.flatten(), reduction="none").float().mean()
