"""Drops work whose result is never used, and work that has been done before."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence

from gputensor.compiler.chains import as_call, as_fusible
from gputensor.compiler.programs import trimmed
from gputensor.compiler.segments import is_collective
from gputensor.core.calls import Call, Ref


def without_dead_work(
    calls: Sequence[Call], visible: Collection[int], others_wait: bool = True
) -> list[Call]:
    """`visible` has the buffers that outlast the calls. While `others_wait`, collectives stay."""
    live, kept = set(visible), []
    for call in reversed(calls):
        needed = [ref.buffer in live for ref in call.outputs]
        if not any(needed) and not (others_wait and is_collective(call)):
            continue
        if not all(needed) and (fusible := as_fusible(call)):
            outputs = [ref for ref, need in zip(fusible.chain.outputs, needed) if need]
            call = as_call(fusible._replace(chain=trimmed(fusible.chain, outputs)))
        live.update(ref.buffer for ref in call.inputs)
        kept.append(call)
    return kept[::-1]


def written_once(calls: Sequence[Call], given: Collection[int]) -> set[int]:
    """The buffers that hold one value all their life. `given` ones had another before."""
    writes = Counter(ref.buffer for call in calls for ref in call.outputs)
    return {buffer for buffer, count in writes.items() if count == 1 and buffer not in given}


def private_buffers(calls: Sequence[Call], visible: Collection[int]) -> set[int]:
    """Those that only pass a value from one call to one other."""
    readers = Counter(ref.buffer for call in calls for ref in call.inputs)
    return {buffer for buffer in written_once(calls, visible) if readers[buffer] == 1}


def without_repeated_work(
    calls: Sequence[Call], visible: Collection[int], fresh_starts: Collection[int]
) -> list[Call]:
    """Nothing is reused across the calls numbered in `fresh_starts`."""
    replaceable = written_once(calls, visible)
    versions: Counter[int] = Counter()
    earlier: dict[Hashable, tuple[Ref, ...]] = {}
    renamed: dict[int, int] = {}
    kept = []
    for number, call in enumerate(calls):
        if number in fresh_starts:
            earlier.clear()
        inputs = tuple(r._replace(buffer=renamed.get(r.buffer, r.buffer)) for r in call.inputs)
        if all(ref.buffer in replaceable for ref in call.outputs) and not is_collective(call):
            read = tuple((ref, versions[ref.buffer]) for ref in inputs)
            forms = tuple((ref.dtype, ref.layout) for ref in call.outputs)
            key = call.primitive, read, repr(call.scalars), forms
            if (outputs := earlier.setdefault(key, call.outputs)) is not call.outputs:
                renamed |= {new.buffer: old.buffer for new, old in zip(call.outputs, outputs)}
                continue
        versions.update(ref.buffer for ref in call.outputs)
        kept.append(call._replace(inputs=inputs))
    return kept
