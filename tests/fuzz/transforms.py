"""Checks a program under vmap against a loop, and its forward mode against reverse mode."""

import numpy as np

import gputensor as gt
from tests.fuzz.shadow import FLOATS, TOLERANCES, assert_close, wide

_SLACK = 30


def transforms_agree(s, chosen):
    """False if the program does what a transform rightly refuses."""
    try:
        _check(s, chosen)
    except gt.TransformError as error:
        assert "cannot be read" in str(error)
        return False
    except gt.AutogradError as error:
        assert "written in place" in str(error) or "out of date" in str(error)
        return False
    return True


def _check(s, chosen):
    coarsest = max(
        (p.dtype for p in s.pool if p.dtype in FLOATS), key=TOLERANCES.get, default=gt.f64
    )
    inputs = [gt.tensor(values, dtype=dtype) for values, dtype, _ in s.inputs]
    trained = [n for n, entry in enumerate(s.inputs) if entry[2]]
    dims = [s.rng.choice([None, 0, -1]) if n else 0 for n in range(len(inputs))]
    # The second sample has the same values in another order, so it is as valid an index.
    stacks = [
        x if dim is None else gt.stack([x, x.flip(list(range(x.ndim)))], dim)
        for x, dim in zip(inputs, dims)
    ]

    def program(given):
        pool = []
        for step in s.steps:
            if isinstance(step, int):
                pool.append(given[step].copy())
            else:
                pool.append(step[0](*(pool[number] for number in step[1])))
        return [pool[pair.number].copy() for pair in chosen]

    def loss(floats, given):
        results = program([floats.get(n, x) for n, x in enumerate(given)])
        terms = [y.cast(gt.f64).sin().sum() for y in results if y.dtype in FLOATS]
        return sum(terms, gt.zeros((), dtype=gt.f64))

    def gradients(given):
        return list(gt.grad(loss)({n: given[n] for n in trained}, given).values())

    def looped(f):
        def sample(given, i):
            return [x if d is None else x[..., i] if d else x[i] for x, d in zip(given, dims)]

        return lambda given: [gt.stack(ys) for ys in zip(*(f(sample(given, i)) for i in (0, 1)))]

    def agree(found, expected):
        for x, y in zip(found, expected, strict=True):
            assert x.dtype is y.dtype
            # Another order may leave a function's domain.
            finite, dtype = np.isfinite(wide(y)), coarsest if y.dtype in FLOATS else y.dtype
            x, y = (np.where(finite, wide(z), False) for z in (x, y))
            assert_close(x, y, dtype, s.largest_gradient, _SLACK)

    agree(gt.vmap(program, (dims,))(stacks), looped(program)(stacks))
    if not trained:
        return
    agree(gt.vmap(gradients, (dims,))(stacks), looped(gradients)(stacks))

    def outer_gradients(mapped):
        def total(floats):
            return mapped([floats.get(n, x) for n, x in enumerate(stacks)])[0].sum()

        return list(gt.grad(total)({n: stacks[n] for n in trained}).values())

    def losses(given):
        return [loss({}, given)]

    agree(outer_gradients(gt.vmap(losses, (dims,))), outer_gradients(looped(losses)))

    floats = {n: inputs[n] for n in trained}
    _, slope = gt.jvp(lambda xs: loss(xs, inputs), (floats,), (floats,))
    terms = [wide(g) * wide(inputs[n]) for g, n in zip(gradients(inputs), trained)]
    size = sum(np.abs(term).sum() for term in terms) + 1
    if np.isfinite(size):
        assert_close(wide(slope), np.array(sum(map(np.sum, terms))), coarsest, size, _SLACK)
