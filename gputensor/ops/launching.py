"""`gt.launch`: a user's Triton kernel as a primitive."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NoReturn

from gputensor.core import primitives as prims
from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import ALL_DTYPES, AnyDType, Scalar, bool_, f32, i32, i64
from gputensor.core.errors import (
    ArgumentError,
    AutogradError,
    DeviceError,
    KindError,
    MetaTensorError,
    ShapeError,
)
from gputensor.core.graph import record_vjp
from gputensor.core.layout import is_contiguous
from gputensor.core.tensor import TensorImpl, alias
from gputensor.core.tracing import tracing
from gputensor.ops import checks
from gputensor.ops.bind import bind
from gputensor.ops.indexing.writes import begin_write, record_write, write_is_recorded
from gputensor.ops.op import InPlace
from gputensor.ops.pointwise.elementwise import separate

Grid = int | Sequence[int]

_GRID_LIMITS = (2**31 - 1, 2**16 - 1, 2**16 - 1)
_WARP_COUNTS = (1, 2, 4, 8, 16, 32)
_ALIGNED = 16
# By Triton's name for each type that a scalar parameter may be annotated with.
_ANNOTATED = {dtype._triton_name: dtype for dtype in ALL_DTYPES if dtype._compute is dtype}


def launch(
    kernel: Any,
    grid: Grid | Callable[[dict[str, Any]], Grid],
    /,
    *args: Any,
    writes: str | Collection[str],
    strided: str | Collection[str] = (),
    num_warps: int | None = None,
    num_stages: int | None = None,
    **kwargs: Any,
) -> None:
    """Triton's `kernel[grid](*args, **kwargs)`, for a `@triton.jit` kernel and our tensors.

    `grid` has one to three sizes, or is a function of the arguments by name. `writes` names the
    parameters that the kernel stores through. A tensor must be contiguous unless `strided` names
    its parameter. `emulated` checks each access. For a gradient, launch inside `gt.custom_op`.
    """
    from gputensor.backends.cuda.compiling import user_code  # which imports Triton

    options = {"num_warps": num_warps, "num_stages": num_stages}
    kwargs |= {name: value for name, value in options.items() if value is not None}
    function = user_code.unwrapped(kernel, args, kwargs)
    op = f"launch of {function.__name__}"
    warps = checks.as_count(op, "num_warps", kwargs.get("num_warps", 4))
    stages = checks.as_count(op, "num_stages", kwargs.get("num_stages", 3))
    if warps not in _WARP_COUNTS:
        raise ArgumentError(f"{op}: num_warps must be one of {_WARP_COUNTS}, not {warps}")
    for name in options.keys() - function.arg_names:  # as in Triton, a kernel may take them too
        kwargs.pop(name, None)
    try:
        bound = function.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise KindError(f"{op}: {error}; it takes {', '.join(function.arg_names)}") from None
    bound.apply_defaults()
    named = bound.arguments

    found = _Arguments(op, user_code, *(_names(op, named, each) for each in (writes, strided)))
    arguments = tuple(found.add(p, named[p.name]) for p in function.params)
    sizes = _as_grid(op, grid(dict(named)) if callable(grid) else grid)
    found.check()
    if tracing.tracer is not None:
        for code in (function, *found.functions):
            version = partial(lambda code: user_code.current(code).cache_key, code)
            tracing.tracer.depend_on_value(f"the code of {code.__name__}", version)
    primitive = prims.UserKernel(user_code.current(function), sizes, arguments, warps, stages)

    bind(LaunchKernel(op, primitive, tuple(found.written)), *found.tensors, *found.scalars)


class LaunchKernel(InPlace):
    name: str
    kernel: prims.UserKernel
    written: tuple[int, ...]  # the numbers of those inputs

    def targets(self, *inputs: Any) -> Sequence[TensorImpl]:
        return [inputs[number] for number in self.written]

    def write(self, *inputs: Any) -> None:
        op, written, (tensors, scalars, _) = self.name, self.targets(*inputs), separate(inputs)
        recorded = [x for x in written if write_is_recorded(op, x, tensors)]
        begin_write(op, written, ())
        if 0 not in self.kernel.grid:
            dispatch(self.kernel, tensors, written, scalars)
        results = [alias(x) for x in recorded]
        for result in results:
            record_vjp(op, result, tensors, self.vjp)
        for x, result in zip(recorded, results):
            record_write(op, x, x._layout, result)

    def vjp(self, grad: TensorImpl, needed: Sequence[bool]) -> NoReturn:
        raise AutogradError(
            f"backward: the {self.name} has no gradient; give it one with gt.custom_op, or "
            "detach() what it reads if none is meant to pass"
        )


class _Arguments:
    """Sorts a launch's arguments into tensors, scalars and constants, by Triton's rules."""

    def __init__(self, op: str, user_code: Any, writes: set[str], strided: set[str]) -> None:
        self._op, self._user_code, self._writes, self._strided = op, user_code, writes, strided
        self.tensors: list[TensorImpl] = []
        self.written: list[int] = []
        self.scalars: list[Scalar] = []
        self.functions: list[Any] = []

    def add(self, parameter: Any, value: Any) -> prims.KernelArgument:
        number = checks.python_number(value)
        value = value if number is None else number
        if parameter.is_constexpr or self._user_code.is_always_constant(value):
            return self._constant(parameter.name, value)
        if isinstance(value, TensorImpl):
            return self._tensor(parameter.name, value)
        if type(value) in (tuple, list):
            return tuple(self.add(parameter, item) for item in value)
        if number is None:
            raise KindError(
                f"{self._op}: `{parameter.name}` must be a tensor, a number, None or a tuple of "
                f"those, not {checks.describe(value)}; make an array into a tensor with gt.asarray"
            )
        return self._scalar(parameter, number)

    def check(self) -> None:
        if not self.written:
            raise KindError(f"{self._op}: `writes` names no tensor, so the kernel has no effect")
        written = [self.tensors[number] for number in self.written]
        first = written[0]
        for tensor in self.tensors:
            checks.check_same_device(self._op, first, tensor)
            if tensor.is_meta and not all(x.is_meta for x in written):
                raise MetaTensorError(f"{self._op}: a meta tensor has no values for the kernel")
        if first.device.type == "cpu":
            raise DeviceError(
                f"{self._op}: the tensors are on the CPU, which runs no Triton kernels; without a "
                'GPU, put them on the device "emulated"'
            )

    def _constant(self, name: str, value: Any) -> prims.ConstantArgument:
        items = value if type(value) in (tuple, list) else (value,)
        constant = self._user_code.as_constant(value)
        if any(isinstance(item, TensorImpl) or type(item).__hash__ is None for item in items):
            raise KindError(
                f"{self._op}: the constexpr `{name}` cannot be {checks.describe(value)}"
            )
        self.functions += [item for item in items if hasattr(item, "raw_src")]
        return prims.ConstantArgument(constant, repr(constant))

    def _tensor(self, name: str, x: TensorImpl) -> prims.TensorArgument:
        if name not in self._strided and not is_contiguous(x._layout):
            raise ShapeError(
                f"{self._op}: `{name}` is not contiguous (shape {x.shape}, strides "
                f"{x._layout.strides}); pass its contiguous(), or strided={name!r} if the kernel "
                "is given its strides"
            )
        self.tensors.append(x)
        if name in self._writes:
            self.written.append(len(self.tensors) - 1)
        return prims.TensorArgument(len(self.tensors) - 1, name in self._writes)

    def _scalar(self, parameter: Any, number: Scalar) -> prims.KernelArgument:
        annotation = parameter.annotation_type
        if annotation and annotation not in _ANNOTATED:
            raise KindError(
                f"{self._op}: the number `{parameter.name}` cannot be passed as {annotation}; "
                f"annotate it as one of {', '.join(_ANNOTATED)}, and convert it in the kernel"
            )
        dtype = _ANNOTATED.get(annotation) or _default_dtype(number)
        number = checks.as_scalar(f"{self._op}, `{parameter.name}`", dtype, number)
        if dtype in (i32, i64) and not parameter.do_not_specialize:
            if number == 1 and not annotation:
                return prims.ConstantArgument(1, "1")
            if number % _ALIGNED == 0 and not parameter.do_not_specialize_on_alignment:
                return prims.AlignedArgument(int(number), dtype is i64)
        self.scalars.append(number)
        return prims.ScalarArgument(len(self.scalars) - 1, dtype)


def _default_dtype(number: Scalar) -> AnyDType:
    if isinstance(number, bool):
        return bool_
    if isinstance(number, float):
        return f32
    return i32 if number in i32._int_range else i64


def _names(op: str, parameters: Collection[str], given: Any) -> set[str]:
    names = list(given) if isinstance(given, tuple | list | set | frozenset) else [given]
    for name in names:
        if not (isinstance(name, str) and name in parameters):
            shown = repr(name) if isinstance(name, str) else checks.describe(name)
            raise KindError(
                f"{op}: `writes` and `strided` take names of its parameters "
                f"({', '.join(parameters)}), not {shown}"
            )
    return set(names)


def _as_grid(op: str, grid: Grid) -> tuple[int, int, int]:
    sizes = checks.as_ints(op, "a size of the grid", grid)
    if not 1 <= len(sizes) <= 3 or not all(0 <= n <= most for n, most in zip(sizes, _GRID_LIMITS)):
        raise ArgumentError(
            f"{op}: a grid has one to three sizes, from 0 up to {_GRID_LIMITS}, not {sizes}"
        )
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z
