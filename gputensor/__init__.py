"""A GPU-first tensor framework whose every kernel is Triton that you can read."""

from gputensor import backends as _backends  # noqa: F401 (registers the devices)
