"""Makes an op of two Triton kernels, checks its gradient, and trains with it in a compiled step.

Run it with `python examples/custom_kernel.py`. Without a GPU it runs on the emulator.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

import gputensor as gt

BLOCK = 1024


@triton.jit
def softsign_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n, other=0)
    tl.store(y_ptr + at, x / (1 + tl.abs(x)), mask=at < n)


@triton.jit
def softsign_grad_kernel(dy_ptr, x_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dy = tl.load(dy_ptr + at, mask=at < n, other=0)
    scale = 1 + tl.abs(tl.load(x_ptr + at, mask=at < n, other=0))
    tl.store(dx_ptr + at, dy / (scale * scale), mask=at < n)


def forward(x: gt.FloatTensor) -> tuple[gt.FloatTensor, tuple[gt.FloatTensor]]:
    x, y, n = x.contiguous(), gt.empty_like(x), x.numel()
    gt.launch(softsign_kernel, triton.cdiv(n, BLOCK), x, y, n, BLOCK, writes="y_ptr")
    return y, (x,)  # the result, and what backward needs


def backward(dy: gt.FloatTensor, x: gt.FloatTensor) -> gt.FloatTensor:
    dx, n = gt.empty_like(x), x.numel()
    gt.launch(softsign_grad_kernel, triton.cdiv(n, BLOCK), dy, x, dx, n, BLOCK, writes="dx_ptr")
    return dx


softsign = gt.custom_op(forward, backward, name="softsign")


def check_the_gradient() -> None:
    x = gt.randn((2, 3), dtype=gt.f64)
    print("the gradient matches finite differences:", gt.gradcheck(softsign, x))


def show_a_mistake() -> None:
    """A GPU would write past the end of y and say nothing."""
    x, y = gt.ones(8, device="emulated"), gt.empty(7, device="emulated")
    try:
        gt.launch(softsign_kernel, 1, x, y, 8, BLOCK, writes="y_ptr")
    except gt.DeviceError as error:
        print(error)


def train() -> None:
    x = gt.linspace(-2.0, 2.0, 64)
    target = softsign(3 * x)
    slope = gt.ones(1, requires_grad=True)
    optimizer = gt.optim.SGD([slope], lr=25.0)

    @gt.compile
    def step(x: gt.FloatTensor) -> gt.FloatTensor:
        loss = (softsign(slope * x) - target).sqr().mean()
        optimizer.step(loss.backward())
        return loss

    losses = [step(x) for _ in range(20)]
    print(f"loss {losses[0]:.2e} -> {losses[-1]:.2e}; the slope is {slope.item():.2f}, of 3")


def main() -> None:
    gt.manual_seed(0)
    with gt.Device("emulated") if gt.default_device() == "cpu" else gt.default_device():
        check_the_gradient()
        train()
    show_a_mistake()


if __name__ == "__main__":
    main()
