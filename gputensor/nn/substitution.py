"""Calling a module with other tensors in the place of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gputensor.autograd.checkpoint import also_when_recomputed
from gputensor.compiler import Compiled
from gputensor.core.errors import ArgumentError, KindError
from gputensor.nn.module import Module
from gputensor.ops.bind import uncompiled
from gputensor.ops.checks import check_tensor, describe


def functional_call(
    module: Module | Compiled[..., Any],
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors as its parameters and buffers, by name.

    `args` is a tuple, or a lone argument. With `tie_weights`, a tensor that has several names is
    replaced under all of them. With `strict`, every parameter and buffer must be given. Other
    threads that use the module during the call see the given tensors too.
    """
    inner = module.__wrapped__ if isinstance(module, Compiled) else module
    if not isinstance(inner, Module):
        raise KindError(f"functional_call: needs a Module, not {describe(module)}")
    given = _merged(parameter_and_buffer_dicts)
    own = dict(inner._tensors("parameter", "buffer", "non-persistent buffer"))
    if unknown := [name for name in given if name not in own]:
        raise ArgumentError(
            f"functional_call: {type(inner).__name__} has no parameter or buffer named "
            f"{unknown[:4]}; its names begin with {list(own)[:4]}"
        )
    if tie_weights:
        given = _with_ties(given, own)
    if strict and (missing := [name for name in own if name not in given]):
        raise ArgumentError(f"functional_call: strict is True, and {missing[:4]} are not given")
    owners = dict(inner._walk())
    places = []
    for name, tensor in given.items():
        path, _, attribute = name.rpartition(".")
        owners[path]._use_any_attribute()
        places.append((vars(owners[path]), attribute, tensor))
    arguments = () if args is None else args if isinstance(args, tuple) else (args,)
    with also_when_recomputed(partial(_replaced, places)):
        result = inner(*arguments, **(kwargs or {}))
        for name, (attributes, attribute, tensor) in zip(given, places):
            if attributes[attribute] is not tensor:  # as in PyTorch, the caller gets the new one
                for tensors in _as_list(parameter_and_buffer_dicts):
                    if name in tensors:
                        tensors[name] = attributes[attribute]
    return result


def _as_list(dicts: Any) -> Sequence[Any]:
    return dicts if isinstance(dicts, list | tuple) else [dicts]


def _merged(dicts: Any) -> dict[str, Any]:
    merged = {}
    for tensors in _as_list(dicts):
        if not isinstance(tensors, Mapping):
            raise KindError(
                f"functional_call: needs a dict of tensors by name, or a tuple of such dicts, not "
                f"{describe(tensors)}; pass dict(module.named_parameters())"
            )
        for name, tensor in tensors.items():
            check_tensor("functional_call", tensor, what=repr(name))
            if name in merged:
                raise ArgumentError(f"functional_call: {name!r} is in more than one of the dicts")
            merged[name] = tensor
    return merged


def _with_ties(given: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    first_names: dict[int, str] = {}
    for name, tensor in given.items():
        first = first_names.setdefault(id(own[name]), name)
        if given[first] is not tensor:
            raise ArgumentError(
                f"functional_call: {first!r} and {name!r} are tied, and are given different "
                "tensors; give only one of them, or pass tie_weights=False"
            )
    return {name: given[first_names[id(x)]] for name, x in own.items() if id(x) in first_names}


@contextmanager
def _replaced(places: Sequence[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    before = [attributes[name] for attributes, name, _ in places]
    try:
        for attributes, name, tensor in places:
            attributes[name] = tensor
        with uncompiled():  # a compiled part would be traced anew for each call's tensors
            yield
    finally:
        for (attributes, name, _), tensor in zip(places, before):
            attributes[name] = tensor
