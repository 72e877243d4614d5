"""The LoRA step beside transformers with peft, compiled. On the emulator the model is tiny."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import gputensor as gt
from benchmarks import lora_step
from benchmarks.gpu_models import TINY_LLAMA, check_falls_alike
from benchmarks.results import Result
from benchmarks.timing import median_seconds, to_torch
from gputensor.models import Llama

NAME = "Llama 3.1 8B, LoRA step"
_PEER = "transformers with peft, compiled"
_CHECKED_STEPS = 4


def results(device: str) -> Iterator[Result]:
    """Both sides recompute every block, and start from the same weights and adapters."""
    tiny = device == "emulated"
    config, tokens = (TINY_LLAMA, 8) if tiny else (lora_step.LLAMA_8B, lora_step.TOKENS)
    lr = 1e-2 if tiny else 1e-3  # the loss must fall steadily, by far more than bf16's rounding
    memory = gt.Device(device)._memory
    memory.peak = memory.held()
    with gt.Device(device):
        model = lora_step.adapted(Llama(config, gt.bf16))
        batch = [gt.randint(0, config.vocab_size, (1, tokens)) for _ in range(2)]
    missing = [name for name in ("transformers", "peft") if not find_spec(name)]
    steps: list[Callable[[], Any]] = [partial(lora_step.step_of(model, lr), *batch)]
    if not missing:
        steps.append(partial(_their_step(model, device, lr), *(to_torch(x, device) for x in batch)))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    ours, *theirs = ([step().item() for _ in range(_CHECKED_STEPS)] for step in steps)
    if theirs:
        # peft adds the update to a rounded product, which loses some of it while it is small.
        check_falls_alike(ours, theirs[0], share=0.3)
    elif not ours[-1] < ours[0]:
        raise ArithmeticError(f"our losses are {ours}, which do not fall")
    seconds, *their_seconds = median_seconds(steps, device, repeats=1 if tiny else 5, seconds=0)

    peer = f"{' and '.join(missing)} not installed" if missing else _PEER
    their_time = their_seconds[0] if their_seconds else None
    their_peak = torch.cuda.max_memory_allocated() if their_seconds and not tiny else None
    yield Result(NAME, seconds, their_time, peer, 1 / 1.5, note=f"{tokens / seconds:,.0f} tokens/s")
    yield Result(f"{NAME}: peak memory", memory.peak, their_peak, peer, 0.5, "B")


def _their_step(model: Llama, device: str, lr: float) -> Callable[..., torch.Tensor]:
    """As TRL runs it: adapters in f32, under autocast."""
    import peft
    import transformers

    place = "cuda" if device == "cuda" else "cpu"
    config = transformers.LlamaConfig.from_dict(model.config.to_dict() | {"use_cache": False})
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device(place):
        base = factory.from_config(config, dtype=torch.bfloat16)
    ours = model.state_dict()
    for key, parameter in base.named_parameters():
        name = key.removeprefix("model.")
        weight = ours.get(name.replace(".weight", ".base_layer.weight"), ours.get(name))
        parameter.detach().copy_(to_torch(weight, device))
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    with tempfile.TemporaryDirectory() as folder:
        gt.models.save_adapter(model, folder)
        peer = peft.PeftModel.from_pretrained(base, folder, is_trainable=True, torch_device=place)
    trained = [p for p in peer.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, fused=True)

    def logits_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = base.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, targets.flatten())

    # Block by block, so that all share one compilation and the stage ends in minutes.
    backend = "inductor" if device == "cuda" else "eager"
    for block in base.model.layers:
        block.forward = torch.compile(block.forward, backend=backend)
    loss_of = torch.compile(logits_loss, backend=backend)

    def step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(place, torch.bfloat16):
            loss: Any = loss_of(base.model(ids).last_hidden_state, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        detached: torch.Tensor = loss.detach()
        return detached

    return step
