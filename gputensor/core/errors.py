"""The errors. Each is also the built-in that Python code would catch."""

import dis
import sys
import warnings
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that gputensor raises on purpose."""


class KindError(Error, TypeError):
    """A Float, Int or Bool value stands where another kind is needed."""


class DTypeError(Error, TypeError):
    """Dtypes differ where they must agree, or a dtype is not supported."""


class IntRangeError(DTypeError, OverflowError):
    """A Python int does not fit the dtype. Users catch it as one of its bases."""


class ShapeError(Error, ValueError):
    """A shape, size or layout does not suit the op."""


class ArgumentError(Error, ValueError):
    """An argument that is no shape has a bad value, such as a negative rate or an unknown mode."""


class FormatError(Error, ValueError):
    """Bytes or a file do not hold what they should."""


class IndexRangeError(Error, IndexError):
    """A dim or an index is out of range."""


class DivisionError(Error, ZeroDivisionError):
    """An Int was divided by zero."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no room for a tensor."""


class DeviceError(Error, RuntimeError):
    """A device is unknown or unusable, or tensors are on different devices."""


class AutogradError(Error, RuntimeError):
    """A gradient cannot be computed, or would be wrong."""


class LinAlgError(Error, RuntimeError):
    """A matrix is singular or not positive definite, or its factorisation did not converge."""


class MetaTensorError(Error, RuntimeError):
    """The values of a meta tensor were needed."""


class TransformError(Error, RuntimeError):
    """A function under `gt.vmap` did what cannot be done for all samples at once."""


class TraceError(Error, RuntimeError):
    """A function does something that cannot be traced and replayed."""


class ExportError(Error, RuntimeError):
    """A PyTorch model cannot be exported, or the export would not do what the model does."""


class UnsupportedOpError(Error, NotImplementedError):
    """A PyTorch model uses ops that `gt.from_torch` cannot convert. `ops` has their names."""

    def __init__(self, ops: Iterable[str]) -> None:
        self.ops = sorted(ops)
        super().__init__(self.ops)

    def __str__(self) -> str:
        return f"from_torch: the model uses what gputensor lacks: {', '.join(self.ops)}"


def bad_index(op: str, index: int, size: int) -> IndexRangeError:
    return IndexRangeError(f"{op}: index {index} is out of range for a dim of size {size}")


def zero_divisor(op: str, dividend: int, _divisor: int) -> DivisionError:
    return DivisionError(
        f"{op}: the Int {dividend} was divided by zero; mask the divisor, or cast_float() first"
    )


_CACHE, _POP_TOP = dis.opmap["CACHE"], dis.opmap["POP_TOP"]


def warn_if_dropped(op: str, fix: str) -> None:
    """For a public function to call. Its caller's next instruction tells if it is a statement."""
    caller = sys._getframe(1).f_back
    if caller is None:
        return
    code, place = caller.f_code.co_code, caller.f_lasti + 2
    while place < len(code) and code[place] == _CACHE:
        place += 2
    if place < len(code) and code[place] == _POP_TOP:
        warnings.warn(f"{op}: its result is dropped, so it changes nothing; {fix}", stacklevel=3)
