import numpy as np
import pytest

from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import Launch
from gputensor.backends.cuda.plan import PLANNERS, updates
from gputensor.core.device import Device
from gputensor.core.dispatch import dispatch, upload
from gputensor.core.dtypes import f32
from gputensor.core.errors import DeviceError
from gputensor.core.layout import Layout
from gputensor.core.primitives import Softmax, UserKernel
from gputensor.core.tensor import alias, empty
from tests.backends.cuda.kernels import accumulate, matmul_launch, scale_launch, vector
from tests.compile_check import check_compiles, collecting_launches


def softmax_launches(device, offset):
    x = alias(upload(np.zeros(2100, "f4"), Device(device)), Layout((2, 1024), (1024, 1), offset))
    with collecting_launches("h100") as launches:
        for _ in range(2):
            dispatch(Softmax(log=False), [x], [empty(x.shape, f32, x.device)])
    return launches


def test_a_cpu_run_gives_the_launches_that_the_emulator_makes(monkeypatch):
    backend, made = Device("emulated")._backend, []
    backend._prepared.cache_clear()
    prepare = backend.runtime.prepare
    monkeypatch.setattr(backend.runtime, "prepare", lambda each: made.append(each) or prepare(each))
    softmax_launches("emulated", 1)
    assert list(map(variant_of, softmax_launches("cpu", 1))) == list(map(variant_of, made))


def test_the_cpu_decomposes_no_fused_op_that_has_kernels():
    # Otherwise a CPU run would collect the parts, and that op's kernels would go unchecked.
    # Those that only save launches or padding are collected on the emulator and in dry runs.
    backend = Device("cpu")._backend
    decomposed = {kind for kind in PLANNERS if not backend.supports(object.__new__(kind))}
    savers = {"PointwiseEach", "MatmulGroup", "PaddedMatmul", "Projections", "RotateAndScatter"}
    savers |= {"MatvecNF4", "WeightedSwiGLU", "WeightedSwiGLUBackward"}
    assert {kind.__name__ for kind in decomposed - {UserKernel}} == savers


@pytest.mark.parametrize(("offset", "width"), [(0, 16), (1, 4), (4, 16)])
def test_alignment_follows_the_offset(offset, width):
    [(_, found)] = check_compiles(softmax_launches("cpu", offset), "h100")
    assert found.widest_load == width


def test_each_variant_is_checked_once():
    assert len(check_compiles([scale_launch(n) for n in (32, 64, 65)], "h100")) == 2


def test_each_rule_can_fail():
    with pytest.raises(AssertionError, match="no kernel was launched"):
        check_compiles([], "h100")
    with pytest.raises(AssertionError, match="accumulate has float atomics"):
        check_compiles([Launch(accumulate, 1, (updates(vector(0, 1024)),))], "h100")
    with pytest.raises(DeviceError, match="shared memory"):
        check_compiles([matmul_launch()], KNOWN_GPUS["h100"]._replace(shared_memory=1024))
