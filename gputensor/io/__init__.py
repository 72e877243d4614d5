"""Tensors in files: safetensors, sharded or not, NPY and NPZ."""

from gputensor.io.files import load, load_metadata, save

__all__ = ["load", "load_metadata", "save"]
