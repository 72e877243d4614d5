"""Steps for the ops that are composed of others. Both libraries spell these alike."""

from math import prod

import numpy as np
import torch

import gputensor as gt
from tests.fuzz.shadow import FLOATS, INTS, UnsuitableError
from tests.fuzz.steps import NUMBERS, any_dim, four_dims, layer, methods, one_of, positive, step

# PyTorch's side runs in f64, so a half's rounding between two parts of an op would be a mismatch.
WIDE = (gt.f32, gt.f64)


@step(3)
def elementary(s):
    x, domain = s.pick(FLOATS), s.rng.choice(["any", "positive", "unit"])
    if domain == "positive":
        x = s.compute("above 1", lambda x: x.abs() + 1.5, None, x)
        names = "acosh log2 log10 lgamma digamma"
    elif domain == "unit":
        x = s.compute("within 1", lambda x: x.tanh() * 0.75, None, x)
        names = "tan asin acos atanh erfinv"
    else:
        names = "atan sinh cosh asinh exp2 erfc trunc frac deg2rad nan_to_num signbit"
    s.compute(*one_of(s, methods(names)), x)


@step(2)
def elementary_of_two(s):
    a = s.pick(FLOATS)
    b = s.compute("positive", positive, None, s.shaped(a.shape, a.dtype, broadcast=True))
    names = "atan2", "hypot", "xlogy", "logaddexp", "logaddexp2", "fmax", "fmin"
    choices = {name: lambda a, b, name=name: getattr(a, name)(b) for name in names} | {
        "lerp": lambda a, b: a.lerp(b, 0.25),
        "addcmul": lambda a, b: a.addcmul(a, b, value=0.5),
        "addcdiv": lambda a, b: a.addcdiv(a, b, value=0.5),
    }
    s.compute(*one_of(s, choices), a, b)


@step(1)
def bitwise(s):
    a = s.pick(INTS)
    choices = {
        "&": lambda a, b: a & b,
        "|": lambda a, b: a | b,
        "^ ~": lambda a, b: a ^ ~b,
        "<<": lambda a, b: a << (b & 3),
        ">>": lambda a, b: a >> (b & 3),
    }
    s.compute(*one_of(s, choices), a, s.shaped(a.shape, a.dtype, broadcast=True))


@step(3)
def scan(s):
    x = s.pick(FLOATS, rank=1, empty=False)
    dim, part = any_dim(s, x), s.rng.randrange(2)
    choices = {
        "cummax": lambda x: x.cummax(dim)[part],
        "cummin": lambda x: x.cummin(dim)[part],
        "diff": lambda x: x.diff(dim=dim),
        "nansum": lambda x: x.nansum(dim),
        "amax": lambda x: x.amax(dim),
        "count_nonzero": lambda x: x.count_nonzero(dim),
    }
    if x.dtype in WIDE:
        choices["cumprod"] = lambda x: x.cumprod(dim)
        choices["logcumsumexp"] = lambda x: x.logcumsumexp(dim)
    name, *functions = one_of(s, choices)
    s.compute(f"{name} {dim} {part}", *functions, x)


@step(4)
def scatter(s):
    """No row of an index repeats a place, unless the op says what that gives."""
    x = s.pick(FLOATS, rank=1, empty=False)
    dim = any_dim(s, x) % len(x.shape)
    size, count = x.shape[dim], s.rng.randint(1, x.shape[dim])
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    name = s.rng.choice(["scatter", "reduce", "index_copy", "index_add", "index_fill", "masked"])
    how = s.rng.choice(["sum", "mean", "amax", "amin"] if x.dtype in WIDE else ["amax", "amin"])
    draw = s.rng.choices if name in ("reduce", "index_add") else s.rng.sample
    if name == "masked":
        others = s.shaped(x.shape, gt.bool), s.shaped(x.shape, x.dtype)
    elif name.startswith("index"):
        others = s.given(draw(range(size), k=count), gt.i64), s.shaped(shape, x.dtype)
    else:
        rows = np.array([draw(range(size), k=count) for _ in range(prod(shape) // count)])
        at = np.moveaxis(rows.reshape(*shape[:dim], *shape[dim + 1 :], count), -1, dim)
        others = s.given(at.copy(), gt.i64), s.shaped(shape, x.dtype)
    method, arguments = {
        "scatter": ("scatter", lambda at, source: (dim, at, source)),
        "reduce": ("scatter_reduce", lambda at, source: (dim, at, source, how)),
        "index_copy": ("index_copy", lambda at, source: (dim, at, source)),
        "index_add": ("index_add", lambda at, source: (dim, at, source)),
        "index_fill": ("index_fill", lambda at, source: (dim, at, 0.5)),
        "masked": ("masked_scatter", lambda mask, source: (mask, source)),
    }[name]

    def calling(method):
        return lambda x, *others: getattr(x, method)(*arguments(*others))

    if s.rng.random() < 0.4:
        s.write(f"{method}_ {dim} {how}", calling(f"{method}_"), calling(method), x, *others)
    else:
        s.compute(f"{method} {dim} {how}", calling(method), None, x, *others)


@step(3)
def shape(s):
    x = s.pick(rank=1, empty=False)
    dim, shift, rank = any_dim(s, x), s.rng.randint(-2, 2), len(x.shape)
    width, stride = s.rng.randint(1, x.shape[dim]), s.rng.randint(1, 2)
    choices = {
        "roll": lambda x: x.roll(shift, dim),
        "repeat": lambda x: x.repeat(2, *[1] * (rank - 1)),
        "tile": lambda x: x.tile((2,)),
        "movedim": lambda x: x.movedim(dim, 0).clone(),
        "select": lambda x: x.select(dim, width - 1).clone(),
        "tensor_split": lambda x: x.tensor_split(2, dim)[0].clone(),
    }
    if rank < 4:
        choices["unfold"] = lambda x: x.unfold(dim, width, stride).clone()
        choices["diag_embed"] = lambda x: x.diag_embed(shift)
    if rank > 1:
        choices["rot90"] = lambda x: x.rot90(shift)
        choices["diagonal"] = lambda x: x.diagonal(shift).clone()
    name, *functions = one_of(s, choices)
    s.compute(f"{name} {dim} {shift} {width} {stride}", *functions, x)


@step(1)
def products(s):
    a = s.pick(NUMBERS, such_that=lambda pair: len(pair.shape) == 2)
    choices = {"kron": lambda a, b: a.kron(b), "inner": lambda a, b: a.inner(b)}
    if prod(a.shape) > 30:
        raise UnsuitableError
    name, ours, _ = one_of(s, choices)
    theirs = lambda *t: ours(*(x.clone(memory_format=torch.contiguous_format) for x in t))  # noqa: E731
    s.compute(name, ours, theirs, a, s.shaped(a.shape, a.dtype))


@step(3)
def pad_and_resize(s):
    x = four_dims(s)
    sides = tuple(s.rng.randrange(min(n, 3)) for n in x.shape[:1:-1] for _ in range(2))
    size, corners = (s.rng.randint(1, 7), s.rng.randint(1, 7)), s.rng.random() < 0.5
    kernel = min(2, *x.shape[2:])
    calls = {
        mode: lambda f, x, mode=mode: f.pad(x, sides, mode)
        for mode in ("reflect", "replicate", "circular")
    }
    calls |= {
        mode: lambda f, x, mode=mode: f.interpolate(x, size, mode=mode, align_corners=corners)
        for mode in ("bilinear", "bicubic")
    }
    calls |= {
        "constant": lambda f, x: f.pad(x, (-1, *sides[1:]), value=0.5),
        "area": lambda f, x: f.interpolate(x, size, mode="area"),
        "unfold": lambda f, x: f.unfold(x, kernel, padding=1),
        "pixel_shuffle": lambda f, x: f.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
    }
    name = s.rng.choice(sorted(calls))
    layer(s, f"{name} {sides} {size} {corners}", calls[name], x)
