"""The failures that only the command line has."""

from gputensor.core.errors import Error


class CommandError(Error):
    """Ends the command with one line on stderr and this exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class UsageError(CommandError):
    """The flags are wrong, whatever the files hold."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)
