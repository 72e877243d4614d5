"""Weight norm, and helpers for sequences of different lengths, as in `torch.nn.utils`."""

from gputensor.nn.utils import parametrizations, rnn
from gputensor.nn.utils.weight_norms import remove_weight_norm, weight_norm

__all__ = ["parametrizations", "remove_weight_norm", "rnn", "weight_norm"]
