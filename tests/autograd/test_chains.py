"""Random chains of views, in-place writes and ops give PyTorch's gradient or a clear error."""

import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import gputensor as gt
from tests.properties import examples


def assign(x, key, value):
    x[key] = value
    return x


def add_at(x, key, value):
    x[key] += value
    return x


def like(a, b):
    """Something of a's shape that depends on b, and is b itself where it can be."""
    return b if a.shape == b.shape else b.sum() * 0.1


def private(value):
    """PyTorch does not define a write from overlapping memory. We read the source first."""
    return value.clone() if isinstance(value, torch.Tensor) else value


STEPS = {
    "transpose": lambda a, b: a.transpose(0, -1),
    "row": lambda a, b: a[-1:],
    "tail": lambda a, b: a[..., a.shape[-1] // 2 :],
    "stepped": lambda a, b: a[::2],
    "unsqueeze": lambda a, b: a[None] if a.ndim < 3 else a[0],
    "flatten": lambda a, b: a.view(-1) if a.is_contiguous() else a.contiguous().view(-1),
    "detach": lambda a, b: a.detach(),
    "constant": lambda a, b: a.detach().clone().contiguous(),
    "tanh": lambda a, b: a.tanh().contiguous(),
    "mul": lambda a, b: (a * like(a, b)).contiguous(),
    "centered": lambda a, b: (a - b.mean()).contiguous(),
    "softmax": lambda a, b: a.softmax(0).contiguous(),
    "gather": lambda a, b: a[[0, -1, 0]].contiguous(),
    "add_": lambda a, b: a.__iadd__(private(like(a, b))),
    "mul_": lambda a, b: a.__imul__(private(like(a, b))),
    "scale_": lambda a, b: a.__imul__(0.5),
    "sin_": lambda a, b: a.sin_(),
    "tanh_": lambda a, b: a.tanh_(),
    "copy_": lambda a, b: a.copy_(private(like(a, b))),
    "fill_": lambda a, b: a.fill_(0.25),
    "assign": lambda a, b: assign(a, 0, private(like(a[0], b))),
    "assign_rows": lambda a, b: assign(a, [-1], b.mean()),
    "assign_mask": lambda a, b: assign(a, a > 0.3, -0.5),
    "add_at": lambda a, b: add_at(a, -1, b.mean()),
    "add_at_rows": lambda a, b: add_at(a, [0], b.mean()),
}

CHAINS = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(1, 4), st.integers(1, 6)),
    min_size=2,
    max_size=9,
)
START = np.random.default_rng(0).uniform(-1, 1, (2, 3, 3))


def run(library, chain, ending):
    """The loss, its gradients, and the gradients of a function of those."""
    leaves = [library.tensor(values, requires_grad=True) for values in START]
    pool = [leaves[0], leaves[0] * 1, library.tensor(START[0]), leaves[1] * 1]
    for name, first, second in chain:
        a, b = (pool[-min(back, len(pool))] for back in (first, second))
        pool.append(STEPS[name](a, b))

    def gradients(output, **options):
        if library is torch:
            return torch.autograd.grad(output, leaves, **options)
        store = output.backward(**options)
        return [store[leaf] for leaf in leaves]

    anchor = sum((leaf**3).sum() for leaf in leaves)
    loss = anchor + (pool[ending % len(pool)] * 2 + 1).sin().sum() + (pool[-1] ** 2).sum()
    first = gradients(loss, create_graph=True)
    second = gradients(sum((grad * grad).sum() for grad in first))
    return [np.array(value.tolist()) for value in (loss, *first, *second)]


def compare(chain, ending):
    """Whether both libraries gave an answer."""
    try:
        got = run(gt, chain, ending)
    except gt.AutogradError:
        return False
    try:
        expected = run(torch, chain, ending)
    except RuntimeError:
        return False
    for ours, theirs in zip(got, expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)
    return True


def test_chains_agree_with_pytorch(device):
    answered = []

    @examples(1500 if device == "cpu" else 25)
    @given(CHAINS, st.integers(0, 12))
    def check(chain, ending):
        answered.append(compare(chain, ending))

    check()
    assert np.mean(answered) > 0.4, "refusing most chains would prove nothing"


def test_long_chains_agree_with_pytorch():
    rng = random.Random(0)
    answered = 0
    for _ in range(150):
        chain = []
        for _ in range(25):  # a step that either library refuses is dropped, and the chain goes on
            longer = [*chain, (rng.choice(sorted(STEPS)), rng.randint(1, 3), rng.randint(1, 6))]
            if rng.random() < 0.4 and compare(longer, 3):
                chain = longer
                answered += 1
    assert answered > 500
