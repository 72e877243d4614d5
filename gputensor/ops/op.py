"""What an op is: one object with its settings and its rules. `bind` applies it to inputs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, dataclass_transform

from gputensor.core.dispatch import dispatch
from gputensor.core.dtypes import Scalar
from gputensor.core.errors import AutogradError
from gputensor.core.grad_mode import hooking, unrecorded
from gputensor.core.graph import record_vjp, tracked
from gputensor.core.layout import Layout, TensorSpec, spec_of
from gputensor.core.primitives import Primitive
from gputensor.core.tensor import TensorImpl, alias, new_tensor
from gputensor.ops.checks import result_in

# A primitive's input tensors, output tensors and scalars.
Operands: TypeAlias = tuple[Sequence[TensorImpl], Sequence[TensorImpl], Sequence[Scalar]]


class _Interned(type):
    """Equal settings give the same op, which is then quick both to make and to hash."""

    __call__ = lru_cache(maxsize=8192, typed=True)(type.__call__)


@dataclass_transform(frozen_default=True, eq_default=False)
class Op(metaclass=_Interned):
    """An operation. A subclass's annotated fields are its settings, which must be hashable.

    Its inputs are tensors, numbers or None. A number that changes from call to call is an input.
    `infer`, `primitive`, `operands` and `save` are cached: they may read the settings, the grad
    mode and each tensor's layout, dtype, device and `requires_grad`, and only pass numbers on.

    Of several results, only the first has a gradient.
    """

    has_residuals: ClassVar[bool] = False  # results after the first go to `save`, not the caller
    is_composite: ClassVar[bool] = False  # `forward` dispatches the primitive, among other work

    if TYPE_CHECKING:

        @property
        def name(self) -> str:
            """For errors and the graph: a setting, a class attribute or a property."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def defines(self, rule: str) -> bool:
        """Whether the op has a method of this name, other than the one that it inherits from Op."""
        return getattr(type(self), rule, None) is not getattr(Op, rule, None)

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """Check the inputs, and give the result's spec, or a tuple with a spec or None for each."""
        raise NotImplementedError

    def primitive(self, *inputs: Any, **_: Any) -> Primitive | None:
        """What a backend runs to compute the results, if one primitive does."""
        return None

    def operands(self, out: Any, *inputs: Any, **_: Any) -> Operands:
        """What the primitive is given: these tensors, or aliases of them, and the scalars."""
        numbers = [x for x in inputs if x is not None and not isinstance(x, TensorImpl)]
        return tensors_in(inputs), tensors_in(as_tuple(out)), numbers

    def forward(self, *inputs: Any, **_: Any) -> Any:
        """The results where there is no primitive, from other ops. These are not recorded."""
        raise NotImplementedError

    def decompose(self, *inputs: Any, **_: Any) -> Any:
        """The results from plainer ops, whose gradients then stand in for `vjp`."""
        raise NotImplementedError

    def save(self, out: Any, *inputs: Any, **_: Any) -> Sequence[Any]:
        """What `vjp` needs. Tensors must be items of their own, so that writes are noticed."""
        return ()

    def vjp(self, grad: Any, needed: Sequence[bool], *saved: Any, **_: Any) -> Sequence[Any]:
        """A gradient for each input, which may be None where it is not `needed`."""
        raise AutogradError(f"backward: {self.name} has no gradient")

    def allocate(self, form: TensorSpec, inputs: Sequence[Any]) -> TensorImpl:
        out: TensorImpl = result_in(self.name, form, tensors_in(inputs))
        return out

    def apply(self, *inputs: Any) -> Any:
        """What `bind` does: check, then decompose, or else allocate, dispatch and record."""
        forms, primitive = self.infer(*inputs), self.primitive(*inputs)
        recorded = is_recorded(forms, inputs)
        if must_decompose(self, primitive, forms, inputs, recorded):
            return self.decompose(*inputs)
        if primitive is None or self.is_composite:
            out = unrecorded(self.forward, *inputs)
        else:
            made = tuple([form and self.allocate(form, inputs) for form in as_tuple(forms)])
            out = made if type(forms) is tuple else made[0]
            dispatch(primitive, *self.operands(out, *inputs))
        if recorded:
            record_vjp(self.name, as_tuple(out)[0], inputs, self.vjp, *self.save(out, *inputs))
        return out[0] if self.has_residuals else out


class ShapePreserving(Op):
    """An op whose result has the shape and dtype of its first input."""

    def infer(self, x: TensorImpl, *_: Any) -> TensorSpec:
        return spec_of(x.shape, x.dtype)


class View(Op):
    """An op that gives another layout over the storage of its one input."""

    def layout(self, x: TensorImpl) -> Layout:
        """Check x, and give the view's layout."""
        raise NotImplementedError

    def infer(self, x: TensorImpl) -> TensorSpec:
        layout = self.layout(x)
        return TensorSpec(layout.shape, layout, x._dtype, 0)

    def apply(self, *inputs: Any) -> Any:
        (x,) = inputs
        view = new_tensor(x._storage, self.layout(x), x._dtype)
        view._base = x if x._base is None else x._base
        view._recorded_writes = x._recorded_writes
        if tracked(x):
            record_vjp(self.name, view, inputs, self.vjp, *self.save(view, x))
        return view


class Detach(Op):
    """The same elements as a constant."""

    name = "detach"

    def infer(self, x: TensorImpl) -> TensorSpec:
        return TensorSpec(x.shape, x._layout, x._dtype, 0)

    def apply(self, *inputs: Any) -> Any:
        return alias(*inputs)


class InPlace(Op):
    """An op that writes to its first inputs. `write` checks, dispatches and records by itself."""

    def targets(self, *inputs: Any) -> Sequence[TensorImpl]:
        """The inputs that are written."""
        return inputs[:1]

    def functional(self, *inputs: Any) -> Op | None:
        """An elementwise op that gives the target's new value from the same inputs, if any does."""
        return None

    def write(self, *inputs: Any, **_: Any) -> Any:
        raise NotImplementedError

    def infer(self, *inputs: Any) -> tuple[TensorSpec, ...]:
        return tuple(Detach().infer(x) for x in self.targets(*inputs))

    def apply(self, *inputs: Any) -> Any:
        return self.write(*inputs)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def tensors_in(values: Sequence[Any]) -> list[TensorImpl]:
    return [value for value in values if isinstance(value, TensorImpl)]


def is_recorded(forms: Any, inputs: Sequence[Any]) -> bool:
    return bool(as_tuple(forms)[0].dtype._is_float and tracked(*tensors_in(inputs)))


def must_decompose(
    op: Op, primitive: Primitive | None, forms: Any, inputs: Sequence[Any], recorded: bool
) -> bool:
    """Empty tensors always decompose, which spares every kernel that case."""
    if not op.defines("decompose"):
        return False
    if primitive is None or (recorded and not op.defines("vjp")):
        return True
    tensors = tensors_in(inputs)
    is_empty = any(0 in x.shape for x in (*tensors, as_tuple(forms)[0]))
    return is_empty or not has_kernel(primitive, tensors[0])


class _Kernels(threading.local):
    allowed = True


_kernels = _Kernels()


def has_kernel(primitive: Primitive, x: TensorImpl) -> bool:
    """Whether the backend of x, which must have elements, runs this fused primitive."""
    if not _kernels.allowed or 0 in x._layout.shape:
        return False
    storage = x._storage
    return storage._array is None or storage.device._backend.supports(primitive)


def decomposed() -> AbstractContextManager[None]:
    """Use only plain primitives in this thread, to check the fused kernels against."""
    return hooking(_kernels, allowed=False)
