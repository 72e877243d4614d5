"""Turns eager ops into calls, so that prepared calls are tested without the compiler."""

from contextlib import contextmanager

from gputensor.core.backend import BufferView, Call
from gputensor.core.dispatch import observing
from gputensor.core.tensor import Storage


class Recording:
    def __init__(self):
        self.calls, self.storages = [], []

    def prepare(self):
        """The prepared calls, their places, and their scratch, all of it at one odd place."""
        device = self.storages[0].device
        prepared = device._backend.prepare(self.calls)
        scratch = Storage(device, 16 + max(prepared.scratch_bytes))
        places = [(storage, 0) for storage in self.storages]
        return prepared, places, [(scratch, 16)] * len(self.calls)

    def _add(self, primitive, inputs, outputs, scalars):
        refs = (tuple(map(self._ref, tensors)) for tensors in (inputs, outputs))
        self.calls.append(Call(primitive, *refs, tuple(scalars)))

    def _ref(self, tensor):
        if tensor._storage not in self.storages:
            self.storages.append(tensor._storage)
        return BufferView(self.storages.index(tensor._storage), tensor._dtype, tensor._layout)


@contextmanager
def recording():
    recorded = Recording()
    with observing(recorded._add):
        yield recorded
