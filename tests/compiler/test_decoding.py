"""A decoding step's norms, products, rotary embeddings and cache writes, joined."""

import pytest

import gputensor as gt
from gputensor import nn
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig, generation
from gputensor.nn import functional as F
from tests.compiler.rewrites import assert_close, audited, ops_of

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
MODELS = {
    "smollm2": lambda n: Llama(
        LlamaConfig(num_hidden_layers=n, num_key_value_heads=3, **SMOLLM2), gt.bf16
    ),
    "llama-8b": lambda n: Llama(
        LlamaConfig(num_hidden_layers=n, num_key_value_heads=8, intermediate_size=14336), gt.bf16
    ),
    "gpt2": lambda n: GPT2(GPT2Config(n_layer=n), gt.bf16),
}


def launches_for_a_token(model_name, layers, batch=1):
    with gt.dry_run("h100") as report:
        prompt = gt.zeros((batch, 1000), dtype=gt.i64)
        sampler = generation.Sampler(0.0, None, None, None)
        steps = generation.Generation(MODELS[model_name](layers), prompt, 9, sampler, (), True)
        for number, _ in enumerate(steps.steps()):
            if number == 7:
                report.reset()
        return report.launches


@pytest.mark.parametrize(("model", "batch"), [*((name, 1) for name in MODELS), ("llama-8b", 8)])
def test_a_layer_takes_seven_launches(model, batch):
    assert launches_for_a_token(model, 3, batch) - launches_for_a_token(model, 1, batch) <= 2 * 7


class Layer(nn.Module):
    """As a user would write it, with none of our models' code."""

    def __init__(self, width, norm, bias):
        self.first, self.second = norm(width), norm(width)
        self.q, self.k, self.v = (nn.Linear(width, n, bias) for n in (48, 16, 16))
        self.gate, self.up = (nn.Linear(width, 21, bias) for _ in range(2))

    def forward(self, x, cos, sin, keys, values, slot):
        normed, rows = self.first(x), len(x)
        q, k, v = (f(normed).reshape(rows, -1, 1, 8) for f in (self.q, self.k, self.v))
        q, k = F.rope(q, cos, sin), F.rope(k, cos, sin)
        keys[:, :, slot] = k
        values[:, :, slot] = v
        normed = self.second(x + 1)
        return q, self.gate(normed).silu() * self.up(normed)


def layer_and_inputs(rows, width, dtype, norm=nn.RMSNorm, bias=False):
    gt.manual_seed(0)
    layer = Layer(width, norm, bias)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, 0.0, 0.3)
    x, angles = (gt.randn((rows, 1, width)) + 2).cast(dtype), gt.rand((1, 4)) * 6
    caches = [gt.randn((rows, 2, 5, 8)).cast(dtype) for _ in range(2)]
    return gt.no_grad()(layer.to(dtype)), [x, angles.cos(), angles.sin(), *caches]


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "norm", "bias"),
    [
        (1, 40, gt.f32, nn.RMSNorm, False),
        (1, 1031, gt.bf16, nn.LayerNorm, True),
        (3, 264, gt.bf16, nn.RMSNorm, True),
        (16, 131, gt.f32, nn.LayerNorm, False),
        (2, 32, gt.f16, lambda width: nn.LayerNorm(width, elementwise_affine=False), False),
    ],
)
def test_a_users_layer_is_joined_and_gives_eager_results(
    kernel_device, rows, width, dtype, norm, bias
):
    layer, inputs = layer_and_inputs(rows, width, dtype, norm, bias)
    copies, compiled = [x.copy() for x in inputs], gt.compile(layer)
    for slot in (gt.tensor([3]), gt.tensor([-1])):
        got, expected = compiled(*inputs, slot), layer(*copies, slot)
        assert_close([*got, *inputs[3:]], [*expected, *copies[3:]], dtype)
    ops = ops_of(compiled, *inputs, slot)
    assert [op for op in ops if not op.startswith("Pointwise(")] == [
        "Projections",
        "RotateAndScatter",
        "Projections",
    ]


def test_a_slot_out_of_range_is_reported_and_writes_nothing(kernel_device):
    layer, inputs = layer_and_inputs(1, 16, gt.f32)
    before = [cache.copy() for cache in inputs[3:]]
    gt.compile(layer)(*inputs, gt.tensor([5]))
    with pytest.raises(gt.IndexRangeError, match="index 5"):
        gt.synchronize()
    assert [cache.tolist() for cache in inputs[3:]] == [cache.tolist() for cache in before]


def test_what_others_need_is_still_stored_and_writes_keep_their_order(kernel_device):
    gt.manual_seed(0)
    gain, a, b, c = gt.rand(16), *(gt.randn((16, 16)) for _ in range(3))

    def step(x, b):
        normed = x.rms_norm(gain, 1e-6)
        gate = normed @ a.T
        product = gate * (normed @ c.T)
        b *= 2
        x.copy_(normed @ b.T)
        return normed, gate, product

    def overwrites_its_rows(x, b):
        x.copy_(x.rms_norm(gain, 1e-6) @ b.T)
        return ()

    for function in (step, overwrites_its_rows):
        ours = gt.randn((1, 16)), b.copy()
        theirs = [x.copy() for x in ours]
        assert_close([*gt.compile(function)(*ours), *ours], [*function(*theirs), *theirs], gt.f32)
    assert "RmsNorm" in ops_of(gt.compile(overwrites_its_rows), *ours)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("kernel", ["project", "rope"])
def test_the_kernels_compile_with_wide_loads_and_no_spills(rows, kernel):
    def build():
        layer, inputs = layer_and_inputs(rows, 1024, gt.bf16, nn.LayerNorm, True)
        slot = gt.zeros(1, dtype=gt.i64)
        return lambda: layer(*inputs, slot)

    for found in audited(build, kernel):
        assert (found.widest_load, found.spill_bytes) == (16, 0), found
