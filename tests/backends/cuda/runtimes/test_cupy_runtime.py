"""The CuPy runtime. These run on a GPU, and test_fake_driver.py runs them on the stand-in."""

import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gputensor.backends.cuda.launch import CallScalar, Const, Int, Launch
from gputensor.backends.cuda.plan import writes
from gputensor.backends.cuda.startup import find_gpu
from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch, download, upload
from gputensor.core.dtypes import ALL_DTYPES, bf16, f16, f32, i64
from gputensor.core.errors import DeviceError, IndexRangeError, OutOfMemoryError
from gputensor.core.primitives import Gather
from gputensor.core.tensor import empty
from tests.backends.cuda.kernels import (
    fetch,
    matmul_launch,
    put,
    scale_launch,
    scaled,
    store_each,
    vector,
)

pytestmark = pytest.mark.gpu

VALUES = np.arange(100, dtype=np.float32)


@pytest.fixture
def runtime():
    return Device("cuda")._backend.runtime


def test_storage_is_an_aligned_block_of_cupys_memory(runtime):
    import cupy

    array, address = runtime.allocate(1001)
    assert isinstance(array.data, cupy.cuda.MemoryPointer)
    assert (array.nbytes, array.data.device_id) == (1001, 0)
    assert address == array.data.ptr
    assert address % 16 == 0


@pytest.mark.parametrize("nbytes", [0, 1, 513, (16 << 20) + 3])
def test_bytes_come_back_though_the_source_is_reused_at_once(runtime, nbytes):
    data = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    source = data.copy()
    array, _ = put(runtime, source)
    source[:] = 0
    assert np.array_equal(runtime.download(array, 0, nbytes), data)
    assert np.array_equal(
        runtime.download(array, nbytes // 2, nbytes // 3), data[nbytes // 2 :][: nbytes // 3]
    )


def test_queued_uploads_do_not_share_a_pinned_buffer(runtime):
    arrays = [put(runtime, VALUES + i)[0] for i in range(20)]
    for i, array in enumerate(arrays):
        assert np.array_equal(fetch(runtime, array), VALUES + i)


def test_a_launcher_takes_new_addresses_and_scalars_on_each_call(runtime):
    launcher = runtime.prepare(scale_launch(97, block=32, offset=3))
    results = [scaled(runtime, launcher, VALUES + i, i) for i in range(3)]
    for i, result in enumerate(results):
        assert np.array_equal(fetch(runtime, result)[:97], (VALUES[3:] + i) * i)


@pytest.mark.parametrize("single", [-1.5, 1e-45, 1e39, float("nan")])
def test_every_kind_of_parameter_arrives(runtime, single):
    dtypes = [dtype for dtype in ALL_DTYPES if dtype not in (bf16, f16)]
    given = {"f32": single, "f64": 0.1, "bool": True}
    scalars = [given.get(d.name) or max(d._int_range[0], d._int_range[-1], key=abs) for d in dtypes]
    values = [CallScalar(i, dtype) for i, dtype in enumerate(dtypes)]
    fixed = [Int(-(2**40)), Const(7), Int(-3)]
    dtypes = [i64] * 3 + dtypes
    targets = tuple(writes(vector(slot, 1, dtype)) for slot, dtype in enumerate(dtypes))
    arrays, addresses = zip(*(runtime.allocate(dtype.size_in_bytes) for dtype in dtypes))

    runtime.prepare(Launch(store_each, 1, (targets, (*fixed, *values))))(addresses, scalars)

    for array, dtype, value in zip(arrays, dtypes, [-(2**40), 7, -3, *scalars]):
        with np.errstate(over="ignore"):
            expected = np.array([value], dtype._numpy)
        np.testing.assert_array_equal(fetch(runtime, array, dtype._numpy), expected)


def test_a_kernel_may_use_more_than_48_kb_of_shared_memory(runtime):
    if runtime.gpu.arch < 80:
        pytest.skip("needs asynchronous copies to fill that much")
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(bf16._numpy) for shape in ((128, 256), (256, 128)))
    arrays, addresses = zip(put(runtime, a), put(runtime, b), runtime.allocate(128 * 128 * 4))
    runtime.prepare(matmul_launch())(addresses, [])
    assert np.array_equal(fetch(runtime, arrays[2]), (a.astype("f4") @ b.astype("f4")).ravel())


def test_threads_share_a_launcher(runtime, monkeypatch):
    from cupy.cuda import driver

    def launch_after_other_threads_have_run(*arguments, launch=driver.launchKernel):
        time.sleep(0.001)
        launch(*arguments)

    monkeypatch.setattr(driver, "launchKernel", launch_after_other_threads_have_run)
    launcher = runtime.prepare(scale_launch(100))

    def work(thread):
        return [scaled(runtime, launcher, VALUES, 100 * thread + i) for i in range(25)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for thread, arrays in enumerate(results):
        for i, array in enumerate(arrays):
            assert np.array_equal(fetch(runtime, array), VALUES * (100 * thread + i))


def test_a_launch_may_be_a_threads_first_call(runtime):
    launcher = runtime.prepare(scale_launch(100))
    arrays, addresses = zip(put(runtime, VALUES), runtime.allocate(400))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launcher, addresses, [2]).result()
    assert np.array_equal(fetch(runtime, arrays[1]), VALUES * 2)


def test_freed_memory_is_cached_until_the_cache_is_emptied(runtime):
    runtime.empty_cache()
    before = runtime.cached_bytes()
    runtime.allocate(32 << 20)
    assert runtime.cached_bytes() == before + (32 << 20)
    runtime.empty_cache()
    assert runtime.cached_bytes() <= before


@pytest.mark.parametrize("count", [2**40, 2**56])
def test_running_out_of_memory_leaves_the_device_usable(count):
    with pytest.raises(OutOfMemoryError, match=f"cuda:0 has no room for {4 * count:,}"):
        empty((count,), f32, Device("cuda"))
    assert np.array_equal(download(upload(VALUES, Device("cuda"))), VALUES)


def test_a_bad_index_is_raised_once_and_the_next_op_works():
    device = Device("cuda")

    def gather(*rows):
        out = empty((len(rows),), f32, device)
        dispatch(Gather("take", 1), [upload(VALUES, device), upload(np.array(rows), device)], [out])
        return out

    bad = gather(3, 100)
    with pytest.raises(IndexRangeError, match="take: index 100 is out of range"):
        download(bad)
    assert download(gather(3, -1)).tolist() == [3, 99]


def test_a_forked_child_is_told_why_it_has_no_gpu(runtime):
    array, address = put(runtime, VALUES)
    launcher = runtime.prepare(scale_launch(100))
    uses = [
        lambda: runtime.allocate(4),
        lambda: runtime.upload(array, VALUES.view(np.uint8)),
        lambda: runtime.download(array, 0, 4),
        lambda: launcher([address, address], [0]),
        lambda: Device("cuda:7")._backend,
    ]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        refused = 0
        try:
            for use in uses:
                with pytest.raises(DeviceError, match=r"forked.*spawn"):
                    use()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(uses)
    assert np.array_equal(fetch(runtime, array), VALUES)


def test_the_first_gpu_is_found_and_a_missing_one_is_refused():
    assert find_gpu() == 0
    with pytest.raises(DeviceError, match=r"cuda:99 is not usable: .*visible ones are cuda:0"):
        _ = Device("cuda:99")._backend
