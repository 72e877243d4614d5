"""Inspects a user's kernel: the code and globals that it uses, and what it writes."""

import ast
import copy
import hashlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from gputensor.backends.cuda.launch import Access, Launch, Pointer, flattened
from gputensor.core.errors import DeviceError, KindError

# What a user's kernel means right now.
#
# Triton hashes a kernel once. A notebook may then redefine a helper or a constant that the kernel
# names, and every cache would go on serving the old code.

_Reader = Callable[[], object]


class _FrozenKernel(NamedTuple):
    function: Any
    source: str
    names: list[tuple[_Reader, object]]  # how to read each one, and what it held


def unwrapped(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The `@triton.jit` function. Adds to `kwargs` what the decorators around it would."""
    while isinstance(kernel, Autotuner | Heuristics):
        positional = dict(zip(kernel.arg_names, args))
        if isinstance(kernel, Heuristics):
            for name, rule in kernel.values.items():
                kwargs[name] = rule(positional | kwargs)
        else:
            _add_config(kernel, positional, kwargs)
        kernel = kernel.fn
    if not isinstance(kernel, JITFunction):
        raise KindError(f"launch: needs a @triton.jit function first, not {kernel!r}")
    return kernel


def _add_config(tuner: Any, positional: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Timing may choose differently in each run, and results would then not repeat."""
    name, configs = tuner.base_fn.__name__, tuner.configs
    if tuner.early_config_prune:
        configs = tuner.early_config_prune(configs, positional, **kwargs)
    if not configs:
        raise KindError(f"launch of {name}: early_config_prune has left no config")
    first = configs[0]
    if len(configs) > 1 and not first.kwargs.keys() <= kwargs.keys():
        warnings.warn(
            f"gt.launch times nothing, so {name} runs with the first of its configs; to choose, "
            f"pass {', '.join(first.kwargs)} by name",
            stacklevel=4,
        )
    options = {"num_warps": first.num_warps, "num_stages": first.num_stages}
    kwargs |= options | first.kwargs | kwargs
    if first.pre_hook:
        first.pre_hook(positional | kwargs)


def as_constant(value: Any) -> Any:
    if isinstance(value, JITFunction):
        return current(value)
    if type(value) in (tuple, list):
        return tuple(map(as_constant, value))
    return as_constant(value.value) if isinstance(value, tl.constexpr) else value


def is_always_constant(value: object) -> bool:
    return value is None or isinstance(value, str | tl.constexpr | tl.dtype | JITFunction)


def current(function: Any) -> Any:
    """A copy of the function whose `cache_key` covers all that it names, as that is now."""
    known: _FrozenKernel | None = vars(function).get("_snapshot")
    if known and known.source is function.src and all(read() is was for read, was in known.names):
        return known.function
    names: list[tuple[_Reader, object]] = []
    text = _described(function, names, set())
    fresh = copy.copy(function)
    fresh.hash = hashlib.sha256(text.encode()).hexdigest()
    fresh.may_make_descriptors = "make_tensor_descriptor" in text
    for stale in ("_snapshot", "_emulated"):
        vars(fresh).pop(stale, None)
    function._snapshot = _FrozenKernel(fresh, function.src, names)
    return fresh


def _described(value: Any, names: list[tuple[_Reader, object]], seen: set[int]) -> str:
    """Text that differs wherever the code would. Adds the names that it has read to `names`."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, ModuleType):
        return value.__name__
    parts = value if isinstance(value, tuple) else getattr(value, "hash_attrs", None)
    if parts is not None:
        return repr([_described(part, names, seen) for part in parts])
    if not hasattr(value, "raw_src"):
        return f"{value.__module__}.{value.__name__}" if tl.core.is_builtin(value) else repr(value)
    place = f"{value.fn.__code__.co_filename}:{value.fn.__code__.co_firstlineno}"
    if id(value) in seen or value.__module__.startswith("triton."):
        return place
    seen.add(id(value))
    found = [(read, read()) for read in _readers(value)]
    names += found
    reached = (*(value.fn.__defaults__ or ()), *(held for _, held in found))
    return f"{place}\n{''.join(value.raw_src)}{value.src}{_described(reached, names, seen)}"


def _readers(function: Any) -> Iterator[_Reader]:
    """One for each global, enclosing variable and module attribute in the function's body."""
    code, scope = function.fn.__code__, function.fn.__globals__
    cells = dict(zip(code.co_freevars, function.fn.__closure__ or ()))

    def reader(node: ast.AST) -> _Reader | None:
        if isinstance(node, ast.Name) and node.id in cells:
            return partial(getattr, cells[node.id], "cell_contents")
        if isinstance(node, ast.Name) and node.id not in code.co_varnames:
            return partial(scope.get, node.id)
        if isinstance(node, ast.Attribute) and (outer := reader(node.value)):
            owner = outer()
            if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] != "triton":
                return partial(vars(owner).get, node.attr)
        return None

    nodes = (node for statement in function.parse().body[0].body for node in ast.walk(statement))
    by_text = {ast.unparse(node): read for node in nodes if (read := reader(node))}
    yield from by_text.values()


# Finds, in Triton's IR, the parameters that a user's kernel stores through.
#
# A GPU would not notice a store that `writes` leaves out, and backward and the compiler would go on
# with wrong values. A pointer is followed only where its origin is certain.

_VALUE = r"%[\w$.#-]+"
_KEEPING_THE_ORIGIN = (
    "addptr splat broadcast expand_dims bitcast reshape trans advance make_tensor_ptr "
    "make_tensor_descriptor"
)
_DERIVED = re.compile(rf"({_VALUE}) = tt\.(?:{'|'.join(_KEEPING_THE_ORIGIN.split())}) ({_VALUE})")
_CARRIED = re.compile(rf"({_VALUE}) = ({_VALUE})")  # into a loop
_DEFINED = re.compile(rf"({_VALUE})(?::| =|,(?=[%\w, ]* = ))")
_STORED = re.compile(
    rf"tt\.(?:store|atomic_\w+|descriptor_(?:store|reduce|scatter)) [^%]*({_VALUE})"
)


def check_declared_writes(launch: Launch, ir: str) -> None:
    named = zip(launch.kernel.arg_names, launch.arguments)
    parameters = [(name, leaf) for name, argument in named for leaf in flattened((argument,))]
    for number in _stored_through(ir):
        name, argument = parameters[number]
        if isinstance(argument, Pointer) and Access.WRITE not in argument.access:
            raise DeviceError(
                f"kernel {launch.kernel.__name__} stores through `{name}`; add {name!r} to `writes`"
            )


@lru_cache(maxsize=256)
def _stored_through(ir: str) -> list[int]:
    header, *body = ir.partition("tt.func public")[2].partition("tt.func")[0].splitlines()
    origins = {name: number for number, name in enumerate(re.findall(rf"({_VALUE}):", header))}
    stored: set[int | None] = set()
    for line in body:
        stored |= {origins.get(name) for name in _STORED.findall(line)}
        steps = _DERIVED.findall(line) + _CARRIED.findall(line)
        derived = {new: origins[old] for new, old in steps if old in origins}
        for name in _DEFINED.findall(line):  # two branches may use one name
            origins.pop(name, None)
        origins |= derived
    return sorted(number for number in stored if number is not None)
