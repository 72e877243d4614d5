"""Batches for training. Each is a function of a seed and the step, so a run resumes exactly."""

from gputensor.data.corpus import tokenize_files
from gputensor.data.loader import DataLoader, default_collate
from gputensor.data.windows import TokenWindows

__all__ = ["DataLoader", "TokenWindows", "default_collate", "tokenize_files"]
