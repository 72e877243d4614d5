"""Rows whose tensors a kernel can use inside a loop on every supported Triton."""

from gputensor.backends.cuda.launch import Argument, Const, Pointer
from gputensor.backends.cuda.planners.rows import Rows


class LoopedRows(Rows):
    def tensor(self, pointer: Pointer) -> Argument:
        """In a loop, Triton 3.6 forgets a nested tuple's constant unless an outer one follows."""
        parts = super().tensor(pointer)
        assert isinstance(parts, tuple)
        return (*parts, Const(0))
