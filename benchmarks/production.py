"""The launches of production workloads, collected from dry runs. One layer stands for all."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import gputensor as gt
from benchmarks import reference_step
from gputensor.backends.cuda.backend import CudaBackend
from gputensor.backends.cuda.launch import Launch
from gputensor.models import Llama, LlamaConfig, ResNet, ResNetConfig
from gputensor.nn import functional as F

_SMOLLM2_LAYER = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=1,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)

# Each builds what it needs, and returns the work whose launches count.
Work = Callable[[], object]


def _gpt2(compiled: bool) -> Work:
    step, batch = reference_step.build(layers=1)
    return partial(gt.compile(step) if compiled else step, *batch)


def _smollm2_training() -> Work:
    model, ids = Llama(_SMOLLM2_LAYER, dtype=gt.bf16), gt.zeros((16, 1024), dtype=gt.i64)
    optimizer = gt.optim.AdamW(model.parameters(), 1e-4)
    return gt.compile(lambda: optimizer.step(model.loss(ids, ids).backward()))


def _smollm2_decoding() -> Work:
    model, prompt = Llama(_SMOLLM2_LAYER, dtype=gt.bf16), gt.zeros((1, 1024), dtype=gt.i64)
    return partial(model.generate, prompt, 3, stop_ids=())


def _resnet18() -> Work:
    model = ResNet(ResNetConfig(), gt.bf16)
    optimizer = gt.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    images = gt.zeros((256, 224, 224, 3), dtype=gt.bf16).permute(0, 3, 1, 2)
    labels = gt.zeros(256, dtype=gt.i64)
    return gt.compile(lambda: optimizer.step(F.cross_entropy(model(images), labels).backward()))


def _large_ops() -> Work:
    x, logits, heads, weight = (
        gt.zeros(shape, dtype=gt.bf16, requires_grad=True)
        for shape in ((8192, 4096), (1024, 50257), (4, 16, 4096, 128), (4096,))
    )
    labels, plain = gt.zeros(1024, dtype=gt.i64), x.detach()

    def work() -> None:
        for y in (
            x.softmax(-1),
            x.softmax(0),
            x.rms_norm(weight, 1e-6),
            F.layer_norm(x, weight.shape, weight, weight),
            F.cross_entropy(logits, labels, reduction="none"),
            F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        ):
            y.backward(y.detach())
        plain.sum(0), plain.sum(1), plain.argmax(1), plain.cumsum(1)
        plain + plain, plain.T.contiguous(), plain @ plain.T

    return work


WORKLOADS: dict[str, Callable[[], Work]] = {
    "gpt2-compiled": partial(_gpt2, compiled=True),
    "gpt2-eager": partial(_gpt2, compiled=False),
    "smollm2-training": _smollm2_training,
    "smollm2-decoding": _smollm2_decoding,
    "resnet18": _resnet18,
    "large-ops": _large_ops,
}


def launches_of(workload: str, gpu: str) -> list[Launch]:
    with gt.dry_run(gpu):
        work, backend = WORKLOADS[workload](), gt.Device("cuda")._backend
        assert isinstance(backend, CudaBackend)
        with mock.patch.object(backend.runtime, "prepare", wraps=backend.runtime.prepare) as spy:
            work()
    return [call.args[0] for call in spy.call_args_list]
