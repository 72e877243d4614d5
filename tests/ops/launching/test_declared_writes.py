"""A store that `writes` leaves out is refused before the kernel runs, on a GPU too."""

import pytest
import triton
import triton.language as tl

import gputensor as gt


@triton.jit
def put(target, values):
    tl.store(target + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], values)


@triton.jit
def kernel(n, WAY: tl.constexpr, pair, out, extra):
    value = tl.load(pair[1])
    tl.store(out, value)
    if WAY == "helper":
        put(extra, value)
    if WAY == "loop":
        source, target = pair[1], extra
        for _ in range(n):
            tl.store(target, tl.load(source))
            source, target = source + 1, target + 1
    if WAY == "branch":
        if value > 0:
            tl.store(out + 1, tl.load(pair[1] + n))
        else:
            tl.store(extra + n, value)
    if WAY == "atomic":
        tl.atomic_add(extra + 1, value)
    if WAY == "descriptor":
        described = tl.make_tensor_descriptor(extra, [16, 16], [16, 1], [16, 16])
        described.store([0, 0], tl.zeros((16, 16), tl.float32))


def launch(way, writes):
    out, extra = gt.zeros(2), gt.ones(256)
    gt.launch(kernel, 1, 3, way, (None, gt.full(4, -2.0)), out, extra, writes=writes)
    return out, extra


@pytest.mark.parametrize("way", ["helper", "loop", "branch", "atomic", "descriptor"])
def test_each_way_to_store(kernel_device, way):
    with pytest.raises(gt.DeviceError, match="kernel kernel stores through `extra`; add 'extra'"):
        launch(way, "out")
    assert launch(way, ("out", "extra"))[1].min().item() < 1


def test_a_store_that_a_constant_turns_off_needs_no_declaration(kernel_device):
    assert launch("none", "out")[0].tolist() == [-2, 0]


def test_the_emulator_finds_what_the_code_does_not_show():
    @triton.jit
    def either(first, second):
        tl.store(tl.where(tl.load(first) > 0, second, first), 0.0)

    with gt.Device("emulated"), pytest.raises(gt.DeviceError, match=r"`second`.*read-only"):
        gt.launch(either, 1, gt.ones(1), gt.ones(1), writes="first")
