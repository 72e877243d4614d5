"""What mypy makes of users' code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gputensor as gt

PRELUDE = """\
from typing import assert_type
import numpy as np
import gputensor as gt
floats, ints, mask = gt.zeros(3), gt.arange(3), gt.trues(3)
unknown: gt.DynTensor = gt.DynTensor.from_bytes(b"", "f32", 0)
"""

INFERRED = {
    gt.FloatTensor: [
        "gt.tensor([1.0])",
        "gt.tensor([[1]], dtype=gt.bf16)",
        "gt.full(2, 0.5)",
        "gt.arange(0.0, 1.0, 0.1)",
        "gt.randn(0.0, 1.0, (2, 3), requires_grad=True)",
        "gt.eye(2)",
        "(2 * floats + 1.5) @ floats.T",
        "floats[ints].softmax(-1).sum(0)",
        "ints / 2",
        "ints.cast(gt.float16)",
        "mask.pick(floats, 0)",
        "gt.zeros(2, 3)",
        "ints.float()",
        "gt.sum(floats, 0)",
        "gt.max(floats, 0).values",
        "floats.gather(0, ints)",
        "ints.type_as(floats)",
        "gt.where(mask, 1.0, floats)",
        "gt.cat([floats, floats])",
        "gt.maximum(floats, 0)",
        "floats.topk(1).values",
        "floats.backward()[floats]",
        "floats.backward_into(gt.GradStore())[gt.nn.Parameter(floats)]",
        "gt.GradStore().global_norm()",
        "gt.value_and_grad(lambda x: x.sum())(floats)[0]",
        "unknown.into_float()",
        "unknown.as_f32() or floats",
        "gt.exp(x=floats).relu_() ** 2",
        "gt.from_vec_f64([1.0], 1, requires_grad=True)",
        "gt.models.load('name', expect=gt.models.ResNet)(floats)",
    ],
    gt.IntTensor: [
        "gt.models.load('name').generate(ints, 3)",
        "gt.zeros(3, dtype=gt.i32)",
        "gt.tensor([[1]])",
        "gt.scalar(1)",
        "-ints // 2 % 3",
        "ints.sum_all()",
        "floats.argmax()",
        "floats.sort()[1]",
        "mask.nonzero()",
        "unknown.as_u8() or abs(ints[0])",
        "gt.from_vec_u8([1], 1)",
        "floats.to(gt.u8)",
        "gt.randint(0, 3, 2)",
    ],
    gt.BoolTensor: [
        "gt.tensor([True])",
        "gt.tril(3, dtype=gt.bool)",
        "floats > 0",
        "ints == ints",
        "~mask & floats.isnan()",
        "mask.any(0)",
        "True & gt.isnan(floats)",
    ],
    gt.Tensor: ["gt.tensor(np.zeros(3))", "gt.zeros(3, dtype='i32')", "unknown.reshape(-1)"],
}

REJECTED = [
    "ints.exp()",
    "ints.exp_()",
    "ints**0.5",
    "unknown.as_f32().sum()",
    "gt.from_vec_i32([1.5], 1)",
    "floats + ints",
    "ints * floats",
    "mask.backward()",
    "ints + 1.5",
    "floats * mask",
    "mask + mask",
    "floats < ints",
    "floats @ ints",
    "floats.add(ints)",
    "floats.gather(floats, 0)",
    "floats.grad",
    "gt.grad(lambda x: ints)",
    "floats.backward()[ints]",
    "unknown.sum()",
    "gt.exp(ints)",
    "gt.where(floats, floats, floats)",
]


def test_results_have_their_kind_and_mistakes_of_kind_are_rejected(tmp_path, pytestconfig):
    right = [
        f"assert_type({code}, gt.{kind.__name__})"
        for kind, samples in INFERRED.items()
        for code in samples
    ]
    lines = [*PRELUDE.splitlines(), *right, *REJECTED]
    (tmp_path / "user.py").write_text("\n".join(lines))
    package = Path(gt.__file__).parent
    cache = pytestconfig.cache.mkdir("mypy")
    report = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--follow-imports=silent",
            f"--cache-dir={cache}",
            "user.py",
        ],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(package.parent)},
        capture_output=True,
        text=True,
    ).stdout
    numbers = sorted({int(number) for number in re.findall(r"user.py:(\d+): error", report)})
    assert [lines[number - 1] for number in numbers] == REJECTED, report
    assert (package / "py.typed").exists()
