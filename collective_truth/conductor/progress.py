"""Progress on standard error: a live bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from collective_truth.plan.model import Plan
from collective_truth.report.words import count


class Progress:
    """Says nothing."""

    def start(self, plan: Plan, already_done: int) -> None: ...

    def trial(self, arm: str, number: int, outcome: str) -> None: ...

    def calls(self, calls: int, seconds: float) -> None: ...

    def cut(self, arm: str, dropped: int, reason: str) -> None: ...

    def say(self, text: str) -> None: ...

    def stop(self) -> None: ...


class Lines(Progress):
    """Every unexpected failure, and otherwise a line now and then."""

    def __init__(self, failures_expected: bool = False) -> None:
        self._failures_expected = failures_expected

    def start(self, plan: Plan, already_done: int) -> None:
        self._duration, self._total = plan.duration, sum(arm.repeats for arm in plan.arms) - already_done
        self._counts: Counter[str] = Counter()
        self._started, self._last_line = time.monotonic(), 0.0
        self._stress = plan.arms[0].stress if all(arm.is_for_stress for arm in plan.arms) else None
        self._within, self._calls = 0.0, ""
        extent = f"for {plan.duration:g} s" if plan.duration else count(self._total, "trial")
        sizes = (count(plan.nproc, "rank"), count(len(plan.arms), "arm"), count(len(plan.cases), "case"))
        backends = " and ".join(dict.fromkeys(arm.backend or plan.backend for arm in plan.arms))
        self.say(f"{backends}, {', '.join(sizes)}: {extent}")

    def _fraction(self) -> float:
        elapsed, done = time.monotonic() - self._started, self._counts.total() + self._within
        return min(1.0, elapsed / self._duration if self._duration else done / max(1, self._total))

    def _status(self) -> str:
        left = (time.monotonic() - self._started) * (1 / max(self._fraction(), 1e-9) - 1)
        if self._stress and self._stress.seconds:  # a slow start says nothing of what is left
            left = (self._total - self._counts.total() - self._within) * self._stress.seconds
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self._counts.items())
        trials = f"{self._counts.total()}{'' if self._duration else f'/{self._total}'} trials"
        eta = f", ETA {left:.0f} s" if self._fraction() else ""
        return f"{self._calls}{trials}{counts and f' ({counts})'}{eta}"

    def trial(self, arm: str, number: int, outcome: str) -> None:
        self._counts[outcome] += 1
        self._within, self._calls = 0.0, ""
        if (outcome != "pass" and not self._failures_expected) or self._line_is_due():
            self._last_line = time.monotonic()
            self.say(f"{arm} trial {number}: {outcome}; {self._status()}")

    def calls(self, calls: int, seconds: float) -> None:
        if not (self._stress and calls and seconds):
            return
        limits = ((seconds, self._stress.seconds), (calls, self._stress.calls))
        self._within = min(0.999, max((now / limit for now, limit in limits if limit), default=0.0))
        self._calls = f"{count(calls, 'call')} checked, {calls / seconds:,.0f} a second; "
        if self._line_is_due(every=max(5.0, seconds / 10)):
            self._last_line = time.monotonic()
            self.say(self._status())

    def _line_is_due(self, every: float = 2) -> bool:
        return time.monotonic() - self._last_line > every or self._fraction() == 1

    def cut(self, arm: str, dropped: int, reason: str) -> None:
        self._total -= dropped
        self.say(f"arm {arm} is cut short: {reason}")

    def say(self, text: str) -> None:
        with suppress(OSError):  # a closed pipe or a full disk must not end the run
            print(text, file=sys.stderr, flush=True)


class Bar(Lines):
    _bar: Any = None

    def start(self, plan: Plan, already_done: int) -> None:
        from rich import console, progress

        super().start(plan, already_done)
        columns = (
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        self._bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
        self._task = self._bar.add_task("starting", total=1)
        self._bar.start()

    def trial(self, arm: str, number: int, outcome: str) -> None:
        super().trial(arm, number, outcome)
        self._bar.update(self._task, completed=self._fraction(), description=self._status())

    def calls(self, calls: int, seconds: float) -> None:
        super().calls(calls, seconds)
        self._bar.update(self._task, completed=self._fraction(), description=self._status())

    def _line_is_due(self, every: float = 2) -> bool:
        return False

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()


def for_terminal(failures_expected: bool = False) -> Progress:
    return (Bar if sys.stderr.isatty() else Lines)(failures_expected)
