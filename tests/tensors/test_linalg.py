"""gt.linalg. Its values on PyTorch's own samples are in test_math.py."""

import numpy as np
import pytest

import gputensor as gt
from gputensor import linalg
from tests import fake_driver


def matrices(*shape, dtype=gt.f64):
    return gt.tensor(np.random.default_rng(0).normal(size=shape), dtype=dtype)


def positive(a):
    return a @ a.mT + gt.eye(a.shape[-2], dtype=a.dtype)


def assert_close(got, expected, limit=1e-10):
    np.testing.assert_allclose(got.numpy(), np.asarray(expected), limit, limit)


def flat(results):
    return gt.cat([x.flatten() for x in results])


def squared(results):
    """Vectors are fixed only up to sign."""
    return flat(results).sqr()


def projection(u):
    return u[..., 2:] @ u[..., 2:].mT


FUNCTIONS = {
    "solve": ((2, 3, 3), lambda a: linalg.solve(a, a[0, :, :2].sin())),
    "solve for a batch": ((2, 3, 3), lambda a: linalg.solve(a[0], a.sin())),
    "triangle": ((3, 3), lambda a: linalg.solve_triangular(positive(a), a, upper=False)),
    "cholesky": ((2, 2, 2), lambda a: linalg.cholesky(positive(a))),
    "det": ((2, 3, 3), linalg.det),
    "slogdet": ((3, 3), lambda a: linalg.slogdet(a).logabsdet),
    "tall qr": ((4, 2), lambda a: squared(linalg.qr(a))),
    "wide qr": ((2, 2, 3), lambda a: squared(linalg.qr(a))),
    "complete qr": ((4, 2), lambda a: projection(linalg.qr(a, "complete").Q)),
    "eigh": ((3, 3), lambda a: squared(linalg.eigh(a + a.mT))),
    "tall svd": ((4, 2), lambda a: squared(linalg.svd(a, False))),
    "wide svd": ((2, 2, 3), lambda a: squared(linalg.svd(a, False))),
    "full svd": ((4, 2), lambda a: projection(linalg.svd(a).U)),
    "pinv": ((2, 3), linalg.pinv),
    "pinv of rank 1": ((2, 3), lambda a: linalg.pinv(a[0].outer(a[1]), rtol=1e-8)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives_match_finite_differences(name):
    shape, f = FUNCTIONS[name]
    assert gt.gradcheck(f, matrices(*shape))
    assert gt.gradcheck(gt.grad(lambda a: f(a).sin()), matrices(*shape))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernel_devices_agree_with_the_cpu(name, kernel_device):
    shape, f = FUNCTIONS[name]
    both = gt.value_and_grad(lambda a: f(a).sin())
    with gt.Device("cpu"):
        expected = both(matrices(*shape))
    for got, wanted in zip(both(matrices(*shape)), expected):
        assert got.device is kernel_device
        assert_close(got, wanted.numpy(), 1e-8)


@pytest.mark.parametrize("shape", [(2, 4, 3), (3, 4), (0, 2, 2), (3, 0)])
def test_factors_multiply_back(shape, device):
    a = matrices(*shape, dtype=gt.f32)
    q, r = linalg.qr(a, "complete")
    u, s, vh = linalg.svd(a)
    k = s.shape[-1]
    assert_close(q @ r, a.numpy(), 1e-5)
    assert_close(u[..., :k] * s.unsqueeze(-2) @ vh[..., :k, :], a.numpy(), 1e-5)
    for basis in (q, u, vh):
        assert_close(basis.mT @ basis, np.broadcast_to(np.eye(basis.shape[-1]), basis.shape), 1e-5)


def test_repeated_values_have_gradients():
    eye = gt.eye(3, dtype=gt.f64)
    assert_close(gt.grad(lambda a: linalg.eigvalsh(a).sqr())(eye), 2 * np.eye(3))
    assert_close(gt.grad(lambda a: linalg.matrix_norm(a, "nuc"))(eye), np.eye(3))
    assert_close(gt.grad(linalg.pinv)(eye), -np.ones((3, 3)))


def test_what_repeated_values_leave_undefined_is_not_finite():
    eye, direction = gt.eye(3, dtype=gt.f64), positive(matrices(3, 3))
    _, (values, vectors) = gt.jvp(lambda a: tuple(linalg.eigh(a)), (eye,), (direction,))
    assert_close(values.sum(), direction.trace().numpy())
    assert not vectors.isfinite().all()


def test_bad_matrices_raise(device):
    singular = gt.stack([gt.eye(2), gt.ones((2, 2))])
    with pytest.raises(linalg.LinAlgError, match="inv: a matrix is singular"):
        linalg.inv(singular)
    with pytest.raises(linalg.LinAlgError, match="cholesky: a matrix is not positive definite"):
        linalg.cholesky(-singular)
    assert linalg.det(singular).tolist() == [1, 0]
    with pytest.raises(gt.DTypeError, match=r"svd: needs f32 or f64, not bf16"):
        linalg.svd(singular.cast(gt.bf16))
    with pytest.raises(gt.ShapeError, match=r"eigh: needs square matrices .* \(2, 3\)"):
        linalg.eigh(gt.ones((2, 3)))


def test_compile_runs_lapack_on_the_cpu_and_refuses_cusolver(device):
    step = gt.compile(gt.grad(lambda a: linalg.cholesky(positive(a)).sqr()))
    if device.type != "cpu":
        with pytest.raises(gt.TraceError, match=r"cholesky calls cuSOLVER.*outside"):
            step(matrices(3, 3))
        return
    for scale in range(1, 5):
        assert_close(step(scale * matrices(3, 3)), 2 * scale * matrices(3, 3).numpy())


def test_meta_tensors_and_dry_runs_give_shapes():
    assert linalg.svd(gt.phantom((5, 4, 2))).U.shape == (5, 4, 4)
    with gt.dry_run("h100"):
        a = gt.zeros((5, 4, 4), requires_grad=True)
        assert linalg.inv(a).sum().backward()[a].shape == (5, 4, 4)


def test_autocast_leaves_linear_algebra_in_f32():
    a = matrices(3, 5, dtype=gt.f32)
    functions = (
        lambda a: flat(linalg.qr(a)),
        lambda a: linalg.matrix_power(a[:, :3], -2),
        lambda a: gt.cdist(a, a[:1] + 1, compute_mode="use_mm_for_euclid_dist"),
        gt.grad(linalg.pinv),
    )
    for f in functions:
        with gt.autocast(gt.bf16):
            got = f(a)
        assert got.tolist() == f(a).tolist()


def test_a_gpu_without_cusolver_says_what_to_install():
    code = """if True:
        import gputensor as gt
        try:
            gt.linalg.cholesky(gt.tensor([[4.0]], device="cuda"))
        except gt.DeviceError as error:
            print(error)
    """
    result = fake_driver.run("-c", code, hide=["cupy_backends.cuda.libs.cusolver"])
    assert result.returncode == 0, result.stderr
    assert "cholesky: CuPy could not run cuSOLVER" in result.stdout and "[ctk]" in result.stdout
