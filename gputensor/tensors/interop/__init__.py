"""Sharing memory with NumPy, CuPy, PyTorch and whatever else speaks their protocols."""
