"""Which architectures of transformers give PyTorch's results after `gt.from_torch`.

    python -m benchmarks.architecture_survey [PATTERN ...] [--save FILE] [--shard I/N]

Each is a tiny random model in f32 and in eval mode. It is exported with one set of inputs, and
compared on another with other values and other padding. The outcomes:

  matches       Every output, and every parameter's gradient under a random cotangent, has
                PyTorch's shape and dtype. Outputs agree within 1e-4 of their largest value, and
                gradients within 1e-3, or else within ten times what PyTorch's own result moves
                when the weights' last bits change. A gradient that is zero or only rounding noise
                in PyTorch may also be off by 1e-6 of the model's largest gradient. Since rounding
                can put a value on the other side of a ReLU, a model that differs in f32 is
                tried again in f64, and the report says so.
  differs       It silently gives another result.
  raises        It raises any other error, or its process dies or runs out of time.
  lacks ops     `gt.from_torch` names ops that we lack.
  not exported  `torch.export` refuses the model, also when it is called directly.
  not built     No tiny model runs forward and backward in PyTorch, or it is random in eval mode,
                or rounding alone moves an output by more than 1e-3.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gputensor as gt
from benchmarks import tiny_models

OUTCOMES = ("matches", "differs", "raises", "lacks ops", "not exported", "not built")
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE, NOISE_TOLERANCE = 1e-4, 1e-3, 1e-6
MAX_BYTES = 8 << 30
Tensors = dict[str, torch.Tensor]


class Result(NamedTuple):
    outcome: str
    cause: str = ""
    ops: tuple[str, ...] = ()


class Reference(NamedTuple):
    outputs: Tensors
    cotangents: Tensors
    gradients: Tensors


class DiffersError(Exception):
    pass


def _tensors(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | gt.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}")


def _ours(value: Any) -> Any:
    return gt.tensor(value.numpy()) if isinstance(value, torch.Tensor) else value


def _ordinary(x: torch.Tensor) -> torch.Tensor:
    """Leaves out infinities, and the huge values that stand for them in masked scores."""
    return x.detach().abs() < 1e8


def _scale(x: torch.Tensor) -> float:
    return float(np.abs(x[_ordinary(x)].numpy()).max(initial=0))


def _reference(model: torch.nn.Module, inputs: dict[str, Any]) -> Reference:
    outputs = dict(_tensors(model(**inputs)))
    torch.manual_seed(1)
    cotangents = {
        name: torch.randn(x.shape, dtype=x.dtype) * _ordinary(x)
        for name, x in outputs.items()
        if x.requires_grad
    }
    torch.autograd.backward([outputs[name] for name in cotangents], list(cotangents.values()))
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in model.named_parameters()
        if p.is_floating_point()
    }
    model.zero_grad()
    return Reference({name: x.detach() for name, x in outputs.items()}, cotangents, gradients)


def _floors(model: torch.nn.Module, inputs: dict[str, Any], exact: Reference) -> dict[str, float]:
    """For each output and gradient, the error that rounding can explain."""
    weights = [(p, p.data) for p in model.parameters() if p.is_floating_point()]
    for p, data in weights:
        p.data = data * (1 + 2e-7 * torch.randn_like(data))
    nudged = _reference(model, inputs)
    for p, data in weights:
        p.data = data
    floors = {}
    for name, x in exact.outputs.items():
        moved = _scale(x.double() - nudged.outputs[name].double())
        if moved > 1e-3 * _scale(x.double()):
            raise tiny_models.NotBuiltError(f"rounding alone moves {name} by {moved:.3g}")
        floors[name] = 10 * moved
    noise = NOISE_TOLERANCE * max(map(_scale, exact.gradients.values()))
    for name, x in exact.gradients.items():
        moved = _scale(x - nudged.gradients[name])
        floors[name] = max(10 * moved, noise if moved >= 0.01 * _scale(x) else 0)
    return floors


def _compare(what: str, ours: Any, theirs: torch.Tensor, rtol: float, floor: float) -> None:
    got, expected = ours.detach().cpu().numpy(), theirs.numpy()
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise DiffersError(f"{what}: {got.dtype}{got.shape}, not {expected.dtype}{expected.shape}")
    if not theirs.is_floating_point():
        if wrong := np.count_nonzero(got != expected):
            raise DiffersError(f"{what}: {wrong} of {got.size} values")
        return
    scale = _scale(theirs)
    allowed = np.maximum(max(rtol * scale, floor), rtol * np.abs(np.nan_to_num(expected)))
    close = np.isclose(got, expected, 0, allowed, equal_nan=True)
    if not close.all():
        error = np.abs(got - expected)[~close].max()
        raise DiffersError(f"{what}: off by {error:.3g}, where the largest is {scale:.3g}")


def _check(
    module: Any, inputs: dict[str, Any], expected: Reference, floors: dict[str, float]
) -> None:
    outputs = dict(_tensors(module(**{name: _ours(value) for name, value in inputs.items()})))
    if outputs.keys() != expected.outputs.keys():
        raise DiffersError(f"only one side has {sorted(outputs.keys() ^ expected.outputs.keys())}")
    for name, wanted in expected.outputs.items():
        _compare(name, outputs[name], wanted, OUTPUT_TOLERANCE, floors[name])
    if not expected.cotangents:
        return
    terms = [(outputs[name] * _ours(x)).sum() for name, x in expected.cotangents.items()]
    grads = gt.stack(terms).sum().backward()
    parameters = dict(module.named_parameters())
    for name, wanted in expected.gradients.items():
        if name not in parameters:
            raise DiffersError(f"there is no parameter {name}")
        p = parameters[name]
        got = grads[p] if p in grads else gt.zeros_like(p)
        _compare(f"the gradient of {name}", got, wanted, GRADIENT_TOLERANCE, floors[name])


def _line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _exports(model: torch.nn.Module, example: dict[str, Any]) -> bool:
    try:
        torch.export.export(model, (), example)
    except Exception:
        return False
    return True


def _in_f64(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


def survey(model_type: str, device: str = "cpu", in_f64: bool = False) -> Result:
    with warnings.catch_warnings(action="ignore"), gt.Device(device):
        try:
            model, example = tiny_models.build(model_type)
            inputs = tiny_models.other_inputs(example)
            if in_f64:
                model, example, inputs = model.double(), _in_f64(example), _in_f64(inputs)
            expected = _reference(model, inputs)
            floors = _floors(model, inputs, expected)
        except Exception as error:
            return Result("not built", _line(error))
        try:
            _check(gt.from_torch(model, kwargs=example, device=device), inputs, expected, floors)
        except gt.UnsupportedOpError as error:
            return Result("lacks ops", ", ".join(error.ops), tuple(error.ops))
        except gt.ExportError as error:
            outcome = "raises" if _exports(model, example) else "not exported"
            return Result(outcome, _line(error.__cause__ or error))
        except DiffersError as error:
            if not in_f64 and survey(model_type, device, in_f64=True).outcome == "matches":
                return Result("matches", f"only in f64; in f32, {error}")
            return Result("differs", str(error))
        except Exception as error:
            return Result("raises", _line(error))
    return Result("matches")


def _survey_in_a_child(model_type: str, seconds: int) -> Result:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def work() -> None:
        signal.alarm(seconds)  # with no handler, it also ends a child that is stuck in C code
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
        writer.send(survey(model_type))

    child = context.Process(target=work)
    child.start()
    writer.close()
    try:
        return Result(*reader.recv())
    except EOFError:
        child.join()
        late = child.exitcode == -signal.SIGALRM
        return Result("raises", f"over {seconds} s" if late else f"exit status {child.exitcode}")
    finally:
        child.join()
        reader.close()


def _report(results: dict[str, Result]) -> None:
    for outcome in reversed(OUTCOMES):
        for name, result in results.items():
            if result.outcome == outcome and result.cause:
                print(f"{outcome}: {name}: {result.cause}")
    if ops := Counter(op for result in results.values() for op in result.ops):
        print("\nMissing ops:", ", ".join(f"{op} ({count})" for op, count in ops.most_common()))
    counts = Counter(result.outcome for result in results.values())
    print("", *(f"{outcome}: {counts[outcome]}" for outcome in OUTCOMES), sep="\n")
    if exported := len(results) - counts["not built"] - counts["not exported"]:
        matches = counts["matches"]
        print(f"\n{matches} of the {exported} that export match ({matches / exported:.1%})")


def _shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError("I must be from 1 to N")
    return slice(index - 1, None, count)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types: bert 'qwen*'")
    parser.add_argument("--save", type=Path, help="append JSON lines to this, and resume from it")
    parser.add_argument("--shard", type=_shard, default="1/1", help="I/N: the Ith of N parts")
    parser.add_argument("--seconds", type=int, default=120, help="the time limit for each model")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # read when transformers is imported
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    names = [n for n in tiny_models.architectures() if any(fnmatch(n, p) for p in options.patterns)]
    if not names:
        parser.error(f"no model type matches any of {options.patterns}")
    names = names[options.shard]
    results = {}
    if options.save and options.save.exists():
        for row in map(json.loads, options.save.read_text().splitlines()):
            results[row["model_type"]] = Result(row["outcome"], row["cause"], tuple(row["ops"]))
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    if todo := [name for name in names if name not in results]:
        survey("gpt2")  # the first model pays for seconds of imports, which the children inherit
    for name in todo:
        results[name] = result = _survey_in_a_child(name, options.seconds)
        print(f"{name}: {result.outcome}", flush=True)
        if options.save:
            with options.save.open("a") as file:
                print(json.dumps({"model_type": name, **result._asdict()}), file=file)
    print()
    _report({name: results[name] for name in names})


if __name__ == "__main__":
    main()
