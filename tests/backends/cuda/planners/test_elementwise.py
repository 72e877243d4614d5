"""The walks that only large elementwise ops take: in tiles, and with an odd end apart."""

import numpy as np
import pytest

import gputensor as gt
from gputensor.ops.indexing.writes import store
from tests.backends.cuda.planners.harness import argument, fetch, place, random_array
from tests.compile_check import check_compiles, collecting_launches


def blocks_of(launches):
    return [argument(launch, "BLOCK").value for launch in launches]


@pytest.mark.parametrize(
    ("shape", "dims", "dtype", "tile"),
    [
        ((256, 256), (1, 0), gt.bf16, (64, 64)),
        ((257, 319), (1, 0), gt.f64, (64, 64)),
        ((3, 22001), (1, 0), gt.u8, (1024, 4)),
        ((7301, 9), (1, 0), gt.bool, (16, 256)),
        ((2, 65, 3, 3, 63), (3, 0, 4, 2, 1), gt.i32, (64, 64)),
    ],
    ids=str,
)
def test_a_transposing_copy(kernel_device, shape, dims, dtype, tile):
    values = random_array(shape, dtype)
    x = place(values, kernel_device).permute(dims)
    with collecting_launches("h100") as launches:
        copied = x.contiguous()
    assert blocks_of(launches) == [tile]
    assert fetch(copied).tobytes() == values.transpose(dims).tobytes()
    check_compiles(launches, "h100")


def test_tiles_of_several_inputs_and_outputs(kernel_device):
    shapes = (300, 230), (300, 230), (230,), (300, 1), ()
    layouts = "offset", "transposed", "stepped", "contiguous", "contiguous"
    arrays = [random_array(shape, gt.f32, seed) for seed, shape in enumerate(shapes)]
    x, *others = (place(array, kernel_device, layout) for array, layout in zip(arrays, layouts))
    doubled = place(np.zeros(shapes[0], np.float32), kernel_device, "transposed")

    def formula(x, crossed, row, column, single):
        return x * 2, (x + crossed) * row - column * single

    with collecting_launches("h100") as launches:
        store("formula", formula, [doubled, x], x, *others, working=gt.f32)
    assert blocks_of(launches) == [(64, 64)]
    np.testing.assert_equal([fetch(doubled), fetch(x)], formula(*arrays))
    check_compiles(launches, "h100")


def test_a_fault_in_a_tile(kernel_device):
    divisors = np.ones((270, 250), np.int32)
    divisors[-1, -1] = 0
    x = place(np.ones_like(divisors), kernel_device)
    assert (fetch(x // place(divisors + 1, kernel_device, "transposed")) == 1 - divisors).all()
    with collecting_launches("h100") as launches, pytest.raises(ZeroDivisionError):
        fetch(x // place(divisors, kernel_device, "transposed"))
    assert blocks_of(launches) == [(64, 64)]
    check_compiles(launches, "h100")


def test_an_odd_end_has_its_own_launch(kernel_device, monkeypatch):
    monkeypatch.setattr("gputensor.backends.cuda.planners.elementwise._FEWEST_TO_PEEL", 3000)
    values = random_array((3001,), gt.f32)
    x, factor = place(values, kernel_device), place(np.float32(3), kernel_device)
    with collecting_launches("h100") as launches:
        x *= factor
    assert [argument(launch, "count").value for launch in launches] == [2992, 9]
    np.testing.assert_equal(fetch(x), values * 3)
    np.testing.assert_equal(fetch(gt.arange(3001, device=kernel_device)), np.arange(3001))
