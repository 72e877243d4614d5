"""The tensor classes. Their methods live in this package's other modules, by topic."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, overload

from gputensor.autograd import functional, grad_store
from gputensor.core.dtypes import Kind
from gputensor.core.errors import KindError
from gputensor.core.tensor import KIND_CLASSES
from gputensor.tensors import hints
from gputensor.tensors.arithmetic import Arithmetic, IntMath
from gputensor.tensors.casting import Casting
from gputensor.tensors.converting import Converting, Narrowing
from gputensor.tensors.elementary import Bitwise, Elementary, IntBits, Logical, NumberMath
from gputensor.tensors.float_math import Differentiable, FloatMath
from gputensor.tensors.indexing import Selecting
from gputensor.tensors.interop.protocols import Namespaced, offer_to_einops
from gputensor.tensors.logic import Equality, Logic, Ordering
from gputensor.tensors.making import Drawing, Making
from gputensor.tensors.products import Products, SquareMatrices
from gputensor.tensors.rearranging import Rearranging
from gputensor.tensors.reducing import FloatReducing, Reducing
from gputensor.tensors.scattering import Scattering
from gputensor.tensors.searching import Bincount, Distinct, Histograms
from gputensor.tensors.shaping import Shaping
from gputensor.tensors.statistics import Counting, Ranking, Statistics

# Autograd cannot name FloatTensor, so its public names are typed with it here.
if TYPE_CHECKING:

    class GradStore(grad_store.GradStore["FloatTensor"]):
        """Gradients by tensor. An alias with a type argument would not pass in `isinstance`."""

    _Loss: TypeAlias = Callable[..., "FloatTensor | tuple[FloatTensor, Any]"]

    def grad(
        f: _Loss, argnums: int | Sequence[int] = 0, has_aux: bool = False
    ) -> Callable[..., Any]:
        """A function that gives the gradient of the sum of f's value, by its first argument."""

    @overload
    def value_and_grad(
        f: Callable[..., "FloatTensor"], argnums: int | Sequence[int] = 0
    ) -> Callable[..., tuple["FloatTensor", Any]]: ...
    @overload
    def value_and_grad(
        f: _Loss, argnums: int | Sequence[int], has_aux: bool
    ) -> Callable[..., tuple[Any, Any]]: ...
    @overload
    def value_and_grad(f: _Loss, *, has_aux: bool) -> Callable[..., tuple[Any, Any]]: ...
    def value_and_grad(
        f: _Loss, argnums: int | Sequence[int] = 0, has_aux: bool = False
    ) -> Callable[..., tuple[Any, Any]]:
        """Like `grad`, with f's value before the gradient."""

else:
    GradStore = grad_store.GradStore
    grad, value_and_grad = functional.grad, functional.value_and_grad


class Tensor(
    Shaping,
    Rearranging,
    Making,
    Selecting["Tensor"],
    Scattering["IntTensor", "BoolTensor"],
    Equality["BoolTensor"],
    Logical["BoolTensor"],
    Counting["IntTensor"],
    Distinct,
    Namespaced,
    Converting["Tensor", "FloatTensor", "IntTensor", "BoolTensor"],
    Narrowing["Tensor", "FloatTensor", "IntTensor", "BoolTensor"],
    Casting["Tensor", "FloatTensor", "IntTensor", "BoolTensor"],
    hints.Hinted,
):
    """What every kind of tensor has. Make tensors with `gt.tensor`, `gt.zeros` and the like.

    As an annotation, or under the name `DynTensor`, it is a tensor whose kind is known only at run
    time: narrow it with `into_float()`, `as_int()` and their kin.
    """

    __slots__ = ()

    # NumPy must not treat a tensor as a sequence in `array + tensor`: that would leave the graph.
    __array_ufunc__ = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        raise KindError(f"{cls.__name__} is a type; make a tensor with gt.tensor(data)")


class FloatTensor(
    Differentiable[GradStore],
    FloatMath["BoolTensor"],
    Drawing["IntTensor"],
    Elementary["BoolTensor"],
    Statistics["IntTensor"],
    Ranking["IntTensor"],
    Histograms,
    Products,
    SquareMatrices,
    NumberMath,
    FloatReducing["IntTensor"],
    Arithmetic[float],
    Ordering[float, "BoolTensor"],
    Tensor,
):
    """A tensor of f32, f64, bf16 or f16. Only this kind has gradients."""

    __slots__ = ()


class IntTensor(
    IntMath[FloatTensor],
    IntBits,
    Ranking["IntTensor"],
    Histograms,
    Bincount,
    Products,
    NumberMath,
    Reducing["IntTensor"],
    Arithmetic[int],
    Ordering[int, "BoolTensor"],
    Tensor,
):
    """A tensor of i64, i32, i16, i8, u32, u16 or u8. Its arithmetic wraps."""

    __slots__ = ()


class BoolTensor(Logic[FloatTensor, IntTensor, "BoolTensor"], Bitwise, Tensor):
    """A tensor of True and False: a mask."""

    __slots__ = ()


DynTensor = Tensor

KIND_CLASSES.update({Kind.FLOAT: FloatTensor, Kind.INT: IntTensor, Kind.BOOL: BoolTensor})
hints.explain_missing_attributes()
hints.refuse_missing_operators()
offer_to_einops()
