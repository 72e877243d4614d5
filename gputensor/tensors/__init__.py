"""The public tensor classes and the functions that make tensors."""

from gputensor.tensors.kinds import BoolTensor, DynTensor, FloatTensor, GradStore, IntTensor, Tensor

__all__ = ["BoolTensor", "DynTensor", "FloatTensor", "GradStore", "IntTensor", "Tensor"]
