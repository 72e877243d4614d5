import numpy as np
import pytest
import torch.nn.functional as T

import gputensor as gt
from gputensor.core.dtypes import bf16, f32, f64, i64
from gputensor.core.tensor import empty
from gputensor.nn.functional.embedding import embedding
from tests.backends.cuda.planners.harness import LAYOUTS, fetch, place
from tests.compile_check import check_compiles
from tests.ops.nn.against_torch import compare, planning, random_leaf, unwritten

IDS = np.array([[4, 0, 4], [2, 4, 1]])


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_values_and_gradients(device, dtype, padding_idx):
    compare(embedding, T.embedding, gt.tensor(IDS), random_leaf((5, 8), dtype, device), padding_idx)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(device, layout):
    ids = place(IDS.astype(np.uint16), device, layout)
    compare(embedding, T.embedding, ids, random_leaf((5, 3), f32, device, layout))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_one_id_and_none(device, shape):
    ids = gt.ones(shape, dtype=i64)
    compare(embedding, T.embedding, ids, random_leaf((5, 3), f32, device), 0)


def test_repeated_ids_are_summed_in_f32(device):
    weight = gt.zeros((2, 1), dtype=bf16, requires_grad=True)
    grad = embedding(gt.ones(300, dtype=i64), weight).backward()[weight]
    assert fetch(grad).tolist() == [[0], [300]]


@pytest.mark.parametrize("padding_idx", [None, 4])
def test_second_derivatives(padding_idx):
    def cubed(look_up):
        return lambda *arguments: look_up(*arguments) ** 3

    weight = random_leaf((5, 3), f64, gt.Device("cpu"))
    compare(cubed(embedding), cubed(T.embedding), gt.tensor(IDS), weight, padding_idx, second=True)


@pytest.mark.parametrize("index", [5, -1, -(2**40)])
def test_an_id_out_of_range(device, index):
    weight = gt.ones((5, 3))
    with pytest.raises(gt.IndexRangeError, match=f"embedding: index {index} .* 5 rows"):
        embedding(gt.tensor([0, index]), weight).tolist()
    assert embedding(gt.tensor(4), weight).tolist() == [1, 1, 1]


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_meta_tensors(padding_idx):
    weight = empty((5, 3), f32, gt.Device("cpu"), meta=True).requires_grad_()
    out = embedding(gt.tensor(IDS), weight, padding_idx)
    assert (out.is_meta, out.shape, out.backward()[weight].shape) == (True, (2, 3, 3), (5, 3))


def test_errors():
    ids, weight = gt.tensor(IDS), gt.ones((5, 3))
    with pytest.raises(gt.KindError, match="before the weight"):
        embedding(weight, ids)
    with pytest.raises(gt.ShapeError, match=r"not \(3,\)"):
        embedding(ids, weight[0])
    with pytest.raises(gt.IndexRangeError, match="padding_idx 5"):
        embedding(ids, weight, 5)


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
def test_compiled_code(dtype):
    with planning("h100") as launches:
        embedding(unwritten((16, 1024), i64), unwritten((50257, 768), dtype))
    *_, gather = kernels = [found for _, found in check_compiles(launches, "h100")]
    assert not any(found.spill_bytes for found in kernels)
    assert (gather.widest_load, gather.widest_store) == (16, 16)
