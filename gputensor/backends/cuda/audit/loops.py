"""Where a compiled kernel spends its time: its inner loops and its epilogue, and what each costs.

The counts are static, and for one thread: each instruction of a region counts once, on whichever
side of a branch it lies. They are not times.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from gputensor.backends.cuda.audit.bank_conflicts import shared_accesses
from gputensor.backends.cuda.compiling.compiler import WARP_SIZE
from gputensor.backends.cuda.compiling.kernel_cache import kept_beside
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel
from gputensor.backends.cuda.compiling.sass import Instruction, listing_of, parse, successors
from gputensor.backends.cuda.launch import VECTOR_BYTES

UNITS = {
    "scores": "score",
    "edges": "score",
    "products": "turn",
    "epilogue": "element",
    "stream": "byte",
}

_GLOBAL_STORES = {"STG", "UTMASTG", "UTMAREDG", "RED", "REDG"}
_GLOBAL_ACCESSES = {"LDG", "STG", "LDGSTS"}


class CodeRegion(NamedTuple):
    """The kinds, and the unit of work that each one's costs are divided by:

    - "scores", what every turn runs of a matrix loop with exponentials, as in attention: one score.
    - "edges", what only some turns of that loop run, as on the causal diagonal: one score.
    - "products", any other matrix loop: one turn.
    - "epilogue", what follows the matrix loops: one element of the output tile.
    - "stream", a loop of another kernel, or all of it if it has none: one byte of global memory.
    """

    kind: str
    address: int  # of its first instruction
    units: float
    instructions: int
    branches: int
    stall_cycles: int
    bank_conflicts: float | None  # passes through shared memory ÷ the fewest possible, if known


def regions_of(kernel: CompiledKernel, warps: int) -> list[CodeRegion]:
    """`warps` are the launch's, since each specialized group of as many has code of its own.

    There are none for tcgen05, whose products run apart from the threads' instructions.
    """
    if "tcgen05.mma" in kernel.ptx:
        return []
    cubin = kernel.cubin
    listing = kept_beside(kernel.cache_entry, b"SASS" + cubin, lambda: listing_of(cubin).encode())
    dots = re.findall(r"tt\.dot .*-> tensor<((?:\d+x)+)", kernel.triton_ir)
    tiles = [prod(map(int, shape.split("x")[:-1])) / (WARP_SIZE * warps) for shape in dots]
    return regions_in(parse(listing.decode()), tiles)


def regions_in(code: Sequence[Instruction], tiles: Sequence[float]) -> list[CodeRegion]:
    """`tiles` has the elements that a thread holds of each matrix product's result, in order."""
    flow, accesses = _Flow(code), shared_accesses(code)
    regions = []
    for kind, positions, units in _matrix_parts(flow, tiles) if tiles else _streams(flow):
        body = [code[at] for at in sorted(positions)]
        passes = [accesses[at] for at in positions if at in accesses]
        known = [each for each in passes if each]
        conflicts = sum(x.actual for x in known) / sum(x.ideal for x in known) if known else 1.0
        region = CodeRegion(
            kind,
            body[0].address,
            units,
            instructions=len(body),
            branches=sum(bool(each.targets) for each in body),
            stall_cycles=sum(each.stall for each in body),
            bank_conflicts=conflicts if len(known) == len(passes) else None,
        )
        regions.append(region)
    return regions


class _Flow:
    """The control flow. In `order`, only the jumps that close a loop go backwards."""

    def __init__(self, code: Sequence[Instruction]) -> None:
        self.code = code
        self.after = {0: successors(code, 0)}
        finished, path = [], [(0, iter(self.after[0]))]
        while path:
            unseen = next((at for at in path[-1][1] if at not in self.after), None)
            if unseen is None:
                finished.append(path.pop()[0])
            else:
                self.after[unseen] = successors(code, unseen)
                path.append((unseen, iter(self.after[unseen])))
        self.order = finished[::-1]
        self.rank = {at: rank for rank, at in enumerate(self.order)}
        self.before: dict[int, list[int]] = {at: [] for at in self.order}
        for at in self.order:
            for following in self.after[at]:
                self.before[following].append(at)

    def innermost_loops(self, around: Collection[int]) -> list[list[int]]:
        """The smallest loops that hold any of these positions, each in `order` from its head."""
        loops = []
        for head in self.order:
            body, new = {head}, [at for at in self.before[head] if self.rank[at] >= self.rank[head]]
            is_loop = bool(new)
            while new:
                if (at := new.pop()) not in body and self.rank[at] > self.rank[head]:
                    body.add(at)
                    new += self.before[at]
            if is_loop and not body.isdisjoint(around):
                loops.append(body)
        inner = [body for body in loops if not any(other < body for other in loops)]
        return [sorted(body, key=self.rank.__getitem__) for body in inner]

    def conditional_runs(self, loop: Sequence[int]) -> Iterator[list[int]]:
        """The stretches of a loop that some turns jump over."""
        place = {at: number for number, at in enumerate(loop)} | {loop[0]: len(loop)}
        run: list[int] = []
        furthest = 0
        for number, at in enumerate(loop):
            if number < furthest:
                run.append(at)
            elif run:
                yield run
                run = []
            furthest = max(furthest, *(place.get(each, 0) for each in self.after[at]))
        yield run

    def downstream(self, starts: Iterable[int], backwards: bool = False) -> set[int]:
        """These, and all that they lead to (or that leads to them) without going round a loop."""
        edges, reached = self.before if backwards else self.after, set(starts)
        for at in self.order[:: -1 if backwards else 1]:
            if at in reached:
                reached.update(x for x in edges[at] if (self.rank[x] < self.rank[at]) == backwards)
        return reached


_Part = tuple[str, Collection[int], float]


def _matrix_parts(flow: _Flow, tiles: Sequence[float]) -> Iterator[_Part]:
    """A persistent kernel's epilogue is the conditional part of its loop that stores."""
    code = flow.code
    on_tensor_cores = {at for at in flow.order if code[at].opcode.endswith("MMA")}
    products = on_tensor_cores or {at for at in flow.order if code[at].opcode in ("FFMA", "DFMA")}
    loops, output_tile = flow.innermost_loops(products), tiles[0]
    multiplying = on_tensor_cores.union(*loops)
    epilogue = flow.downstream(multiplying) - flow.downstream(multiplying, backwards=True)
    for loop in loops:
        runs = list(flow.conditional_runs(loop))
        for run in runs:
            stores = any(code[at].opcode in _GLOBAL_STORES for at in run)
            if stores and on_tensor_cores.isdisjoint(run):
                epilogue.update(run)
        step = set(loop) - epilogue
        if any("EX2" in code[at].modifiers for at in step):
            output_tile = tiles[-1]
            edges = step & {at for run in runs for at in run}
            yield "scores", step - edges, tiles[0]
            if edges:
                yield "edges", edges, tiles[0]
        elif step & products:
            yield "products", step, 1
    if epilogue:
        yield "epilogue", epilogue, output_tile


def _streams(flow: _Flow) -> Iterator[_Part]:
    code = flow.code
    moved = {at: code[at].access_bytes for at in flow.order if code[at].opcode in _GLOBAL_ACCESSES}
    loops = [(loop, sum(moved.get(at, 0) for at in loop)) for loop in flow.innermost_loops(moved)]
    total = sum(moved.values())
    # A loop that reads a word or two a turn searches a table, and the work comes after it.
    streaming = [(loop, nbytes) for loop, nbytes in loops if nbytes >= min(VECTOR_BYTES, total / 2)]
    for part, nbytes in streaming or [(flow.order, total)]:
        if nbytes:
            yield "stream", part, nbytes
