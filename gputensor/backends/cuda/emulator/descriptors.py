"""Tensor descriptors, with the rules of the tensor memory accelerator (TMA) that serves them.

A GPU checks none of these for a descriptor that a kernel makes. It faults, or reads elsewhere.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputensor.backends.cuda.emulator.races import Touch
from gputensor.backends.cuda.emulator.values import Array, Handle, Violation
from gputensor.backends.cuda.launch import VECTOR_BYTES

_STRIDE_LIMIT = 2**40  # bytes


class Descriptor:
    """A block may be over the TMA's 256 elements a side, since Triton cuts it into several."""

    def __init__(
        self,
        base: Handle,
        shape: Sequence[Handle],
        strides: Sequence[Handle],
        block_shape: Sequence[int],
        padding: Any,
    ) -> None:
        self.base, self.block_shape = base, tuple(block_shape)
        self.dtype: np.dtype[Any] = base.dtype.pointee
        self.name = "a tensor descriptor of " + " or ".join(r.name for r in base.dtype.regions)
        self._shape = _numbers(shape)
        self._steps = [stride * self.dtype.itemsize for stride in _numbers(strides)]
        self.padding = np.array(np.nan if padding.name == "PAD_NAN" else 0, self.dtype)

        if base.data.item() % VECTOR_BYTES:
            raise Violation(f"{self.name} does not start at a multiple of {VECTOR_BYTES} bytes")
        if min(self._shape) < 1:
            raise Violation(f"{self.name} has the shape {self._shape}; each size must be positive")
        for step in self._steps[:-1]:
            if step % VECTOR_BYTES or not 0 <= step < _STRIDE_LIMIT:
                raise Violation(
                    f"{self.name} has a stride of {step} bytes; each but the last must be a "
                    f"multiple of {VECTOR_BYTES}, from 0 up to 2**40"
                )

    @property
    def ends_raggedly(self) -> bool:
        return self._shape[-1] * self.dtype.itemsize % VECTOR_BYTES != 0

    def to_load(self, corner: Sequence[Handle]) -> tuple[Handle, Array]:
        """The addresses of a block, and which of them lie inside the shape."""
        return self._block(_numbers(corner), self._shape)

    def to_store(self, corner: Sequence[Handle]) -> tuple[Handle, Array]:
        """The TMA stores 16 bytes at a time, even where the last dim ends sooner."""
        starts, (*outer, length) = _numbers(corner), self._shape
        if min(starts) < 0:
            raise Violation(f"a store through {self.name} starts at {starts}, before the tensor")
        return self._block(starts, [*outer, length + -length % (VECTOR_BYTES // self._steps[-1])])

    def _block(self, starts: list[int], shape: list[int]) -> tuple[Handle, Array]:
        if starts[-1] * self.dtype.itemsize % VECTOR_BYTES:
            raise Violation(
                f"a block of {self.name} starts at {starts}; in the last dim that must be a "
                f"multiple of {VECTOR_BYTES} bytes"
            )
        addresses: Array = self.base.data.view(np.int64)
        inside = np.ones(1, bool)
        ranges = (np.arange(start, start + size) for start, size in zip(starts, self.block_shape))
        for index, size, step in zip(np.ix_(*ranges), shape, self._steps):
            addresses = addresses + index * step
            inside = inside & ((index >= 0) & (index < size))
        return Handle(addresses.view(np.uint64), self.base.dtype), inside.ravel()


class TmaOrder:
    """The TMA works beside a program's threads, and no barrier orders it with their stores.

    So in one launch, nothing may touch what it stored, and it may not touch what they stored.
    """

    def __init__(self, start: int, end: int, cell_bytes: int) -> None:
        self._start, self._cell_bytes = start, cell_bytes
        self._stored = [np.zeros((end - start) // cell_bytes, bool) for _by_tma in (False, True)]

    def record(self, touch: Touch, addresses: Array, by_tma: bool, name: str) -> None:
        cells = (addresses - self._start) // self._cell_bytes
        if self._stored[True][cells].any():
            raise Violation(
                f"race: this {touch} through {name} meets a descriptor's store, which may not "
                "have landed before the launch ends"
            )
        if by_tma and self._stored[False][cells].any():
            raise Violation(
                f"race: this descriptor's {touch} through {name} meets a store by pointer in the "
                "same launch, and no barrier orders the two"
            )
        if touch is Touch.STORE:
            self._stored[by_tma][cells] = True


def _numbers(scalars: Sequence[Handle]) -> list[int]:
    return [scalar.data.item() for scalar in scalars]
