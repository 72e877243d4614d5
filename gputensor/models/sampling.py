"""Choosing the next token from logits."""

from dataclasses import dataclass

from gputensor.core.errors import ShapeError
from gputensor.models.config import is_number
from gputensor.ops.checks import as_count, python_number
from gputensor.ops.generator import Generator
from gputensor.tensors import FloatTensor, IntTensor
from gputensor.tensors.sampling import multinomial

# A lower temperature would round to 0 in f32. This one is already as good as greedy.
_COLDEST = 1e-30


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    generator: Generator | None

    def __post_init__(self) -> None:
        if not (is_number(python_number(self.temperature)) and self.temperature >= 0):
            raise ShapeError(f"generate: temperature must be 0 or more, not {self.temperature!r}")
        if self.top_k is not None:
            as_count("generate", "top_k", self.top_k, least=1)
        top_p = self.top_p
        if top_p is not None and not (is_number(python_number(top_p)) and 0 < top_p <= 1):
            raise ShapeError(f"generate: top_p must be above 0 and at most 1, not {top_p!r}")

    def __call__(self, logits: FloatTensor) -> IntTensor:
        """(batch, 1) ids from (batch, vocabulary) logits."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        logits = logits.cast_float()
        logits = (logits - logits.max(-1, keepdim=True)) / max(self.temperature, _COLDEST)
        if self.top_k is None and self.top_p is None:
            return multinomial(logits.softmax(-1), 1, generator=self.generator)
        vocabulary = logits.shape[-1]
        best, ids = logits.topk(min(self.top_k or vocabulary, vocabulary))
        probs = best.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            # A token stays if those before it fall short of top_p, so the first always stays.
            probs = probs.masked_fill(probs.cumsum(-1) - probs > self.top_p, 0)
        return ids.gather(multinomial(probs, 1, generator=self.generator), -1)
