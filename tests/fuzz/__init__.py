"""Random programs over ops, dtypes, layouts and in-place writes, held against PyTorch.

    python -m tests.fuzz DEVICE FIRST_SEED COUNT

PyTorch follows each program in float64, with the same strides and aliases. After each step its
values are compared and then set to ours, so that rounding never builds up and a comparison or a
sort cannot part the two. At the end the gradients are compared, and the program runs again under
`gt.compile`: every one on the GPU's kernels, and one in four on the CPU.
"""
