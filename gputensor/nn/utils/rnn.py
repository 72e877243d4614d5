"""Batches of sequences of different lengths, padded or packed, as in `torch.nn.utils.rnn`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gputensor.core.dtypes import Kind
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.ops.checks import as_int, as_scalar, check_choice, check_tensor, describe
from gputensor.ops.indexing.joining import cat, stack
from gputensor.ops.pointwise.elementwise import filled
from gputensor.tensors import IntTensor, Tensor
from gputensor.tensors.creation import tensor

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]

Lengths = IntTensor | Sequence[int]


class PackedSequence(NamedTuple):
    """Sequences without padding: `data` has step 0 of each, longest first, then step 1, and so on.

    `batch_sizes`, on the CPU, counts the sequences at each step. `sorted_indices` gives their
    places in the batch and `unsorted_indices` is its inverse; both are None if they came sorted.
    """

    data: Any
    batch_sizes: IntTensor
    sorted_indices: IntTensor | None = None
    unsorted_indices: IntTensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """`data.to(...)`, with the indices on the same device."""
        data = self.data.to(*args, **kwargs)
        indices = (x if x is None else x.to(data.device) for x in self[2:])
        return PackedSequence(data, self.batch_sizes, *indices)


def _padding(op: str, like: Tensor, value: float, shape: tuple[int, ...]) -> Any:
    if like.dtype.kind is not Kind.FLOAT and isinstance(value, float) and value.is_integer():
        value = int(value)  # the default is 0.0 for every kind
    if like.dtype.kind is Kind.BOOL and value in (0, 1):
        value = bool(value)
    return filled(like, as_scalar(op, like.dtype, value), shape)


def _steps_first(op: str, padded: Any, lengths: Lengths, batch_first: bool) -> tuple[Any, Any]:
    """The batch as (steps, batch, ...), and the lengths as an array."""
    check_tensor(op, padded)
    if padded.rank < 2:
        raise ShapeError(f"{op}: needs a dim of steps and one of sequences, not {padded.shape}")
    padded = padded.transpose(0, 1) if batch_first else padded
    listed = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    counts = np.array([as_int(op, "a length", length) for length in listed], np.int64)
    steps, batch = padded.shape[:2]
    if len(counts) != batch or not batch:
        raise ShapeError(f"{op}: got {len(counts)} lengths for {batch} sequences")
    if counts.min() < 0 or counts.max() > steps:
        raise ShapeError(
            f"{op}: lengths must be from 0 to {steps}, not {counts.min()} to {counts.max()}"
        )
    return padded, counts


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: Literal["left", "right"] = "right",
) -> Any:
    """Tensors of shape (length, ...) as one of shape (longest, batch, ...), or with batch first."""
    check_choice("pad_sequence", "padding_side", padding_side, ("left", "right"))
    sequences = list(sequences)
    if not sequences:
        raise ArgumentError("pad_sequence: needs at least one sequence")
    for x in sequences:
        check_tensor("pad_sequence", x, what="each sequence")
        if not x.rank or x.shape[1:] != sequences[0].shape[1:]:
            raise ShapeError(
                "pad_sequence: needs shapes (length, ...) that differ only in length, "
                f"not {sequences[0].shape} and {x.shape}"
            )
    longest = max(sequences, key=len)
    padding = _padding("pad_sequence", longest, padding_value, longest.shape)
    pairs = ((x, padding[len(x) :]) for x in sequences)
    rows = [
        cat(pair if padding_side == "right" else pair[::-1], 0, "pad_sequence") for pair in pairs
    ]
    return stack(rows, 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Lengths, batch_first: bool = False
) -> list[Any]:
    """The sequences that `pad_sequence` padded on the right, as views."""
    padded, counts = _steps_first("unpad_sequence", padded_sequences, lengths, batch_first)
    return [padded[:length, row] for row, length in enumerate(counts.tolist())]


def pack_padded_sequence(
    input: Tensor, lengths: Lengths, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Drop the padding of (steps, batch, ...). The lengths are read on the host."""
    op = "pack_padded_sequence"
    padded, counts = _steps_first(op, input, lengths, batch_first)
    if not counts.all():
        raise ShapeError(f"{op}: sequence {counts.argmin()} is empty")
    order = np.argsort(-counts, kind="stable")
    if enforce_sorted and (counts[order] != counts).any():
        raise ArgumentError(f"{op}: the lengths must decrease; or pass enforce_sorted=False")
    present = np.arange(counts.max())[:, None] < counts[order]
    steps, places = present.nonzero()
    data = padded[tensor(steps, device=input.device), tensor(order[places], device=input.device)]
    indices = () if enforce_sorted else (order, np.argsort(order))
    on_device: list[Any] = [tensor(x, device=input.device) for x in indices]
    batch_sizes: Any = tensor(present.sum(1), device="cpu")
    return PackedSequence(data, batch_sizes, *on_device)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Any, IntTensor]:
    """The padded batch, in its first order, and its lengths on the CPU."""
    op = "pad_packed_sequence"
    if not isinstance(sequence, PackedSequence):
        raise KindError(f"{op}: needs a PackedSequence, not {describe(sequence)}")
    data, sizes = sequence.data, np.array(step_sizes(op, sequence))
    steps = len(sizes) if total_length is None else as_int(op, "total_length", total_length)
    if steps < len(sizes):
        raise ShapeError(f"{op}: total_length is {steps}, but a sequence has {len(sizes)} steps")
    present = np.arange(sizes[0]) < np.pad(sizes, (0, steps - len(sizes)))[:, None]
    # Padding reads a row that is put after the data.
    rows = np.where(present, present.cumsum().reshape(present.shape) - 1, len(data))
    if sequence.unsorted_indices is not None:
        rows = rows[:, sequence.unsorted_indices.numpy()]
    source = cat([data, _padding(op, data, padding_value, (1, *data.shape[1:]))])
    lengths: Any = tensor((rows < len(data)).sum(0), device="cpu")
    return source[tensor(rows.T if batch_first else rows, device=data.device)], lengths


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """`pad_sequence`, then `pack_padded_sequence`."""
    padded = pad_sequence(sequences)
    return pack_padded_sequence(padded, [len(x) for x in sequences], False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Any]:
    """The sequences that `pack_sequence` packed."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


def step_sizes(op: str, packed: PackedSequence) -> list[int]:
    """The checked `batch_sizes`."""
    check_tensor(op, packed.data, what="the packed data")
    check_tensor(op, packed.batch_sizes, Kind.INT, "batch_sizes")
    sizes: list[int] = packed.batch_sizes.tolist()
    if not sizes or sizes != sorted(sizes, reverse=True) or sum(sizes) != len(packed.data):
        raise ShapeError(f"{op}: batch_sizes must decrease, and add up to the rows of the data")
    if (packed.sorted_indices is None) != (packed.unsorted_indices is None):
        raise ArgumentError(f"{op}: needs both sorted_indices and unsorted_indices, or neither")
    return sizes
