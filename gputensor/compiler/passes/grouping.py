"""Puts off long matrix products that nothing waits for, to launch several as one.

A layer's weight gradient has few tiles and a long sum. Alone it must be split to fill the GPU, and
the parts added up. The weight gradients of a few layers fill it as they are.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gputensor.compiler.passes.chains import is_movable_map, users_of
from gputensor.compiler.passes.simplify import are_independent
from gputensor.core.backend import Call
from gputensor.core.primitives import MOST_MEMBERS, MatmulGroup, Member

_SHORTEST_SUM = 512  # a shorter one is never split

Estimate = Callable[[Call], float]


class _Group(NamedTuple):
    """The places of its members, and of the elementwise calls among them that must follow it."""

    members: tuple[int, ...]
    followers: tuple[int, ...] = ()


def grouped(
    calls: Sequence[Call], lasting: Collection[int], sizes: Sequence[int], estimate: Estimate
) -> list[Call]:
    """No group raises the peak of memory, of which `lasting` buffers are no part."""
    result = list(calls)
    for kind in dict.fromkeys(filter(None, map(_kind, calls))):
        places = [place for place, call in enumerate(result) if _kind(call) == kind]
        if len(places) > 1:
            memory = _Memory(result, lasting, sizes)
            result = _rewritten(result, _fastest(result, places, memory, estimate))
    return result


def _kind(call: Call) -> Hashable:
    """What the members of a group have in common, or None for a call that can be in none."""
    if not isinstance(call.primitive, Member):
        return None
    a, b = (ref.layout for ref in call.inputs[:2])
    if len(a.shape) != 2 or a.shape[1] < _SHORTEST_SUM or call.inputs[0].dtype.size_in_bytes != 2:
        return None
    dtypes = tuple(ref.dtype for ref in call.inputs + call.outputs)
    orders = a.strides[1] == 1, b.strides[1] == 1
    return call.primitive, repr(call.scalars), dtypes, a.shape[1], orders


class _Memory:
    """When each temporary buffer is alive, and the bytes that are left under the peak."""

    def __init__(self, calls: Sequence[Call], lasting: Collection[int], sizes: Sequence[int]):
        self._sizes = sizes
        users = users_of(call.inputs + call.outputs for call in calls)
        self._last = {buffer: users[buffer][-1] for buffer in users.keys() - set(lasting)}
        changes = [0] * (len(calls) + 1)
        for buffer, last in self._last.items():
            changes[users[buffer][0]] += sizes[buffer]
            changes[last + 1] -= sizes[buffer]
        held = list(accumulate(changes))
        peak = max(held)
        self._spare = [peak - nbytes for nbytes in held]

    def has_room(self, place: int, buffers: Collection[int]) -> bool:
        """Whether these could still be held at that place."""
        overdue = (buffer for buffer in buffers if self._last.get(buffer, place) < place)
        return sum(self._sizes[buffer] for buffer in overdue) <= self._spare[place]


def _fastest(
    calls: Sequence[Call], places: Sequence[int], memory: _Memory, estimate: Estimate
) -> list[_Group]:
    """The best way to cut the products at these places into runs."""
    best: dict[int, tuple[float, list[_Group]]] = {len(places): (0, [])}
    for start in reversed(range(len(places))):
        ways = []
        for group in _possible(calls, places[start : start + MOST_MEMBERS], memory):
            seconds, later = best[start + len(group.members)]
            # Rounded, so that a group which is launched member by member anyway does not win.
            ways.append((round(seconds + estimate(_call_of(calls, group)), 12), [group, *later]))
        best[start] = min(ways, key=lambda way: way[0])
    return best[0][1]


def _possible(calls: Sequence[Call], places: Sequence[int], memory: _Memory) -> Iterator[_Group]:
    """The first product alone, with the second, and so on, while the earlier ones can wait."""
    group = _Group(())
    waiting: defaultdict[int, list[Call]] = defaultdict(list)  # by the buffers that they touch
    for place in range(places[0], places[-1] + 1):
        call = calls[place]
        buffers = {ref.buffer for ref in call.inputs + call.outputs}
        is_free = all(are_independent(call, waiting[b]) for b in buffers & waiting.keys())
        if not memory.has_room(place, waiting) or not (is_free or is_movable_map(call)):
            return
        if place in places:
            yield (group := group._replace(members=(*group.members, place)))
        elif is_free:
            continue
        else:
            group = group._replace(followers=(*group.followers, place))
        for buffer in buffers:
            waiting[buffer].append(call)


def _call_of(calls: Sequence[Call], group: _Group) -> Call:
    first, *others = members = [calls[place] for place in group.members]
    if not others:
        return first
    assert isinstance(first.primitive, Member)
    inputs = tuple(ref for member in members for ref in member.inputs)
    outputs = tuple(ref for member in members for ref in member.outputs)
    return Call(MatmulGroup(first.primitive, len(members)), inputs, outputs, first.scalars)


def _rewritten(calls: Sequence[Call], groups: Sequence[_Group]) -> list[Call]:
    at = [[call] for call in calls]
    for group in groups:
        for place in group.members + group.followers:
            at[place] = []
        at[group.members[-1]] = [_call_of(calls, group), *(calls[p] for p in group.followers)]
    return [call for each in at for call in each]
