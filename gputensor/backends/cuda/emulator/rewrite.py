"""Turns a `@triton.jit` function into Python that means what the compiler takes it to mean."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import reduce
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import triton.language as tl

from gputensor.backends.cuda.emulator.builder import SEMANTIC
from gputensor.backends.cuda.emulator.values import Violation, numpy_type, plain, tensor_of

_ENCLOSURE = "_emulated_"


def loop_range(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[tl.tensor]:
    """A run-time loop. Its variable is a tensor, of the widest type among the bounds."""
    bounds = [SEMANTIC.to_tensor(bound) for bound in _bounds(arg1, arg2, step)]
    dtype = numpy_type(reduce(SEMANTIC.integer_promote_impl, (bound.dtype for bound in bounds)))
    return (tensor_of(np.array([i], dtype), ()) for i in range(*map(_scalar, bounds)))


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def _bounds(first: Any, second: Any, step: Any) -> tuple[Any, Any, Any]:
    start, end = (0, first) if second is None else (first, second)
    return start, end, 1 if step is None else step


def _assigned(value: Any) -> Any:
    """A number becomes a tensor when it is assigned to a name."""
    if type(value) is tl.tensor:
        return value
    value = plain(value)
    if isinstance(value, tuple | list | tl.tuple):
        return tuple(map(_assigned, value))
    return SEMANTIC.to_tensor(value) if isinstance(value, int | float) else value


def _scalar(x: Any) -> Any:
    """The value of a condition or of a loop's bound."""
    if not isinstance(x, tl.tensor):
        return x
    if x.handle.data.size != 1:
        raise Violation("a block stands where a scalar is needed; to branch by lane, use tl.where")
    return x.handle.data.item()


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` stop early on constants only, and work lane by lane on tensors."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(SEMANTIC.logical_and if is_and else SEMANTIC.logical_or, tensors or [value])


def _extreme(of_constants: Callable[..., Any], name: str) -> Callable[..., Any]:
    def choose(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return reduce(getattr(tl, name), values)
        return of_constants(*map(plain, values))

    return choose


_HELPERS: dict[str, Any] = {
    "_assigned_": _assigned,
    "_logical_": _logical,
    "_not_": lambda x: SEMANTIC.not_(x) if isinstance(x, tl.tensor) else not x,
    "_plain_": plain,
    "_scalar_": _scalar,
    "_value_": lambda x: getattr(x, "value", x),
}
_BUILTINS: dict[str, Any] = {
    "range": loop_range,
    "min": _extreme(builtins.min, "minimum"),
    "max": _extreme(builtins.max, "maximum"),
}


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(helper, ast.Load()), list(arguments), [])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


class _Rewriter(ast.NodeTransformer):
    """Constants are plain Python values here, where the compiler wraps them in `tl.constexpr`."""

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _call("_assigned_", self.visit(node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        current = ast.parse(ast.unparse(node.target), mode="eval").body
        for part in ast.walk(current):
            ast.copy_location(part, node)
        value = ast.copy_location(ast.BinOp(current, node.op, node.value), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            is_constant = ast.unparse(node.annotation).endswith("constexpr")
            node.value = _call("_plain_" if is_constant else "_assigned_", self.visit(node.value))
        return node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = ast.copy_location(_call("_scalar_", node.test), node.test)
        return node

    visit_IfExp = visit_While = visit_Assert = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [ast.Lambda(_parameters(), self.visit(value)) for value in node.values]
        return _call("_logical_", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_not_", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _call("_value_", node.value) if node.attr == "value" else node


def rewritten(kernel: Any) -> Callable[..., Any]:
    if "_emulated" not in vars(kernel):
        kernel._emulated = _rewrite(kernel)
    function: Callable[..., Any] = kernel._emulated
    return function


def is_kernel_frame(frame: FrameType) -> bool:
    """Whether a frame runs a rewritten function that is not one of Triton's own."""
    is_rewritten = frame.f_code.co_qualname == f"{_ENCLOSURE}.<locals>.{frame.f_code.co_name}"
    return is_rewritten and not frame.f_globals.get("__name__", "").startswith("triton.")


def _is_tritons(value: object) -> bool:
    return isinstance(value, FunctionType) and value.__module__.startswith("triton.language")


def _patched(function: FunctionType) -> Any:
    """A function that was imported by its own name has missed the patch of its module."""
    return vars(sys.modules[function.__module__]).get(function.__name__, function)


def _rewrite(kernel: Any) -> Callable[..., Any]:
    original = kernel.fn
    tree = ast.parse(textwrap.dedent("".join(kernel.raw_src)))
    ast.increment_lineno(tree, original.__code__.co_firstlineno - 1)
    definition = tree.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in definition.args.args:
        parameter.annotation = None

    # An enclosing function supplies the extra names, and leaves the kernel's module untouched.
    names = {name: value for name, value in _BUILTINS.items() if name not in original.__globals__}
    outer = inspect.getclosurevars(original)
    names |= {name: _patched(f) for name, f in outer.globals.items() if _is_tritons(f)}
    names |= {**_HELPERS, **outer.nonlocals}
    module: Any = ast.parse(f"def {_ENCLOSURE}({', '.join(names)}): return {definition.name}")
    module.body[0].body.insert(0, _Rewriter().visit(definition))
    code = compile(ast.fix_missing_locations(module), original.__code__.co_filename, "exec")
    scope: dict[str, Any] = {}
    exec(code, original.__globals__, scope)
    function: Callable[..., Any] = scope[_ENCLOSURE](**names)
    function.__defaults__ = tuple(map(plain, original.__defaults__ or ()))
    return function
