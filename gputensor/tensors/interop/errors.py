"""The error of this package."""

from gputensor.core.errors import Error


class SharingError(Error, ValueError, BufferError):
    """Memory cannot be shared. NumPy's protocols ask for one of its bases, and DLPack the other."""
