"""What the compiler does to a trace, and what a caller gets back."""

import dataclasses
import gc
import random

import pytest

import gputensor as gt
from gputensor.compiler.executable import Lifetime, packed


def launches(function, *args):
    return gt.compile(function).explain(*args).launches


def test_chains_fuse_across_reshapes_broadcasts_and_transposes(device):
    def chain(x, bias):
        hidden = (x + bias).tanh().reshape(2, 4, 6) * gt.full((4, 6), 2.0)
        return hidden.transpose(0, 2).exp() > 1

    assert launches(chain, gt.ones((8, 6)), gt.ones(6)) == 1


def test_chains_fuse_into_reductions_and_matmuls(device):
    x, bias = gt.ones((32, 32)), gt.ones(32)
    assert launches(lambda x, y: (x - y).sqr().sum(1), x, bias) == 1
    assert launches(lambda x, w, b: x + (x @ w + b).gelu(), x, x.T, bias) == 1


def test_dead_and_repeated_work_is_dropped(device):
    def wasteful(x):
        x.sort()
        return x.softmax(0) + x.softmax(0)

    assert launches(wasteful, gt.ones(4)) == 2


def test_work_is_not_reused_across_a_write(device):
    def function(x):
        before = x.softmax(0)
        x[0] = -gt.inf
        return before + x.softmax(0)

    assert gt.compile(function)(gt.zeros(2)).tolist() == [0.5, 1.5]


def test_fusing_keeps_the_rounding_between_ops(device):
    round_trip = gt.compile(lambda x: x.cast(gt.bf16).cast(gt.f32) - 1)
    assert round_trip(gt.tensor([1.001])).item() == 0


def test_results_belong_to_the_caller(device):
    state = gt.zeros(2)

    @gt.compile
    def function(x):
        state.add_(x.softmax(0).softmax(0).softmax(0).softmax(0).softmax(0))
        fresh = state * 2
        return fresh, fresh[:1], state[:1]

    kept = [function(gt.zeros(2)) for _ in range(4)]
    kept[0][0].zero_()
    assert [[t.item(0) for t in each] for each in kept] == [
        [0, 1, 0.5],
        [2, 2, 1],
        [3, 3, 1.5],
        [4, 4, 2],
    ]


def test_arguments_and_older_tensors_come_back_as_themselves():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        tensor: gt.FloatTensor
        note: str

    state = gt.zeros(1)
    function = gt.compile(lambda pair: (Pair(pair.tensor.add_scalar_(1), pair.note), state, None))
    for n in range(3):
        x = gt.full(1, float(n))
        pair, same, nothing = function(Pair(x, "note"))
        assert pair.tensor is x and same is state and nothing is None
        assert (x.item(), pair.note) == (n + 1, "note")


def test_a_replay_raises_the_versions_of_what_it_writes(device):
    state, w = gt.ones(1), gt.ones(1, requires_grad=True)
    function = gt.compile(lambda x: (x.add_scalar_(1), state.add_scalar_(1)))
    for _ in range(4):
        x = gt.ones(1)
        pending = [w * x, w * state]
        function(x)
        for product in pending:
            with pytest.raises(gt.AutogradError, match="written in place"):
                product.backward()


def test_traces_share_one_arena_and_it_goes_with_the_function(device):
    def held():
        return gt.memory_stats().allocated_bytes

    def deep(x):
        for _ in range(6):
            x = x.softmax(0)
        return x.sum()

    gc.collect()
    compiled, before = gt.compile(deep), held()
    for size in (1024, 2048, 512, 1024, 2048, 512, 1024):
        assert compiled(gt.ones(size)).item() == pytest.approx(1)
    assert 2 * 2048 * 4 <= held() - before <= 3.2 * 2048 * 4
    del compiled
    assert held() == before


def test_buffers_that_are_alive_together_never_overlap():
    rng = random.Random(0)
    starts = [rng.randrange(100) for _ in range(300)]
    lifetimes = [
        Lifetime(rng.randrange(5000), first, first + rng.randrange(20)) for first in starts
    ]
    offsets, total = packed(lifetimes)
    most_alive = 0
    for moment in range(120):
        alive = sorted(
            (offset, offset + each.nbytes)
            for offset, each in zip(offsets, lifetimes)
            if each.nbytes and each.first <= moment <= each.last
        )
        assert all(end <= start for (_, end), (start, _) in zip(alive, [*alive[1:], (total, 0)]))
        most_alive = max(most_alive, sum(end - start for start, end in alive))
    assert total < 1.3 * most_alive


def test_explain_shows_the_plan_and_runs_nothing(kernel_device):
    state = gt.zeros(1000)
    plan = gt.compile(lambda x: state.add_(x.exp() * 2)).explain(gt.ones(1000))
    assert (plan.launches, plan.bytes_moved, plan.peak_bytes) == (1, 12_000, 8000)
    assert "exp + mul + add" in str(plan) and "libdevice.exp" in plan.source
    assert state.sum().item() == 0
