"""Records launches as a CUDA graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cupy.cuda import runtime


def record_graph(stream: Any, launch_all: Callable[[], None]) -> Any:
    """The `cupy.cuda.Graph` of what `launch_all` puts on `stream`, which nothing else may use."""
    try:
        # The other modes forbid calls such as cudaFree meanwhile, and a finalizer may make one.
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        launch_all()
        return stream.end_capture()
    except BaseException:
        # While any stream is capturing, nobody can wait for the whole device.
        with suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
        raise
