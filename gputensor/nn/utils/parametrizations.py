"""Weight norm under the keys of `torch.nn.utils.parametrizations`."""

from gputensor.nn.containers import ModuleDict
from gputensor.nn.module import Module
from gputensor.nn.utils.weight_norms import M, split_weight
from gputensor.tensors import FloatTensor

__all__ = ["weight_norm"]


class _WeightNorm(Module):
    """`original0` is the magnitude, and `original1` the direction."""

    def __init__(self, magnitude: FloatTensor, direction: FloatTensor) -> None:
        self.original0, self.original1 = magnitude, direction


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Compute a weight as g · v / ‖v‖, with a norm for each index of `dim`. In place.

    g and v are the parameters `parametrizations.<name>.original0` and `original1`. They also load
    from the keys of `nn.utils.weight_norm`. A `dim` of None or -1 gives one norm for all.
    """

    def keep(magnitude: FloatTensor, direction: FloatTensor) -> None:
        if not hasattr(module, "parametrizations"):
            module.add_module("parametrizations", ModuleDict())
        module.get_submodule("parametrizations").add_module(name, _WeightNorm(magnitude, direction))
        path = f"parametrizations.{name}.original"
        older = {f"{name}_g": f"{path}0", f"{name}_v": f"{path}1"}
        module._older_keys = {**module._older_keys, **older}

    return split_weight(module, name, dim, keep)
