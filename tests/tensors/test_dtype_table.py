"""What a dtype says of itself agrees with the libraries that it names."""

import json

import pytest
import torch
from safetensors.torch import save
from triton.runtime.jit import mangle_type

import gputensor as gt
from gputensor.core.dtypes import ALL_DTYPES


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_a_row_agrees_with_other_libraries(dtype):
    theirs = torch.zeros(1, dtype=getattr(torch, dtype._long_name))
    assert dtype.size_in_bytes == theirs.element_size() == dtype._numpy.itemsize
    assert mangle_type(theirs) == f"*{dtype._triton_name}"
    assert gt.from_dlpack(theirs).dtype is dtype
    file = save({"x": theirs})
    header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
    assert header["x"]["dtype"] == dtype._safetensors_name
