"""A dry run's counts, against the loads, stores and allocations that the emulator carries out."""

import gc
from collections import defaultdict

import numpy as np
import pytest

import gputensor as gt
from gputensor.backends.cuda.emulator import builder
from gputensor.backends.cuda.emulator.memory import Heap
from gputensor.models import GPT2, GPT2Config, Llama, LlamaConfig

# No token repeats, since a dry run cannot know which rows of an embedding are the same.
TOKENS = np.random.default_rng(0).permutation(96)[:34].reshape(2, 17)


def gpt2():
    return GPT2(GPT2Config(vocab_size=96, n_positions=16, n_embd=32, n_layer=1, n_head=2), gt.bf16)


def llama():
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    return Llama(LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1))


def training_step(build, compiled):
    """A step that has been taken often enough to have settled."""
    model = build()
    optimizer = gt.optim.AdamW(model.parameters(), lr=1e-3)
    ids, targets = gt.tensor(TOKENS[:, :-1]), gt.tensor(TOKENS[:, 1:])

    def step(ids, targets):
        loss = model.loss(ids, targets)
        optimizer.step(loss.backward())
        return loss

    step = gt.compile(step) if compiled else step
    for _ in range(2 if compiled else 1):
        step(ids, targets)
    return lambda: step(ids, targets)


class Watch:
    """Sees addresses only: nothing that a launch declares, and not the device's memory counter."""

    def __init__(self, monkeypatch):
        self.launches = []  # for each, the addresses touched, by kind of access and element size
        self.held_before = self.peak = self._held(gt.default_device()._backend.runtime._heap)
        accesses, start, allocate = builder.accesses, builder.Builder.set_grid_dim, Heap.allocate

        def watched_start(*arguments):
            self.launches.append(defaultdict(set))
            start(*arguments)

        def watched_accesses(touch, pointers, active):
            for memory, indices, lanes in accesses(touch, pointers, active):
                addresses = pointers.data.ravel()[lanes]
                self.launches[-1][touch, memory.itemsize].update(addresses.tolist())
                yield memory, indices, lanes

        def watched_allocate(heap, nbytes):
            allocation = allocate(heap, nbytes)
            self.peak = max(self.peak, self._held(heap))
            return allocation

        monkeypatch.setattr(builder.Builder, "set_grid_dim", watched_start)
        monkeypatch.setattr(builder, "accesses", watched_accesses)
        monkeypatch.setattr(Heap, "allocate", watched_allocate)

    @property
    def bytes_moved(self):
        return sum(size * len(seen) for each in self.launches for (_, size), seen in each.items())

    @staticmethod
    def _held(heap):
        return sum(end - start for start, end in heap._ends.items())


@pytest.mark.parametrize(("build", "compiled"), [(llama, False), (gpt2, True)])
def test_a_training_step_is_counted_as_it_runs(build, compiled, monkeypatch):
    with gt.dry_run("h100") as report:
        step = training_step(build, compiled)
        gc.collect()
        report.reset()
        held_before = report.peak_bytes
        step()
    with gt.Device("emulated"):
        step = training_step(build, compiled)
        gc.collect()
        watch = Watch(monkeypatch)
        step()
    assert report.launches == len(watch.launches)
    assert report.peak_bytes - held_before == watch.peak - watch.held_before
    assert watch.bytes_moved <= report.bytes_moved <= 1.01 * watch.bytes_moved
