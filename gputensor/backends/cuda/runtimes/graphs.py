"""Records launches as a CUDA graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cupy
from cupy.cuda import runtime

from gputensor.backends.cuda.launch import BoundLaunch, Launch, Launcher


def record_graph(
    launches: Sequence[BoundLaunch], launcher_on: Callable[[Launch, Any], Launcher]
) -> Any:
    """A `cupy.cuda.Graph` for any stream of the selected GPU. It holds copies of the parameters."""
    # On a stream of its own, the recording cannot swallow other threads' work. As that is
    # non-blocking, their use of the null stream cannot break the recording either.
    stream = cupy.cuda.Stream(non_blocking=True)
    launchers = [launcher_on(each.launch, stream) for each in launches]
    try:
        # The other modes forbid calls such as cudaFree meanwhile, and a finalizer may make one.
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        for launcher, (_, addresses, scalars) in zip(launchers, launches):
            launcher(addresses, scalars)
        return stream.end_capture()
    except BaseException:
        # While any stream is capturing, nobody can wait for the whole device.
        with suppress(runtime.CUDARuntimeError):
            runtime.graphDestroy(runtime.streamEndCapture(stream.ptr))
        raise
