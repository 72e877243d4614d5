"""A pool of our tensors, each with its twin in PyTorch, and the steps that were taken on them."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch

import gputensor as gt

FLOATS = (gt.f32, gt.f64, gt.bf16, gt.f16)
INTS = (gt.i64, gt.i32, gt.i16, gt.i8, gt.u32, gt.u16, gt.u8)
TOLERANCES = {gt.f64: 1e-11, gt.f32: 2e-5, gt.f16: 2e-3, gt.bf16: 1.6e-2}
_WIDE = {gt.Kind.FLOAT: np.float64, gt.Kind.INT: np.int64, gt.Kind.BOOL: np.bool_}
_LARGEST = 60
_MOST_ELEMENTS = 3000


class UnsuitableError(Exception):
    """The pool has nothing that this step can take."""


class Pair(NamedTuple):
    number: int
    ours: Any
    theirs: torch.Tensor

    @property
    def shape(self):
        return self.ours.shape

    @property
    def dtype(self):
        return self.ours.dtype


def wide(tensor):
    return tensor.detach().numpy().astype(_WIDE[tensor.dtype.kind])


def assert_close(got, expected, dtype, scale=1.0, slack=1.0):
    assert got.shape == expected.shape, f"shape {got.shape}, not {expected.shape}"
    if dtype in FLOATS:
        bound = slack * TOLERANCES[dtype] * (scale + np.abs(expected).max(initial=0))
        same = np.abs(got - expected) <= bound
    else:
        same = got == (expected.astype(dtype._numpy) if dtype in INTS else expected)
    assert same.all(), f"{dtype}: got\n{got}\nexpected\n{expected}"


class Shadow:
    def __init__(self, seed):
        self.rng, self._values = random.Random(seed), np.random.default_rng(seed)
        self.floats = self.rng.choice([[gt.f64], [gt.f64], [gt.f32], [gt.bf16], [gt.f16], FLOATS])
        self.with_gradients = self.rng.random() < 0.7
        self.pool, self.log = [], []
        self.inputs = []  # each one's values and dtype, and whether it requires grad
        self.leaves = []
        self.steps = []  # an input's number, or a function with its operands' numbers
        self.largest_gradient = 1.0

    def size(self):
        if self.rng.random() < 0.08:
            return self.rng.choice([0, 15, 16, 17, 32, 33, 65])
        return self.rng.choice([1, 2, 2, 3, 3, 4, 4, 5, 8])

    def fresh(self, shape, dtype, low=-3, high=4):
        """A new input, with random strides."""
        if np.prod(shape) > _MOST_ELEMENTS:
            raise UnsuitableError
        order = self.rng.sample(range(len(shape)), len(shape))
        plain = self.rng.random() < 0.5
        key = [slice(self.rng.choice([0, 0, 1]), None, self.rng.choice([1, 1, 2])) for _ in shape]
        whole = shape if plain else [key[d].start + key[d].step * shape[d] for d in order]
        if dtype in FLOATS and self.rng.random() < 0.85:
            values = self._values.standard_normal(whole)
        else:  # these have ties
            values = self._values.integers(max(low, 0) if "u" in dtype.name else low, high, whole)
        values = np.asarray(values > 0 if dtype is gt.bool else values)
        pair = self._input(values, dtype, self.with_gradients and dtype in FLOATS)
        if plain:
            return pair
        back = tuple(np.argsort(order).tolist())
        return self.view("strided", lambda x: x.permute(back)[(*key, ...)], pair)

    def given(self, values, dtype):
        return self._input(np.asarray(values), dtype, False)

    def _input(self, values, dtype, requires_grad):
        ours = gt.tensor(values, dtype=dtype)
        theirs = torch.tensor(wide(ours))
        self.steps.append(len(self.inputs))
        self.inputs.append((values, dtype, requires_grad))
        if requires_grad:
            self.leaves.append((ours.requires_grad_(), theirs.requires_grad_()))
            ours, theirs = ours.copy(), theirs.clone()  # a leaf cannot be written to
        return self._add(f"input {dtype} {values.shape}", ours, theirs)

    def pick(self, dtypes=None, rank=0, empty=True, such_that=lambda pair: True):
        """An earlier tensor, most often a recent one."""
        found = [
            pair
            for pair in self.pool
            if (dtypes is None or pair.dtype in dtypes) and len(pair.shape) >= rank
            if (empty or 0 not in pair.shape) and such_that(pair)
        ]
        if not found:
            raise UnsuitableError
        return found[-1 - min(int(self.rng.expovariate(0.45)), len(found) - 1)]

    def shaped(self, shape, dtype, broadcast=False):
        """A tensor of this shape, or one that broadcasts to it: an earlier one if there is any."""

        def fits(pair):
            sizes = zip(pair.shape[::-1], shape[::-1])
            within = len(pair.shape) <= len(shape) and all(n in (1, m) for n, m in sizes)
            return within if broadcast else pair.shape == tuple(shape)

        if self.rng.random() < 0.75 and any(p.dtype is dtype and fits(p) for p in self.pool):
            return self.pick([dtype], such_that=fits)
        if broadcast:
            shape = [self.rng.choice([n, n, 1]) for n in shape[self.rng.randint(0, len(shape)) :]]
        return self.fresh(tuple(shape), dtype)

    def compute(self, name, ours, theirs, *operands):
        """A step with a new result. `theirs` is None where the same code serves."""
        result = self._run(name, ours, operands)
        expected = (theirs or ours)(*(pair.theirs.clone() for pair in operands))
        if any(result.storage() is pair.ours.storage() for pair in operands):
            ours = lambda *tensors, call=ours: call(*tensors).copy()  # noqa: E731
            result = self._run(name, ours, operands)
        got = wide(result)
        if result.dtype in FLOATS and not (expected.abs() < _LARGEST).all():
            raise UnsuitableError
        assert_close(got, expected.detach().numpy(), result.dtype, _scale(operands))
        if got.size > _MOST_ELEMENTS:
            raise UnsuitableError
        twin = torch.empty_strided(got.shape, result.stride(), dtype=torch.from_numpy(got).dtype)
        twin.copy_(expected).data.copy_(torch.from_numpy(got))
        self.steps.append((ours, [pair.number for pair in operands]))
        return self._add(name, result, twin, operands)

    def view(self, name, ours, operand, theirs=None):
        result, twin = self._run(name, ours, [operand]), (theirs or ours)(operand.theirs)
        assert result.storage() is operand.ours.storage()
        assert_close(wide(result), twin.detach().numpy(), result.dtype, slack=0)
        self.steps.append((ours, [operand.number]))
        return self._add(name, result, twin, [operand])

    def write(self, name, ours, theirs, target, *others):
        """`theirs` gives the target's new values, from copies."""
        operands = [target, *others]
        if any(step == 0 and size > 1 for step, size in zip(target.ours.stride(), target.shape)):
            raise UnsuitableError
        expected = (theirs or ours)(*(pair.theirs.clone() for pair in operands))
        if target.dtype in FLOATS and not (expected.abs() < _LARGEST).all():
            raise UnsuitableError
        scale = _scale(operands)
        self._run(name, ours, operands)
        got = wide(target.ours)
        assert_close(got, expected.detach().numpy(), target.dtype, scale)
        if got.size:
            target.theirs.copy_(expected).data.copy_(torch.from_numpy(got))
        self.steps.append(
            (lambda *tensors: [ours(*tensors), tensors[0]][1], [p.number for p in operands])
        )
        self._add(name, target.ours, target.theirs, operands)
        for pair in self.pool:  # the aliases changed, and nothing else did
            assert_close(wide(pair.ours), pair.theirs.detach().numpy(), pair.dtype, slack=0)

    def _run(self, name, function, operands):
        self.attempt = f"{name} of {[pair.number for pair in operands]}"
        try:
            return function(*(pair.ours for pair in operands))
        except gt.AutogradError as error:
            assert "out of date" in str(error)
            raise UnsuitableError from None

    def _add(self, name, ours, theirs, operands=()):
        numbers = [pair.number for pair in operands]
        self.log.append(f"{len(self.pool)} = {name} {numbers}: {ours.dtype} {ours.layout}")
        if theirs.requires_grad:
            theirs.register_hook(self._note_gradient)
        self.pool.append(Pair(len(self.pool), ours, theirs))
        return self.pool[-1]

    def _note_gradient(self, grad):
        if grad is not None and grad.numel():
            self.largest_gradient = max(self.largest_gradient, grad.abs().max().item())


def _scale(operands):
    sizes = [pair.theirs.detach().abs().max().item() for pair in operands if _has_floats(pair)]
    return max([1.0, *sizes])


def _has_floats(pair):
    return pair.dtype in FLOATS and 0 not in pair.shape
