import math

import numpy as np
import pytest
import torch

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

RNG = np.random.default_rng(0)
X = RNG.normal(0, 2, (2, 3, 4)).astype("f4")
EXTREME = np.array([-200, -21, -1, -1e-3, 0, 1e-3, 1, 11, 21, 200], "f4")
LOGITS, OTHER = X[0], X[1]
UNIT = RNG.uniform(0.1, 0.9, (3, 4)).astype("f4")
CLASSES, WEIGHT = np.array([3, 0, 1]), np.array([1, 2, 3, 4], "f4")


def assert_same(ours, theirs, inputs, pairs=()):
    """Compare results, and the gradients of the first input and of each pair of parameters."""
    mine, others = [gt.tensor(x) for x in inputs], [torch.tensor(x) for x in inputs]
    if inputs[0].dtype.kind == "f":
        pairs = [*pairs, (mine[0].requires_grad_(), others[0].requires_grad_())]
    out, expected = ours(*mine), theirs(*others)
    assert out.shape == expected.shape
    np.testing.assert_allclose(out.numpy(), expected.detach(), rtol=1e-5, atol=2e-6)
    seed = np.random.default_rng(1).normal(size=out.shape).astype("f4")
    grads = out.backward(gt.tensor(seed))
    expected.backward(torch.tensor(seed))
    for leaf, reference in pairs:
        np.testing.assert_allclose(grads[leaf].numpy(), reference.grad, rtol=1e-4, atol=1e-5)


CASES = [
    ("Linear", (4, 5), {}, [X]),
    ("Linear", (4, 5, False), {}, [X[0, 0]]),
    ("Embedding", (4, 3, -1), {}, [np.array([[3, 0], [0, 1]])]),
    ("LayerNorm", (4, 0.1), {}, [X]),
    ("LayerNorm", ((3, 4),), {"bias": False}, [X]),
    ("LayerNorm", (4, 1e-5, False), {}, [X]),
    ("RMSNorm", (4, 0.1), {}, [X]),
    ("RMSNorm", ((3, 4), None, False), {}, [X]),
    ("Flatten", (), {}, [X]),
    ("Identity", (4,), {"unused": 1}, [X]),
    ("ReLU", (), {}, [EXTREME]),
    ("LeakyReLU", (0.3,), {}, [EXTREME]),
    ("ELU", (0.7,), {}, [EXTREME]),
    ("GELU", (), {}, [EXTREME]),
    ("GELU", ("tanh",), {}, [EXTREME]),
    ("SiLU", (), {}, [EXTREME]),
    ("Sigmoid", (), {}, [EXTREME]),
    ("Tanh", (), {}, [EXTREME]),
    ("Softplus", (2.0, 1.5), {}, [EXTREME]),
    ("Softmax", (1,), {}, [X]),
    ("LogSoftmax", (0,), {}, [X]),
    ("CrossEntropyLoss", (WEIGHT,), {"ignore_index": 0, "label_smoothing": 0.1}, [LOGITS, CLASSES]),
    ("CrossEntropyLoss", (), {"reduction": "none"}, [LOGITS, CLASSES]),
    ("NLLLoss", (WEIGHT,), {"ignore_index": 1, "reduction": "sum"}, [LOGITS, CLASSES]),
    ("MSELoss", (), {"reduction": "sum"}, [LOGITS, OTHER]),
    ("L1Loss", (), {"reduction": "none"}, [LOGITS, OTHER]),
    ("SmoothL1Loss", (), {"reduction": "sum", "beta": 2.0}, [LOGITS, OTHER]),
    ("HuberLoss", ("sum", 2.0), {}, [LOGITS, OTHER]),
    ("BCELoss", (WEIGHT,), {"reduction": "sum"}, [UNIT, 1 - UNIT]),
    ("BCEWithLogitsLoss", (WEIGHT,), {"pos_weight": WEIGHT / 3}, [LOGITS, UNIT]),
    ("KLDivLoss", (), {"reduction": "batchmean", "log_target": True}, [LOGITS, OTHER]),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "inputs"), CASES, ids=[c[0] for c in CASES])
def test_modules_match_pytorch(name, args, kwargs, inputs):
    def make(lib, tensor):
        def convert(value):
            return tensor(value) if isinstance(value, np.ndarray) else value

        return getattr(lib, name)(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

    torch.manual_seed(0)
    ours, theirs = make(nn, gt.tensor), make(torch.nn, torch.tensor)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict({key: gt.tensor(value) for key, value in theirs.state_dict().items()})
    assert_same(ours, theirs, inputs, zip(ours.parameters(), theirs.parameters(), strict=True))


@pytest.mark.parametrize("name", ["elu", "softplus", "logsigmoid", "gelu", "leaky_relu"])
def test_activations_match_pytorch(device, name):
    assert_same(getattr(F, name), getattr(torch.nn.functional, name), [EXTREME])


def test_one_hot(device):
    labels = np.array([[2, 0], [255, 2]])
    for count in (-1, 300):
        out = F.one_hot(gt.tensor(labels, dtype=gt.u8), count)
        assert out.dtype is gt.i64
        assert out.tolist() == torch.nn.functional.one_hot(torch.tensor(labels), count).tolist()
    for label in (-1, 3):
        with pytest.raises(gt.IndexRangeError, match=f"class {label} "):
            F.one_hot(gt.tensor([0, label]), 3).tolist()
    assert F.one_hot(gt.phantom((2,), dtype=gt.i64, device="cuda:99"), 3).shape == (2, 3)


def test_dropout_follows_the_mode():
    gt.manual_seed(0)
    layer, x = nn.Dropout(0.75), gt.ones(4000)
    out = layer(x).numpy()
    assert set(out) == {0, 4} and (out == 0).mean() == pytest.approx(0.75, abs=0.03)
    assert layer.eval()(x).tolist() == x.tolist()


def assert_alike(ours, theirs):
    """Two samples of one distribution have nearly the same quantiles."""
    points, reference = [0.02, 0.25, 0.5, 0.75, 0.98], theirs.detach().numpy()
    np.testing.assert_allclose(
        np.quantile(ours.numpy(), points),
        np.quantile(reference, points),
        atol=0.12 * reference.std(),
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [("Linear", (9, 8000)), ("Embedding", (200, 99)), ("LayerNorm", (5,)), ("RMSNorm", (5,))],
)
def test_initial_weights_are_pytorchs(name, args):
    gt.manual_seed(0)
    torch.manual_seed(0)
    ours, theirs = getattr(nn, name)(*args), getattr(torch.nn, name)(*args)
    for parameter, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_alike(parameter, reference)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("constant_", (0.5,)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (math.sqrt(5),)),
        ("kaiming_normal_", ()),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
    ],
)
def test_initializers_are_pytorchs(name, args):
    gt.manual_seed(0)
    torch.manual_seed(0)
    weight = nn.Parameter(gt.zeros((200, 40, 3)))
    assert getattr(nn.init, name)(weight, *args) is weight and weight.is_leaf
    assert_alike(weight, getattr(torch.nn.init, name)(torch.zeros(200, 40, 3), *args))


def test_layers_take_a_device_and_a_dtype(device):
    with gt.Device("cpu"):
        table = nn.Embedding(3, 2, 1, device=device, dtype=gt.bf16).weight
    assert (table.device, table.dtype) == (device, gt.bf16)
    assert (table.numpy() == 0).all(1).tolist() == [False, True, False]


def test_a_linear_layer_with_no_inputs_gives_zeros():
    assert nn.Linear(0, 2)(gt.zeros((1, 0))).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(3, 2)(gt.ones((3, 2))), gt.ShapeError, r"linear.*\(3, 2\) and \(2, 3\)"),
        (lambda: nn.Linear(3, 2)(gt.ones(3, dtype=gt.f64)), gt.DTypeError, "linear"),
        (lambda: F.linear(gt.ones(3), gt.ones((2, 3)), gt.ones(1)), gt.ShapeError, "bias"),
        (lambda: nn.Linear(3.0, 2), gt.KindError, "Linear"),
        (lambda: nn.Linear(3, 2, dtype=gt.i32), gt.KindError, "Linear"),
        (lambda: nn.Embedding(3, 2, 3), gt.IndexRangeError, "padding_idx"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout"),
        (lambda: F.gelu(gt.ones(1), "fast"), ValueError, "approximate"),
        (lambda: F.relu(gt.arange(2)), gt.KindError, "relu"),
        (lambda: nn.init.xavier_normal_(gt.ones(3)), gt.ShapeError, "rank 2"),
        (lambda: nn.ModuleList()(1), NotImplementedError, "ModuleList has no forward"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
