"""Points `triton.language` at the emulator for the length of a launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.jit import JITFunction

from gputensor.backends.cuda.compiling.compiler import TRITON_LOCK
from gputensor.backends.cuda.emulator import arithmetic, builtins
from gputensor.backends.cuda.emulator.builder import BUILDER, SEMANTIC, advance
from gputensor.backends.cuda.emulator.rewrite import loop_range, rewritten, static_range
from gputensor.backends.cuda.emulator.values import (
    NUMPY_TYPES,
    Array,
    Handle,
    Violation,
    initialize_block_type,
    initialize_tensor,
    make_tensor,
    tensor_of,
)

# Short cuts for the commonest tensor operators.
#
# Triton's front end spends far longer on types and broadcasting than NumPy does on the op. These go
# straight to NumPy where the result's type is beyond doubt, and leave every other case to Triton.

Method: TypeAlias = Callable[..., Any]

_FLOATS = ("fp32", "fp64")
_INTS = ("int32", "int64", "uint32", "uint64")
_NUMBERS = _FLOATS + _INTS
_BITS = (*_INTS, "int1")
_WHOLE_DIM = slice(None)


class _Operator(NamedTuple):
    function: Any
    types: tuple[str, ...]
    may_overflow: bool = False


_SHORT_CUT_OPERATORS = {
    "add": _Operator(np.add, _NUMBERS, may_overflow=True),
    "sub": _Operator(np.subtract, _NUMBERS, may_overflow=True),
    "mul": _Operator(np.multiply, _NUMBERS, may_overflow=True),
    "truediv": _Operator(np.divide, _FLOATS),
    "floordiv": _Operator(arithmetic.divide, _INTS),
    "mod": _Operator(arithmetic.remainder, _INTS),
    "and": _Operator(np.bitwise_and, _BITS),
    "or": _Operator(np.bitwise_or, _BITS),
    "xor": _Operator(np.bitwise_xor, _BITS),
    "lt": _Operator(np.less, _NUMBERS),
    "le": _Operator(np.less_equal, _NUMBERS),
    "gt": _Operator(np.greater, _NUMBERS),
    "ge": _Operator(np.greater_equal, _NUMBERS),
    "eq": _Operator(np.equal, _NUMBERS),
    "ne": _Operator(np.not_equal, _NUMBERS),
}


def short_cuts(general: dict[str, Method]) -> dict[str, Method]:
    """Faster forms of some of `tl.tensor`'s methods, given the general ones."""
    methods = {}
    for name, operator in _SHORT_CUT_OPERATORS.items():
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            if method in general:
                methods[method] = _binary(operator, reflected, general[method])
    methods["__add__"] = _pointer_sum(methods["__add__"])
    methods["__getitem__"] = _subscript(general["__getitem__"])
    methods["to"] = _conversion(general["to"])
    return methods


@lru_cache(maxsize=1024, typed=True)
def _constant(value: float, type_name: str) -> Array | None:
    """A Python number as an operand of this type, if every op and version reads it that way."""
    if type_name in _FLOATS:
        # Zero has two signs, and some ops round a constant to f32 first.
        clear = 1e-30 < abs(value) < 2**24 and (type_name == "fp32" or type(value) is int)
        clear |= value == 0 and type(value) is int
    else:
        lowest = -(2**31) if type_name in ("int32", "int64") else 0
        clear = type_name in _INTS and type(value) is int and lowest <= value < 2**31
    return np.array([value], NUMPY_TYPES[type_name]) if clear else None


def _binary(operator: _Operator, reflected: bool, general: Method) -> Method:
    functions = dict.fromkeys(operator.types, operator.function)
    if operator.may_overflow:
        checked = partial(arithmetic.check_overflow, operator.function)
        functions |= {"int32": checked, "uint32": checked}

    def method(x: tl.tensor, y: Any) -> Any:
        type_name, is_block = x.dtype.name, x._dims
        if type(y) is tl.tensor:
            other, is_block = y.handle.data, is_block or y._dims
            if y.dtype.name != type_name:
                if {type_name, y.dtype.name} != {"int32", "int64"}:
                    return general(x, y)
                type_name = "int64"  # as NumPy promotes
        else:
            other = _constant(y, type_name) if type(y) in (int, float) else None
        if other is None or type_name not in functions:
            return general(x, y)
        a, b = (other, x.handle.data) if reflected else (x.handle.data, other)
        result = functions[type_name](a, b)
        return tensor_of(result, result.shape if is_block else ())

    return method


def _pointer_sum(general: Method) -> Method:
    def method(x: tl.tensor, y: Any) -> Any:
        if not (x.dtype.is_ptr() and type(y) is tl.tensor and y.dtype.name in _INTS):
            return general(x, y)
        addresses = advance(x.handle, y.handle.data)
        shape = addresses.shape if x._dims or y._dims else ()
        return make_tensor(Handle(addresses, x.handle.dtype), x.dtype, shape)

    return method


def _subscript(general: Method) -> Method:
    def method(x: tl.tensor, index: Any) -> Any:
        if len(x._dims) != 1 or index not in ((None, _WHOLE_DIM), (_WHOLE_DIM, None)):
            return general(x, index)
        data = x.handle.data[index]
        return make_tensor(Handle(data, x.handle.dtype), x.dtype, data.shape)

    return method


def _conversion(general: Method) -> Method:
    def method(x: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and x.dtype.name in _NUMBERS:
            type_name = getattr(args[0], "name", None)
            if type_name in _NUMBERS:
                return tensor_of(arithmetic.convert(x.handle.data, NUMPY_TYPES[type_name]), x._dims)
        return general(x, *args, **kwargs)

    return method


# Patching.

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
    fold_functions = {"reduce": builtins.reduce, "associative_scan": builtins.associative_scan}
    for module in (tl, tl.core):
        patches[module] |= fold_functions | {
            "range": loop_range,
            "static_range": static_range,
            "static_assert": _static_assert,
            "multiple_of": builtins.multiple_of,
            "max_contiguous": builtins.max_contiguous,
            "max_constancy": builtins.max_constancy,
        }
        patches[module] |= {
            name: _ints_only(atomic)
            for name, atomic in patches[module].items()
            if name.startswith("atomic_")
        }
    patches[tl.tensor] |= short_cuts(patches[tl.tensor])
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
        name: builtins.stand_in(name)
        for name, f in vars(libdevice).items()
        if isinstance(f, FunctionType)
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
