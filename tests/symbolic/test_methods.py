"""Nodes against the eager tensors whose methods they run."""

import inspect
import operator
import pydoc

import numpy as np
import pytest

import gputensor as gt
from gputensor import symbolic as sym

DATA = np.random.default_rng(0).uniform(0.5, 2.0, (3, 4)).astype(np.float32)
EAGER = {
    name: getattr(cls, name)
    for cls in (gt.FloatTensor, gt.IntTensor, gt.BoolTensor)
    for name in dir(cls)
    if not name.startswith("_") and hasattr(cls, name)
}
LIFTED = [
    name
    for name, member in vars(sym.Tensor).items()
    if name in EAGER and hasattr(member, "__signature__")
]
ARGUMENTS = {
    "dim": 1, "dims": [1, 0], "perm": [1, 0], "value": 1.5, "mul": 2, "add": 3, "e": 3, "k": 2,
    "eps": 1e-5, "a": 0, "b": 1, "start": 1, "length": 2, "end": 3, "axis": 1, "times": 2,
    "widths": 1, "chunks": 2, "dtype": gt.f64, "shape": (3, 4), "indexers": [1, slice(1, 3)],
}  # fmt: skip
SPECIAL = {
    "clamp": lambda x: x.clamp(max=x.mean()),
    "matmul": lambda x: x.matmul(x.T),
    "rms_norm": lambda x: x.rms_norm(x[0], 1e-5),
    "split": lambda x: x.split(3, dim=1),
    "lerp": lambda x: x.lerp(-x, 0.3),
    "addcmul": lambda x: x.addcmul(x, x, value=2),
    "addcdiv": lambda x: x.addcdiv(x, x, value=2),
    "heaviside": lambda x: x.floor().heaviside(x),
    "bitwise_left_shift": lambda x: x.argsort().bitwise_left_shift(2),
    "bitwise_right_shift": lambda x: x.argsort().bitwise_right_shift(1),
    "bincount": lambda x: x.argmax(0).bincount(),
    "quantile": lambda x: x.quantile(0.3, 1),
    "nanquantile": lambda x: x.nanquantile(0.3, 1),
    "inverse": lambda x: (x @ x.T).inverse(),
    "det": lambda x: (x @ x.T).det(),
    "logdet": lambda x: (x @ x.T).logdet(),
    "mm": lambda x: x.mm(x.T),
    "bmm": lambda x: x[None].bmm(x.T[None]),
    "mv": lambda x: x.mv(x[0]),
    "dot": lambda x: x[0].dot(x[1]),
    "outer": lambda x: x[0].outer(x[1]),
    "addmm": lambda x: x[0].addmm(x.T, x, beta=2),
    "addmv": lambda x: x[0, 0].addmv(x, x[1]),
    "addr": lambda x: x[0].addr(x[1], x[2]),
    "baddbmm": lambda x: x[0].baddbmm(x.T[None], x[None]),
    "addbmm": lambda x: x[0].addbmm(x.T[None], x[None]),
    "median": lambda x: (x.median(), *x.median(1)),
    "unique": lambda x: (x.unique(), *x.floor().unique(return_counts=True)),
    "cross": lambda x: x.cross(x.flip(1)),
    "type_as": lambda x: x.type_as(x.argmax()),
    "clamp_min": lambda x: x.clamp_min(1.0),
    "clamp_max": lambda x: x.clamp_max(1.0),
    "where": lambda x: x.where(x.gt(1), 0),
    "swapaxes": lambda x: x.swapaxes(0, 1),
    "swapdims": lambda x: x.swapdims(0, 1),
    "movedim": lambda x: x.movedim(0, 1),
    "moveaxis": lambda x: x.moveaxis(0, 1),
    "unflatten": lambda x: x.unflatten(1, (2, -1)),
    "select": lambda x: x.select(1, 2),
    "broadcast_to": lambda x: x.broadcast_to((2, 3, 4)),
    "unfold": lambda x: x.unfold(1, 2, 1),
    "repeat": lambda x: x.repeat(2, 1),
    "roll": lambda x: x.roll(1, 1),
    "take": lambda x: x.take(x.argsort()),
    "take_along_dim": lambda x: x.take_along_dim(x.argsort(), 1),
    "index_copy": lambda x: x.index_copy(1, x.argmax(0), -x),
    "index_fill": lambda x: x.index_fill(1, x.argmax(0), 0),
    "index_put": lambda x: x.index_put((x.argmax(0),), -x[0]),
    "index_reduce": lambda x: x.index_reduce(1, x.argmax(0), x, "mean"),
    "scatter": lambda x: x.scatter(1, x.argsort(), x),
    "scatter_reduce": lambda x: x.scatter_reduce(1, x.argsort(), x, "amax"),
    "select_scatter": lambda x: x.select_scatter(x[0], 0, 1),
    "slice_scatter": lambda x: x.slice_scatter(x[:2], 0, 1),
    "diagonal_scatter": lambda x: x.diagonal_scatter(x[:, 0]),
    "masked_scatter": lambda x: x.masked_scatter(x.gt(1), -x),
    "masked_select": lambda x: x.masked_select(x.gt(1)),
    "multinomial": lambda x: x.multinomial(2),
    "new_zeros": lambda x: x.new_zeros(2, 3),
    "new_ones": lambda x: x.new_ones(x.shape() if isinstance(x, sym.Tensor) else x.shape),
    "new_full": lambda x: x.new_full((2,), 3.0),
    "i": lambda x: x.i(1, [0, 2]),
    "masked_fill": lambda x: x.masked_fill(x.gt_scalar(1), 0),
    "index_select": lambda x: x.index_select(x.argmax(0), 1),
    "gather": lambda x: x.gather(x.argsort(), 1),
    "index_add": lambda x: x.index_add(x.argmax(0), x, 1),
    "scatter_add": lambda x: x.scatter_add(x.argsort(), x, 1),
}


def use(name, x):
    if name in SPECIAL:
        return SPECIAL[name](x)
    receiver = x if hasattr(gt.FloatTensor, name) else x.gt_scalar(1)
    given = ARGUMENTS | {"other": receiver.flip(0), "on_true": x, "on_false": -x}
    _, *parameters = inspect.signature(EAGER[name]).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
    return getattr(receiver, name)(*[given[p.name] for p in required])


def assert_same(function):
    x = sym.placeholder((-1, 4))
    gt.manual_seed(0)
    expected = function(gt.tensor(DATA))
    gt.manual_seed(0)
    nodes = function(x)
    if not isinstance(expected, tuple):
        nodes, expected = [nodes], [expected]
    for result, wanted in zip(sym.eval(nodes, {x: DATA}), expected, strict=True):
        assert result.dtype is wanted.dtype
        np.testing.assert_array_equal(result.numpy(), wanted.numpy(), strict=True)


@pytest.mark.parametrize("name", sorted(set(LIFTED) - {"unbind"}))
def test_a_method_gives_what_the_eager_one_does(name):
    assert_same(lambda x: use(name, x))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_operators_broadcast_and_take_scalars_on_either_side(name):
    f = getattr(operator, name)
    assert_same(lambda x: (f(x, x[0]), f(x, 2), f(2.5, x), f(np.float32(2), x)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (-x, +x, abs(-x), x.T @ x, x.mT, x.unbind(1)[2]),
        lambda x: (~x.isnan() & x.lt(x.flip(1)) | False, True ^ x.ge_scalar(1)),
        lambda x: (x[1:, ::-1], x[..., None], x[x.gt_scalar(1)], x[np.array([2, 0])]),
        lambda x: (x.topk(2).indices, x.sort(descending=True).values, x.var(1, correction=1)),
        lambda x: (*x.chunk(3, 1), *x.split(1), *x.chunk(3, 0), *x.split([1, 2], 0)),
        lambda x: (*x.T.rand_like().chunk(3), *x.reshape(-1, 2, 2).unbind(2)),
    ],
)
def test_expressions(function):
    assert_same(function)


def test_every_pure_eager_method_is_there():
    reads = """all_all allclose any_all backward backward_into broadcast_iter cpu cuda device dim
        dims dims0 dims1 dims2 dims3 dims4 dims5 dtype element_count false_count from_bytes id
        item layout ndim numel numpy op requires_grad set_requires_grad sorted_nodes storage stride
        to to_bytes to_device to_scalar to_vec tolist true_count cupy data equal element_size
        new_empty new_tensor tensor_split hsplit vsplit dsplit split_with_sizes"""
    pure = {
        name
        for name in EAGER
        if not (name.endswith("_") and name not in ("and_", "or_", "not_"))
        and not name.startswith(("as_", "is_", "into_"))
    }
    assert pure - set(reads.split()) - set(dir(sym.Tensor)) == set()
    assert "softmax(self, dim, dtype=None)" in pydoc.render_doc(
        sym.Tensor, renderer=pydoc.plaintext
    )
    assert sym.Tensor.exp.__doc__ == gt.FloatTensor.exp.__doc__


def test_arrays_and_eager_tensors_become_constants():
    x, array, tensor = sym.ones(2), np.float32([1, 2]), gt.tensor([3.0, 4.0])
    y = array * x + tensor
    array[:], tensor[:] = 0, 0
    assert y.eval().tolist() == [4, 6]


def test_symbolic_sizes(device):
    x = sym.placeholder((-1, 4))
    n = x.shape()[0]
    cases = [
        (x.shape(), [3, 4]),
        (x.rank(), 2),
        (x.size(), 12),
        (x.shape().get(-1), 4),
        (x.shape() * 2, [6, 8]),
        (x.size().eq(n * 4), True),
        (x.sum() / x.size(), DATA.mean()),
        (-n * x * x.size(1) ** -0.5, -1.5 * DATA),
        (x.flatten().reshape(x.shape()), DATA),
        (x.reshape(2, n, -1), DATA.reshape(2, 3, 2)),
        (x[: n - 1], DATA[:2]),
        (sym.ones(x.shape()[::-1]), np.ones((4, 3))),
        (sym.zeros((n, 1), gt.i32), np.zeros((3, 1))),
        (x.T.get(1), DATA[1, 0]),
        (x.get(-1), DATA[2, 3]),
    ]
    results = sym.eval([node for node, _ in cases], {x: DATA})
    assert [result.dtype for result in results[:3]] == [gt.i64] * 3
    for result, (_, expected) in zip(results, cases):
        assert result.device is device and result.shape == np.shape(expected)
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-6)
    with pytest.raises(gt.IndexRangeError):
        x.get(12).eval({x: DATA})


def test_a_count_of_pieces_that_depends_on_the_feed():
    x = sym.placeholder((-1,))
    with pytest.raises(gt.ShapeError, match="cannot be told before evaluation"):
        x.unbind()
    with pytest.raises(gt.ShapeError, match="built for 4 pieces, and these sizes give 3"):
        x.chunk(4)[0].eval({x: np.zeros(5)})
    assert x[x.gt_scalar(0)].split([1, 1], 0)[1].eval({x: [3, -1, 4]}).tolist() == [4]


def test_identity():
    a, b = sym.zeros(2), sym.zeros(2)
    assert (a == a, a == b, a != b, a < b, a >= b) == (True, False, True, True, False)
    assert sorted([b, a]) == [a, b] and {a: 1, b: 2}[b] == 2
    first, second = (repr(node).partition("(")[0] for node in (a, b))
    assert repr(a * b).endswith(f"({first}, {second})") and repr(a * b).startswith("mul#")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.add_(x), "symbolic.assign"),
        (lambda x: operator.setitem(x, 0, 1), "symbolic.assign"),
        (lambda x: x.item(), r"eval\(\)"),
        (lambda x: sym.Tensor([1.0]), "is a type"),
        (lambda x: x.backward(), "symbolic.grad"),
        (lambda x: x > 0, "lt_scalar"),
        (lambda x: x + "1", "a tensor or a number"),
        (lambda x: x.softmax(), "softmax: missing"),
        (lambda x: x.with_hook(print), "with_fn"),
        (lambda x: sym.assign(x, 0) + 1, "has no value"),
        (lambda x: sym.assign(x + 1, x), "only to a symbolic.variable"),
        (lambda x: sym.eval([x.eval()]), "must be a symbolic tensor"),
        *[(reader, "symbolic tensor") for reader in (bool, float, len, list, np.asarray)],
    ],
)
def test_refusals(misuse, message):
    with pytest.raises(gt.KindError, match=message):
        misuse(sym.variable([1.0]))


def test_a_shape_serves_as_indices():
    sizes = sym.zeros((2, 1)).shape()
    assert sym.constant([5.0, 6.0, 7.0]).index_select(sizes, 0).eval().tolist() == [7, 6]
