"""Joins and trims elementwise programs together with their operands."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gputensor.core.calls import Ref
from gputensor.core.dtypes import Scalar
from gputensor.core.program import (
    ROUNDINGS,
    Apply,
    Argument,
    Check,
    Convert,
    Load,
    Position,
    Step,
)


class Chain(NamedTuple):
    """A program with its operands, all of which are spelled out in one shape."""

    names: tuple[str, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    inputs: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    scalars: tuple[Scalar, ...]

    @property
    def counts_positions(self) -> bool:
        return any(isinstance(step, Position) for step in self.steps)


def _operands(step: Step) -> Iterable[int]:
    if isinstance(step, Apply):
        return step.operands
    return (step.source,) if isinstance(step, Convert) else ()


class _Builder:
    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}
        self.inputs: dict[Ref, int] = {}
        self.scalars: list[Scalar] = []

    def add(self, step: Step) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def take(self, chain: Chain, results: Sequence[int], known: dict[Ref, int]) -> list[int]:
        """Add what these results need. `known` has the steps that stand for some inputs."""
        needed = set(results)
        for number in reversed(range(len(chain.steps))):
            if number in needed:
                needed.update(_operands(chain.steps[number]))
        moved: dict[int, int] = {}
        for number in sorted(needed):
            step = chain.steps[number]
            assert not isinstance(step, Check)
            if isinstance(step, Load):
                ref = chain.inputs[step.index]
                if ref in known:
                    moved[number] = self._as_stored(known[ref], ref)
                    continue
                step = replace(step, index=self.inputs.setdefault(ref, len(self.inputs)))
            elif isinstance(step, Argument):
                self.scalars.append(chain.scalars[step.index])
                step = replace(step, index=len(self.scalars) - 1)
            elif isinstance(step, Convert):
                step = replace(step, source=moved[step.source])
            elif isinstance(step, Apply):
                step = replace(step, operands=tuple(moved[n] for n in step.operands))
            moved[number] = self.add(step)
        return [moved[result] for result in results]

    def _as_stored(self, number: int, ref: Ref) -> int:
        """A half is rounded as if it had been stored: fusing must not change what ops see."""
        if ref.dtype not in ROUNDINGS:
            return number
        return self.add(Apply(ROUNDINGS[ref.dtype], (number,), ref.dtype._compute))

    def chain(self, names: tuple[str, ...], stores: dict[Ref, int]) -> Chain:
        steps, inputs, scalars = tuple(self.steps), tuple(self.inputs), tuple(self.scalars)
        return Chain(names, steps, tuple(stores.values()), inputs, tuple(stores), scalars)


def joined(first: Chain, second: Chain, keep_first: bool = True) -> Chain:
    """Both in one. Where the second loads what the first stores, it takes the value instead."""
    builder = _Builder()
    stores = dict(zip(first.outputs, builder.take(first, first.results, {})))
    later = dict(zip(second.outputs, builder.take(second, second.results, stores)))
    return builder.chain(first.names + second.names, stores | later if keep_first else later)


def trimmed(chain: Chain, outputs: Sequence[Ref]) -> Chain:
    """Only these outputs, and what they need."""
    builder, stores = _Builder(), dict(zip(chain.outputs, chain.results))
    results = builder.take(chain, [stores[output] for output in outputs], {})
    return builder.chain(chain.names, dict(zip(outputs, results)))
