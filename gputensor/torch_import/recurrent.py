"""ATen's recurrent ops. torch's decompositions of them would fix the batch size."""

from collections.abc import Callable, Sequence
from typing import Any

from gputensor.nn import functional as F
from gputensor.tensors.joining import cat, stack

# From the projected input, the projected last output and the state, the next state.
Cell = Callable[[Any, Any, Sequence[Any]], list[Any]]


def _lstm(x: Any, h: Any, state: Sequence[Any]) -> list[Any]:
    i, f, g, o = (x + h).chunk(4, -1)
    memory = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * memory.tanh(), memory]


def _gru(x: Any, h: Any, state: Sequence[Any]) -> list[Any]:
    (xr, xz, xn), (hr, hz, hn) = x.chunk(3, -1), h.chunk(3, -1)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return [new + (xz + hz).sigmoid() * (state[0] - new)]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, h, state: [(x + h).tanh()],
    "rnn_relu": lambda x, h, state: [(x + h).relu()],
}


def step(cell: Cell, x: Any, state: Any, w: Any, u: Any, b: Any = None, c: Any = None) -> Any:
    parts = state if isinstance(state, list) else [state]
    parts = cell(F.linear(x, w, b), F.linear(parts[0], u, c), parts)
    return parts if isinstance(state, list) else parts[0]


def layers(cell: Cell, x: Any, state: Any, weights: list[Any], *settings: Any) -> list[Any]:
    has_biases, depth, dropout, training, is_bidirectional, batch_first = settings
    initial, directions = state if isinstance(state, list) else [state], 1 + is_bidirectional
    count, finals = len(weights) // (depth * directions), list[Any]()
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(depth):
        x, halves = F.dropout(x, dropout, training) if layer else x, []
        for order in (1, -1)[:directions]:
            w, u, *more = weights[len(finals) * count :][:count]
            b, c, *projection = more if has_biases else (None, None, *more)
            parts, outputs = [part[len(finals)] for part in initial], []
            for projected in F.linear(x, w, b).unbind(0)[::order]:
                parts = cell(projected, F.linear(parts[0], u, c), parts)
                parts[0] = F.linear(parts[0], *projection) if projection else parts[0]
                outputs.append(parts[0])
            halves.append(stack(outputs[::order]))
            finals.append(parts)
        x = cat(halves, -1)
    return [x.transpose(0, 1) if batch_first else x, *(stack(parts) for parts in zip(*finals))]
