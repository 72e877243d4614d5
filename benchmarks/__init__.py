"""Timings beside PyTorch, and the script that checks everything on a GPU."""
