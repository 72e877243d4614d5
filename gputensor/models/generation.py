"""Generating text, one token at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, TypeAlias
from weakref import WeakKeyDictionary

from gputensor.compiler import compile
from gputensor.core.device import Device
from gputensor.core.dtypes import i64
from gputensor.core.errors import ArgumentError, KindError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import MAX_PIECES, ceil_div
from gputensor.core.tracing import tracing
from gputensor.models.attention import Cache, Context
from gputensor.models.config import is_number
from gputensor.nn.module import in_eval_mode
from gputensor.ops.checks import as_count, as_ints, describe, python_number
from gputensor.ops.generator import Generator
from gputensor.tensors import FloatTensor, IntTensor, Tensor
from gputensor.tensors.creation import tensor
from gputensor.tensors.joining import cat
from gputensor.tensors.sampling import multinomial

StopIds: TypeAlias = int | Iterable[int]

# A lower temperature would round to 0 in f32. This one is already as good as greedy.
_COLDEST = 1e-30
# What a model may keep between calls. A larger cache takes long to fill, so compiling matters less.
_MOST_KEPT_BYTES = 256 * 2**20
# Caches are rounded up, so that prompts of like lengths share a step: by this much for a row, and
# for all the rows together.
_MOST_SPARE_SLOTS, _MOST_SPARE_IN_ALL = 128, 1024


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    generator: Generator | None

    def __post_init__(self) -> None:
        if not (is_number(python_number(self.temperature)) and self.temperature >= 0):
            raise ArgumentError(
                f"generate: temperature must be 0 or more, not {self.temperature!r}"
            )
        if self.top_k is not None:
            as_count("generate", "top_k", self.top_k, least=1)
        top_p = self.top_p
        if top_p is not None and not (is_number(python_number(top_p)) and 0 < top_p <= 1):
            raise ArgumentError(f"generate: top_p must be above 0 and at most 1, not {top_p!r}")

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


class Decoder(Protocol):
    """What generating needs of a language model."""

    max_positions: int
    _switch_position: int | None

    @property
    def device(self) -> Device: ...

    @property
    def stop_ids(self) -> tuple[int, ...]: ...

    def run_layers(self, ids: IntTensor, positions: IntTensor, context: Context) -> FloatTensor: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def _logits(self, hidden: FloatTensor) -> FloatTensor: ...

    def _check_ids(self, op: str, ids: IntTensor) -> None: ...


@no_grad()
def _step(model: Decoder, sample: Sampler, tokens: IntTensor, cache: Cache) -> IntTensor:
    def step() -> IntTensor:
        context = Context(cache.visible, None, cache)
        hidden = model.run_layers(tokens, cache._begin(tokens.shape[1]), context)
        cache._end()
        return sample(model._logits(hidden[:, -1]))

    # For one step at a time, because a stream's reader runs between steps.
    return in_eval_mode(step)


class _Decoding:
    """A cache, and the compiled step that writes to it. `key` is what they were made for.

    The step's guards keep it right. The key only says when to let go of it, and of its weights.
    """

    def __init__(self, key: object, cache: Cache) -> None:
        self.key, self.cache, self.step = key, cache, compile(_step)

    def nbytes(self) -> int:
        arenas = self.step._arena._storages.values()
        return self.cache._nbytes() + sum(arena.nbytes for arena in arenas)


# Each model's latest. One that is in use is taken out, so no two texts share a cache.
kept_decodings: WeakKeyDictionary[Decoder, _Decoding] = WeakKeyDictionary()


class Generation:
    """One batch of prompts being continued. Its arguments are checked at once."""

    def __init__(
        self,
        model: Decoder,
        ids: IntTensor | Sequence[Sequence[int]],
        max_new_tokens: int,
        sampler: Sampler,
        stop_ids: StopIds | None,
        compiled: bool,
    ) -> None:
        self.model = model
        self.sample, self.compiled = sampler, compiled
        self.max_new_tokens = as_count("generate", "max_new_tokens", max_new_tokens)
        stops = model.stop_ids if stop_ids is None else stop_ids
        listed = list(stops) if isinstance(stops, set | frozenset) else stops
        self.stop_ids = as_ints("generate", "a stop id", listed, MAX_PIECES)
        self.prompts, self.padding = _aligned(model, ids)
        length = self.prompts.shape[1]
        if length + self.max_new_tokens > model.max_positions:
            raise ShapeError(
                f"generate: a prompt of {length} tokens and {self.max_new_tokens} new ones exceed "
                f"the model's {model.max_positions} positions; shorten one of them"
            )
        grain = max(min(_MOST_SPARE_IN_ALL // len(self.padding), _MOST_SPARE_SLOTS), 1)
        rounded = ceil_div(length + self.max_new_tokens, grain) * grain
        self.capacity = min(rounded, model.max_positions)

    def steps(self) -> Iterator[IntTensor]:
        """Each step's (batch, 1) ids. A row that has stopped repeats its stop id."""
        model, device = self.model, self.prompts.device
        if not self.compiled or tracing.tracer is not None:
            yield from self._steps(Cache(self.capacity, self.padding, device), _step)
            return
        weights = [x._storage._serial for x in model.state_dict().values()]
        key = len(self.padding), self.capacity, self.sample, device, weights
        decoding = kept_decodings.pop(model, None)
        if decoding and decoding.key == key:
            decoding.cache._restart(self.padding)
        else:
            decoding = _Decoding(key, Cache(self.capacity, self.padding, device))
        with suppress(GeneratorExit):  # a stream's reader may stop early
            yield from self._steps(decoding.cache, decoding.step)
        if decoding.nbytes() <= _MOST_KEPT_BYTES:
            kept_decodings[model] = decoding

    def _steps(self, cache: Cache, decode: Callable[..., IntTensor]) -> Iterator[IntTensor]:
        """The prompt's step runs once. All later ones are the same, and `decode` serves them."""
        tokens, device = self.prompts, self.prompts.device
        stops = tensor(self.stop_ids, dtype=i64, device=device)
        stopped = None
        refills, so_far = self._refills(), []
        for number in range(self.max_new_tokens):
            if refills:
                so_far.append(tokens)
            if number in refills:
                cache.filled -= self.prompts.shape[1] + number - 1
                chosen = _step(self.model, self.sample, cat(so_far, 1), cache)
            else:
                chosen = (decode if number else _step)(self.model, self.sample, tokens, cache)
            tokens = chosen if stopped is None else stopped.pick(tokens, chosen)
            yield tokens
            if self.stop_ids:
                stopped = (tokens == stops).any(-1).unsqueeze(1)
                if stopped.all_all():
                    return

    def _refills(self) -> set[int]:
        """The steps at which a row's angles switch, so that all its cached values are stale."""
        if (switch := self.model._switch_position) is None:
            return set()
        steps = {switch + 1 + padding - self.prompts.shape[1] for padding in self.padding}
        return {step for step in steps if 0 < step < self.max_new_tokens}

    def trimmed(self, rows: list[list[int]]) -> list[list[int]]:
        """Whole rows without their padding, each ending at its first new stop id."""
        start = self.prompts.shape[1]

        def end(row: list[int]) -> int:
            return next(
                (i + 1 for i in range(start, len(row)) if row[i] in self.stop_ids), len(row)
            )

        return [row[padding : end(row)] for row, padding in zip(rows, self.padding)]


def _aligned(
    model: Decoder, ids: IntTensor | Sequence[Sequence[int]]
) -> tuple[IntTensor, list[int]]:
    """The prompts as the rows of an i64 tensor, and how much padding each has on its left."""
    if isinstance(ids, Tensor):
        model._check_ids("generate", ids)
        prompts = ids.cast(i64).reshape(-1, ids.shape[-1])
        return prompts, [0] * len(prompts)
    if not isinstance(ids, list | tuple) or not all(isinstance(r, list | tuple) for r in ids):
        raise KindError(
            f"generate: ids must be an Int tensor or a list of lists of ints, not {describe(ids)}; "
            "write one prompt as [ids]"
        )
    rows = [as_ints("generate", "a token id", row) for row in ids]
    if not rows or not all(rows):
        raise ArgumentError("generate: needs at least one prompt, and at least one token in each")
    padding = [max(map(len, rows)) - len(row) for row in rows]
    padded = [(0,) * count + row for count, row in zip(padding, rows)]
    return tensor(padded, dtype=i64, device=model.device), padding
