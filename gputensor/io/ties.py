"""Tied tensors: several names for the same elements of the same memory."""

from collections.abc import Mapping

from gputensor.tensors import Tensor

TIES_KEY = "gputensor.ties"


def split_ties(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each distinct tensor under its first name; and for every other name, that first one."""
    first_names: dict[object, str] = {}
    stored, ties = {}, {}
    for name, tensor in tensors.items():
        first = first_names.setdefault((tensor._storage, tensor._layout, tensor._dtype), name)
        if first == name:
            stored[name] = tensor
        else:
            ties[name] = first
    return stored, ties
