"""Finds miscompiled `wgmma` kernels, and assembles them in another way."""

import json
import logging
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gputensor.backends.cuda.compiling import sass
from gputensor.backends.cuda.compiling.kernel_cache import kept_beside
from gputensor.backends.cuda.compiling.ptxas import CompiledKernel, Ptxas, assemble
from gputensor.backends.cuda.compiling.sass import Instruction, successors
from gputensor.core.errors import DeviceError

# Finds, in machine code for sm_90, the two known ways in which `wgmma` kernels are miscompiled.
#
# - ptxas 12.8 may build an operand's descriptor from a register that nothing wrote.
# - A loop may overwrite the left operand of a wgmma in flight, if that operand is in registers.
#
# Both searches follow every path through the code, so they may report one that no launch takes.


class _Graph(NamedTuple):
    """What can run, from the entry at 0. Each call has its own copy of the subroutine."""

    nodes: list[Instruction]
    after: list[list[int]]
    before: list[list[tuple[int, str]]]  # each with the guard that held or failed on the way here


def wgmma_defects(code: Sequence[Instruction]) -> list[str]:
    """The first case of each defect, in words. Empty if the code is sound."""
    graph = _graph_of(code)
    searches = _unwritten_descriptors(graph), _overwritten_operands(graph)
    return [found for search in searches if (found := next(search, None))]


def _unwritten_descriptors(graph: _Graph) -> Iterator[str]:
    """Trace each descriptor back through all that it is computed from. None may reach the entry.

    A path carries the guards that are known to hold on it, and ends where they contradict.
    """
    known: dict[tuple[int, str], frozenset[str]] = {}
    for start, wgmma in enumerate(graph.nodes):
        if not wgmma.is_wgmma:
            continue
        holds = frozenset(filter(None, [wgmma.guard]))
        descriptors = wgmma.registers(1 if wgmma.operands[1].startswith("gdesc") else 2)
        needed = [(start, register, holds) for register in sorted(descriptors)]
        while needed:
            node, register, holds = needed.pop()
            if (node, register) in known:
                if known[node, register] <= holds:
                    continue
                holds &= known[node, register]
            known[node, register] = holds
            if node == 0:
                yield (
                    f"the wgmma at {wgmma.address:#x} has a descriptor built from {register}, "
                    "which nothing wrote"
                )
            for earlier, guard in graph.before[node]:
                for name, assumed in _sources(graph.nodes[earlier], register, holds, guard):
                    if not any(_negated(each) in assumed for each in assumed):
                        needed.append((earlier, name, assumed))


def _sources(
    instruction: Instruction, register: str, holds: frozenset[str], edge_guard: str
) -> Iterator[tuple[str, frozenset[str]]]:
    """The registers that `register` comes from, one instruction earlier, and what holds there."""
    holds = frozenset(guard for guard in holds if guard.lstrip("!") not in instruction.writes)
    if edge_guard:
        holds |= {edge_guard}
    if register not in instruction.writes:
        yield register, holds
    elif guard := instruction.guard:
        yield register, holds | {_negated(guard)}
        yield from ((name, holds | {guard}) for name in sorted(instruction.reads))
    else:
        yield from ((name, holds) for name in sorted(instruction.reads))


def _overwritten_operands(graph: _Graph) -> Iterator[str]:
    """Follow each wgmma until a wait covers it. Till then it reads its A and its accumulators.

    `gsb0` on a wgmma ends its group, and `WARPGROUP.DEPBAR.LE gsb0, N` waits for all groups but the
    last N. Wgmmas may follow each other on the same accumulators.
    """
    for start, wgmma in enumerate(graph.nodes):
        if not wgmma.is_wgmma:
            continue
        left = frozenset() if wgmma.operands[1].startswith("gdesc") else wgmma.registers(1)
        in_use = left | wgmma.writes
        fewest: dict[int, int] = {}  # groups ended on the way to each node, its own included
        paths = [(node, int("gsb0" in wgmma.operands)) for node in graph.after[start]]
        while paths:
            node, groups = paths.pop()
            if node in fewest and fewest[node] <= groups:
                continue
            fewest[node], later = groups, graph.nodes[node]
            if hit := later.writes & (left if later.is_wgmma else in_use):
                yield (
                    f"{later.opcode} at {later.address:#x} overwrites {min(hit)}, which the wgmma "
                    f"at {wgmma.address:#x} may still be reading"
                )
            if "gsb0" in later.operands and not later.guard:
                if later.is_wgmma:
                    groups += 1
                elif groups > int(later.operands[1], 0):
                    continue
            paths += ((each, groups) for each in graph.after[node])


def _graph_of(code: Sequence[Instruction]) -> _Graph:
    # A place is a position in the code, after those of the calls that have not returned.
    places: list[tuple[int, ...]] = [(0,)]
    numbers = {places[0]: 0}
    graph = _Graph([], [], [[]])
    for node, place in enumerate(places):  # which grows meanwhile
        graph.nodes.append(code[place[-1]])
        graph.after.append([])
        for target, guard in _steps(code, place):
            if target not in numbers:
                numbers[target] = len(places)
                places.append(target)
                graph.before.append([])
            graph.after[node].append(numbers[target])
            graph.before[numbers[target]].append((node, guard))
    return graph


def _steps(
    code: Sequence[Instruction], place: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each place that can come next, and a guard that holds if it does."""
    *calls, position = place
    instruction = code[position]
    guard, following = instruction.guard, (*calls, position + 1)
    if instruction.opcode == "RET":
        jumps = [(*calls[:-1], calls[-1] + 1)] if calls else []
    elif instruction.is_call:
        jumps = [(*place, target) for target in instruction.targets] or [following]
    elif instruction.targets:
        jumps = [(*calls, target) for target in instruction.targets]
    else:
        yield from (((*calls, each), "") for each in successors(code, position))
        return
    yield from ((jump, guard) for jump in jumps)
    if instruction.opcode == "BRA" and len(instruction.operands) > 1:  # it has a second condition
        yield following, ""
    elif guard:
        yield following, _negated(guard)


def _negated(guard: str) -> str:
    return guard[1:] if guard.startswith("!") else f"!{guard}"


# Keeps miscompiled `wgmma` kernels off the GPU, by assembling them in another way.
#
# A fixed ptxas is not enough, so every such kernel is checked: the PTX of Triton 3.6 and 3.7 itself
# lets a loop overwrite the left operand of a wgmma in flight.

FIX = "Triton 3.9 with driver 580 or later has neither of the known defects"


class MiscompileError(DeviceError):
    """No way to assemble a kernel gave sound code."""


def is_at_risk(kernel: CompiledKernel) -> bool:
    return "wgmma.mma_async" in kernel.ptx


def checked(kernel: CompiledKernel) -> CompiledKernel:
    """The kernel with its `defects`. The verdict is cached, for this cubin and this check."""
    return checked_together([kernel])[0]


def checked_together(kernels: Sequence[CompiledKernel]) -> list[CompiledKernel]:
    at_risk = list(filter(is_at_risk, kernels))

    @cache
    def code() -> list[list[Instruction]]:
        cubins = [kernel.cubin for kernel in at_risk]
        return sass.disassemble_together(cubins) if cubins[1:] else [sass.disassemble(*cubins)]

    def with_verdict(kernel: CompiledKernel) -> CompiledKernel:
        def verdict() -> bytes:
            return json.dumps(wgmma_defects(code()[at_risk.index(kernel)])).encode()

        found = kept_beside(kernel.cache_entry, _source_of_check() + kernel.cubin, verdict)
        return kernel._replace(defects=tuple(json.loads(found)))

    return [with_verdict(kernel) if kernel in at_risk else kernel for kernel in kernels]


@cache
def reassembled(kernel: CompiledKernel, assemblers: tuple[Ptxas, ...]) -> CompiledKernel:
    """A sound kernel in place of one with defects. Raises MiscompileError if there is none."""
    problem = f"{kernel.name} is miscompiled with ptxas {kernel.ptxas.version}"
    problem += f" ({'; '.join(kernel.defects)})"
    for way, attempt in _other_ways(kernel, assemblers):
        with suppress(subprocess.CalledProcessError):  # an older ptxas may not read this PTX
            if not (result := checked(assembled(attempt))).defects:
                message = "gputensor: %s, so it was assembled again %s. %s"
                logging.getLogger("gputensor").warning(message, problem, way, FIX)
                return result._replace(replaces=kernel.defects)
    raise MiscompileError(
        f"{problem}, and no other way to assemble it gives sound code, so it is not launched. "
        f"{FIX}; other block sizes, or num_stages=1, may avoid this one"
    )


def _other_ways(
    kernel: CompiledKernel, assemblers: tuple[Ptxas, ...]
) -> Iterator[tuple[str, CompiledKernel]]:
    """From those that cost the least speed."""
    for ptxas in assemblers:
        if ptxas != kernel.ptxas:
            yield f"with ptxas {ptxas.version}", kernel._replace(ptxas=ptxas)
    waiting = re.sub(r"(wgmma\.wait_group\S*\s+)\d+", r"\g<1>0", kernel.ptx)
    if waiting != kernel.ptx:
        for ptxas in assemblers:
            way = f"with ptxas {ptxas.version} to wait for each wgmma, which is slower"
            yield way, kernel._replace(ptxas=ptxas, ptx=waiting)
    plain = kernel._replace(ptx=waiting, ptxas_flags=(*kernel.ptxas_flags, "--opt-level=0"))
    yield "without optimization, which is far slower", plain


def assembled(kernel: CompiledKernel) -> CompiledKernel:
    """With the cubin of its `ptx`, `ptxas` and `ptxas_flags`."""
    recipe = kernel.ptxas, kernel.ptx, kernel.ptxas_flags
    cubin = kept_beside(kernel.cache_entry, repr(recipe).encode(), lambda: assemble(*recipe)[0])
    return kernel._replace(cubin=cubin)


@cache
def _source_of_check() -> bytes:
    return b"".join(Path(file or "").read_bytes() for file in (sass.__file__, __file__))
