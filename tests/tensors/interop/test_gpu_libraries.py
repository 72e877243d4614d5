"""CuPy's and PyTorch's own kernels on shared memory, which only a real GPU can run."""

import pytest
import torch

import gputensor as gt
from tests import fake_driver
from tests.fake_driver.machine import current


def test_sharing_with_cupy_on_the_stand_in_driver():
    options = ["-q", "-p", "no:cacheprovider"]
    result = fake_driver.run("-m", "pytest", *options, "tests/tensors/interop/test_cupy.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


@pytest.fixture
def real_gpu():
    if current() is not None or not torch.cuda.is_available():
        pytest.skip("needs a real GPU, and PyTorch built for CUDA")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_work_passes_between_pytorchs_side_stream_and_ours(real_gpu, dtype):
    with torch.cuda.stream(torch.cuda.Stream()):
        whole = torch.zeros(4096, 4096, dtype=dtype, device="cuda")
        torch.cuda._sleep(10**8)  # without the handshake, we would read zeros
        whole += 1
        x = gt.from_dlpack(whole.T[1::2], copy=False)
        for _ in range(50):
            x += 1
        back = torch.from_dlpack(x)
        assert back.dtype is dtype and back.data_ptr() == whole[:, 1:].data_ptr()
        assert bool((back == 51).all()) and bool((whole[:, ::2] == 1).all())


@pytest.mark.gpu
def test_pytorch_takes_the_cuda_array_interface_and_gives_pinned_memory(real_gpu):
    x = gt.arange(6.0, device="cuda").reshape(2, 3)
    torch.as_tensor(x.T, device="cuda").mul_(2)
    assert x.tolist() == [[0, 2, 4], [6, 8, 10]]
    batch = torch.arange(3).pin_memory()
    assert gt.asarray(batch, copy=False).device == "cpu"
    assert gt.asarray(batch, device="cuda").tolist() == [0, 1, 2]


@pytest.mark.gpu
def test_an_op_written_in_cupy():
    if current() is not None:
        pytest.skip("needs a real GPU")
    import cupy

    op = gt.custom_op(
        lambda x: (gt.asarray(cupy.sinh(x.cupy())), (x,)),
        lambda grad, x: gt.asarray(grad.cupy() * cupy.cosh(x.cupy())),
    )
    assert gt.gradcheck(op, gt.randn((2, 3), dtype=gt.f64, device="cuda").T)
