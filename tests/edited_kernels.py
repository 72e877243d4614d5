"""Kernels with a fault put into their source, to show that a check finds it."""

import triton


def edited(kernel, old, new):
    assert old in kernel.src and old != new, f"{kernel.__name__} would not change"
    copy = triton.jit(kernel.fn)
    copy._unsafe_update_src(kernel.src.replace(old, new))
    return copy
