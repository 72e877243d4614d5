"""Batches for training. Each is a function of a seed and the step, so a run resumes exactly."""

from gputensor.data.corpus import tokenize_files
from gputensor.data.examples import Example
from gputensor.data.loader import DataLoader, default_collate
from gputensor.data.packing import OrderedBatches, PackedBatches
from gputensor.data.prepared import Prepared, Summary, prepare, preview
from gputensor.data.prompts import read_prompts
from gputensor.data.windows import TokenWindows

__all__ = [
    "DataLoader",
    "Example",
    "OrderedBatches",
    "PackedBatches",
    "Prepared",
    "Summary",
    "TokenWindows",
    "default_collate",
    "prepare",
    "preview",
    "read_prompts",
    "tokenize_files",
]
