"""PyTorch models as gputensor modules. torch is imported only while `from_torch` runs."""
