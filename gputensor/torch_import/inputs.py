"""The inputs that a program was exported for, and the check of a call against them."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from gputensor.autograd.trees import is_plain, plain_key
from gputensor.core.dtypes import AnyDType, Kind
from gputensor.core.errors import ArgumentError, DTypeError, KindError, ShapeError
from gputensor.core.grad_mode import autocast_dtype
from gputensor.ops.checks import describe
from gputensor.tensors import Tensor

# Where a value lies among the arguments: a parameter's name, then keys and positions.
Path: TypeAlias = tuple[Any, ...]
# A number; the name of a size; or a key of `FUNCTIONS` and the expressions that it is applied to.
Expression: TypeAlias = "float | str | tuple[Any, ...]"

# By the names of SymPy's and torch's classes for them.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), math.trunc),
    "RoundToInt": round,
    "ToFloat": float,
    "Abs": abs,
    "Max": max,
    "Min": min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "Not": operator.not_,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
}


class Size(NamedTuple):
    """A size that may vary: `factor * name + offset`, where the name lies in a range."""

    name: str
    factor: int
    offset: int
    least: int
    most: float


class Input(NamedTuple):
    path: Path
    dtype: AnyDType
    shape: tuple[int | Size, ...]


class Expected(NamedTuple):
    """What one exported graph takes. `conditions` pairs an expression with its text."""

    tensors: list[Input]
    conditions: list[tuple[Expression, str]]

    def check(self, given: Mapping[Path, Any]) -> list[Tensor]:
        """The tensors among the arguments, in the graph's order."""
        sizes: dict[str, tuple[int, str]] = {}
        for path, dtype, shape in self.tensors:
            _check_tensor(name_of(path), given[path], dtype, shape, sizes)
        values = {name: value for name, (value, _) in sizes.items()}
        for condition, text in self.conditions:
            if not _evaluate(condition, values):
                meanings = (
                    f"{n} is {value} ({at})" for n, (value, at) in sizes.items() if n in text
                )
                raise ShapeError(
                    f"from_torch: the model was exported only for sizes with {text}, but "
                    f"{', '.join(meanings)}; import it again with an example of these sizes"
                )
        return [given[path] for path, _, _ in self.tensors]


def _check_tensor(
    name: str, x: Any, dtype: AnyDType, shape: tuple[Any, ...], sizes: dict[str, tuple[int, str]]
) -> None:
    if not isinstance(x, Tensor):
        raise KindError(
            f"from_torch: {name} must be a gputensor tensor, not {describe(x)}; "
            "convert PyTorch's or NumPy's with gt.tensor(x)"
        )
    is_lowered = x.dtype is autocast_dtype() and dtype.kind is Kind.FLOAT
    if x.dtype is not dtype and not is_lowered:
        raise DTypeError(f"from_torch: {name} was exported as {dtype}, and is {x.dtype}; cast it")
    if x.rank != len(shape):
        raise ShapeError(
            f"from_torch: {name} was exported with {len(shape)} dims, and has shape {x.shape}"
        )
    for dim, (size, wanted) in enumerate(zip(x.shape, shape)):
        at = f"dim {dim} of {name}"
        if isinstance(wanted, int):
            if size != wanted:
                raise ShapeError(
                    f"from_torch: {at} was exported with size {wanted}, and is {size}; to let it "
                    "vary, import the model with it in dynamic_shapes. Dim.AUTO still fixes a size "
                    "that is 1 in the example, or that the code reads with len() or int()"
                )
            continue
        value, rest = divmod(size - wanted.offset, wanted.factor)
        first, first_at = sizes.setdefault(wanted.name, (value, at))
        least, most, agreed = (
            n * wanted.factor + wanted.offset for n in (wanted.least, wanted.most, first)
        )
        if rest or not least <= size <= most:
            limit = "up" if most == math.inf else f"to {most}"
            steps = f" in steps of {wanted.factor}" if wanted.factor != 1 else ""
            raise ShapeError(
                f"from_torch: {at} was exported for sizes from {least} {limit}{steps}, "
                f"and is {size}"
            )
        if value != first:
            raise ShapeError(f"from_torch: {at} must be {agreed} to go with {first_at}, not {size}")


def _evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, tuple):
        return FUNCTIONS[expression[0]](*(_evaluate(part, sizes) for part in expression[1:]))
    return sizes[expression] if isinstance(expression, str) else expression


def name_of(path: Path) -> str:
    return reduce(lambda name, key: f"{name}[{key!r}]", path[1:], str(path[0]))


def leaves_by_path(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """An empty list or dict counts as a leaf, since the model's code can tell it from None."""
    if isinstance(value, Mapping | list | tuple) and (len(value) or not path):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves_by_path(item, (*path, key))
    else:
        yield path, () if isinstance(value, Mapping | list | tuple) else value


def named_arguments(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments by name, less those that only repeat a default."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise KindError(f"from_torch: the model's forward cannot take these: {error}") from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif not is_same(value, parameter.default):
            named[name] = value
    return named


def is_fixed(value: object) -> bool:
    """Whether an argument can be built into a graph, and known again in a later call."""
    return is_plain(value) or (type(value) is tuple and not value)


def is_same(a: object, b: object) -> bool:
    return is_fixed(a) and is_fixed(b) and plain_key(a) == plain_key(b)


def check_arguments(
    given: Mapping[Path, Any], tensors: list[Input], fixed: Mapping[Path, Any]
) -> None:
    """`fixed` holds the example's other arguments, whose values are built into the graph."""
    paths = dict.fromkeys([*(tensor.path for tensor in tensors), *fixed])
    if given.keys() != paths.keys():
        wanted, got = (", ".join(map(name_of, names)) or "no arguments" for names in (paths, given))
        raise ArgumentError(
            f"from_torch: the model was exported for a call with {wanted}, and this one has {got}; "
            "import it again with an example like this call"
        )
    for name in {path[0] for path in paths if path[1:]}:  # the model may iterate over a dict
        order = [tensor.path for tensor in tensors if tensor.path[0] == name]
        if order != [path for path in given if path[0] == name and path not in fixed]:
            names = ", ".join(map(name_of, order))
            raise ArgumentError(f"from_torch: {name} must have the example's order: {names}")
    for path, value in fixed.items():
        if not is_same(given[path], value):
            shown = repr(given[path]) if is_plain(given[path]) else describe(given[path])
            raise ArgumentError(
                f"from_torch: {name_of(path)} was exported as {value!r}, and is {shown}; only "
                "tensors can change between calls"
            )
