"""The public node class, whose methods are made from the eager ones, and the builder of nodes."""

from __future__ import annotations

import difflib
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import total_ordering
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import numpy as np

from gputensor.core.errors import KindError, ShapeError
from gputensor.core.tensor import KIND_CLASSES, TensorImpl, published
from gputensor.ops.checks import describe, python_number
from gputensor.symbolic import ops as calls
from gputensor.symbolic.evaluation import evaluate
from gputensor.symbolic.hooks import Hook, Watch
from gputensor.symbolic.node import Node, Sizes, as_tensor, node_list, piece_count, read_only_copy
from gputensor.symbolic.ops import Constant, Custom, UserOp, Variable
from gputensor.tensors import creation
from gputensor.tensors.hints import WrongKindError
from gputensor.tensors.statistics import Extremes

Result = TypeVar("Result")
_TENSORS_ONLY = ("Self", "Ints", "Bools")  # as the eager methods annotate such parameters


def eager_member(name: str) -> Any:
    return next((getattr(cls, name) for cls in KIND_CLASSES.values() if hasattr(cls, name)), None)


class Lifted(Generic[Result]):
    """In a class body, `exp = ln = Lifted(build)` defines a method under each of the names.

    Each has the eager method's parameters and docstring, and calls `build(name, run, *arguments)`,
    where `run` calls the eager method. Type checkers see the names and what `build` gives.
    """

    def __init__(self, build: Callable[..., Result]) -> None:
        self.build = build

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> Callable[..., Result]: ...

    def __set_name__(self, owner: type, name: str) -> None:
        eager, build = eager_member(name), self.build
        signature = inspect.signature(eager)
        parameters = signature.parameters.values()
        tensors = {"self", *(p.name for p in parameters if p.annotation in _TENSORS_ONLY)}

        def run(*args: Any, **kwargs: Any) -> Any:
            bound, on_sizes = signature.bind(*args, **kwargs), isinstance(args[0], int | float)
            for key in tensors:
                if key == "self" or isinstance(bound.arguments[key], Sizes) or on_sizes:
                    bound.arguments[key] = as_tensor(bound.arguments[key])
            return getattr(bound.args[0], name)(*bound.args[1:], **bound.kwargs)

        def method(*args: Any, **kwargs: Any) -> Result:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise KindError(f"{name}: {error}") from None
            return build(name, run, *bound.args, **bound.kwargs)

        untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        vars(method)["__signature__"] = inspect.Signature(untyped)
        qualname = f"{owner.__name__}.{name}"
        setattr(owner, name, published(method, __name__, qualname, eager.__doc__))


_PURE_FORM = "nodes never change; use the form without `_`, or symbolic.assign for a variable"
_SIZES = "use shape(), rank() or size(), which are symbolic"
_ONE_DEVICE = "a call runs on one device; move the result of eval(), and use cast for a dtype"
_FIXES = {
    **dict.fromkeys(("dim", "dims", "ndim", "numel", "element_count"), _SIZES),
    **dict.fromkeys(
        ("tensor_split", "hsplit", "vsplit", "dsplit", "split_with_sizes"), "use split or chunk"
    ),
    **dict.fromkeys(("to", "to_device", "cpu", "cuda"), _ONE_DEVICE),
    **dict.fromkeys(
        ("backward", "backward_into", "requires_grad", "requires_grad_", "set_requires_grad"),
        "use symbolic.grad(ys, xs)",
    ),
}


def missing_attribute(name: str, known: list[str]) -> AttributeError:
    if not name.startswith("_") and eager_member(name) is not None:
        fix = _PURE_FORM if name.endswith("_") else "it has no value yet; call eval() first"
        return WrongKindError(f"a symbolic tensor has no {name!r}: {_FIXES.get(name, fix)}")
    close = difflib.get_close_matches(name, known, 1, 0.8)
    return AttributeError(
        f"a symbolic tensor has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
    )


# Nothing before these needs recording for the sake of what comes after.
_NO_GRADIENT = {"detach", "shape", "rank", "size", "argmax", "argmin", "argsort"}


def call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
    """A node that calls `function`. Eager tensors and arrays become constants."""
    inputs: list[Node] = []

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, TensorImpl | np.ndarray):
            device = leaf.device if isinstance(leaf, TensorImpl) else "cpu"
            leaf = Tensor(Constant(creation.tensor(leaf, dtype=None, device=device)))
        if not isinstance(leaf, Node):
            return leaf
        inputs.append(leaf)
        return calls.Input(len(inputs) - 1)

    args, kwargs = calls.map_arguments(mark, (args, kwargs))
    return Tensor(calls.Call(name, function, args, kwargs, name not in _NO_GRADIENT), inputs)


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


def _ranked(name: str, *args: Any, **kwargs: Any) -> Ranked:
    both = call(name, *args, **kwargs)
    values, indices = (call(name, operator.getitem, both, number) for number in (0, 1))
    return Ranked(values, indices)


def _median(
    name: str, run: Callable[..., Any], x: Any, dim: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    return (call if dim is None else _ranked)(name, run, x, dim, *args, **kwargs)


def _extremes(name: str, *args: Any, **kwargs: Any) -> Extremes[Tensor]:
    return Extremes(*_ranked(name, *args, **kwargs))


def _distinct(name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(eager_member(name)).bind(*args, **kwargs).arguments
    count = 1 + sum(bool(given.get(flag)) for flag in ("return_inverse", "return_counts"))
    whole = call(name, run, *args, **kwargs)
    parts = (call(name, operator.getitem, whole, number) for number in range(count))
    return whole if count == 1 else tuple(parts)


def _pieces(name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    pieces = call(name, run, *args, **kwargs)
    total = piece_count(pieces)
    if total is None and name == "chunk" and isinstance(args[1], int):
        total = args[1]
    elif total is None and name == "split" and args[1:] and isinstance(args[1], Sequence):
        total = len(args[1])
    if total is None:
        raise ShapeError(
            f"{name}: the number of pieces of {args[0]!r} cannot be told before evaluation; "
            "use split(sizes, dim) with a list of sizes, chunk(chunks, dim) or narrow"
        )
    return tuple(call("piece", calls.piece, pieces, number, total) for number in range(total))


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    run = calls.python_operator(name)

    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, Node | TensorImpl | np.ndarray) and python_number(other) is None:
            raise KindError(f"{name}: needs a tensor or a number, not {describe(other)}")
        return call(name, run, other, self) if reflected else call(name, run, self, other)

    return method


def _unary_operator(name: str) -> Callable[[Tensor], Tensor]:
    return lambda self: call(name, calls.python_operator(name), self)


def _refused(what: str, fix: str = "it has no value yet; call eval() first") -> Any:
    def refuse(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise KindError(f"cannot {what} the symbolic tensor {self!r}: {fix}")

    return refuse


class _Casts:
    """Apart from `Tensor`, whose annotations need the builtins of these names."""

    __slots__ = ()

    float = double = half = bfloat16 = long = int = short = char = byte = bool = Lifted(call)
    type = type_as = Lifted(call)


@total_ordering
class Tensor(_Casts, Node):
    """A node of a symbolic graph, with the operators and pure methods of eager tensors.

    It is equal, hashed and ordered by identity, older nodes first; `lt(t)` and its kin compare
    elements. Make one with `symbolic.placeholder`, `variable` or `constant`.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + node` comes to __radd__

    add = add_scalar = broadcast_add = sub = sub_scalar = broadcast_sub = Lifted(call)
    mul = mul_scalar = broadcast_mul = div = div_scalar = broadcast_div = Lifted(call)
    maximum = maximum_scalar = broadcast_maximum = sub_scalar_lhs = div_scalar_lhs = Lifted(call)
    minimum = minimum_scalar = broadcast_minimum = Lifted(call)
    neg = abs = sign = affine = pow = clamp = matmul = Lifted(call)
    eq = eq_scalar = broadcast_eq = ne = ne_scalar = broadcast_ne = Lifted(call)
    lt = lt_scalar = broadcast_lt = le = le_scalar = broadcast_le = Lifted(call)
    gt = gt_scalar = broadcast_gt = ge = ge_scalar = broadcast_ge = Lifted(call)
    exp = expm1 = ln = log = log1p = sin = cos = tanh = sqr = sqrt = rsqrt = recip = Lifted(call)
    gelu = gelu_erf = erf = relu = leaky_relu = silu = sigmoid = softplus = Lifted(call)
    floor = ceil = round = isnan = isinf = isfinite = Lifted(call)
    tan = asin = acos = atan = sinh = cosh = asinh = acosh = atanh = atan2 = hypot = Lifted(call)
    exp2 = log2 = log10 = trunc = frac = deg2rad = rad2deg = sinc = logit = ldexp = Lifted(call)
    erfc = erfinv = lgamma = digamma = copysign = xlogy = logaddexp = logaddexp2 = Lifted(call)
    lerp = addcmul = addcdiv = nan_to_num = isclose = signbit = isposinf = isneginf = Lifted(call)
    remainder = fmod = fmax = fmin = heaviside = Lifted(call)
    logical_and = logical_or = logical_xor = logical_not = bitwise_not = Lifted(call)
    bitwise_and = bitwise_or = bitwise_xor = bitwise_left_shift = bitwise_right_shift = Lifted(call)
    softmax = log_softmax = rms_norm = Lifted(call)
    and_ = or_ = xor = not_ = all = any = nonzero = pick = pick_true = pick_false = Lifted(call)
    sum = sum_keepdim = sum_all = sum_dims = prod = prod_keepdim = prod_all = Lifted(call)
    max = max_keepdim = max_all = min = min_keepdim = min_all = Lifted(call)
    mean = mean_keepdim = mean_all = std = std_keepdim = std_all = norm = Lifted(call)
    var = var_keepdim = var_all = logsumexp = logsumexp_keepdim = logsumexp_all = Lifted(call)
    var_unbiased = var_unbiased_keepdim = var_unbiased_all = Lifted(call)
    argmax = argmax_keepdim = argmin = argmin_keepdim = argsort = cumsum = Lifted(call)
    reshape = view = transpose = transpose_last = permute = transpose_view = Lifted(call)
    narrow = slice = slice_view = broadcast_as = expand = squeeze = unsqueeze = Lifted(call)
    flatten = flatten_from = flatten_to = flatten_all = Lifted(call)
    repeat_dim = repeat_interleave = flip = pad = tril = triu = masked_fill = Lifted(call)
    indexes = i = index_select = gather = index_add = scatter_add = Lifted(call)
    cast = cast_float = cast_int = cast_bool = detach = copy = clone = contiguous = Lifted(call)
    zeros_like = ones_like = rand_like = randn_like = Lifted(call)
    amax = amin = count_nonzero = diff = cumprod = logcumsumexp = histc = bincount = Lifted(call)
    nansum = nanmean = quantile = nanquantile = inverse = det = logdet = Lifted(call)
    mm = bmm = mv = dot = outer = inner = kron = cross = trace = Lifted(call)
    addmm = addmv = addr = baddbmm = addbmm = Lifted(call)
    median = nanmedian = Lifted(_median)
    unique = unique_consecutive = Lifted(_distinct)
    aminmax = Lifted(_extremes)
    cummax = cummin = kthvalue = Lifted(_ranked)
    clip = clamp_min = clamp_max = square = reciprocal = floor_divide = where = Lifted(call)
    t = swapaxes = swapdims = movedim = moveaxis = ravel = unflatten = select = Lifted(call)
    view_as = reshape_as = expand_as = broadcast_to = unfold = repeat = tile = Lifted(call)
    diagonal = diag = diag_embed = diagflat = roll = fliplr = flipud = rot90 = Lifted(call)
    take = take_along_dim = index_copy = index_fill = index_put = index_reduce = Lifted(call)
    scatter = scatter_reduce = select_scatter = slice_scatter = diagonal_scatter = Lifted(call)
    masked_scatter = masked_select = argwhere = bernoulli = multinomial = Lifted(call)
    new_zeros = new_ones = new_full = Lifted(call)
    sort = topk = Lifted(_ranked)
    split = unbind = chunk = Lifted(_pieces)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", reflected=True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", reflected=True)

    __neg__, __pos__ = _unary_operator("neg"), _unary_operator("pos")
    __abs__, __invert__ = _unary_operator("abs"), _unary_operator("invert")

    __bool__ = _refused("take the truth of")
    __int__ = __float__ = __array__ = __contains__ = _refused("read")
    __len__ = __iter__ = _refused("count or iterate over", "use shape(), unbind() or indexing")
    __setitem__ = _refused("write to", "nodes never change; use symbolic.assign for a variable")

    def __getitem__(self, key: Any) -> Tensor:
        return call("index", calls.index, self, key)

    def __lt__(self, other: Tensor) -> bool:
        if not isinstance(other, Node):
            raise KindError(
                "`<` and its kin order symbolic tensors by identity; "
                "compare elements with lt(t), lt_scalar(s) and the like"
            )
        return self._serial < other._serial

    if not TYPE_CHECKING:  # or type checkers would accept every name

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute(name, dir(type(self)))

    @property
    def T(self) -> Tensor:
        """With the dims in reverse order."""
        return call("T", lambda x: as_tensor(x).T, self)

    @property
    def mT(self) -> Tensor:
        """With the last two dims swapped."""
        return self.transpose_last()

    def shape(self) -> Tensor:
        """The sizes, as a symbolic i64 vector that serves wherever a shape does."""
        return call("shape", calls.shape_of, self)

    def rank(self) -> Tensor:
        """The number of dims, as a symbolic number."""
        return call("rank", calls.rank_of, self)

    def size(self, dim: int | None = None) -> Tensor:
        """The number of elements, or the size of one dim, as a symbolic number."""
        return call("size", calls.size_of, self, *([] if dim is None else [dim]))

    def get(self, index: int | Tensor) -> Tensor:
        """The element at a flat row-major index, which may be negative."""
        return call("get", calls.flat_element, self, index)

    def eval(self, feeds: Mapping[Tensor, object] | None = None) -> Any:
        """The value as an eager tensor, or None for an `assign`. See `symbolic.eval`."""
        return evaluate([self], feeds)[0]

    def has_persistent_array(self) -> bool:
        """Whether this is a variable or a constant."""
        return isinstance(self._op, Constant)

    def get_persistent_array(self) -> Any:
        """A read-only eager copy of a variable's or a constant's present value; else None."""
        return read_only_copy(self._op.array) if isinstance(self._op, Constant) else None

    def get_persistent_array_mut(self) -> Any:
        """A variable's own eager tensor, whose changes later evaluations see; else None."""
        return self._op.array if isinstance(self._op, Variable) else None

    def with_hook(self, hook: Hook) -> Tensor:
        """A pass-through node that prints the value or its shape at each evaluation."""
        if not isinstance(hook, Hook):
            raise KindError(f"with_hook: needs a Hook, not {describe(hook)}; or use with_fn(f)")
        return Tensor(Watch(hook), [self])

    def with_fn(self, f: Callable[[Any], object]) -> Tensor:
        """A pass-through node that calls f with an eager copy of the value at each evaluation."""
        if not callable(f):
            raise KindError(f"with_fn: needs a function, not {describe(f)}")
        return Tensor(Watch(f), [self])

    def p(self) -> Tensor:
        """`with_hook(Hook.Print)`."""
        return self.with_hook(Hook.Print)

    def ps(self) -> Tensor:
        """`with_hook(Hook.PrintShape)`."""
        return self.with_hook(Hook.PrintShape)

    @staticmethod
    def builder() -> Builder:
        """Starts a node that runs an op of your own."""
        return Builder()


class Builder:
    """Makes a node from a user's op. Each `set_` method gives the builder back."""

    def __init__(self) -> None:
        self._operands: list[Node] = []
        self._shape: list[Node] = []
        self._differentiable = True

    def set_inputs(self, inputs: Tensor | Sequence[Tensor], *more: Tensor) -> Self:
        """The nodes whose values `compute` gets, as a list or as separate arguments."""
        self._operands = node_list("set_inputs", "the inputs", (inputs, *more) if more else inputs)
        return self

    def set_shape(self, shape: int | Tensor | Sequence[int | Tensor]) -> Self:
        """The result's shape, which evaluation checks. It may be symbolic, and -1 is any size."""
        self._shape = [call("shape", lambda sizes: sizes, shape)]
        return self

    def set_differentiable(self, differentiable: bool) -> Self:
        """Whether gradients flow through the node, as they do by default."""
        self._differentiable = bool(differentiable)
        return self

    def build(self, op: UserOp) -> Tensor:
        """The node. `op` has a `name`, `compute(*inputs)` and `grad(gy, inputs, output)`.

        `compute` gets eager tensors and gives a tensor or an array. `grad` gets symbolic tensors
        and gives one, or None, for each input.
        """
        if not hasattr(op, "name") or not callable(getattr(op, "compute", None)):
            raise KindError(f"build: needs an op with a name and compute, not {describe(op)}")
        name = str(op.name() if callable(op.name) else op.name)
        custom = Custom(name, op, len(self._operands), self._differentiable)
        return Tensor(custom, [*self._operands, *self._shape])
