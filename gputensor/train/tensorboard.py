"""The log as TensorBoard's event file."""

import importlib
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gputensor.models.source import MissingExtraError


class EventFile:
    """tensorboardX's `SummaryWriter` is not used: its `flush` leaves events in a thread's queue."""

    def __init__(self, folder: Path) -> None:
        """Only checks that it can be written."""
        try:
            self._files = importlib.import_module("tensorboardX.event_file_writer")
            self._proto = importlib.import_module("tensorboardX.proto.event_pb2")
        except ImportError:
            raise MissingExtraError(
                "writing for TensorBoard needs tensorboardX; install it with: "
                "pip install 'gputensor[tensorboard]'"
            ) from None
        self._folder = folder.absolute()  # or tensorboardX would take s3:name for a bucket
        nearest = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise OSError(f"TensorBoard's files need a folder to write in, and {nearest} is none")
        self._writer: Any = None

    def start(self) -> None:
        """A new file, whose first event tells TensorBoard to forget the folder's older ones."""
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._writer = self._files.EventsWriter(str(self._folder / "events"))
        event = self._proto.Event(wall_time=time.time(), step=0)
        event.session_log.status = self._proto.SessionLog.START
        self._writer.write_event(event)

    def write(self, line: Mapping[str, Any]) -> None:
        event = self._proto.Event(wall_time=time.time(), step=line["step"])
        for name, value in line.items():
            if name != "step":
                event.summary.value.add(tag=name, simple_value=math.nan if value is None else value)
        self._writer.write_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()
