"""A physics-informed network: it learns u(x, y) from Poisson's equation alone, with no data.

On the unit square, the Laplacian of u is -2 pi^2 sin(pi x) sin(pi y), and u is 0 on the edges.
Run it with `python examples/pinn.py`. It uses a GPU if there is one.
"""

from math import pi

import gputensor as gt
from gputensor import nn


def solution(point: gt.FloatTensor) -> gt.FloatTensor:
    return (pi * point[0]).sin() * (pi * point[1]).sin()


def main(steps: int = 1000, points: int = 256, width: int = 32) -> None:
    gt.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )
    optimizer = gt.optim.Adam(model.parameters(), lr=1e-2)
    schedule = gt.optim.CosineSchedule(optimizer, steps)

    def u(point: gt.FloatTensor) -> gt.FloatTensor:
        """At one point. The first factors make it 0 on the edges, whatever the model gives."""
        x, y = point
        value: gt.FloatTensor = 16 * x * (1 - x) * y * (1 - y) * model(2 * point - 1)[0]
        return value

    def residual(point: gt.FloatTensor) -> gt.FloatTensor:
        curvature: gt.FloatTensor = gt.hessian(u)(point)
        return curvature[0, 0] + curvature[1, 1] + 2 * pi**2 * solution(point)

    @gt.compile
    def step() -> None:
        loss = gt.vmap(residual)(gt.rand((points, 2))).sqr().mean()
        optimizer.step(loss.backward())
        schedule.step()

    for _ in range(steps):
        step()

    with gt.no_grad():
        errors = gt.vmap(lambda point: u(point) - solution(point))(gt.rand((1000, 2)))
    print(f"largest error of u, which peaks at 1: {errors.abs().max().item():.5f}")


if __name__ == "__main__":
    main()
