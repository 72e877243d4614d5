"""Code and native types whose behaviour is known without watching them. All else is opaque.

Something missing here only makes a compiled function run its Python. Something that is here but
reads hidden state, or changes the world, would make a replay wrong.
"""

import contextvars
import gc
import operator
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import _lru_cache_wrapper, lru_cache, partial
from typing import Any

import numpy as np

Contents = Callable[[Any], Sequence[object]]

# These keep what changes on the device, or tell the tracer what else they depend on.
_TRUSTED = (
    *(f"gputensor.{layer}." for layer in ("autograd", "backends", "compiler", "core")),
    *(f"gputensor.{layer}." for layer in ("distributed", "ops", "optim", "tensors")),
    *(f"gputensor.{module}." for module in ("array_api", "linalg", "special", "torch_import")),
    *(f"gputensor.nn.{part}." for part in ("functional", "loading", "module", "substitution")),
    "triton.",
)
_DEPENDENCIES = ("cupy", "ml_dtypes", "mpi4py", "namedtuple_")

_PURE_MODULES = re.compile(
    r"builtins|c?math|itertools|ml_dtypes|types|_abc"
    r"|_?(bisect|collections|functools|heapq|operator|typing)"
)
_IMPURE = re.compile(
    r"__import__|breakpoint|compile|dir|eval|exec|globals|input|locals|open|print|vars"
    r"|(del|get|has|set)attr|attrgetter|methodcaller"
)
# Besides its ufuncs, its scalar types, and its functions of arrays.
_PURE_IN_NUMPY = re.compile(
    r"__getattr__|arange|(as(contiguous)?|nd)?array|[fi]info|isscalar"
    r"|eye|full|identity|ones|zeros|tri|(tri[lu]_)?indices"
)
_HEAP_TYPE = 1 << 9
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_trusted(module: object) -> bool:
    return f"{module}.".startswith(_TRUSTED)


def is_numpy(module: object) -> bool:
    return f"{module}.".startswith("numpy.")


def is_plumbing(module: str) -> bool:
    """Whether trusted code may call into this module for its own ends."""
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_DEPENDENCIES)


def is_pure(function: Any) -> bool:
    """Whether a native function or class, or one of NumPy's, touches only its arguments."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if isinstance(function, np.ufunc):
        return True
    if not is_numpy(module):
        return bool(_PURE_MODULES.fullmatch(str(module))) and not _IMPURE.fullmatch(name)
    if isinstance(function, type) and issubclass(function, np.generic | np.dtype):
        return function is not np.datetime64  # which can read the clock
    if type(function) is type(np.sum):
        return not name.startswith("save")
    return bool(_PURE_IN_NUMPY.fullmatch(name))


@lru_cache(maxsize=1024)
def is_native(cls: type) -> bool:
    """Whether its instances may hold state that is in no `__dict__` and no slot."""
    return not cls.__flags__ & _HEAP_TYPE or any(
        (isinstance(x, _NATIVE_METHODS) and x.__objclass__ is cls)
        or (isinstance(x, types.BuiltinFunctionType) and x.__self__ is cls)
        for x in vars(cls).values()
    )


def contents_of(cls: type) -> Contents | None:
    """For a native class: what reads all the state of an instance, if anything can."""
    if cls in _CONTENTS:
        return _CONTENTS[cls]
    return no_contents if f"{cls.__module__}.{cls.__name__}" in _STATELESS else None


def no_contents(_: object) -> Sequence[object]:
    return ()


def _parts(*names: str) -> Contents:
    read = operator.attrgetter(*names)
    return read if names[1:] else lambda value: (read(value),)


def _items(cls: Any) -> Contents:
    """By the native class's own methods, since a subclass's could do anything."""
    return lambda container: tuple(cls.__iter__(container))


def _pairs(cls: Any) -> Contents:
    return lambda mapping: (*cls.keys(mapping), *cls.values(mapping))


_CONTENTS: dict[type, Contents] = {
    **{cls: _items(cls) for cls in (list, tuple, deque, set, frozenset)},
    **{cls: _pairs(cls) for cls in (dict, OrderedDict, types.MappingProxyType)},
    **dict.fromkeys(
        (object, int, float, str, types.FunctionType, types.ModuleType, threading.local),
        no_contents,
    ),
    **dict.fromkeys((classmethod, staticmethod), _parts("__func__")),
    **dict.fromkeys((types.BuiltinFunctionType, types.MethodWrapperType), _parts("__self__")),
    types.MethodType: _parts("__func__", "__self__"),
    types.SimpleNamespace: _parts("__dict__"),
    defaultdict: _parts("default_factory"),
    partial: _parts("func", "args", "keywords"),
    property: _parts("fget", "fset", "fdel"),
    slice: _parts("start", "stop", "step"),
    weakref.ref: lambda reference: (weakref.ref.__call__(reference),),
    contextvars.ContextVar: lambda variable: (variable.get(no_contents),),
    _lru_cache_wrapper: gc.get_referents,  # the function and its cached results
}
_STATELESS = {
    *("builtins.code", "builtins.NotImplementedType", "re.Pattern", "typing.Generic"),
    *("collections._tuplegetter", "_collections._tuplegetter", "functools._lru_list_elem"),
    *("types.GenericAlias", "types.UnionType", "typing.ParamSpec", "typing.TypeVar"),
    "_abc._abc_data",
}
