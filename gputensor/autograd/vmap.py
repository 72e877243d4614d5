"""`gt.vmap`. The rules that it stands on are in `ops/batching`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from gputensor.autograd.trees import leaves_in, map_leaves, with_leaves
from gputensor.core.batched import Level, is_batched, mapping, samples_of
from gputensor.core.concurrency import setting
from gputensor.core.errors import ArgumentError, KindError, ShapeError, TransformError
from gputensor.core.tensor import Storage, TensorImpl
from gputensor.ops.batching import nn_rules, rules  # noqa: F401 (they register themselves)
from gputensor.ops.batching.interceptor import batching
from gputensor.ops.batching.levels import stacked, unstacked
from gputensor.ops.checks import as_count, as_dim, describe
from gputensor.ops.indexing.joining import cat
from gputensor.ops.indexing.views import narrow
from gputensor.ops.pointwise.elementwise import copy

Randomness: TypeAlias = Literal["error", "same", "different"]


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that applies `func` to each entry along a dim, and stacks the results.

    `in_dims` gives that dim for all the arguments or for each, nested as they are; None, like a
    keyword argument, is shared by all entries. `out_dims` places it in the results. Each op runs
    once for all entries, or for `chunk_size` at a time. Random draws raise, unless `randomness`
    makes them the "same" for all entries or "different".
    """
    check_callable("vmap", func)
    if randomness not in ("error", "same", "different"):
        raise ArgumentError(
            f"vmap: randomness must be 'error', 'same' or 'different', not {randomness!r}"
        )
    if chunk_size is not None:
        chunk_size = as_count("vmap", "chunk_size", chunk_size, 1)
        if randomness == "same":
            raise ArgumentError(
                "vmap: each chunk would draw anew, so randomness='same' takes no chunk_size; draw "
                "outside the function"
            )

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, dims = leaves_in(args), _for_each_leaf("in_dims", in_dims, args)
        stacks = {n: _in_front(leaves[n], dim) for n, dim in enumerate(dims) if dim is not None}
        size, chunks = _common_size(list(stacks.values())), []
        step = chunk_size or size or 1
        for start in range(0, size or 1, step):
            level, given = Level(min(step, size - start), randomness), list(leaves)
            with batching([level]), setting(mapping, active=(*mapping.active, level)):
                for n, stack in stacks.items():
                    part = stack if step >= size else narrow(stack, 0, start, level.size)
                    given[n] = unstacked(part, level, is_borrowed=True)
                before = list(map(_place, stacks.values()))
                result = func(*with_leaves(args, given), **kwargs)
                if before != list(map(_place, stacks.values())):
                    raise TransformError(
                        "vmap: the function wrote to a tensor that it is mapped over, other than "
                        "through its argument; write to a copy()"
                    )
                places, taken = _for_each_leaf("out_dims", out_dims, result), set[Storage]()
                pairs = zip(leaves_in(result), places)
                chunks.append([_collected(x, dim, level, taken) for x, dim in pairs])
        return with_leaves(result, list(map(_joined, zip(*chunks), places)))

    return mapped


def check_callable(op: str, func: object) -> None:
    if not callable(func):
        raise KindError(f"{op}: needs a function or a module, not {describe(func)}")


def _for_each_leaf(what: str, dims: Any, tree: Any) -> list[Any]:
    """A dim stands for all the leaves beneath its place."""
    if not isinstance(dims, dict | list | tuple):
        return leaves_in(map_leaves(lambda _: dims, tree))
    if isinstance(dims, dict) and isinstance(tree, dict) and dims.keys() == tree.keys():
        pairs = [(dims[key], tree[key]) for key in tree]
    elif isinstance(dims, Sequence) and isinstance(tree, list | tuple) and len(dims) == len(tree):
        pairs = list(zip(dims, tree))
    elif isinstance(dims, Sequence) and len(dims) == 1 and isinstance(tree, TensorImpl):
        pairs = [(dims[0], tree)]
    else:
        found = f" of {len(tree)}" if isinstance(tree, dict | list | tuple) else ""
        raise ArgumentError(
            f"vmap: {dims} in {what} does not match a {type(tree).__name__}{found}; give one int "
            "or None, or one for each item"
        )
    return [dim for pair in pairs for dim in _for_each_leaf(what, *pair)]


def _in_front(x: object, dim: int) -> TensorImpl:
    if not isinstance(x, TensorImpl):
        raise KindError(f"vmap: cannot map over {describe(x)}; give None for it in in_dims")
    if not x.shape:
        raise ShapeError("vmap: a tensor of rank 0 has no dim; give None for it in in_dims")
    return rules.moved(x, as_dim("vmap", x, dim), 0)


def _common_size(stacks: Sequence[TensorImpl]) -> int:
    sizes = [x.shape[0] for x in stacks]
    if not sizes:
        raise ArgumentError("vmap: needs a positional argument with a tensor to map over")
    if len(set(sizes)) > 1:
        raise ShapeError(f"vmap: the mapped dims must have one size, not {sizes}")
    return sizes[0]


def _place(x: TensorImpl) -> object:
    """What the batched tensor that stands for x would not follow a change of."""
    return samples_of(x._storage).memory, (x if x._base is None else x._base)._recorded_writes


def _collected(x: Any, dim: int | None, level: Level, taken: set[Storage]) -> Any:
    if dim is None and is_batched(x, level):
        raise TransformError("vmap: out_dims is None for a result that differs between samples")
    if dim is None or x is None:
        return x
    if not isinstance(x, TensorImpl):
        raise KindError(
            f"vmap: the function must give tensors, or lists, tuples and dicts of them, not "
            f"{describe(x)}; give None for it in out_dims"
        )
    # The graph knows the stack as no view, so a write to it must reach no other tensor.
    memory, _, is_borrowed = samples_of(x._storage)
    is_own = is_batched(x, level) and not is_borrowed and memory not in taken
    taken.add(memory)
    return stacked(x, level) if is_own else copy(stacked(x, level))


def _joined(chunks: Sequence[Any], dim: int | None) -> Any:
    if dim is None or chunks[0] is None:
        return chunks[0]
    stack = chunks[0] if len(chunks) == 1 else cat(chunks, 0, "vmap")
    return rules.moved(stack, 0, as_dim("vmap", stack, dim))
