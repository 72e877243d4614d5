"""What every format's reader offers, and the checks and ties that the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dispatch import upload
from gputensor.core.dtypes import AnyDType, Array
from gputensor.core.errors import FormatError, ShapeError
from gputensor.core.layout import TensorSpec, spec_of
from gputensor.ops.checks import as_shape
from gputensor.tensors import Tensor

TIES_KEY = "gputensor.ties"
_LFS_POINTER = b"version https://git-lfs"


def split_ties(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each distinct tensor under its first name; and for every other name, that first one."""
    first_names: dict[object, str] = {}
    stored, ties = {}, {}
    for name, tensor in tensors.items():
        first = first_names.setdefault((tensor._storage, tensor._layout, tensor._dtype), name)
        if first == name:
            stored[name] = tensor
        else:
            ties[name] = first
    return stored, ties


class Reader(ABC):
    """An open file whose headers have been checked. Values are read one tensor at a time.

    `specs` has every name. `ties` maps those that stand for another's tensor to that name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.specs: dict[str, TensorSpec] = {}
        self.ties: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise self._bad("it is a git-lfs pointer, not the data; run `git lfs pull`")
        with ExitStack() as resources:
            self._open(resources)
            self._resources = resources.pop_all()

    @abstractmethod
    def _open(self, resources: ExitStack) -> None:
        """Fill in `specs`, `ties` and `metadata`."""

    @abstractmethod
    def _array(self, name: str) -> Array:
        """The values of a tensor that is stored under this name."""

    def _free(self, name: str) -> None:  # noqa: B027 (most readers hold no values)
        """Free the values that are stored under this name."""

    def read(self, name: str, device: DeviceLike | None = None) -> Tensor:
        """A new tensor, on the default device unless one is named."""
        if name not in self.specs:
            raise self._bad(f"it has no tensor {name!r}")
        array = self._array(self.ties.get(name, name))
        tensor: Tensor = upload(array, usable_device(device))
        return tensor

    def release(self, name: str) -> None:
        """This name will not be read again. A file that is held in memory shrinks by that."""
        if name not in self.ties.values():
            self._free(name)

    def take_all(self, device: DeviceLike | None = None) -> dict[str, Tensor]:
        """Every tensor, for the last time. Tied names get the same object."""
        stored = {}
        for name in self.specs:
            if name not in self.ties:
                stored[name] = self.read(name, device)
                self._free(name)
        return {name: stored[self.ties.get(name, name)] for name in self.specs}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def _bad(self, reason: str) -> FormatError:
        return FormatError(f"cannot load {self.path}: {' '.join(reason.split())}")

    def _unsupported(self, name: str, dtype: object) -> FormatError:
        return self._bad(f"{name!r} has dtype {dtype}, which gputensor lacks; convert it first")

    def _add(self, name: str, sizes: Iterable[int], dtype: AnyDType) -> None:
        try:
            self.specs[name] = spec_of(as_shape(repr(name), tuple(sizes)), dtype)
        except ShapeError as error:
            raise self._bad(str(error)) from None
