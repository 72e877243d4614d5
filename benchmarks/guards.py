"""The host's time on each path of a compiled training step, for a Llama of 30 layers.

It is a dry run, so the times are those of Python alone, and include no kernel's compilation.
"""

import time
import timeit
import warnings
from dataclasses import replace

import gputensor as gt
from benchmarks.production import SMOLLM2_LAYER
from gputensor.models import Llama


def main() -> None:
    model = Llama(replace(SMOLLM2_LAYER, num_hidden_layers=30), dtype=gt.bf16)
    optimizer, ids = gt.optim.AdamW(model.parameters()), gt.zeros((1, 16), dtype=gt.i64)
    log: list[None] = []

    def step(logged: bool) -> None:
        grads = model.loss(ids, ids).backward()
        grads.clip_grad_norm(1.0)
        optimizer.step(grads)
        if logged:
            log.append(None)

    compiled = gt.compile(step)

    def seconds(logged: bool) -> float:
        start = time.perf_counter()
        compiled(logged)
        return time.perf_counter() - start

    first, *_, replayed = [seconds(False) for _ in range(5)]
    guards = compiled._cache._entries[0].verdict.guards
    checking = min(timeit.repeat(guards.first_change, number=1, repeat=200))
    with warnings.catch_warnings(action="ignore"):
        retraced = min(seconds(True) for _ in range(10))
    print(f"checking the guards: {checking * 1e3:.2f} ms")
    print(f"running the Python, with the same plan: {retraced - replayed:.2f} s")
    print(f"running the Python, and planning: {first - replayed:.2f} s")


if __name__ == "__main__":
    with gt.dry_run("h100"):
        main()
