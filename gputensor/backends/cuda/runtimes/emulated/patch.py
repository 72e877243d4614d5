"""Points `triton.language` at the emulator for the length of a launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.jit import JITFunction

from gputensor.backends.cuda.runtimes.emulated import folds, hints, operators
from gputensor.backends.cuda.runtimes.emulated.builder import BUILDER, SEMANTIC
from gputensor.backends.cuda.runtimes.emulated.errors import Violation
from gputensor.backends.cuda.runtimes.emulated.libdevice import stand_in
from gputensor.backends.cuda.runtimes.emulated.rewrite import loop_range, rewritten, static_range
from gputensor.backends.cuda.runtimes.emulated.values import (
    initialize_block_type,
    initialize_tensor,
)
from gputensor.backends.cuda.runtimes.triton_lock import TRITON_LOCK

# New values for the attributes of modules and classes.
Patches: TypeAlias = dict[Any, dict[str, Any]]

_ABSENT = object()
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


@contextmanager
def emulating() -> Iterator[None]:
    with TRITON_LOCK:
        patches, originals = _patches()
        try:
            _apply(patches)
            yield
        finally:
            try:
                _apply(originals)
            except BaseException:  # an interrupt must not leave Triton half patched
                _apply(originals)
                raise


def _apply(patches: Patches) -> None:
    for owner, attributes in patches.items():
        if isinstance(owner, ModuleType):
            vars(owner).update(attributes)
            continue
        for name, value in attributes.items():
            if value is not _ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)


@cache
def _patches() -> tuple[Patches, Patches]:
    """The emulator's attributes, and Triton's own."""
    owners = (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base)
    patches: Patches = {owner: _bound_builtins(owner) for owner in owners}
    fold_functions = {"reduce": folds.reduce, "associative_scan": folds.associative_scan}
    for module in (tl, tl.core):
        patches[module] |= fold_functions | {
            "range": loop_range,
            "static_range": static_range,
            "static_assert": _static_assert,
            "multiple_of": hints.multiple_of,
            "max_contiguous": hints.max_contiguous,
            "max_constancy": hints.max_constancy,
        }
        patches[module] |= {
            name: _ints_only(atomic)
            for name, atomic in patches[module].items()
            if name.startswith("atomic_")
        }
    patches[tl.tensor] |= operators.short_cuts(patches[tl.tensor])
    patches[tl.tensor] |= fold_functions | {
        "__init__": initialize_tensor,
        "T": property(lambda x: SEMANTIC.permute(x, (1, 0))),
    }
    for name, member in vars(tl.tensor).items():
        if isinstance(member, JITFunction):
            patches[tl.tensor][name] = _method(member)
        elif name.startswith("atomic_"):
            patches[tl.tensor][name] = patches[tl.core][name]
    patches[tl.constexpr] = {
        name: _yielding_to_tensors(vars(tl.constexpr)[name])
        for name in (f"__{operator}__" for operator in _OPERATORS.split())
    }
    patches[JITFunction] = {"__call__": lambda f, *args, **kwargs: rewritten(f)(*args, **kwargs)}
    for type_class in (tl.dtype, tl.pointer_type, tl.block_type):
        patches[type_class] = {"to_ir": lambda dtype, _builder: dtype}
    patches[tl.block_type]["__init__"] = initialize_block_type
    patches[libdevice] = patches[cuda_libdevice] = {
        name: stand_in(name) for name, f in vars(libdevice).items() if isinstance(f, FunctionType)
    }
    originals = {
        owner: {name: vars(owner).get(name, _ABSENT) for name in attributes}
        for owner, attributes in patches.items()
    }
    return patches, originals


def _bound_builtins(owner: Any) -> dict[str, Any]:
    def bind(builtin: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            return builtin(*args, _semantic=SEMANTIC, **kwargs)

        return call

    return {name: bind(f) for name, f in vars(owner).items() if tl.core.is_builtin(f)}


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: rewritten(function)(*args, **kwargs)


def _yielding_to_tensors(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: NotImplemented if isinstance(b, tl.tensor) else operator(a, b)


def _ints_only(atomic: Callable[..., Any]) -> Callable[..., Any]:
    def call(pointer: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if pointer.dtype.element_ty.is_floating() and not BUILDER.by_user:
            names = " or ".join(region.name for region in pointer.handle.dtype.regions)
            raise Violation(f"float atomic through {names}: results would not repeat bit for bit")
        return atomic(pointer, *args, **kwargs)

    return call


def _static_assert(cond: Any, msg: str = "", **_: Any) -> None:
    if not cond:
        raise Violation(f"tl.static_assert failed: {msg}")
