"""Which modules of PyTorch's module database give PyTorch's results here, spelled as in PyTorch.

    python -m benchmarks.module_survey [NAME ...] [-v]

Each of the database's samples is built from the same arguments in both libraries, in training and
in eval mode, in float64 on the CPU. Ours loads PyTorch's state dict, strictly. A module passes only
if on every sample the outputs, the gradients of all inputs and parameters under a random cotangent,
and the buffers afterwards have PyTorch's shapes and dtypes, and its values to within 1e-7.

Dropout rates are set to 0 on both sides, since the two libraries draw different masks. A sample
that PyTorch itself refuses is left out.
"""

import argparse
import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.testing._internal.common_modules import module_db

import gputensor as gt
from gputensor import nn

TOLERANCE = 1e-7
# From best to worst. A module gets the worst verdict of its samples.
VERDICTS = ("passes", "missing", "raises", "crashes", "differs")
# Modules that samples pass to other modules' constructors.
_NESTED = ("TransformerEncoderLayer", "LayerNorm")


class Result(NamedTuple):
    verdict: str
    samples: int
    faults: list[str]
    left_out: int = 0


class DiffersError(Exception):
    pass


def _ours(value: Any) -> Any:
    """The same argument, in our types."""
    if isinstance(value, torch.Tensor):
        tensor: Any = gt.tensor(value.detach().numpy())
        return tensor.requires_grad_() if value.requires_grad else tensor
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        return nn.utils.rnn.PackedSequence(*map(_ours, value))
    if isinstance(value, torch.nn.Module):
        args, kwargs = _ours(value.built_from)
        return getattr(nn, type(value).__name__)(*args, **kwargs)
    if isinstance(value, torch.dtype):
        return getattr(gt, str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, dict):
        return {key: _ours(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_ours, value))
    if callable(value) and value.__module__.startswith("torch"):
        return getattr(nn.functional, value.__name__)
    return value


def _as_leaves(value: Any) -> Any:
    """A copy of the arguments that shares no graph with other samples."""
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), value
    )


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flat(item)
    else:
        yield value


def _compare(what: str, ours: Any, theirs: Any) -> None:
    if ours is None or theirs is None:
        if ours is not theirs:
            raise DiffersError(f"{what}: only one side is None")
        return
    got, expected = ours.detach().numpy(), theirs.detach().numpy()
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise DiffersError(f"{what}: {got.dtype}{got.shape}, not {expected.dtype}{expected.shape}")
    if not np.allclose(got, expected, TOLERANCE, TOLERANCE, equal_nan=True):
        raise DiffersError(f"{what}: values, by up to {np.abs(got - expected).max():.3g}")


def _without_dropout(module: Any) -> None:
    for part in module.modules():
        if "Dropout" in type(part).__name__:
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0


def _check(info: Any, sample: Any, training: bool) -> bool:
    """Raises unless the two agree. False if PyTorch refuses the sample."""
    built, called = sample.constructor_input, sample.forward_input
    args, kwargs = inputs = _as_leaves((called.args, called.kwargs))
    our_args, our_kwargs = our_inputs = _ours(inputs)
    try:
        theirs = info.module_cls(*built.args, **built.kwargs).double().train(training)
        _without_dropout(theirs)
        if info.is_lazy:
            theirs(*args, **kwargs)
        with torch.no_grad():  # ones and zeros would hide a weight or a bias that is not used
            for parameter in theirs.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        state = copy.deepcopy(theirs.state_dict())
        expected = list(_flat(theirs(*args, **kwargs)))
    except Exception:
        return False
    ours = getattr(nn, info.module_cls.__name__)(*_ours(built.args), **_ours(built.kwargs))
    _without_dropout(ours.to(gt.f64).train(training))
    ours.load_state_dict(_ours(state))
    outputs = list(_flat(ours(*our_args, **our_kwargs)))
    if len(outputs) != len(expected):
        raise DiffersError(f"{len(outputs)} outputs, not {len(expected)}")
    our_loss, their_loss = [], []
    for index, (got, wanted) in enumerate(zip(outputs, expected)):
        _compare(f"output {index}", got, wanted)
        if wanted is not None and wanted.requires_grad:
            cotangent = torch.randn_like(wanted)
            our_loss.append((got * _ours(cotangent)).sum())
            their_loss.append((wanted * cotangent).sum())
    for name, buffer in theirs.named_buffers():
        _compare(name, dict(ours.named_buffers()).get(name), buffer)
    if not their_loss:
        return True
    torch.autograd.backward(their_loss)
    grads = gt.stack(our_loss).sum().backward()
    parameters = dict(ours.named_parameters())
    pairs = {name: (parameters[name], p) for name, p in theirs.named_parameters()}
    pairs |= {f"input {i}": pair for i, pair in enumerate(zip(_flat(our_inputs), _flat(inputs)))}
    for name, (got, wanted) in pairs.items():
        if isinstance(wanted, torch.Tensor) and wanted.requires_grad:
            our_grad = grads[got] if got in grads else gt.zeros_like(got)
            their_grad = torch.zeros_like(wanted) if wanted.grad is None else wanted.grad
            _compare(f"the gradient of {name}", our_grad, their_grad)
    return True


def _samples(info: Any, training: bool) -> list[Any]:
    def recording(cls: Any) -> Any:
        construct = cls.__init__

        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            self.built_from = args, kwargs

        return mock.patch.object(cls, "__init__", init)

    torch.manual_seed(0)
    with ExitStack() as patches:
        for name in _NESTED:
            patches.enter_context(recording(getattr(torch.nn, name)))
        return list(info.module_inputs_func(info, "cpu", torch.float64, True, training))


def survey(info: Any) -> Result:
    if not hasattr(nn, info.module_cls.__name__):
        return Result("missing", 0, [])
    count, left_out, verdicts, faults = 0, 0, ["passes"], []
    with warnings.catch_warnings(action="ignore"), gt.Device("cpu"):
        for training in (True, False):
            for sample in _samples(info, training):
                count += 1
                try:
                    left_out += not _check(info, sample, training)
                except Exception as error:
                    verdicts.append(_verdict(error))
                    faults.append(f"{verdicts[-1]} [{sample.desc}] {type(error).__name__}: {error}")
    if count == left_out:
        return Result("crashes", 0, ["PyTorch refused every sample"])
    return Result(max(verdicts, key=VERDICTS.index), count - left_out, faults, left_out)


def _verdict(error: Exception) -> str:
    if isinstance(error, DiffersError):
        return "differs"
    names_an_argument = isinstance(error, TypeError) and "argument" in str(error)
    return "raises" if isinstance(error, gt.Error) or names_an_argument else "crashes"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only modules whose names contain one of these")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every distinct fault")
    options = parser.parse_args()
    results = {}
    for info in module_db:
        name = info.module_cls.__name__
        if not options.names or any(part.lower() in name.lower() for part in options.names):
            results[name] = result = survey(info)
            if result.faults:
                print(f"{name}: {len(result.faults)} of {result.samples} samples fail")
            for fault in sorted(set(result.faults))[: None if options.verbose else 2]:
                print(f"    {fault[:240]}")
    if not results:
        parser.error(f"no module's name contains any of {options.names}")
    counts = Counter(result.verdict for result in results.values())
    for verdict in VERDICTS:
        names = " ".join(name for name, result in results.items() if result.verdict == verdict)
        print(f"\n{verdict}: {counts[verdict]} of {len(results)}\n{names}".rstrip())
    left_out = {name: result.left_out for name, result in results.items() if result.left_out}
    compared = sum(result.samples for result in results.values())
    print(f"\n{compared} samples were compared. Refused by PyTorch: {left_out or 'none'}")


if __name__ == "__main__":
    main()
