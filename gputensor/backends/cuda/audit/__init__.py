"""Reads what kernels compile to, to judge their speed without a GPU."""
