"""Counts the model files of transformers that use only tensor and layer names that we have.

The files are the installed `models/*/modeling_*.py` that import torch. Each is parsed, not run.
A file uses:

  - every dotted name that leads into torch, such as `torch.cat`, `nn.Linear` or `F.pad`, and those
    of transformers' `init` that stand for `nn.init`'s;
  - every attribute that `torch.Tensor` has, on anything but `self` or an imported name. Types are
    not inferred, so this counts too many. AMBIGUOUS lists the attributes that are left out.

Annotations are left out, and so is MACHINERY: what steers PyTorch's compilers, exporters, devices
and processes, and is neither a tensor function nor a layer. We have a name if looking it up
succeeds, so one that only raises a hint is missing. Arguments are not checked here; the op survey
does that.
"""

import argparse
import ast
import importlib.util
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

import gputensor as gt

MACHINERY = {
    *("jit", "compiler", "_dynamo", "fx", "onnx", "export", "library", "_check", "_check_with"),
    *("backends", "cuda", "mps", "xpu", "distributed", "utils", "__version__"),
}
# In these files they belong to dicts, strings, configs or results far more often than to tensors.
AMBIGUOUS = {"values", "indices", "name", "names", "index", "resize"}


def imports(tree: ast.AST) -> dict[str, str]:
    """The dotted name that each imported name stands for."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                first = each.name.partition(".")[0]
                found[each.asname or first] = each.name if each.asname else first
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (node.module or "")
            found |= {each.asname or each.name: f"{prefix}.{each.name}" for each in node.names}
    return found


def uses(node: ast.AST, imported: dict[str, str]) -> Iterator[str]:
    """Names as `torch.a.b`, and tensor attributes as `x.a`."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name) and node.id in imported:
        path = [*imported[node.id].split("."), *parts]
        if path[-2:-1] == ["initialization"] and hasattr(torch.nn.init, path[-1]):
            path = ["torch", "nn", "init", path[-1]]
        if path[0] == "torch" and path[1:] and path[1] not in MACHINERY:
            yield ".".join(path)
        return
    if isinstance(node, ast.Name) and node.id in ("self", "cls", "config"):
        parts = parts[2:] if parts[:1] == ["config"] else parts[1:]
    for before, part in zip(["", *parts], parts):
        if before in ("device", "dtype"):  # what follows is not a tensor's
            break
        if part[0] != "_" and part not in AMBIGUOUS and hasattr(torch.Tensor, part):
            yield f"x.{part}"
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from uses(child, imported)


def names_in(source: str) -> set[str]:
    tree = ast.parse(source)
    return set(uses(tree, imports(tree)))


@cache
def have(name: str) -> bool:
    root, *parts = name.split(".")
    if root == "x":
        return any(hasattr(k, parts[0]) for k in (gt.FloatTensor, gt.IntTensor, gt.BoolTensor))
    found: Any = gt
    for part in parts:
        if not hasattr(found, part):
            return False
        found = getattr(found, part)
    return True


def survey() -> dict[str, set[str]]:
    """The names that we lack, for each model file."""
    spec = importlib.util.find_spec("transformers")
    assert spec and spec.origin, "transformers is not installed"
    files = sorted(Path(spec.origin).parent.glob("models/*/modeling_*.py"))
    used = {path.stem: names_in(path.read_text(encoding="utf-8")) for path in files}
    return {
        file: {name for name in names if not have(name)}
        for file, names in used.items()
        if any(name.startswith("torch.") for name in names)
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.name_survey",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--files", action="store_true", help="also list what each file lacks")
    arguments = parser.parse_args()
    lacking = survey()
    if arguments.files:
        for file, names in lacking.items():
            print(f"{file}:", *sorted(names))
    print("Missing names, with the files that use each:")
    counts = Counter(name for names in lacking.values() for name in sorted(names))
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    whole = sum(not names for names in lacking.values())
    print(f"\n{whole} of {len(lacking)} files ({whole / len(lacking):.0%}) lack nothing")


if __name__ == "__main__":
    main()
