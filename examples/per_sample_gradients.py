"""Takes each example's own gradient, clips it, and trains on the noisy sum, as DP-SGD does.

Run it with `python examples/per_sample_gradients.py`. It uses a GPU if there is one.
"""

import gputensor as gt
from gputensor import nn
from gputensor.nn import functional as F

Weights = dict[str, gt.FloatTensor]

BATCH, CLASSES, SIDE = 64, 4, 8
MOST_NORM, NOISE, LEARNING_RATE = 1.0, 0.5, 0.5


def main(steps: int = 200) -> None:
    gt.manual_seed(0)
    patterns = gt.randn((CLASSES, 1, SIDE, SIDE))

    def examples(count: int) -> tuple[gt.FloatTensor, gt.IntTensor]:
        labels = gt.randint(0, CLASSES, (count,))
        return patterns[labels] + gt.randn((count, 1, SIDE, SIDE)), labels

    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.GroupNorm(2, 8),  # batch norm would mix the examples
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * SIDE * SIDE, CLASSES),
    )
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights: Weights, image: gt.FloatTensor, label: gt.IntTensor) -> gt.FloatTensor:
        """Of one example."""
        return F.cross_entropy(gt.functional_call(model, weights, image[None]), label[None])

    def clipped_gradient(image: gt.FloatTensor, label: gt.IntTensor) -> Weights:
        grads: Weights = gt.grad(loss)(weights, image, label)
        norm = gt.stack([grad.norm() for grad in grads.values()]).norm()
        return {name: grad * (MOST_NORM / norm).clamp(max=1) for name, grad in grads.items()}

    @gt.compile
    def step(images: gt.FloatTensor, labels: gt.IntTensor) -> None:
        for name, grads in gt.vmap(clipped_gradient)(images, labels).items():
            noisy = grads.sum(0) + NOISE * MOST_NORM * weights[name].randn_like()
            weights[name] -= LEARNING_RATE / BATCH * noisy  # in place, so the model sees it

    for _ in range(steps):
        step(*examples(BATCH))

    images, labels = examples(500)
    with gt.no_grad():
        accuracy = (model(images).argmax(-1) == labels).numpy().mean()
    print(f"accuracy on new examples: {accuracy:.1%}")


if __name__ == "__main__":
    main()
