"""Generating text, one token at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from gputensor.compiler import compile
from gputensor.core.dtypes import i64
from gputensor.core.errors import KindError, ShapeError
from gputensor.core.grad_mode import no_grad
from gputensor.core.layout import MAX_PIECES
from gputensor.models.attention import Cache
from gputensor.models.sampling import Sampler
from gputensor.ops.checks import as_count, as_ints, describe
from gputensor.tensors import IntTensor, Tensor
from gputensor.tensors.creation import tensor

if TYPE_CHECKING:
    from gputensor.models.language_model import LanguageModel

StopIds: TypeAlias = int | Iterable[int]


class Generation:
    """One batch of prompts being continued. Its arguments are checked at once."""

    def __init__(
        self,
        model: LanguageModel[Any],
        ids: IntTensor | Sequence[Sequence[int]],
        max_new_tokens: int,
        sampler: Sampler,
        stop_ids: StopIds | None,
        compiled: bool,
    ) -> None:
        self.model, self.modules = model, list(model.modules())
        self.sample, self.compiled = sampler, compiled
        self.max_new_tokens = as_count("generate", "max_new_tokens", max_new_tokens)
        stops = model.stop_ids if stop_ids is None else stop_ids
        listed = list(stops) if isinstance(stops, set | frozenset) else stops
        self.stop_ids = as_ints("generate", "a stop id", listed, MAX_PIECES)
        self.prompts, self.padding = _aligned(model, ids)
        length = self.prompts.shape[1]
        self.capacity = length + self.max_new_tokens
        if self.capacity > model.max_positions:
            raise ShapeError(
                f"generate: a prompt of {length} tokens and {self.max_new_tokens} new ones exceed "
                f"the model's {model.max_positions} positions; shorten one of them"
            )

    def steps(self) -> Iterator[IntTensor]:
        """Each step's (batch, 1) ids. A row that has stopped repeats its stop id."""
        tokens, device = self.prompts, self.prompts.device
        cache = Cache(self.capacity, self.padding, device)
        stops = tensor(self.stop_ids, dtype=i64, device=device)
        stopped = None
        # The prompt's step runs once. All later ones are the same, so one trace serves them.
        decode = compile(self._step) if self.compiled else self._step
        for number in range(self.max_new_tokens):
            chosen = (decode if number else self._step)(tokens, cache)
            tokens = chosen if stopped is None else stopped.pick(tokens, chosen)
            yield tokens
            if self.stop_ids:
                stopped = (tokens == stops).any(-1).unsqueeze(1)
                if stopped.all_all():
                    return

    @no_grad()
    def _step(self, tokens: IntTensor, cache: Cache) -> IntTensor:
        # Modes change for one step at a time, because a stream's reader runs between steps.
        training = [module for module in self.modules if module.training]
        try:
            for module in training:
                module.training = False
            hidden = self.model._hidden_states(tokens, cache.begin(tokens.shape[1]), cache)
            cache.end()
            return self.sample(self.model._logits(hidden[:, -1]))
        finally:
            for module in training:
                module.training = True

    def trimmed(self, rows: list[list[int]]) -> list[list[int]]:
        """Whole rows without their padding, each ending at its first new stop id."""
        start = self.prompts.shape[1]

        def end(row: list[int]) -> int:
            return next(
                (i + 1 for i in range(start, len(row)) if row[i] in self.stop_ids), len(row)
            )

        return [row[padding : end(row)] for row, padding in zip(rows, self.padding)]


def _aligned(
    model: LanguageModel[Any], ids: IntTensor | Sequence[Sequence[int]]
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
        raise ShapeError("generate: needs at least one prompt, and at least one token in each")
    padding = [max(map(len, rows)) - len(row) for row in rows]
    padded = [(0,) * count + row for count, row in zip(padding, rows)]
    return tensor(padded, dtype=i64, device=model.device), padding
