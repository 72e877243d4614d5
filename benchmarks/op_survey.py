"""Calls each op of PyTorch's op database under PyTorch's spelling, and compares the results.

An op runs on the CPU on all of its own samples, in the first of f64, f32, i64 and bool that
PyTorch supports. Samples that PyTorch itself refuses are left out. The verdicts:

  passes     On every sample the function (or the method, if PyTorch has no function) gives
             PyTorch's structure, shapes, dtypes, values and gradients. Our method, in-place method
             and aliases, where we have them, give the same or raise clearly.
  missing    We lack the name.
  raises     Some sample raises one of our errors, or Python's error for an unknown argument.
  crashes    Some sample raises any other error.
  differs    Some sample silently gives another result.
  unchecked  Shapes and dtypes agree, but the values are random or unwritten. It is not a pass.

Values agree within 1e-6, relative and absolute, or 1e-4 if the result or an input is f32. Gradients
are taken by every Float input, from a random gradient of every result. Methods whose other meaning
is kept on purpose are in KEPT; they are not called, and their functions must pass.
"""

import argparse
import operator
import re
import types
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import gputensor as gt

KEPT = {"max", "min", "var", "std", "split"}
KEPT_FOR_INTS = {"div", "div_"}
# Their vectors are fixed only up to sign, which each sample's own function removes.
UP_TO_SIGN = {"svd", "linalg.svd", "linalg.eigh"}
VERDICTS = ("passes", "unchecked", "missing", "raises", "crashes", "differs")  # the last is worst
DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool)
TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
OPS: dict[str, Any] = {op.full_name: op for op in op_db}
Verdict = tuple[str, str]


class DiffersError(Exception):
    pass


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ours(value: Any) -> Any:
    """An argument as our user would write it."""
    if isinstance(value, torch.Tensor):
        return gt.tensor(value.detach(), device="cpu", requires_grad=value.requires_grad)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return getattr(gt, str(value).removeprefix("torch."), str(value))
    if isinstance(value, torch.nn.PairwiseDistance):
        return gt.nn.PairwiseDistance(value.norm, value.eps, value.keepdim)
    return str(value) if isinstance(value, torch.device) else value


def with_our_names(function: Any) -> Any:
    """One of the database's small wrappers, with `torch` standing for gputensor."""
    if not isinstance(function, types.FunctionType):
        return function
    package = types.SimpleNamespace(**vars(gt) | {"Tensor": gt.FloatTensor})
    names = {"torch": package, "wrapper_set_seed": lambda f, *args, **kwargs: f(*args, **kwargs)}
    scope = function.__globals__ | names
    return types.FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )


def find(root: Any, name: str) -> Any:
    return reduce(lambda found, part: getattr(found, part, None), name.split("."), root)


def has_method(name: str) -> bool:
    return any(hasattr(kind, name) for kind in (gt.FloatTensor, gt.IntTensor, gt.BoolTensor))


def call_method(name: str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    member = getattr(x, name)
    return member(*args, **kwargs) if callable(member) else member


def is_wrapper(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("torch.testing")


def main_form(op: Any) -> Any:
    """Our counterpart of what the database calls, or None."""
    if callable(find(torch, op.name)) and not isinstance(find(torch, op.name), type):
        function = find(gt, op.name)
        return function and (with_our_names(op.op) if is_wrapper(op.op) else function)
    if not has_method(op.name):
        return None
    if op.name == "__getitem__":
        return operator.getitem
    return with_our_names(op.op) if is_wrapper(op.op) else partial(call_method, op.name)


def other_forms(op: Any, dtype: torch.dtype) -> Iterator[tuple[str, Any, Any]]:
    """A label, PyTorch's callable and ours, for each further spelling that we both have."""
    kept = KEPT if dtype.is_floating_point else KEPT | KEPT_FOR_INTS
    aliases = [alias.name for alias in op.aliases]
    for name in aliases:
        if not is_wrapper(op.op) and find(gt, name):
            yield name, find(torch, name), find(gt, name)
    for name in [name + end for name in (op.name, *aliases) for end in ("", "_")]:
        if name not in kept and hasattr(torch.Tensor, name) and has_method(name):
            call = partial(call_method, name)
            yield f"x.{name}", call, call


def compare(what: str, got: Any, expected: Any, values: bool = True, slack: float = 0) -> None:
    if isinstance(expected, tuple | list):
        if not isinstance(got, tuple | list) or len(got) != len(expected):
            raise DiffersError(f"{what}: not a sequence of {len(expected)}")
        for ours_, theirs in zip(got, expected):
            compare(what, ours_, theirs, values, slack)
    elif not isinstance(expected, torch.Tensor):
        if isinstance(got, gt.Tensor) or got != expected:
            raise DiffersError(f"{what}: {got!r}, not {expected!r}")
    elif not isinstance(got, gt.Tensor):
        raise DiffersError(f"{what}: not a tensor")
    elif got.shape != expected.shape or got.dtype != name_of(expected.dtype):
        wanted = f"{name_of(expected.dtype)} {tuple(expected.shape)}"
        raise DiffersError(f"{what}: {got.dtype} {got.shape}, not {wanted}")
    elif values:
        a, b = got.numpy(), expected.detach().to_dense()
        if limit := TOLERANCES.get(name_of(b.dtype)):
            limit = max(limit, slack)
            same = np.allclose(a.astype(float), b.double().numpy(), limit, limit, equal_nan=True)
        else:
            same = np.array_equal(a, b.numpy())
        if not same:
            raise DiffersError(f"{what}: other values")


def slack_of(inputs: Any) -> float:
    """The tolerance of the narrowest Float input, in which PyTorch may do part of the work."""
    names = [name_of(x.dtype) for x in leaves(inputs) if isinstance(x, torch.Tensor)]
    return max([TOLERANCES.get(name, 0) for name in names], default=0)


def compare_gradients(got: Any, expected: Any, our_inputs: Any, inputs: Any) -> None:
    def tracked(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
        pairs = zip(leaves(ours), leaves(theirs))
        return [(a, b) for a, b in pairs if isinstance(b, torch.Tensor) and b.requires_grad]

    results, sources = tracked(got, expected), tracked(our_inputs, inputs)
    seeds = [torch.randn(b.shape, dtype=b.dtype) for _, b in results]
    try:
        wanted = torch.autograd.grad(
            [b for _, b in results], [b for _, b in sources], seeds, allow_unused=True
        )
    except (RuntimeError, ValueError):  # PyTorch has no gradient here
        return
    store = gt.GradStore()
    for (result, _), seed in zip(results, seeds):
        if result.requires_grad:
            result.backward_into(store, ours(seed), retain_graph=True)
    for (source, theirs), gradient in zip(sources, wanted):
        found = store[source] if source in store else source.zeros_like()
        gradient = torch.zeros_like(theirs) if gradient is None else gradient
        compare("gradient", found, gradient, slack=slack_of(inputs))


def has_fixed_values(op: Any) -> bool:
    seeded = is_wrapper(op.op) and "wrapper_set_seed" in op.op.__code__.co_names
    drawn = re.search(
        "rand|dropout|normal$|bernoulli|multinomial|uniform|rrelu|fractional", op.name
    )
    return not (op.has_nondeterministic_output or "empty" in op.name or (seeded and drawn))


def try_sample(op: Any, sample: Any, theirs: Any, function: Any, in_place: bool) -> Verdict | None:
    def fresh(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return x.detach().clone().requires_grad_(x.requires_grad and not in_place)

    inputs = mapped(fresh, ((sample.input, *sample.args), sample.kwargs))
    try:
        args, kwargs = mapped(lambda x: x.clone() if torch.is_tensor(x) else x, inputs)
        expected = theirs(*args, **kwargs)
    except Exception:
        return None
    try:
        our_inputs = mapped(ours, inputs)
        got = function(*our_inputs[0], **our_inputs[1])
        # Random draws differ, and so does what the database calls dropout's result.
        fixed = has_fixed_values(op) and not sample.kwargs.get("dropout_p")
        compare("result", got, expected, fixed and op.name not in UP_TO_SIGN, slack_of(inputs))
        if in_place:
            compare("the written tensor", our_inputs[0][0], args[0], fixed)
        elif fixed:
            process = sample.output_process_fn_grad
            got, expected = with_our_names(process)(got), process(expected)
            compare("result", got, expected, slack=slack_of(inputs))
            compare_gradients(got, expected, our_inputs, inputs)
    except DiffersError as error:
        return "differs", str(error)
    except Exception as error:
        unknown = isinstance(error, TypeError) and re.search(r"\(\) .*argument", str(error))
        clear = unknown or isinstance(error, gt.Error)
        return "raises" if clear else "crashes", f"{type(error).__name__}: {error}"
    return "passes" if has_fixed_values(op) else "unchecked", ""


def survey(name: str, most: int | None = None, dtype: torch.dtype | None = None) -> Verdict:
    """An op's worst verdict over its first `most` samples, with the reason."""
    op = OPS[name]
    supported = [d for d in ([dtype] if dtype else DTYPES) if d in op.supported_dtypes("cpu")]
    if not (function := main_form(op)) or not supported:
        return "missing", ""
    dtype = supported[0]
    forms = [("", op.op, function), *other_forms(op, dtype)]
    tracks = op.supports_autograd and dtype.is_floating_point
    verdicts = []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=tracks), most):
            for label, theirs, function in forms:
                found = try_sample(op, sample, theirs, function, bool(re.search("[^_]_$", label)))
                if found and not (label and found[0] in ("raises", "passes")):
                    verdicts.append(
                        (found[0], found[1] and f"{label} {found[1]} <- {show(sample)}")
                    )
    return max(verdicts, key=lambda each: VERDICTS.index(each[0]), default=("missing", ""))


def show(sample: Any) -> str:
    def brief(x: Any) -> Any:
        return f"{name_of(x.dtype)}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    return str(mapped(brief, (sample.input, *sample.args, sample.kwargs))).replace("'", "")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.op_survey",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="only ops with this regular expression in the name")
    add("--samples", type=int, metavar="N", help="only the first N samples of each op")
    add("--dtype", choices=[*TOLERANCES, "int64", "int32", "uint8", "bool"])
    add("--save", type=Path, metavar="FILE", help="write the names of the ops that pass")
    arguments = parser.parse_args()
    gt.set_default_device("cpu")
    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    verdicts = {}
    for name in sorted(filter(re.compile(arguments.pattern).search, OPS)):
        verdicts[name], reason = survey(name, arguments.samples, dtype)
        if reason:
            print(f"{verdicts[name]:8}{name}: {reason}", flush=True)
    for verdict in VERDICTS:
        print(f"\n{verdict}:", *(name for name in verdicts if verdicts[name] == verdict))
    if arguments.save:
        arguments.save.write_text("".join(f"{n}\n" for n in verdicts if verdicts[n] == "passes"))
    counts = Counter(verdicts.values())
    print(f"\nOf {len(verdicts)} ops:", ", ".join(f"{counts[v]} {v}" for v in VERDICTS))


if __name__ == "__main__":
    main()
