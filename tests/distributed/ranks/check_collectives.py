import numpy as np
import pytest

import gputensor as gt
from gputensor import distributed as dist
from gputensor.core.dtypes import ALL_DTYPES


def inputs(dtype, shape=(12, 3)):
    """Every rank's array, and this rank's as a tensor that is not contiguous."""
    values = np.random.default_rng(0).uniform(0, 100, (dist.world_size, *shape))
    each = (values > 50 if dtype is gt.bool else values).astype(dtype._numpy)
    return each, gt.tensor(each[dist.rank].T.copy()).T


def own_part(array):
    return np.split(array, dist.world_size)[dist.rank]


def same(tensor, array):
    assert (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
    np.testing.assert_array_equal(tensor.detach().numpy(), array)


def check_values(dtype):
    each, x = inputs(dtype)
    same(dist.all_gather(x), np.concatenate(each))
    same(dist.broadcast(x, root=1), each[1])
    same(dist.all_reduce(x, "max"), each.max(0))
    is_float = dtype.kind is gt.Kind.FLOAT
    total = each.astype(np.float64 if is_float else np.int64).sum(0)
    cases = {"sum": total, "mean": total / dist.world_size} if is_float else {"sum": total}
    for op, exact in cases.items():
        for got, wanted in (
            (dist.all_reduce(x, op), exact),
            (dist.reduce_scatter(x, op), own_part(exact)),
        ):
            if dtype in (gt.f32, gt.f64):
                np.testing.assert_allclose(got.numpy(), wanted, rtol=2 * np.finfo(each.dtype).eps)
            else:  # halves are rounded once
                same(got, wanted.astype(each.dtype) if is_float else wanted)
    same(x, each[dist.rank])


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype(dtype):
    check_values(dtype)


@pytest.mark.parametrize("dtype", [gt.bf16, gt.i32], ids=str)
def test_on_kernels(kernel_device, dtype):
    check_values(dtype)
    dist.barrier()


def test_single_numbers_empty_tensors_and_nan():
    size = dist.world_size
    same(dist.all_gather(gt.tensor(dist.rank)), np.arange(size))
    assert dist.all_reduce(gt.tensor(2**60 + 1)).item() == size * (2**60 + 1)
    assert dist.all_gather(gt.zeros((2, 0))).shape == (2 * size, 0)
    assert dist.all_reduce(gt.zeros(0)).shape == (0,)
    for rank in range(size):
        x = gt.tensor(float("nan") if dist.rank == rank else 1.0)
        assert dist.all_reduce(x, "max").isnan().item() and dist.all_reduce(x, "min").isnan().item()


@pytest.mark.parametrize(
    ("collective", "plain"),
    [
        (dist.all_reduce, lambda xs, rank: sum(xs)),
        (lambda x: dist.all_reduce(x, "max"), lambda xs, rank: gt.stack(xs).max(0)),
        (dist.all_gather, lambda xs, rank: gt.cat(xs)),
        (lambda x: dist.broadcast(x, 1), lambda xs, rank: xs[1] + 0 * sum(xs)),
        (
            lambda x: dist.reduce_scatter(x, "mean"),
            lambda xs, rank: (sum(xs) / len(xs)).chunk(len(xs), 0)[rank],
        ),
    ],
)
def test_gradients_are_those_of_the_sum_of_all_losses(collective, plain):
    xs = [gt.tensor(array, requires_grad=True) for array in inputs(gt.f64)[0]]
    wanted = sum((plain(xs, rank) * (rank + 1)).sin().sum() for rank in range(len(xs))).backward()
    x = xs[dist.rank]
    for function in collective, gt.compile(collective):
        got = (function(x) * (dist.rank + 1)).sin().sum().backward()
        np.testing.assert_allclose(got[x].numpy(), wanted[x].numpy(), atol=1e-10)


def test_the_compiler_keeps_collectives_that_only_other_ranks_need(device):
    def function(x):
        first, second, third = dist.all_reduce(x), dist.all_reduce(x), dist.all_gather(x)
        return first + second + third[:1] if dist.rank == 0 else x + 1

    # One rank stays eager, so each call that another dropped, merged or moved would be missed.
    compiled = gt.compile(function)
    if dist.rank == 1:
        assert "Collective(all_gather)" in str(compiled.explain(gt.ones(1)))
    for number in range(4):
        got = (compiled if dist.rank else function)(gt.full((1,), float(number))).item()
        assert got == (number + 1 if dist.rank else number * (2 * dist.world_size + 1))


def test_a_profile_counts_them():
    step = gt.compile(lambda x: dist.all_reduce(x) + 1)
    with gt.Device("emulated"), gt.profile() as report:
        assert step(gt.ones(1)).item() == dist.world_size + 1
    assert "Collective(all_reduce)" in str(report)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda odd: dist.all_reduce(gt.ones((2, 3) if odd else (3, 2))), r"\(3, 2\).*\(2, 3\)"),
        (lambda odd: dist.all_gather(gt.ones(odd)), r"\(0,\).*\(1,\)"),
        (lambda odd: dist.all_reduce(gt.ones(1), "mean" if odd else "sum"), "'sum'.*'mean'"),
        (lambda odd: dist.broadcast(gt.ones(1), odd), "from rank 0.*from rank 1"),
        (lambda odd: dist.barrier() if odd else dist.all_gather(gt.ones(1)), "rank 1 to barrier"),
    ],
)
def test_ranks_that_go_different_ways_all_raise_and_can_go_on(call, message):
    with pytest.raises(dist.DistributedError, match=message):
        call(dist.rank % 2)
    assert dist.all_reduce(gt.ones(1)).item() == dist.world_size


def test_a_length_that_the_ranks_do_not_divide_is_refused():
    with pytest.raises(gt.ShapeError, match="ranks divide"):
        dist.reduce_scatter(gt.ones(dist.world_size + 1))


def test_an_mpi_with_32_bit_counts_carries_that_many_elements_and_refuses_more(monkeypatch):
    monkeypatch.setattr("mpi4py.MPI.Get_version", lambda: (3, 1))
    monkeypatch.setattr("gputensor.distributed.mpi._MOST_BEFORE_MPI_4", 8)
    with pytest.raises(dist.DistributedError, match=r"broadcast.*at most 8 elements"):
        dist.broadcast(gt.ones(9, device="cpu"))
    assert dist.broadcast(gt.full((8,), float(dist.rank), device="cpu"), 1).tolist() == [1] * 8
