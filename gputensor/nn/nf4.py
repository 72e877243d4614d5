"""Frozen Linear layers whose weights are held in 4 bits."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, TypeVar

import numpy as np

from gputensor.core.device import Device
from gputensor.core.dtypes import AnyDType, Kind, i32
from gputensor.core.errors import KindError, MetaTensorError, ShapeError
from gputensor.core.primitives import NF4_LEVELS
from gputensor.core.tensor import empty
from gputensor.core.transfer import upload
from gputensor.nn.layers import Linear
from gputensor.nn.module import Module
from gputensor.nn.targets import chosen_layers, layer_at, replace_layer
from gputensor.ops.bind import bind
from gputensor.ops.checks import check_same_device, check_same_dtype, check_tensor, describe
from gputensor.ops.nn.nf4 import Dequantize, LinearNF4, Quantize, packed_shapes
from gputensor.ops.pointwise.elementwise import contiguous
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.tensors.creation import zeros

M = TypeVar("M", bound=Module)


class NF4Linear(Module):
    """A frozen copy of a Linear layer that takes 4.5 bits for each weight. It shares the bias.

    It has no `weight`, but the buffers `codes` and `scales`. They are Ints, so `to(dtype)` changes
    only the dtype that it computes in. A layer with a meta weight gives meta buffers, for
    `load_weight` or `load_state_dict` to fill.
    """

    codes: IntTensor
    scales: IntTensor
    bias: FloatTensor | None
    _levels: IntTensor
    _like: FloatTensor  # follows `to`, as the weight would have

    def __init__(self, layer: Linear) -> None:
        _check_plain("NF4Linear", "the layer", layer)
        weight, device = layer.weight, layer.weight.device
        self.out_features, self.in_features = weight.shape
        for name, shape in zip(("codes", "scales"), packed_shapes(weight.shape)):
            self.register_buffer(name, empty(shape, i32, device, meta=True))
        levels = upload(np.array(NF4_LEVELS, np.float32).view(np.int32), device)
        self.register_buffer("_levels", levels, persistent=False)
        self.register_buffer("_like", zeros((), dtype=weight.dtype, device=device), False)
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)
        if not weight.is_meta:
            self.load_weight(weight)

    @property
    def device(self) -> Device:
        """Where the weight is."""
        return self.codes.device

    @property
    def dtype(self) -> AnyDType:
        """The dtype of the inputs, which the weight is expanded to."""
        return self._like.dtype

    def load_weight(self, weight: FloatTensor) -> None:
        """Quantize a weight of shape (out_features, in_features), from any device, into this."""
        check_tensor("load_weight", weight, Kind.FLOAT, "weight")
        if weight.is_meta:
            raise MetaTensorError("load_weight: the weight is a meta tensor, which has no values")
        if weight.shape != self._shape:
            raise ShapeError(f"load_weight: needs shape {self._shape}, not {weight.shape}")
        values = contiguous(weight.detach().to(self.device))
        codes, scales = bind(Quantize(), values, self._levels)
        self.codes.copy_(codes)
        self.scales.copy_(scales)

    def dequantize(self) -> FloatTensor:
        """The weight that the layer multiplies by, as a new tensor."""
        weight: FloatTensor = bind(Dequantize(self._shape, self.dtype), *self._parts())
        return weight

    def forward(self, input: FloatTensor) -> FloatTensor:
        bias = () if self.bias is None else (self.bias,)
        out = self._product_plus(as_rows("NF4Linear", input), *bias)
        return out.reshape((*input.shape[:-1], self.out_features))

    def _product_plus(self, rows: FloatTensor, *addends: FloatTensor) -> FloatTensor:
        check_same_dtype("NF4Linear", rows, self._like)
        check_same_device("NF4Linear", rows, self.codes)
        if rows.shape[1] != self.in_features:
            raise ShapeError(
                f"NF4Linear: needs an input of shape (..., {self.in_features}), not "
                f"(..., {rows.shape[1]})"
            )
        out: FloatTensor = bind(LinearNF4(self._shape, False), rows, *self._parts(), *addends)
        return out

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def _parts(self) -> tuple[IntTensor, ...]:
        """The buffers can be assigned to, and kernels trust their shapes."""
        for part, shape in zip((self.codes, self.scales), packed_shapes(self._shape)):
            if part.shape != shape or part.dtype is not i32:
                raise ShapeError(f"NF4Linear: needs i32 of shape {shape}, not {describe(part)}")
        return contiguous(self.codes), contiguous(self.scales), self._levels

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


def as_rows(op: str, input: FloatTensor) -> FloatTensor:
    check_tensor(op, input, Kind.FLOAT)
    if not input.shape:
        raise ShapeError(f"{op}: needs an input of shape (..., in), not ()")
    return input.reshape((prod(input.shape[:-1]), input.shape[-1]))


def quantize_nf4(model: M, targets: str | Iterable[str] | None = None) -> M:
    """Replace Linear layers with `NF4Linear`, in place, freeing each weight in turn.

    `targets` are as in `add_lora`, which must come afterwards.
    """
    if any(name.endswith(".lora_A") for name, _ in model._walk()):
        raise KindError("quantize_nf4: the model has adapters; call it before add_lora")
    names = chosen_layers("quantize_nf4", model, (Linear,), targets)
    for name in names:
        _check_plain("quantize_nf4", name, layer_at(model, name))
    for name in names:
        layer: Any = layer_at(model, name)
        replace_layer(model, name, NF4Linear(layer))
    return model


def weight_loaders(model: Module) -> dict[str, Callable[[FloatTensor], object]]:
    """What fills each parameter, by the name that it had before `quantize_nf4`."""
    plain = {name: parameter.detach().copy_ for name, parameter in model.named_parameters()}
    layers = {name: x for name, x in model.named_modules() if isinstance(x, NF4Linear)}
    return {**plain, **{f"{name}.weight": layer.load_weight for name, layer in layers.items()}}


def _check_plain(op: str, name: str, layer: object) -> None:
    if not isinstance(layer, Linear) or type(layer).forward is not Linear.forward:
        raise KindError(f"{op}: {name} is a {type(layer).__name__}, and must compute as nn.Linear")
    if 0 in layer.weight.shape:
        raise ShapeError(f"{op}: {name} has no weights to quantize")
