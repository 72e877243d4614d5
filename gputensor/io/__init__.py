"""Tensors in files: safetensors, sharded or not, NPY, NPZ, and PyTorch's for reading."""

from gputensor.io.files import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
