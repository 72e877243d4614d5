"""gt.autocast beside torch.autocast: CUDA's dtypes on fake tensors, and the CPU's values."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import gputensor as gt
from gputensor import nn
from gputensor.core.dispatch import observing
from gputensor.core.primitives import Pointwise
from gputensor.nn import functional as F
from gputensor.nn.lora import merged_state
from tests.compiler.test_python_runs import python_runs as python_runs

# `x` is f32, `h` a half and `s` an f32 of rank 0. `m` is the library.
EXPRESSIONS = """
x @ x; h @ x.T; x[0] @ x; x + x @ x; h * x; h + h; h * 2; h * s; s - h; h / x; h > x; h.add(x)
m.einsum("ij,jk->ik", x, h); F.linear(x, x); F.linear(h, x, x[0]); m.cat([h, x]); m.stack([h, h])
m.where(x > 0, h, x); m.maximum(h, x); h.exp(); h.log(); h.log1p(); h.expm1(); h.rsqrt(); h.sqrt()
h ** 2; h ** 0.5; h ** 1.5; 2 ** h; h ** x; h.tanh(); h.sigmoid(); h.relu(); F.gelu(h); F.silu(h)
F.softplus(h); h.softmax(-1); h.log_softmax(0); h.sum(); h.prod(); h.mean(); h.cumsum(0); h.max()
h.norm(); h.logsumexp(0); h.var(); F.layer_norm(h, (4,), x[0], x[0]); F.layer_norm(h, (4,), h[0])
F.group_norm(h, 2, x[0], x[0]); F.batch_norm(h, None, None, x[0], x[0], True)
F.conv2d(x[None, None], x[None, None], x[0, :1]); F.conv1d(h[None], x[:, :, None])
F.conv_transpose2d(x[None, None], x[None, None]); F.max_pool2d(h[None, None], 2)
F.interpolate(h[None, None], scale_factor=2); F.mse_loss(h, x); F.mse_loss(x, h); F.l1_loss(h, h)
F.cross_entropy(h, x.argmax(1)); F.cross_entropy(x, h); F.nll_loss(h, x.argmax(1))
F.binary_cross_entropy_with_logits(h, x); (x * 1).add_(h); (h * 1).mul_(x)
F.normalize(h); F.cosine_similarity(h, x); F.prelu(x, x[0]); h.addcmul(x, h); F.pdist(h)
h.mm(x); x[0].dot(h[0]); x.trace(); m.cdist(h, x); m.tensordot(x, x); h.addmm(x, x)
h.nansum(); F.bilinear(h, h, h[None]); F.interpolate(h[None, None], 2, mode="area")
F.layer_norm(x, (4, 4), h); F.triplet_margin_loss(x, h, h); 2 / h; h / 2; s / h; h.cumprod(0)
h.addcmul(s, s); h.addcdiv(h, s); h.addcmul(h, h); h.atan2(s); h.atan2(h); h.hypot(s)
h.scatter_add(0, x.argsort(), x); h.index_put((x.argmax(1),), x); h.index_put((x.argmax(1),), h)
h.max().masked_fill(s > 0, s); F.cross_entropy(x, x.argmax(1), h[0]); h.sum(dtype=h.dtype)
x.softmax(0, dtype=h.dtype); m.log_softmax(h, 0, dtype=h.dtype); m.norm(h, dtype=h.dtype)
m.cat([x.new_zeros(0), h])
F.scaled_dot_product_attention(x[None, None], h[None, None], x[None, None], x)
""".replace("\n", ";").strip(";")


@contextmanager
def cuda_autocast(dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_dtypes_are_those_of_pytorch_on_cuda(half):
    ours, theirs = {}, {}
    x = gt.rand((4, 4), requires_grad=True)
    names = {"m": gt, "F": F, "x": x, "h": x.cast(half), "s": x[0, 0]}
    with gt.autocast(half):
        for source in EXPRESSIONS.split(";"):
            out = eval(source, names)
            ours[source] = out.dtype._long_name
            if out.requires_grad:
                assert out.sum().backward().get(x).dtype is gt.f32
    # Indexing a fake CUDA tensor needs the driver, so its views are made whole.
    views = {"[None, None]": (1, 1, 4, 4), "[None]": (1, 4, 4), "[:, :, None]": (4, 4, 1)}
    views |= {"[0, :1]": (1,), "[0]": (4,)}
    with FakeTensorMode(), cuda_autocast(getattr(torch, half)):

        def make(shape, dtype="float32"):
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")

        names = {"m": torch, "F": torch.nn.functional, "make": make}
        names |= {"x": make((4, 4)), "h": make((4, 4), half), "s": make(())}
        for source in ours:
            text = source
            for view, shape in views.items():
                text = text.replace(f"x{view}", f"make({shape})")
                text = text.replace(f"h{view}", f"make({shape}, '{half}')")
            theirs[source] = str(eval(text, names).dtype).removeprefix("torch.")
    assert ours == theirs


def network(m, functional, images, labels, kernel, gain, weight, bias):
    x = functional.conv2d(images, kernel, padding=1).relu().flatten(2).transpose(1, 2)
    x = functional.layer_norm(x * gain, (8,), gain)
    heads = functional.linear(x, weight, bias)[:, None]
    x = x + functional.scaled_dot_product_attention(heads, heads, heads)[:, 0]
    return functional.cross_entropy(x.mean(1) @ weight, labels)


def network_inputs():
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 4, 4), (8, 3, 3, 3), (8,), (8, 8), (8,)]
    images, *weights = (rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes)
    return images, np.array([1, 6]), weights


def our_step(images, labels, *weights):
    with gt.autocast(gt.bf16):
        loss = network(gt, F, images, labels, *weights)
    grads = loss.backward()
    return loss.detach(), *(grads.get(weight) for weight in weights)


@pytest.mark.parametrize("wrap", [lambda f: f, gt.compile], ids=["eager", "compiled"])
def test_values_and_gradients_are_near_those_of_pytorch(device, wrap):
    images, labels, weights = network_inputs()
    theirs = [torch.tensor(weight, requires_grad=True) for weight in weights]
    with torch.autocast("cpu", torch.bfloat16):
        loss = network(torch, torch.nn.functional, *map(torch.tensor, (images, labels)), *theirs)
    expected = loss.detach(), *torch.autograd.grad(loss, theirs)
    with gt.Device(device):
        ours = [gt.tensor(weight, requires_grad=True) for weight in weights]
        found = wrap(our_step)(gt.tensor(images), gt.tensor(labels), *ours)
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype is gt.f32
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=0.03 * wanted.abs().max())


@contextmanager
def casts_of(weight):
    seen = []

    def note(primitive, inputs, outputs, scalars):
        if isinstance(primitive, Pointwise) and inputs and inputs[0]._storage is weight._storage:
            seen.append(outputs[0].dtype)

    with observing(note):
        yield seen


def test_a_weight_is_cast_once_until_it_is_written():
    w, x = gt.randn((4, 4), requires_grad=True), gt.randn((4, 4))
    with gt.autocast(), casts_of(w) as casts:
        with gt.no_grad():
            x @ w
        for _ in range(2):
            grad = (x @ w + F.linear(x, w)).sum().backward().get(w)
        assert casts == [gt.bf16]
        with gt.no_grad():
            w.copy_(gt.eye(4))
        assert (x @ w).tolist() == x.cast(gt.bf16).tolist()
    sums = x.cast(gt.bf16).sum(0).cast(gt.f32)
    assert grad.tolist() == (sums[:, None] + sums).tolist()  # added up in f32


@pytest.mark.parametrize(
    "share", [torch.from_dlpack, np.from_dlpack, lambda w: np.asarray(w, copy=False)]
)
def test_a_write_to_a_lent_weight_is_seen(share):
    w, x = gt.ones((2, 2), requires_grad=True), gt.ones((2, 2))
    with gt.autocast():
        x @ w  # which is cast before it is shared
        theirs = share(w.detach())
        for value in 2, 3:
            theirs[:] = value
            assert (x @ w).tolist() == (x @ w.T).tolist() == [[2 * value] * 2] * 2


@pytest.mark.parametrize("library", [np, torch])
def test_a_write_to_a_borrowed_weight_is_seen(library):
    theirs, x = library.ones((2, 2), dtype=library.float32), gt.ones((2, 2))
    w = gt.asarray(theirs).requires_grad_()
    with gt.autocast():
        for value in 2, 3:
            theirs[:] = value
            assert (x @ w).tolist() == [[2 * value] * 2] * 2


def test_the_documented_ops_keep_more_precision_than_in_pytorch():
    x = gt.rand((1, 2, 2, 2))
    h = x.cast(gt.bf16)
    with gt.autocast():
        results = [gt.matrix_power(x, 2), gt.cov(x[0, 0]), gt.corrcoef(x[0, 0])]
        results += [F.grid_sample(h, h), F.local_response_norm(h, 2)]
    assert {out.dtype for out in results} == {gt.f32}


def test_a_compiled_function_casts_a_weight_once():
    w, x = gt.randn((4, 4), requires_grad=True), gt.randn((4, 4), dtype=gt.bf16)

    def launches(function):
        with gt.dry_run("h100") as report, gt.no_grad():
            gt.compile(function)(x.to("cuda"), w.to("cuda"))
        return report.launches

    def by_hand(x, w):
        w = w.cast(gt.bf16)
        return x @ w @ w.T @ w

    assert launches(gt.autocast()(lambda x, w: x @ w @ w.T @ w)) == launches(by_hand)


def test_a_backward_pass_inside_the_block_is_not_cast():
    a, b = gt.randn((4, 4), requires_grad=True), gt.randn((4, 4))
    expected = (a @ b).sum().backward().get(a)
    with gt.autocast():
        with gt.autocast(enabled=False):
            loss = (a @ b).sum()
        assert loss.backward().get(a).tolist() == expected.tolist()
        assert (a @ b).dtype is gt.bf16


@pytest.mark.parametrize("forward", [True, False])
def test_a_checkpoint_recomputes_as_its_forward_pass_ran(forward):
    layer, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), gt.randn((3, 4))
    grads = []
    for run in layer, lambda x: gt.checkpoint(layer, x):
        with gt.autocast(enabled=forward):
            loss = (layer(x) + run(x)).sum()
        with gt.autocast(enabled=not forward):
            grads.append(loss.backward().get(layer[0].weight).tolist())
    assert grads[0] == grads[1]


def test_a_compiled_function_keeps_a_trace_for_each_state(python_runs):
    layer, x = nn.Linear(4, 4), gt.randn((3, 4))
    compiled = gt.compile(lambda x: layer(x).relu())
    for _ in range(4):
        assert compiled(x).dtype is gt.f32
        for half in gt.bf16, gt.f16:
            with gt.autocast(half):
                out = compiled(x)
                assert out.dtype is half and out.tolist() == layer(x).relu().tolist()
                assert out.sum().backward().get(layer.weight).dtype is gt.f32
    assert len(python_runs) == 6


def test_a_compiled_step_sees_each_update_of_the_weights(python_runs):
    layer, x = nn.Linear(4, 4), gt.randn((3, 4))
    optimizer = gt.optim.SGD(layer.parameters(), 0.5)

    @gt.compile
    @gt.autocast(gt.bf16)
    def step():
        optimizer.step(layer(x).sum().backward())

    with gt.autocast():
        for _ in range(4):
            step()
            weight, bias = (p.cast(gt.bf16) for p in layer.parameters())
            assert layer(x).tolist() == F.linear(x, weight, bias).tolist()
    assert len(python_runs) == 2


def test_the_state_is_per_thread_and_ends_with_its_block():
    x, seen = gt.ones((2, 2)), []
    with pytest.raises(gt.ShapeError), gt.autocast():
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        x @ gt.ones((3, 3))
    assert seen == [gt.f32]
    with pytest.raises(gt.DTypeError, match="never promote"):
        x + x.cast(gt.bf16)


def test_f64_and_other_kinds_never_mix():
    x, wide, ints = gt.ones((2, 2)), gt.ones((2, 2), dtype=gt.f64), gt.ones((2, 2), dtype=gt.i64)
    with gt.autocast():
        assert (wide @ wide).dtype is gt.f64 and (ints @ ints).dtype is gt.i64
        for mix in gt.matmul, F.linear, lambda a, b: a + b, lambda a, b: gt.cat([a, b]):
            with pytest.raises(gt.DTypeError):
                mix(x, wide)
            with pytest.raises(gt.KindError):
                mix(x, ints)


@pytest.mark.parametrize(
    "function", [gt.trace, gt.corrcoef, gt.linalg.inv, gt.linalg.pinv, lambda x: gt.cdist(x, x + 1)]
)
def test_an_f32_result_has_no_product_in_a_half_inside(function):
    x = gt.randn((26, 26))
    assert gt.autocast()(lambda: function(x))().tolist() == function(x).tolist()


def test_merging_an_adapter_is_not_cast():
    model = nn.add_lora(nn.Sequential(nn.Linear(4, 4)))
    nn.init.normal_(model[0].lora_B.weight)
    expected = merged_state(model)["0.weight"].tolist()
    with gt.autocast():
        assert nn.merge_lora(model)[0].weight.tolist() == expected


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "TransformerEncoderLayer"])
def test_a_sequence_layer_stays_near_f32(name):
    gt.manual_seed(0)
    layer, x = getattr(nn, name)(8, 4).eval(), gt.randn((5, 2, 8))

    def run():
        out = layer(x)
        return layer(x, out[1])[0] if isinstance(out, tuple) else out

    out = gt.autocast()(run)()
    np.testing.assert_allclose(out.cast(gt.f32).numpy(), run().numpy(), atol=0.05)
    assert {grad.dtype for _, grad in out.sum().backward().items()} == {gt.f32}


def test_a_half_can_be_written_into_f32():
    x = gt.zeros((2, 2))
    with gt.autocast():
        x[0] = gt.ones(2) @ gt.ones((2, 2))
    assert x.dtype is gt.f32 and x.tolist() == [[2, 2], [0, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gt.autocast("cuda", dtype=gt.bf16), "no device type"),
        (lambda: gt.autocast(device_type="cuda"), "no device type"),
        (lambda: gt.autocast(gt.f32), "bf16 or f16"),
        (lambda: gt.autocast(enabled="no"), "True or False"),
        (lambda: gt.autocast(lambda: 0), "needs a dtype"),
        (lambda: gt.autocast()(lambda: (yield)), "after its call"),
    ],
)
def test_a_wrong_argument_is_refused(make, message):
    with pytest.raises(gt.Error, match=message):
        make()
