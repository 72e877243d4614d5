"""pytest plugins for a run on a GPU, where a kernel may hang and the time may run out."""

import faulthandler
import os
import time
from collections import Counter

import pytest


class TimeLimit:
    """Ends a process whose test hangs, after printing where. Under xdist another takes its place.

    A hung kernel blocks in C, where no signal handler runs, and faulthandler's thread needs no GIL.
    pytest's own use of it stops at a failure, and so misses a hang in that test's teardown.
    """

    def __init__(self, seconds):
        self._seconds = seconds
        self._stderr = os.dup(2)  # during a test it is captured

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        faulthandler.dump_traceback_later(self._seconds, exit=True, file=self._stderr)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


class Progress:
    """Prints each failure at once, and keeps a file true, so that a killed run loses nothing."""

    def __init__(self, config, path, limit):
        self._config, self._path, self._limit = config, path, limit
        self._running = {}  # when each one's present phase began
        self._outcomes, self._failures = {}, {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def pytest_sessionstart(self, session):
        self._session = session

    def pytest_collectreport(self, report):
        if report.failed:
            self._note_failure(report, _reason(report))

    def pytest_runtest_logstart(self, nodeid):
        self._running[nodeid] = time.time()
        self._write()

    def pytest_runtest_logreport(self, report):
        test, now = report.nodeid, time.time()
        waited = now - self._running.pop(test, now)
        if report.when in ("setup", "call"):
            self._running[test] = report.stop
        if (report.when == "call" or not report.passed) and test not in self._failures:
            self._outcomes[test] = report.outcome
        if report.when == "???":  # xdist's word for a worker that died
            # A worker starts a test a little before this process hears of it.
            hung = self._limit and waited > 0.9 * self._limit
            why = f"hung for {self._limit:g} s" if hung else "its process died"
            self._note_failure(report, why)
        elif report.failed:
            self._note_failure(report, _reason(report))
        self._write()

    def _note_failure(self, report, why):
        self._failures.setdefault(report.nodeid, []).append(why)
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        terminal.write_line(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n")
        terminal.flush()

    def _write(self):
        counts, total = Counter(self._outcomes.values()), self._session.testscollected
        ended = ", ".join(f"{counts[each]} {each}" for each in ("passed", "failed", "skipped"))
        lines = [f"{total} tests: {ended}, {total - counts.total()} not finished", ""]
        lines += [f"- Failed: {test}: {'; '.join(why)}" for test, why in self._failures.items()]
        lines += [f"- Was running: {test}" for test in self._running]
        draft = self._path.with_suffix(".tmp")
        draft.write_text("\n".join(lines) + "\n", "utf-8")
        draft.replace(self._path)


def _reason(report):
    if crash := getattr(report.longrepr, "reprcrash", None):
        return " ".join(crash.message.split())[:200]
    return report.longreprtext.splitlines()[-1][:200]


def breadth_first(items):
    """Each function's first case leads, and then all functions advance at the same pace."""

    def function(item):
        return item.nodeid.partition("[")[0]

    totals, seen, share = Counter(map(function, items)), Counter(), {}
    for item in items:
        share[item] = seen[function(item)] / totals[function(item)]
        seen[function(item)] += 1
    return sorted(items, key=share.get)
