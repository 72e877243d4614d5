"""The protocols by which other libraries take a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gputensor.core.dtypes import Array
from gputensor.core.tensor import TensorImpl
from gputensor.ops.host import to_numpy
from gputensor.tensors.interop import exporting


class Sharing(TensorImpl):
    __slots__ = ()

    def cupy(self) -> Any:
        """A CuPy array over this GPU tensor's memory, ready for CuPy's current stream.

        Backward and optimizers do not notice writes to it.
        """
        return exporting.to_cupy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy, unless `copy=False` asks for the memory of a tensor on the CPU."""
        if copy is False:
            return np.asarray(exporting.to_shared_numpy("asarray", self), dtype, copy=False)
        return np.asarray(to_numpy("numpy", self), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return exporting.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return exporting.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exporting.cuda_array_interface(self)

    @property
    def __cupy_get_ndarray__(self) -> Callable[[], Any]:
        """Without this, `cupy.asarray` would take bf16 by way of the host."""
        if not exporting.can_lend_on_a_gpu(self):
            raise AttributeError("__cupy_get_ndarray__")
        return self.cupy
