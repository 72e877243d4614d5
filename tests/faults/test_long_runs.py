"""Nothing grows from step to step, even without the garbage collector. `--full` takes 10,000."""

import functools
import gc
import sys

import pytest

import gputensor as gt

_LRU_CACHE = type(functools.cache(len))
# Python keeps up to 4,096 names that were looked up on types. Its way to drop them moved in 3.13.
_forget_names = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("counted", [False, True], ids=["cpu", "cuda backend"])
def test_memory_stays_flat(request, compiled, counted):
    if counted:
        request.addfinalizer(functools.partial((dry := gt.dry_run("h100")).__exit__, *[None] * 3))
        dry.__enter__()
    steps = 10_000 if request.config.getoption("--full") else 300
    model = gt.nn.Sequential(
        gt.nn.Embedding(8, 4), gt.nn.LayerNorm(4), gt.nn.Dropout(0.1), gt.nn.Linear(4, 8)
    )
    optimizer = gt.optim.AdamW(model.parameters())
    schedule = gt.optim.CosineSchedule(optimizer, steps)

    def step(ids, factor):
        loss = gt.nn.functional.cross_entropy(model(ids).gelu() * factor, ids)
        grads = loss.backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        schedule.step()
        return loss

    step = gt.compile(step) if compiled else step
    caches = []

    def sizes_after(numbers):
        for number in numbers:
            optimizer.lr, factor = 1 / (100 + number), 1 + 1 / (1 + number)
            step(gt.tensor([number % 8, 1]), gt.tensor(factor) if compiled else factor)
        cached = sum(cache.cache_info().currsize for cache in caches)
        _forget_names()
        # Collecting counts what only cycles held, and empties Python's own lists of spare objects.
        return gt.memory_stats().allocated_bytes, cached, gc.collect(), sys.getallocatedblocks()

    caches += [value for value in gc.get_objects() if type(value) is _LRU_CACHE]
    gc.collect()  # what other tests left
    gc.disable()
    try:
        *before, _, blocks_before = sizes_after(range(20))
        *after, in_cycles, blocks_after = sizes_after(range(20, 20 + steps))
    finally:
        gc.enable()
    assert after == before and not in_cycles
    assert blocks_after - blocks_before < 150
