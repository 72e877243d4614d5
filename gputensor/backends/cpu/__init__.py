"""The CPU device: NumPy."""
