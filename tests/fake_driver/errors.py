import enum


class Status(enum.IntEnum):
    """CUDA's error codes. The driver and the runtime number these alike."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    ILLEGAL_STATE = 401
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    SYSTEM_DRIVER_MISMATCH = 803
    CAPTURE_INVALIDATED = 901
    UNKNOWN = 999


class Failure(Exception):
    """An error that a correct program can meet."""

    def __init__(self, status):
        self.status = status


class Misuse(Exception):
    """What a correct program never does, whether or not a real driver would notice."""
