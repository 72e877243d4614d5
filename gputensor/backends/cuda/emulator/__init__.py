"""Runs Triton kernels on the CPU as a GPU would, and checks what a GPU would let pass."""
