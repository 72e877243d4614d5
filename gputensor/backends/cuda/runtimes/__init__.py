"""What carries launches out: CuPy on a GPU, or the counter of a dry run."""
