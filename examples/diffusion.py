"""Trains a small denoising diffusion model on drawings of boxes, in bf16 with f32 weights.

Run it with `python examples/diffusion.py`. It uses a GPU if there is one, and prints a few samples.
"""

import math

import numpy as np

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F


def boxes(count: int, size: int) -> gt.FloatTensor:
    """Images of shape (count, 1, size, size): 1 within a random box, and -1 around it."""
    starts = gt.randint(0, size // 2, (2, count, 1))
    places = gt.arange(size)
    inside = (places >= starts) & (places < starts + size // 2)
    return (inside[0][:, None, :, None] & inside[1][:, None, None, :]).pick(1.0, -1.0)


class Block(nn.Module):
    """Two convolutions around a skip connection, told the noise level between them."""

    def __init__(self, width: int) -> None:
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
            for _ in range(2)
        )
        self.level = nn.Linear(width, width)

    def forward(self, x: gt.FloatTensor, time: gt.FloatTensor) -> gt.FloatTensor:
        change: gt.FloatTensor = self.second(self.first(x) + self.level(time)[:, :, None, None])
        return x + change


class UNet(nn.Module):
    """One level of convolutions, and attention at half the resolution."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.enter = nn.Conv2d(1, width, 3, padding=1)
        self.before, self.middle, self.after = Block(width), Block(width), Block(width)
        self.down = nn.Conv2d(width, width, 4, stride=2, padding=1)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up = nn.ConvTranspose2d(width, width, 4, stride=2, padding=1)
        self.leave = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: gt.FloatTensor, t: gt.FloatTensor) -> gt.FloatTensor:
        angles = t[:, None] * gt.linspace(0, 4, self.width // 2).exp()
        time = self.time(gt.cat([angles.sin(), angles.cos()], 1))
        skip = self.before(self.enter(images), time)
        x = self.middle(self.down(skip), time)
        pixels = self.norm(x.flatten(2).transpose(1, 2))
        query, key, value = self.qkv(pixels[:, None]).chunk(3, -1)
        seen = F.scaled_dot_product_attention(query, key, value)
        x = x + seen[:, 0].transpose(1, 2).reshape(x.shape)
        return self.leave(self.after(self.up(x) + skip, time))


def mix(t: gt.FloatTensor) -> tuple[gt.FloatTensor, gt.FloatTensor]:
    """The shares of the image and of the noise at times from 0, clean, to 1, pure noise."""
    angle = t[:, None, None, None] * (math.pi / 2)
    return angle.cos(), angle.sin()


@gt.no_grad()
@gt.autocast(gt.bf16)
def sample(model: UNet, count: int, size: int, steps: int = 20) -> gt.FloatTensor:
    """DDIM: estimate the image and the noise, and mix them again for an earlier time."""
    x = gt.randn((count, 1, size, size))
    for step in range(steps, 0, -1):
        t = gt.full((count,), step / steps)
        (signal, spread), velocity = mix(t), model(x, t)
        image, noise = signal * x - spread * velocity, spread * x + signal * velocity
        signal, spread = mix(t - 1 / steps)
        x = signal * image.clamp(-1, 1) + spread * noise
    return x


def main(
    steps: int = 600, batch: int = 32, size: int = 8, width: int = 32
) -> tuple[list[float], gt.FloatTensor]:
    gt.manual_seed(0)
    model = UNet(width)
    optimizer = gt.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = gt.optim.CosineSchedule(optimizer, steps, warmup_steps=steps // 10)

    @gt.compile
    def train_step() -> gt.FloatTensor:
        images, t = boxes(batch, size), gt.rand((batch,))
        noise, (signal, spread) = images.randn_like(), mix(t)
        with gt.autocast(gt.bf16):  # the model learns the velocity, which is well scaled at any t
            predicted = model(signal * images + spread * noise, t)
            loss = F.mse_loss(predicted, signal * noise - spread * images)
        optimizer.step(loss.backward())
        schedule.step()
        return loss.detach()

    losses = gt.stack([train_step() for _ in range(steps)]).tolist()
    print(f"loss {np.mean(losses[:10]):.3f} at first, and {np.mean(losses[-10:]):.3f} at last")
    samples = sample(model, 6, size)
    for rows in samples[:, 0].transpose(0, 1).tolist():
        print("   ".join("".join("##" if x > 0 else ". " for x in row) for row in rows))
    return losses, samples


if __name__ == "__main__":
    main()
