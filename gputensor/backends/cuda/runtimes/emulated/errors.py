"""What the emulator raises."""

from gputensor.core.errors import DeviceError


class KernelError(DeviceError):
    """A kernel did something that is wrong or undefined on a GPU."""


class Violation(Exception):
    """A failed check. The interpreter adds the kernel and the line, and raises a KernelError."""
