"""`gt.from_torch`, and the modules that it gives. Pickles name those, so they may never move."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from gputensor.core.device import DeviceLike, usable_device
from gputensor.core.dtypes import DTypeLike, as_dtype
from gputensor.core.errors import DTypeError, ExportError, KindError, UnsupportedOpError
from gputensor.nn.hooks import Hooks
from gputensor.nn.layers import Linear
from gputensor.nn.module import Module
from gputensor.nn.parameter import meta_parameters, restore
from gputensor.ops.checks import describe
from gputensor.tensors.converting import names_a_dtype
from gputensor.torch_import.graph import Export
from gputensor.torch_import.program import Program


class Submodule(Module):
    """Holds the weights and the mode of one module of an imported model. It cannot be called.

    Its code is part of the whole model's graph, so changes that could have no effect are refused.
    """

    _class_name: str

    def __init__(self, class_name: str) -> None:
        vars(self)["_class_name"] = class_name

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        is_layer = isinstance(old, Module) and not isinstance(old, Submodule)
        if not (name == "training" or name.startswith("_") or name in self._roles or is_layer):
            self._refuse(f"setting {name!r}")
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise KindError(
            f"from_torch: this {self._class_name} is part of an imported model, and cannot be "
            "called alone; import it by itself"
        )

    def _own_hooks(self) -> Hooks:
        self._refuse("a hook")
        return super()._own_hooks()

    def _refuse(self, change: str) -> None:
        raise KindError(
            f"from_torch: {change} on an imported {self._class_name} would have no effect; "
            "change the PyTorch model, before the import"
        )

    def extra_repr(self) -> str:
        own = self.named_parameters(recurse=False)
        return ", ".join([self._class_name, *(f"{name}: {weight.shape}" for name, weight in own)])


class Submodules(Submodule):
    """What was a Sequential, a ModuleList or a ModuleDict."""

    def __getitem__(self, key: Any) -> Any:
        return dict(self._children())[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Module]:
        return (child for _, child in self._children())

    def __len__(self) -> int:
        return len(self._children())


class Imported(Submodule):
    """The module that `gt.from_torch` gives."""

    _program: Program
    _names: tuple[str, ...]  # of the PyTorch model's modules, parents first

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        modules: dict[str, Module] = {"": self}
        for name in self._names[1:]:
            parent, _, attribute = name.rpartition(".")
            modules[name] = getattr(modules[parent], attribute)
        for module in modules.values():
            module._use_any_attribute()
        return self._program.call(modules, args, kwargs)

    def _own_hooks(self) -> Hooks:
        return Module._own_hooks(self)

    def to(
        self, device: DeviceLike | DTypeLike | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """Move the model. It cannot be cast, since its graph has the exported dtypes in it."""
        wanted = device if dtype is None and names_a_dtype(device) else dtype
        if wanted is not None and any(p.dtype is not as_dtype(wanted) for p in self.parameters()):
            raise DTypeError(
                f"from_torch: an imported model cannot be cast to {as_dtype(wanted)}; cast the "
                "PyTorch model before the import, or use gt.autocast"
            )
        return super().to(device)


class ImportedContainer(Imported, Submodules):
    """An imported Sequential."""


def from_torch(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    device: DeviceLike | None = None,
) -> Module:
    """A module that computes what a PyTorch model does, with our ops and a copy of its weights.

    It has the same parameter and buffer names, takes our tensors in the example's places, and
    returns the same structure. It follows `train()` and `eval()`, and runs without torch.

    Args:
        module: a `torch.nn.Module`, which may be on the meta device. It is left as it was.
        args: an example of its positional arguments, with torch tensors.
        kwargs: an example of its keyword arguments.
        dynamic_shapes: the sizes that may vary, as for `torch.export.export`.
        device: where the weights go; by default, the default device.

    Raises:
        ExportError: if torch.export cannot trace the model, or would change its meaning.
        UnsupportedOpError: with all the ops that the model uses and gputensor lacks.
    """
    torch = sys.modules.get("torch")  # it is loaded if the caller has a model of its
    if torch is None or not isinstance(module, torch.nn.Module):
        raise KindError(f"from_torch: needs a torch.nn.Module, not {describe(module)}")
    from gputensor.torch_import import examples, exporting

    place = usable_device(device)
    example = examples.Example(module, args, {} if kwargs is None else kwargs, dynamic_shapes)
    exports: dict[bool, Export | str] = {}
    constants: dict[Any, Any] = {}
    for training in module.training, not module.training:
        try:
            exports[training] = exporting.export(module, example, training, constants)
        except (ExportError, UnsupportedOpError) as error:
            if training == module.training:
                raise
            exports[training] = str(error)  # only a call in that mode fails

    exporting.refuse_shared_memory(module)
    modules = _mirrored(torch, module, partial(exporting.imported_tensor, device=place))
    root, names = modules[""], defaultdict(list)
    for name, tensor in root._tensors("parameter", "buffer", "non-persistent buffer"):
        names[tensor].append(name)
    layers: dict[Any, list[str]] = defaultdict(list)
    for name, layer in modules.items():
        if isinstance(layer, Linear):
            biases = [None] if layer.bias is None else names[layer.bias]
            for key in itertools.product(names[layer.weight], biases):
                layers[key].append(name)
    ties = [group for group in names.values() if group[1:]]
    program = Program(exports, example.signature, example.fixed, dict(layers), ties)
    vars(root).update(_program=program, _names=tuple(modules))
    return root


def _mirrored(torch: Any, model: Any, copied: Callable[[str, Any], Any]) -> dict[str, Module]:
    """Our module for each of the model's, by name. What is shared there is shared here."""
    saved, modules = model.state_dict(keep_vars=True), dict[str, Module]()
    twins: dict[Any, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if module not in twins:
            twin = twins[module] = _empty_twin(torch, module, is_root=not path)
            parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            for name, tensor in (parameters | buffers).items():
                key = f"{path}.{name}".lstrip(".")
                is_parameter = name in parameters and tensor.is_floating_point()
                if tensor not in twins:
                    values = copied(key, tensor)
                    twins[tensor] = (
                        restore(values, tensor.requires_grad) if is_parameter else values
                    )
                role = "buffer" if key in saved else "non-persistent buffer"
                vars(twin)[name] = twins[tensor]
                twin._roles = {**twin._roles, name: "parameter" if is_parameter else role}  # type: ignore[dict-item]
            twin.training = module.training
        modules[path] = twins[module]
        if path:
            parent, _, name = path.rpartition(".")
            vars(modules[parent])[name] = modules[path]
    return modules


def _empty_twin(torch: Any, module: Any, is_root: bool) -> Module:
    name = type(module).__name__
    is_container = isinstance(
        module, torch.nn.Sequential | torch.nn.ModuleList | torch.nn.ModuleDict
    )
    if is_root:
        return (ImportedContainer if is_container else Imported)(name)
    own = {name for name, _ in module.named_parameters()}
    if (
        type(module).forward is torch.nn.Linear.forward
        and own - {"bias"} == {"weight"}
        and module.weight.ndim == 2
    ):
        with meta_parameters():
            return Linear(module.weight.shape[1], module.weight.shape[0], "bias" in own, "cpu")
    return (Submodules if is_container else Submodule)(name)
