"""The steps that a program is drawn from. Each takes the Shadow, and adds to its pool."""

import operator
from math import prod

import numpy as np
import torch
import torch.nn.functional as TF

import gputensor as gt
from gputensor.nn import functional as F
from tests.fuzz.shadow import FLOATS, INTS, UnsuitableError

NUMBERS = FLOATS + INTS
STEPS = []


def step(weight):
    return lambda function: STEPS.extend([function] * weight)


def one_of(s, choices):
    """The name, our function and theirs. A lone function serves both."""
    name = s.rng.choice(sorted(choices))
    entry = choices[name]
    return name, *(entry if isinstance(entry, tuple) else (entry, None))


def methods(names):
    return {name: operator.methodcaller(name) for name in names.split()}


def any_dim(s, x):
    return s.rng.randrange(-len(x.shape), len(x.shape))


KEYS = [gt.u16 if dtype is gt.u8 else dtype for dtype in INTS]  # x[u8] is refused


def indices(s, shape, size, dtypes=INTS):
    dtype = s.rng.choice(dtypes)
    low = 0 if "u" in dtype.name else -size
    if size > 127:
        raise UnsuitableError
    values = [s.rng.randrange(low, size) for _ in range(prod(shape))]
    return s.given(np.array(values, np.int64).reshape(shape), dtype)


def positive(x):
    return x.abs() + 0.5


def inside(x):
    return torch.where((x > -0.5) & (x < 1), x, x.detach().clamp(-0.5, 1))


def last_wins(x, at, values):
    for place, row in zip(at.tolist(), values):
        x[place] = row
    return x


@step(3)
def new_input(s):
    dtype = s.rng.choice([*s.floats * (24 // len(s.floats)), *INTS, gt.bool])
    s.fresh(tuple(s.size() for _ in range(s.rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))), dtype)


@step(6)
def float_function(s):
    choices = methods("exp sin cos tanh sigmoid relu erf floor ceil round expm1 neg abs sign")
    choices |= {
        "sqr": (lambda x: x.sqr(), torch.square),
        "gelu": (lambda x: x.gelu(), lambda x: TF.gelu(x, approximate="tanh")),
        "gelu_erf": (lambda x: x.gelu_erf(), TF.gelu),
        "clamp": (lambda x: x.clamp(-0.5, 1), inside),
        "affine": (lambda x: x.affine(0.75, -0.3), lambda x: x * 0.75 - 0.3),
        "cube": lambda x: x**3,
        "1 - x": lambda x: 1 - x,
        "2 ** x": lambda x: 2**x,
        "softplus": (F.softplus, TF.softplus),
    }
    choices |= {
        n: (getattr(F, n), getattr(TF, n)) for n in ("silu", "elu", "logsigmoid", "leaky_relu")
    }
    s.compute(*one_of(s, choices), s.pick(FLOATS))


@step(2)
def function_of_positives(s):
    x = s.compute("positive", positive, None, s.pick(FLOATS))
    choices = methods("log sqrt rsqrt log1p") | {"1 / x": lambda x: 1 / x, "pow": lambda x: x**-1.5}
    name, ours, theirs = one_of(s, choices | {"divide": None, "power": None})
    if ours is None:
        other = s.shaped(x.shape, x.dtype, broadcast=True)
        s.compute(name, (lambda a, b: b / a) if name == "divide" else operator.pow, None, x, other)
    else:
        s.compute(name, ours, theirs, x)


@step(8)
def arithmetic(s):
    a = s.pick(NUMBERS)
    choices = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
    choices |= {name: (getattr(gt, name), getattr(torch, name)) for name in ("maximum", "minimum")}
    operands = [a, s.shaped(a.shape, a.dtype, broadcast=True)]
    s.compute(*one_of(s, choices), *s.rng.sample(operands, 2))


@step(2)
def int_function(s):
    choices = methods("neg abs sign") | {
        "// 3": lambda x: x // 3,
        "% 3": lambda x: x % 3,
        "* 100": lambda x: x * 100,
        "5 - x": lambda x: 5 - x,
        "square": lambda x: x**2,
        "div": (lambda x: x.div_scalar(2), lambda x: x.div(2, rounding_mode="trunc")),
    }
    s.compute(*one_of(s, choices), s.pick(INTS))


@step(3)
def comparison(s):
    a = s.pick()
    names = ("and_", "or_", "xor", "eq") if a.dtype is gt.bool else ("lt", "ge", "eq", "ne")
    choices = {name: getattr(operator, name) for name in names}
    mask = s.compute(*one_of(s, choices), a, s.shaped(a.shape, a.dtype, broadcast=True))
    dtype = s.rng.choice([a.dtype, *s.floats])
    sides = [s.shaped(a.shape, dtype, broadcast=True) for _ in range(2)]
    s.compute("where", gt.where, torch.where, mask, *sides)


@step(3)
def cast(s):
    x, dtype = s.pick(), s.rng.choice([*s.floats, *s.floats, s.rng.choice(INTS), gt.bool])

    def theirs(x):
        if dtype not in INTS:
            return x != 0 if dtype is gt.bool else x.double()
        limits = np.iinfo(dtype._numpy)
        return (x.detach().clamp(max(limits.min, -999), 999) if x.is_floating_point() else x).long()

    s.compute(f"cast {dtype}", lambda x: x.cast(dtype), theirs, x)


@step(6)
def reduction(s):
    x = s.pick(NUMBERS, rank=1)
    rank, keep = len(x.shape), s.rng.random() < 0.5
    dims = tuple(s.rng.sample(range(rank), s.rng.randint(1, rank)))
    dim = dims[0]
    choices = {"sum": lambda x: x.sum(dims, keep), "cumsum": lambda x: x.cumsum(dim)}
    if 0 not in x.shape:
        choices |= {
            "max": (lambda x: x.max(dims, keep), lambda x: x.amax(dims, keep)),
            "min": (lambda x: x.min(dims, keep), lambda x: x.amin(dims, keep)),
            "argmax": lambda x: x.argmax(dim, keep),
            "argmin": lambda x: x.argmin(dim, keep),
            "prod": lambda x: x.prod(dim, keep),
        }
    if 0 not in x.shape and x.dtype in FLOATS:
        choices |= {
            "mean": lambda x: x.mean(dims, keep),
            "var": (lambda x: x.var(dims, keep), lambda x: x.var(dims, correction=0, keepdim=keep)),
            "logsumexp": lambda x: x.logsumexp(dims, keep),
            "softmax": lambda x: x.softmax(dim),
            "log_softmax": lambda x: x.log_softmax(dim),
        }
    name, *functions = one_of(s, choices)
    s.compute(f"{name} {dims} {keep}", *functions, x)


@step(1)
def ordering(s):
    x = s.pick(NUMBERS, rank=1, empty=False)
    dim, down, part = any_dim(s, x), s.rng.random() < 0.5, s.rng.randrange(2)
    k = s.rng.randint(1, x.shape[dim])

    def ordered(x, descending):
        return x.sort(dim=dim, descending=descending, stable=True)[part]

    choices = {
        "sort": (lambda x: x.sort(dim, down)[part], lambda x: ordered(x, down)),
        "topk": (lambda x: x.topk(k, dim)[part], lambda x: ordered(x, True).narrow(dim, 0, k)),
    }
    s.compute(*one_of(s, choices), x)


@step(4)
def product(s):
    a = s.pick(NUMBERS, rank=1)
    inner, columns, batch = a.shape[-1], s.size(), a.shape[:-2]
    shape = s.rng.choice(
        [(inner,), (inner, columns), (*batch, inner, columns), (2, *batch, inner, 3)]
    )
    if a.dtype in FLOATS and s.rng.random() < 0.4:
        weights = s.shaped((columns, inner), a.dtype), s.shaped((columns,), a.dtype)
        s.compute("linear", F.linear, TF.linear, a, *weights)
    elif len(a.shape) == 3 and s.rng.random() < 0.3:
        spec, b = "abc,dac->db", s.shaped((columns, a.shape[0], inner), a.dtype)
        s.compute(spec, lambda *t: gt.einsum(spec, *t), lambda *t: torch.einsum(spec, *t), a, b)
    else:
        s.compute("matmul", operator.matmul, None, a, s.shaped(shape, a.dtype))


@step(9)
def view(s):
    x = s.pick()
    rank = len(x.shape)
    order, place = tuple(s.rng.sample(range(rank), rank)), s.rng.randint(0, rank)
    spread = (*[2] * (rank < 3), *(3 if n == 1 else n for n in x.shape))

    def part(size):
        start, choice = s.rng.choice([0, size // 2, 1]), s.rng.random()
        if choice < 0.2 and size:
            return s.rng.randrange(-size, size)
        end, stride = s.rng.choice([None, None, -1]), s.rng.choice([1, 1, 2])
        return slice(start, end, stride) if choice < 0.65 and size > 1 else slice(None)

    key = (*map(part, x.shape), ...)
    choices = {
        f"permute {order}": lambda x: x.permute(order),
        f"index {key}": lambda x: x[key],
        f"slice {key}": lambda x: x[key],
        "expand": lambda x: x.expand(spread),
        "unsqueeze": lambda x: x.unsqueeze(place) if rank < 4 else x.squeeze(),
    }
    name, function, _ = one_of(s, choices)
    s.view(name, function, x)


@step(3)
def reshape(s):
    x = s.pick(empty=False)
    count = prod(x.shape)
    first = s.rng.choice([n for n in range(1, 9) if count % n == 0])
    shape = s.rng.choice(
        [(count,), (first, count // first), (count // first, 1, first), x.shape[::-1]]
    )
    try:
        x.theirs.view(shape)
    except RuntimeError:
        s.compute(f"reshape {shape}", lambda x: x.reshape(shape), None, x)
    else:
        s.view(f"reshape {shape}", lambda x: x.reshape(shape), x)


@step(3)
def rearrange(s):
    x = s.pick(rank=1)
    dim, rank = any_dim(s, x), len(x.shape)
    choices = methods("clone") | {
        "flip": lambda x: x.flip(dim),
        "repeat_interleave": lambda x: x.repeat_interleave(2, dim),
        "repeat_dim": (lambda x: x.repeat_dim(dim, 2), lambda x: torch.cat([x, x], dim)),
        "pad": (lambda x: x.pad([(0, 0)] * (rank - 1) + [(1, 2)]), lambda x: TF.pad(x, (1, 2))),
        "detach": lambda x: x.detach().clone(),
        "ones_like": (lambda x: x.ones_like(), torch.ones_like),
    }
    if rank > 1:
        choices |= methods("tril triu")
    if s.rng.random() < 0.7:
        s.compute(*one_of(s, choices), x)
        return
    name = s.rng.choice(["cat", "stack"])
    ours, theirs = (lambda *t, m=m: getattr(m, name)([*t, t[0]], dim) for m in (gt, torch))
    s.compute(name, ours, theirs, x, s.shaped(x.shape, x.dtype))


@step(4)
def select(s):
    x = s.pick(rank=1, empty=False)
    dim, count = any_dim(s, x) % len(x.shape), s.size()
    size, lead = x.shape[dim], (slice(None),) * dim
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
    name = s.rng.choice(["take", "index_select", "gather", "pairs", "index_add", "scatter_add"])
    if name == "take":
        s.compute(name, lambda x, i: x[(*lead, i)], None, x, indices(s, (count, 2), size, KEYS))
    elif name == "pairs" and len(x.shape) > 1:
        at = indices(s, (count, 1), x.shape[0], KEYS), indices(s, (2,), x.shape[-1], KEYS)
        s.compute(name, lambda x, i, j: x[i, ..., j] if x.ndim > 2 else x[i, j], None, x, *at)
    elif name != "pairs" and not ("add" in name and x.dtype is gt.bool):
        at = indices(s, (count,) if name.startswith("index") else shape, size)
        source = [s.shaped(shape, x.dtype)] if "add" in name else []
        s.compute(
            f"{name} {dim}",
            lambda x, *rest: getattr(x, name)(*rest, dim),
            lambda x, i, *rest: getattr(x, name)(dim, i % size, *rest),
            x,
            at,
            *source,
        )


@step(8)
def in_place(s):
    x = s.pick()
    choices = {"copy_": lambda x, y: x.copy_(y.expand(x.shape)), "zero_": lambda x, y: x.zero_()}
    if x.dtype is not gt.bool:
        choices |= {name: getattr(operator, name) for name in ("iadd", "isub", "imul")}
        choices |= {"neg_": lambda x, y: x.neg_(), "+= 2": lambda x, y: operator.iadd(x, 2)}
    if x.dtype in FLOATS:
        choices |= {"tanh_": lambda x, y: x.tanh_(), "relu_": lambda x, y: x.relu_()}
    s.write(*one_of(s, choices), x, s.shaped(x.shape, x.dtype, broadcast=True))


@step(4)
def assignment(s):
    x = s.pick(rank=1, empty=False)

    def assigning(key):
        return lambda x, *rest: x.__setitem__(key(*rest), rest[-1]) or x

    name, count = s.rng.choice(["rows", "shift", "mask", "slice"]), s.rng.randint(1, 4)
    if name == "rows":
        operands = indices(s, (count,), x.shape[0], KEYS), s.shaped((count, *x.shape[1:]), x.dtype)
        s.write(name, assigning(lambda at, _: at), last_wins, x, *operands)
    elif name == "shift":
        ours = lambda x: x.__setitem__(slice(1, None), x[:-1])  # noqa: E731
        s.write(name, ours, lambda x: torch.cat([x[:1], x[:-1]]), x)
    elif name == "mask":
        value, mask = True if x.dtype is gt.bool else 1, s.shaped(x.shape, gt.bool)
        s.write(name, lambda x, mask: x.__setitem__(mask, value) or x, None, x, mask)
    else:
        values = s.shaped(tuple(x.theirs[..., ::2].shape), x.dtype, broadcast=True)
        s.write(name, assigning(lambda _: (..., slice(None, None, 2))), None, x, values)


def layer(s, name, call, *operands):
    """`call` takes the functional module first."""
    s.compute(name, lambda *t: call(F, *t), lambda *t: call(TF, *t), *operands)


@step(3)
def norm(s):
    x = s.pick(FLOATS, rank=2, empty=False)
    name = s.rng.choice(["layer", "rms", "group", "batch"])
    size = x.shape[-1 if name in ("layer", "rms") else 1]
    groups = s.rng.choice([n for n in range(1, size + 1) if size % n == 0])
    if name in ("group", "batch") and prod(x.shape) < 2 * size:
        raise UnsuitableError
    calls = {
        "layer": lambda f, x, w, b: f.layer_norm(x, (size,), w, b, 0.1),
        "rms": lambda f, x, w, b: f.rms_norm(x, (size,), w, 0.1),
        "group": lambda f, x, w, b: f.group_norm(_dense(x), groups, w, b, 0.1),
        "batch": lambda f, x, w, b: f.batch_norm(_dense(x), None, None, w, b, True, 0.1, 0.1),
    }
    layer(s, f"{name}_norm", calls[name], x, *(s.shaped((size,), x.dtype) for _ in range(2)))


def _dense(x):
    """Only our side is under test, so PyTorch gets its best-trodden layout."""
    return x.clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x


@step(2)
def loss(s):
    x = s.pick(FLOATS, empty=False, such_that=lambda pair: len(pair.shape) == 2)
    (rows, classes), how = x.shape, s.rng.choice(["mean", "sum", "none"])
    name = s.rng.choice(["cross_entropy", "linear_cross_entropy", "embedding", "mse", "smooth_l1"])
    if name in ("mse", "smooth_l1"):
        other = s.shaped(x.shape, x.dtype)
        layer(s, name, lambda f, *t: getattr(f, f"{name}_loss")(*t, reduction=how), x, other)
        return
    labels = [0] + [s.rng.choice([-100, *range(classes)]) for _ in range(rows - 1)]
    if name == "embedding":
        layer(s, name, lambda f, x, i: f.embedding(i, x), x, s.given(np.mod(labels, rows), gt.i64))
    elif name == "cross_entropy":
        options = {"reduction": how, "label_smoothing": s.rng.choice([0.0, 0.25])}
        layer(s, name, lambda f, *t: f.cross_entropy(*t, **options), x, s.given(labels, gt.i64))
    elif x.dtype in (gt.f32, gt.f64):  # a half's logits are rounded, which a loss does not hide
        theirs = lambda x, w, labels: TF.cross_entropy(x @ w.T, labels)  # noqa: E731
        weight = s.shaped((classes + 1, classes), x.dtype)
        s.compute(name, F.linear_cross_entropy, theirs, x, weight, s.given(labels, gt.i64))


def four_dims(s):
    if s.rng.random() < 0.5 and any(len(pair.shape) == 4 for pair in s.pool):
        return s.pick(FLOATS, empty=False, such_that=lambda pair: len(pair.shape) == 4)
    return s.fresh(tuple(s.rng.randint(1, n) for n in (2, 4, 6, 6)), s.rng.choice(s.floats))


@step(1)
def attention(s):
    q = four_dims(s)
    batch, heads, queries, width = q.shape
    causal, shared = s.rng.random() < 0.5, s.rng.choice([heads, 1])
    shape = (batch, shared, queries if causal else s.size() or 1, width)
    options = {"is_causal": causal, "enable_gqa": True, "scale": 0.1}
    keys = (s.shaped(shape, q.dtype) for _ in range(2))
    layer(s, "attention", lambda f, *t: f.scaled_dot_product_attention(*t, **options), q, *keys)


@step(2)
def window(s):
    x = four_dims(s)
    channels, kernel = x.shape[1], min(s.rng.randint(1, 3), *x.shape[2:])
    stride, padding = s.rng.randint(1, 2), s.rng.randint(0, kernel // 2)
    groups = s.rng.choice([n for n in (1, 2, channels) if channels % n == 0])
    name = s.rng.choice(["conv2d", "conv_transpose2d", "max", "avg", "adaptive", "interpolate"])
    if name.startswith("conv"):
        sizes = (2 * groups, channels // groups) if name == "conv2d" else (channels, 2)
        weights = s.shaped((*sizes, kernel, kernel), x.dtype), s.shaped((2 * groups,), x.dtype)
        options = {"stride": stride, "padding": padding, "groups": groups}
        layer(s, name, lambda f, *t: getattr(f, name)(*map(_dense, t), **options), x, *weights)
        return
    calls = {
        "max": lambda f, x: f.max_pool2d(_dense(x), kernel, stride, padding),
        "avg": lambda f, x: f.avg_pool2d(_dense(x), kernel, stride, padding),
        "adaptive": lambda f, x: f.adaptive_avg_pool2d(_dense(x), (kernel, stride)),
        "interpolate": lambda f, x: f.interpolate(_dense(x), scale_factor=2),
    }
    layer(s, name, calls[name], x)
