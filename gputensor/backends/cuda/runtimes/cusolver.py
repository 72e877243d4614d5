"""Matrix factorisations on a real GPU, by cuSOLVER through CuPy."""

from collections.abc import Sequence
from typing import Any

import cupy
import cupyx

from gputensor.backends import lapack
from gputensor.backends.cuda.runtimes.exchange import Exchange
from gputensor.core.errors import DeviceError, Error, OutOfMemoryError
from gputensor.core.primitives import Lapack
from gputensor.core.tensor import TensorImpl


def run(primitive: Lapack, inputs: Sequence[TensorImpl], out: TensorImpl) -> None:
    """It waits for the GPU, since CuPy reads cuSOLVER's status on the host."""
    exchange = Exchange(out.device)
    exchange.raise_pending_fault()

    def view(x: TensorImpl) -> Any:
        size, (shape, strides, offset) = x.dtype.size_in_bytes, x._layout
        steps = tuple(stride * size for stride in strides)
        return exchange.view(x._storage, x.dtype._numpy, shape, offset * size, steps)

    def factor(_: int) -> None:
        arrays = [view(x) for x in inputs]
        with cupyx.errstate(linalg="raise"):  # or a singular matrix would give garbage
            result = lapack.run(cupy, primitive.op, primitive.routine, *arrays)
        cupy.copyto(view(out), result)

    stream = exchange.cupys_stream()
    exchange.hold_up(stream)
    try:
        exchange.with_stream(factor)
    except Error:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"{primitive.op}: {error}; call gt.empty_cache()") from error
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"{primitive.op}: CuPy could not run cuSOLVER ({error}). It needs the CUDA Toolkit's "
            'libraries: pip install "cupy-cuda12x[ctk]", or "cupy-cuda13x[ctk]". Or compute on '
            'x.to("cpu"), which keeps gradients'
        ) from error
    finally:
        exchange.wait_for(stream)
