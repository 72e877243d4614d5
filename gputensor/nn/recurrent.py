"""Recurrent layers and cells, with PyTorch's arguments, parameter names and initial values."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from gputensor.core.device import DeviceLike
from gputensor.core.dtypes import DTypeLike, Kind
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.nn import functional as F
from gputensor.nn import init
from gputensor.nn.module import Module
from gputensor.nn.parameter import unwritten
from gputensor.nn.utils.rnn import PackedSequence, step_sizes
from gputensor.ops import checks
from gputensor.ops.indexing.joining import cat, stack
from gputensor.ops.indexing.views import split
from gputensor.ops.nn.linear_plus import linear_plus
from gputensor.ops.pointwise import functions as fn
from gputensor.ops.pointwise.elementwise import apply, filled
from gputensor.ops.pointwise.expression import Expr
from gputensor.tensors import FloatTensor

State = tuple[FloatTensor, ...]  # (h,) or (h, c)
Pair = tuple[FloatTensor, FloatTensor]
Steps = FloatTensor | PackedSequence  # the output is of the same type
Nonlinearity = Literal["tanh", "relu"]


class _Weights(NamedTuple):
    """Those of a cell, or of one layer in one direction."""

    weight_ih: FloatTensor
    weight_hh: FloatTensor
    bias_ih: FloatTensor | None
    bias_hh: FloatTensor | None
    weight_hr: FloatTensor | None


# One step, from the input's share of the gates. Each formula is one kernel.


def _rnn_step(nonlinearity: str, weights: _Weights, x: FloatTensor, state: State) -> State:
    total = linear_plus(state[0], weights.weight_hh, x)
    return (total.tanh() if nonlinearity == "tanh" else total.relu(),)


def _lstm_memory(i: Expr, f: Expr, g: Expr, c: Expr) -> Expr:
    return fn.sigmoid(f) * c + fn.sigmoid(i) * fn.tanh(g)


def _lstm_output(o: Expr, c: Expr) -> Expr:
    return fn.sigmoid(o) * fn.tanh(c)


def _lstm_step(weights: _Weights, x: FloatTensor, state: State) -> State:
    i, f, g, o = linear_plus(state[0], weights.weight_hh, x).chunk(4, 1)
    c = apply(_lstm_memory, i, f, g, state[1])
    h = apply(_lstm_output, o, c)
    return h if weights.weight_hr is None else F.linear(h, weights.weight_hr), c


def _gru_output(xr: Expr, xz: Expr, xn: Expr, hr: Expr, hz: Expr, hn: Expr, h: Expr) -> Expr:
    new = fn.tanh(xn + fn.sigmoid(xr + hr) * hn)
    return new + fn.sigmoid(xz + hz) * (h - new)


def _gru_step(weights: _Weights, x: FloatTensor, state: State) -> State:
    hidden = F.linear(state[0], weights.weight_hh, weights.bias_hh)
    return (apply(_gru_output, *x.chunk(3, 1), *hidden.chunk(3, 1), state[0]),)


def _scan(
    step: Callable[[FloatTensor, State], State], inputs: Sequence[FloatTensor], initial: State
) -> tuple[list[FloatTensor], State]:
    """Each step's output, and each sequence's last state.

    In a packed batch, the last rows leave as their sequences end, or join if it runs backwards.
    """
    outputs, ended, rows = [], [], len(inputs[0])
    state = tuple(part[:rows] for part in initial)
    for x in inputs:
        if len(x) < rows:
            ended.append(tuple(part[len(x) :] for part in state))
            state = tuple(part[: len(x)] for part in state)
        elif len(x) > rows:
            state = tuple(cat([part, new[rows : len(x)]]) for part, new in zip(state, initial))
        state, rows = step(x, state), len(x)
        outputs.append(state[0])
    return outputs, tuple(map(cat, zip(state, *reversed(ended)))) if ended else state


class _Recurrent(Module):
    """What layers and cells share."""

    _gates: ClassVar[int]
    nonlinearity: Nonlinearity
    proj_size = 0

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        op = type(self).__name__
        self.input_size = checks.as_size(op, "input_size", input_size, 1)
        self.hidden_size = checks.as_size(op, "hidden_size", hidden_size, 1)
        self.bias = bias

    def _set_nonlinearity(self, nonlinearity: Nonlinearity) -> None:
        checks.check_choice(type(self).__name__, "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity

    def _add_weights(
        self, suffix: str, inputs: int, device: DeviceLike | None, dtype: DTypeLike | None
    ) -> None:
        rows, width = self._gates * self.hidden_size, self.proj_size or self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, width),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = self.proj_size, self.hidden_size
        for name, shape in shapes.items():
            setattr(self, name + suffix, unwritten(type(self).__name__, shape, device, dtype))

    def _weights(self, suffix: str) -> _Weights:
        found: list[Any] = [getattr(self, name + suffix, None) for name in _Weights._fields]
        return _Weights(*found)

    def reset_parameters(self) -> None:
        """Draw every parameter uniformly from ±1 / √hidden_size."""
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _check_input(self, x: FloatTensor, ranks: tuple[int, ...]) -> None:
        op = type(self).__name__
        checks.check_tensor(op, x, Kind.FLOAT)
        if x.rank not in ranks or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{op}: needs an input of rank {' or '.join(map(str, ranks))} whose last dim is "
                f"{self.input_size}, not shape {x.shape}"
            )

    def _initial_state(self, hx: Any, x: FloatTensor, leading: tuple[int, ...]) -> State:
        op, is_lstm = type(self).__name__, self._gates == 4
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + is_lstm]
        if hx is None:
            return tuple(filled(x, 0, (*leading, width)) for width in widths)
        if is_lstm and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise KindError(f"{op}: the state must be a pair (h, c), not {checks.describe(hx)}")
        state = tuple(hx) if is_lstm else (hx,)
        for name, part, width in zip("hc", state, widths):
            checks.check_tensor(op, part, Kind.FLOAT, f"the state {name}")
            checks.check_same_or_autocast(op, x, part)
            if part.shape != (*leading, width):
                raise ShapeError(
                    f"{op}: the state {name} must have shape {(*leading, width)} for this input, "
                    f"not {part.shape}"
                )
        return state

    def _run(
        self, suffix: str, rows: FloatTensor, sizes: list[int], state: State
    ) -> tuple[list[FloatTensor], State]:
        """One layer in one direction. `sizes` says how many of the rows each step takes."""
        weights = self._weights(suffix)
        bias = weights.bias_ih
        if self._gates == 3:  # whose reset gate scales a part of `bias_hh`
            step = partial(_gru_step, weights)
        else:
            is_lstm = self._gates == 4
            step = (
                partial(_lstm_step, weights)
                if is_lstm
                else partial(_rnn_step, self.nonlinearity, weights)
            )
            if bias is not None and weights.bias_hh is not None:
                bias = bias + weights.bias_hh
        order = -1 if suffix.endswith("_reverse") else 1
        inputs = split(F.linear(rows, weights.weight_ih, bias), sizes, 0)
        outputs, state = _scan(step, inputs[::order], state)
        return outputs[::order], state

    def extra_repr(self) -> str:
        defaults = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False}
        others = {"dropout": 0, "bidirectional": False, "nonlinearity": "tanh"}
        changed = (
            f", {name}={getattr(self, name)}"
            for name, default in (defaults | others).items()
            if getattr(self, name, default) != default
        )
        return f"{self.input_size}, {self.hidden_size}{''.join(changed)}"


class _Cell(_Recurrent):
    weight_ih: FloatTensor
    weight_hh: FloatTensor
    bias_ih: FloatTensor | None
    bias_hh: FloatTensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def _advance(self, x: FloatTensor, hx: object) -> State:
        self._check_input(x, (1, 2))
        state = self._initial_state(hx, x, x.shape[:-1])
        if x.rank == 2:
            return self._run("", x, [len(x)], state)[1]
        _, state = self._run("", x[None], [1], tuple(part[None] for part in state))
        return tuple(part[0] for part in state)


class RNNCell(_Cell):
    """One step of `RNN`, from an input (batch, input_size) and a state (batch, hidden_size)."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Nonlinearity = "tanh",
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)

    def forward(self, input: FloatTensor, hx: FloatTensor | None = None) -> FloatTensor:
        return self._advance(input, hx)[0]


class GRUCell(_Cell):
    """One step of `GRU`, from an input (batch, input_size) and a state (batch, hidden_size)."""

    _gates = 3

    def forward(self, input: FloatTensor, hx: FloatTensor | None = None) -> FloatTensor:
        return self._advance(input, hx)[0]


class LSTMCell(_Cell):
    """One step of `LSTM`, from an input (batch, input_size) and the pair (h, c)."""

    _gates = 4

    def forward(self, input: FloatTensor, hx: Pair | None = None) -> Pair:
        h, c = self._advance(input, hx)
        return h, c


class _Stacked(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        op = type(self).__name__
        self._set_sizes(input_size, hidden_size, bias)
        self.num_layers = checks.as_count(op, "num_layers", num_layers, 1)
        self.proj_size = checks.as_size(op, "proj_size", proj_size)
        if proj_size and (self._gates != 4 or proj_size >= hidden_size):
            raise ArgumentError(f"{op}: proj_size is for an LSTM, and must be below hidden_size")
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"{op}: dropout must be from 0 to 1, not {dropout}")
        if dropout and num_layers == 1:
            warnings.warn(f"{op}: dropout acts between layers, and there is only one", stacklevel=2)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = float(dropout)
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            inputs = len(suffixes) * (proj_size or hidden_size) if layer else input_size
            for suffix in suffixes:
                self._add_weights(suffix, inputs, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def flatten_parameters(self) -> None:
        """Does nothing: the weights need no special layout here."""

    def _through_layers(
        self, rows: FloatTensor, sizes: list[int], initial: State
    ) -> tuple[FloatTensor, State]:
        finals: list[State] = []
        for layer in range(self.num_layers):
            rows = F.dropout(rows, self.dropout, self.training) if layer else rows
            directions = []
            for suffix in self._suffixes(layer):
                state = tuple(part[len(finals)] for part in initial)
                outputs, state = self._run(suffix, rows, sizes, state)
                directions.append(cat(outputs))
                finals.append(state)
            rows = cat(directions, 1) if self.bidirectional else directions[0]
        return rows, tuple(map(stack, zip(*finals)))

    def _advance(self, x: Any, hx: object) -> tuple[Any, State]:
        op, count = type(self).__name__, self.num_layers * len(self._suffixes(0))
        if isinstance(x, PackedSequence):
            self._check_input(x.data, (2,))
            sizes = step_sizes(op, x)
            state = _reordered(self._initial_state(hx, x.data, (count, sizes[0])), x.sorted_indices)
            rows, state = self._through_layers(x.data, sizes, state)
            return x._replace(data=rows), _reordered(state, x.unsorted_indices)
        self._check_input(x, (2, 3))
        swapped = self.batch_first and x.rank == 3
        x = x.transpose(0, 1) if swapped else x
        if not len(x):
            raise ShapeError(f"{op}: needs at least one step")
        state = self._initial_state(hx, x, (count, *x.shape[1:-1]))
        if x.rank == 2:
            rows, state = self._through_layers(x, [1] * len(x), tuple(s[:, None] for s in state))
            return rows, tuple(part[:, 0] for part in state)
        steps, batch, _ = x.shape
        rows, state = self._through_layers(x.flatten(0, 1), [batch] * steps, state)
        out = rows.reshape((steps, batch, rows.shape[1]))
        return out.transpose(0, 1) if swapped else out, state


def _reordered(state: State, order: Any) -> State:
    return state if order is None else tuple(part[:, order] for part in state)


class RNN(_Stacked):
    """Layers of h' = tanh(W_ih x + b_ih + W_hh h + b_hh), or with relu. It is called like `GRU`."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Nonlinearity = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, 0, device, dtype)

    def forward(self, input: Steps, hx: FloatTensor | None = None) -> tuple[Any, FloatTensor]:
        out, (h,) = self._advance(input, hx)
        return out, h


class GRU(_Stacked):
    """Gated recurrent layers. A call gives the top layer's outputs, and the last state.

    The input is (steps, batch, input_size), with batch first if `batch_first`, or without a batch,
    or a `PackedSequence`. The state is (layers · directions, batch, hidden_size), zeros by default.
    `dropout` acts between layers. The rows of a weight are the reset, update and new gates.
    """

    _gates = 3

    def forward(self, input: Steps, hx: FloatTensor | None = None) -> tuple[Any, FloatTensor]:
        out, (h,) = self._advance(input, hx)
        return out, h


class LSTM(_Stacked):
    """Long short-term memory layers. It is called like `GRU`, but the state is a pair (h, c).

    `proj_size` projects h, and so the output, to that width. The rows of a weight are the input,
    forget, cell and output gates.
    """

    _gates = 4

    def forward(self, input: Steps, hx: Pair | None = None) -> tuple[Any, Pair]:
        out, (h, c) = self._advance(input, hx)
        return out, (h, c)
