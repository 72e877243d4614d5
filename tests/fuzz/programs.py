"""Draws a program, and checks its gradients, its compiled form and its transforms."""

from collections import Counter
from contextlib import suppress

import numpy as np
import torch

import gputensor as gt
from tests.fuzz import composed  # noqa: F401 (it adds to STEPS)
from tests.fuzz.shadow import FLOATS, TOLERANCES, Shadow, UnsuitableError, assert_close, wide
from tests.fuzz.steps import STEPS
from tests.fuzz.transforms import transforms_agree

_GRADIENT_SLACK = 10  # rounding does build up along a backward pass


def check_program(seed):
    """Counts what was compared. An error carries the program as a note."""
    s = Shadow(seed)
    try:
        with suppress(UnsuitableError):
            s.fresh((s.size(), s.size()), s.rng.choice(s.floats))
        for _ in range(s.rng.randint(3, 14)):
            with suppress(UnsuitableError):
                s.rng.choice(STEPS)(s)
        s.attempt = "backward"
        chosen = [pair for pair in s.pool if s.rng.random() < 0.3] + s.pool[-1:]
        ends = [pair for pair in chosen if pair.ours.requires_grad]
        ends = ends if _gradients_agree(s, ends) else []
        # On the CPU, tracing takes several times as long as all the rest.
        if compiled := seed % 4 == 0 or gt.default_device() != "cpu":
            s.attempt = "compile"
            _compiled_agrees(s, chosen, ends)
        s.attempt = "transforms"
        transformed = seed % 6 == 1 and transforms_agree(s, chosen)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}, at {s.attempt}, after:", *s.log]))
        raise
    return Counter(transformed=int(transformed)) + Counter(
        programs=1, steps=len(s.steps), gradients=int(bool(ends)), compiled=int(compiled)
    )


def _coarsest(s):
    return max((p.dtype for p in s.pool if p.dtype in FLOATS), key=TOLERANCES.get, default=gt.f64)


def _weights(shape):
    return (np.arange(np.prod(shape, dtype=int)) % 5 / 4 - 0.75).reshape(shape)


def _backward(ends):
    terms = [(x * gt.tensor(_weights(x.shape), dtype=x.dtype)).cast(gt.f64).sum() for x in ends]
    return sum(terms).backward()


def _gradients_agree(s, ends):
    """False if there are none, or if a write made them impossible and we said so."""
    if not ends:
        return False
    try:
        grads = _backward([pair.ours for pair in ends])
    except gt.AutogradError as error:
        assert "written in place" in str(error)
        return False
    total = sum((pair.theirs * torch.tensor(_weights(pair.shape))).sum() for pair in ends)
    if total.requires_grad:
        total.backward()
    for ours, theirs in s.leaves:
        got = wide(grads[ours]) if ours in grads else np.zeros(ours.shape)
        expected = np.zeros(ours.shape) if theirs.grad is None else theirs.grad.numpy()
        assert_close(got, expected, _coarsest(s), s.largest_gradient, _GRADIENT_SLACK)
    s.grads = [grads.get(ours) for ours, _ in s.leaves]
    return True


def _compiled_agrees(s, chosen, ends):
    inside = s.rng.random() < 0.5

    def program(*inputs):
        pool = []
        for step in s.steps:
            if isinstance(step, int):
                pool.append(inputs[step].copy() if inputs[step].requires_grad else inputs[step])
            else:
                pool.append(step[0](*(pool[number] for number in step[1])))
        results = [pool[pair.number].detach().copy() for pair in chosen]
        outputs = [pool[pair.number] * 1 for pair in ends]
        return results, gradients(outputs, inputs) if inside else outputs

    def gradients(outputs, inputs):
        grads = _backward(outputs) if outputs else None
        return [grads.get(x) for x in inputs if x.requires_grad and outputs]

    compiled = gt.compile(program)
    for _ in range(4 if s.rng.random() < 0.1 else 1):  # the fourth call is a replay of a graph
        inputs = [gt.tensor(values, dtype=dtype) for values, dtype, _ in s.inputs]
        inputs = [x.requires_grad_() if entry[2] else x for x, entry in zip(inputs, s.inputs)]
        results, rest = compiled(*inputs)
        for result, pair in zip(results, chosen, strict=True):
            dtype = _coarsest(s) if pair.dtype in FLOATS else pair.dtype
            assert_close(wide(result), wide(pair.ours), dtype, slack=_GRADIENT_SLACK)
        for got, expected in zip(
            rest if inside else gradients(rest, inputs), getattr(s, "grads", ())
        ):
            if expected is not None:
                assert_close(
                    wide(got), wide(expected), _coarsest(s), s.largest_gradient, _GRADIENT_SLACK
                )
            else:
                assert got is None or not wide(got).any()
        # What the program wrote to its arguments is there for the caller.
        for x, number in zip(
            inputs, (n for n, step in enumerate(s.steps) if isinstance(step, int))
        ):
            if not x.requires_grad:
                dtype = _coarsest(s) if x.dtype in FLOATS else x.dtype
                assert_close(wide(x), wide(s.pool[number].ours), dtype, slack=_GRADIENT_SLACK)
