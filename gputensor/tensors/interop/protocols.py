"""How code that is written for any array library finds our functions: the Array API, and einops."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from gputensor.core.tensor import TensorImpl
from gputensor.ops.checks import check_choice
from gputensor.ops.indexing.joining import cat, stack
from gputensor.ops.matmul import einsum

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12")
_EINOPS_BACKENDS = "einops._backends"


class Namespaced(TensorImpl):
    __slots__ = ()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The Array API standard's functions, for tensors."""
        if api_version is not None:
            check_choice("__array_namespace__", "api_version", api_version, ARRAY_API_VERSIONS)
        return importlib.import_module("gputensor.array_api")


class _Einops:
    """The methods of an einops backend."""

    framework_name = "gputensor"

    def is_appropriate_type(self, x: object) -> bool:
        return isinstance(x, TensorImpl)

    def is_float_type(self, x: TensorImpl) -> bool:
        return x._dtype._is_float

    def transpose(self, x: Any, axes: Sequence[int]) -> Any:
        return x.permute(axes)

    def reduce(self, x: Any, operation: str, axes: Sequence[int]) -> Any:
        return getattr(x.cast_bool() if operation in ("any", "all") else x, operation)(axes)

    def stack_on_zeroth_dimension(self, tensors: Sequence[TensorImpl]) -> TensorImpl:
        return stack(tensors)

    def concat(self, tensors: Sequence[TensorImpl], axis: int) -> TensorImpl:
        return cat(tensors, axis)

    def add_axis(self, x: Any, new_position: int) -> Any:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Any, n_axes: int, pos2len: dict[int, int]) -> Any:
        for position in sorted(pos2len):
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(dim, -1) for dim in range(n_axes)])

    def einsum(self, pattern: str, *tensors: TensorImpl) -> TensorImpl:
        return einsum(pattern, tensors)


_einops_backends: list[type] = []  # einops finds them as subclasses, which Python holds weakly


def _join_einops(backends: ModuleType) -> None:
    _einops_backends.append(type("GputensorBackend", (_Einops, backends.AbstractBackend), {}))


class _EinopsFinder:
    """Joins einops as it is imported. It has no entry points, and we must not import it first."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _EINOPS_BACKENDS else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_join(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a zip file's modules share one loader
                    _join_einops(module)

            loader.exec_module = execute_and_join
        return spec


def offer_to_einops() -> None:
    if _EINOPS_BACKENDS in sys.modules:
        _join_einops(sys.modules[_EINOPS_BACKENDS])
    else:
        sys.meta_path.insert(0, _EinopsFinder())
