"""What carries launches out: CuPy on a GPU, or a checking interpreter on the host."""
