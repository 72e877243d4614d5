"""Compiles and audits the kernels that some code would launch on a GPU.

with collecting_launches("h100") as launches:
    model(x).backward()  # on any device: the CPU is the cheapest
for launch, found in check_compiles(launches, "h100"):
    assert found.spill_bytes == 0
"""

from contextlib import contextmanager

import triton

from gputensor.backends.cuda import planners  # noqa: F401 (planners register themselves)
from gputensor.backends.cuda.audit import audit
from gputensor.backends.cuda.compiling.compiler import variant_of
from gputensor.backends.cuda.gpus import KNOWN_GPUS
from gputensor.backends.cuda.launch import VECTOR_BYTES
from gputensor.backends.cuda.plan import PLANNERS, make_plan, operand_like
from gputensor.core.dispatch import observing


@contextmanager
def collecting_launches(gpu):
    """Yield a list of the launches that this thread's ops would make on `gpu`, a Gpu or a name.

    A primitive that repeats on the same layouts adds its launches once. A fused op counts as the
    device that runs it sees it: where that device decomposes it, the parts are collected.
    """
    gpu, launches, seen = KNOWN_GPUS.get(gpu, gpu), [], set()

    def observe(primitive, inputs, outputs, _scalars):
        signatures = tuple(map(_signature, (*inputs, *outputs)))
        if type(primitive) not in PLANNERS:
            raise AssertionError(f"{primitive} has no planner, so a GPU would launch other kernels")
        if (primitive, signatures) not in seen:
            seen.add((primitive, signatures))
            operands = [operand_like(*each) for each in signatures]
            launches.extend(make_plan(gpu, primitive, operands).launches)

    with observing(observe):
        yield launches


def distinct_variants(launches):
    """The first launch of each variant."""
    first = {}
    for launch in launches:
        first.setdefault(variant_of(launch), launch)
    return list(first.values())


def check_compiles(launches, gpu):
    """Assert the rules that hold on every GPU, and return each variant's launch and Audit.

    `audit` itself refuses too much shared memory, and parameters that the launcher would not pack.
    """
    assert launches, "no kernel was launched"
    audited = []
    for launch in distinct_variants(launches):
        try:
            found = audit(launch, KNOWN_GPUS.get(gpu, gpu))
            assert not found.has_float_atomics, f"{found.kernel} has float atomics"
            assert not found.miscompiled, f"{found.kernel} is miscompiled: {found.miscompiled}"
        except Exception as error:
            error.add_note(f"For {gpu}: {variant_of(launch)}")
            raise
        audited.append((launch, found))
    return audited


def spill_budget(kernel):
    """Bytes. Under Triton 3.9, ptxas spills 8 in each of these to stop at 48 registers a thread."""
    squeezed = kernel in ("linear_cross_entropy_kernel", "sgd_each_kernel")
    return 8 if squeezed and triton.__version__.startswith("3.9") else 0


def _signature(tensor):
    # A GPU's allocations are aligned, whatever those of the device that is running are.
    dtype, (shape, strides, offset) = tensor._dtype, tensor._layout
    return dtype, shape, strides, offset * dtype.size_in_bytes % VECTOR_BYTES == 0
