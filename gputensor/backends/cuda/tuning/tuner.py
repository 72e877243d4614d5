"""Makes a backend's plans, and while tuning is on, times the candidates that planners offer."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gputensor.backends.cuda.launch import Runtime
from gputensor.backends.cuda.plan import Decision, Plan, Signature, make_plan
from gputensor.backends.cuda.tuning import cache
from gputensor.backends.cuda.tuning.bench import Bench
from gputensor.backends.cuda.tuning.switch import is_tuning
from gputensor.core.errors import DeviceError
from gputensor.core.primitives import Primitive

# A rival must take less than this share of the default's time, or the gain may be noise.
_WORTHWHILE = 0.98


class Tuner:
    """`chosen` has each problem that it has met. Without `uses_cache`, all are timed afresh."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self.chosen: dict[str, str] = {}
        self.uses_cache = True

    def plan(self, primitive: Primitive, signatures: Sequence[Signature]) -> Plan:
        """Plans are made before anything is launched or captured, so timing disturbs neither."""
        planned = partial(make_plan, self._runtime.gpu, primitive, signatures)
        plan = planned()
        if not (plan.decisions and is_tuning() and self._has_clock()):
            return plan
        with self._lock:
            for decision in plan.decisions:
                if decision.problem not in self.chosen:
                    self.chosen[decision.problem] = self._decide(decision, planned, signatures)
            return planned(self.chosen)

    def _has_clock(self) -> bool:
        return self._runtime.timed(lambda: None) is not None

    def _decide(
        self,
        decision: Decision,
        planned: Callable[[Mapping[str, str]], Plan],
        signatures: Sequence[Signature],
    ) -> str:
        gpu, (problem, candidates) = self._runtime.gpu, decision
        if self.uses_cache and (stored := cache.recall(gpu, problem)):
            return stored
        plans = {name: planned(self.chosen | {problem: name}) for name in candidates}
        try:
            best = self._race(problem, self._compiled(plans), signatures)
        except MemoryError:
            warnings.warn(f"gputensor: no room on {gpu.name} to tune {problem}", stacklevel=2)
            return candidates[0]
        return cache.remember(gpu, problem, best) if self.uses_cache else best

    def _compiled(self, plans: dict[str, Plan]) -> dict[str, Plan]:
        """Those that fit the GPU. The first must: its error is the op's."""
        self._runtime.compile_ahead([launch for plan in plans.values() for launch in plan.launches])
        fitting: dict[str, Plan] = {}
        for name, plan in plans.items():
            try:
                for launch in plan.launches:
                    self._runtime.prepare(launch)
            except DeviceError:
                if not fitting:
                    raise
            else:
                fitting[name] = plan
        return fitting

    def _race(self, problem: str, plans: dict[str, Plan], signatures: Sequence[Signature]) -> str:
        """The fastest of those that give the first one's results."""
        default, *rivals = plans
        bench = Bench(self._runtime, signatures, list(plans.values()))
        seconds = dict(zip(plans, bench.seconds(list(plans.values()))))
        faster = [name for name in rivals if seconds[name] < _WORTHWHILE * seconds[default]]
        expected = bench.results(plans[default]) if faster else []
        for name in sorted(faster, key=seconds.__getitem__):
            if bench.agree(bench.results(plans[name]), expected):
                return name
            warnings.warn(
                f"gputensor: tuning passes over {name}, whose results differ from those of "
                f"{default} for {problem}",
                stacklevel=2,
            )
        return default
