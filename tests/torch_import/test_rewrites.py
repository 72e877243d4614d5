"""Written-out formulas and masks reach the fused kernels, and look-alikes keep their meaning."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import gputensor as gt
from gputensor.ops.bind import bind, intercepting
from tests.torch_import.comparing import Of, assert_close, assert_same_call, check, ours


def ops_of(imported, *args):
    seen = []

    def record(op, *inputs):
        seen.append((op, inputs))
        return bind(op, *inputs)

    with intercepting(record):
        imported(*ours(args))
    return seen


def names_of(imported, *args):
    return [op.name for op, _ in ops_of(imported, *args)]


def gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def normed(x, of=None, dim=-1):
    return x * torch.rsqrt((x if of is None else of).pow(2).mean(dim, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("formula", "name", "is_fused"),
    [
        (lambda x, w: gelu(x), "gelu", True),
        (lambda x, w: gelu(x, 0.05), "gelu", False),
        (lambda x, w: w * normed(x.float()).to(x.dtype), "rms_norm", True),
        (lambda x, w: normed(x) * w[:, None], "rms_norm", True),
        (lambda x, w: w * normed(x, x.detach()), "rms_norm", False),
        (lambda x, w: w * normed(x, dim=0), "rms_norm", False),
        (lambda x, w: x * torch.no_grad(normed)(x), "rms_norm", True),
        (lambda x, w: F.silu(x) * x.cos(), "swiglu", True),
        (lambda x, w: F.silu(x.bfloat16().float()) * x, "swiglu", True),
        (lambda x, w: F.silu(x) * w, "swiglu", False),
        (lambda x, w: torch.no_grad(F.silu)(x) * x, "swiglu", False),
    ],
)
def test_formulas(formula, name, is_fused):
    weights = {"layer": nn.Linear(4, 4), "weight": nn.Parameter(torch.randn(4))}
    x = torch.randn(4, 4)
    imported = check(Of(lambda m, x: formula(m.layer(x), m.weight), **weights), x)
    assert (name in names_of(imported, x)) == is_fused


@pytest.mark.parametrize(
    ("sees", "is_causal", "window", "mask_shape"),
    [
        (lambda q, k, real: k <= q, True, None, None),
        (lambda q, k, real: (k <= q) & (k > q - 3) & real, True, 3, (2, 1, 1)),
        (lambda q, k, real: (q >= 0) & real, False, None, (2, 1, 1)),
        (lambda q, k, real: k >= q, False, None, (1, 1, 7)),
        (lambda q, k, real: k < q, False, None, (1, 1, 7)),
        (lambda q, k, real: (k <= q) | real, False, None, (2, 1, 7)),
        (lambda q, k, real: k <= q + torch.arange(2).view(2, 1, 1, 1), False, None, (2, 1, 7)),
    ],
)
def test_masks(sees, is_causal, window, mask_shape, monkeypatch):
    def forward(m, x, real):
        length = x.shape[2]
        positions = torch.arange(length)
        mask = sees(positions.view(1, 1, -1, 1), positions.view(1, 1, 1, -1), real[:, None, None])
        keys = m.layer(x[:, :2])[:, :, None].expand(2, 2, 2, length, 4).reshape(2, 4, length, 4)
        return F.scaled_dot_product_attention(x, keys, keys, mask.expand(2, 1, length, length))

    def example(length):
        return torch.randn(2, 4, length, 4), torch.arange(length) < torch.tensor([[3], [length]])

    model, dims = Of(forward, layer=nn.Linear(4, 4)), {"args": ({2: Dim.AUTO}, {1: Dim.AUTO})}
    imported = gt.from_torch(model, example(5), dynamic_shapes=dims)
    calls, attention = [], gt.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, mask, p, causal, **options):
        calls.append((k.shape[1], causal, options["window"], mask is not None and mask.shape[:3]))
        return attention(q, k, v, mask, p, causal, **options)

    monkeypatch.setattr(gt.nn.functional, "scaled_dot_product_attention", spy)
    assert_same_call(imported, model, *example(7))
    assert calls == [(2, is_causal, window, mask_shape or False)]
    assert_same_call(imported, model, *example(2))


def test_the_loss_takes_in_the_last_layer_unless_that_has_an_adapter():
    def forward(m, x, labels):
        return F.cross_entropy(m.head(x).float().view(-1, 9), labels.view(-1), label_smoothing=0.1)

    model, example = (
        Of(forward, head=nn.Linear(4, 9)),
        (torch.randn(1, 3, 4), torch.tensor([[8, -100, 0]])),
    )
    imported = check(model, *example)
    assert "linear_cross_entropy" in names_of(imported, *example)
    head = gt.nn.add_lora(imported).head
    gt.nn.init.normal_(head.lora_B.weight)
    model.head.weight.data += torch.from_dlpack((head.lora_B.weight @ head.lora_A.weight).detach())
    assert "linear_cross_entropy" not in names_of(imported, *example)
    assert_close(imported(*ours(example)), model(*example))
