"""PyTorch models as gputensor modules. Only `exporting` and `converting` import torch."""
