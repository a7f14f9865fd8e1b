"""The counted trials: their order, going on after a case that breaks, and cutting a hopeless arm short."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Container, Iterator, Sequence

from collective_truth.evidence.folder import now
from collective_truth.launch.processes import MAX_AHEAD
from collective_truth.launch.progress import Progress
from collective_truth.launch.session import Launch, Session
from collective_truth.plan.model import Arm, Plan

STRIKES = 3
"""Broken cases in a row after which a collective is skipped; and hopeless trials after which an arm is."""


def schedule(plan: Plan) -> Iterator[tuple[Arm, int]]:
    """Arms take turns, so that drift over time is not mistaken for an arm's effect."""
    for turn in itertools.count() if plan.duration else range(max(arm.repeats for arm in plan.arms)):
        yield from ((arm, arm.first_trial + turn) for arm in plan.arms if plan.duration or turn < arm.repeats)


class Trials:
    def __init__(self, session: Session, progress: Progress) -> None:
        self._session, self._plan, self._progress = session, session.plan, progress
        calls = [case.partition("/")[0] for case in self._plan.cases]
        self._collectives = [call.partition(".")[0] for call in calls]
        self._starts = [calls.index(call) for call in dict.fromkeys(calls)]
        self.reached: Counter[str] = Counter()
        """Trials of each arm so far, in any session."""

    def run(self, done: Container[tuple[str, int]], seconds: float | None) -> None:
        """All but those `done`; in a soak, until `seconds` have passed and every arm has had a turn."""
        started, pending = time.monotonic(), schedule(self._plan)
        queue: deque[tuple[Arm, int]] = deque()
        hopeless: dict[str, int] = {arm.name: 0 for arm in self._plan.arms}
        cut: set[str] = set()
        while len(cut) < len(self._plan.arms):
            while len(queue) <= MAX_AHEAD and (turn := next(pending, None)):
                if (turn[0].name, turn[1]) in done:
                    self.reached[turn[0].name] += 1
                elif turn[0].name not in cut:
                    queue.append(turn)
            time_up = seconds is not None and time.monotonic() - started > seconds
            if not queue or (time_up and self.reached[queue[0][0].name]):
                return
            arm, number = queue.popleft()
            # The control that ends the run most likely uses the first arm.
            upcoming = [*(later.name for later, _ in queue), self._plan.arms[0].name]
            outcome, failed_early = self._trial(arm, number, upcoming)
            self.reached[arm.name] += 1
            self._progress.trial(arm.name, number, outcome)
            hopeless[arm.name] += failed_early
            if hopeless[arm.name] == self.reached[arm.name] == STRIKES and (seconds or arm.repeats > STRIKES):
                reason = f"its first {STRIKES} trials all hung or failed at the start"
                self._session.journal.record("cut", arm=arm.name, reason=reason)
                self._progress.cut(arm.name, arm.repeats - STRIKES, reason)
                cut.add(arm.name)
                queue = deque(turn for turn in queue if turn[0] is not arm)

    def _trial(self, arm: Arm, number: int, upcoming: Sequence[str]) -> tuple[str, bool]:
        """The outcome, for the progress line only; and whether it hung or never got to a case."""
        first = self._starts[number % len(self._starts)]
        remaining = [*range(first, len(self._plan.cases)), *range(first)]
        seen: set[str] = set()
        streak, last_broken, stillborn = 0, None, False
        for attempt in itertools.count():
            launch = Launch("trial", arm.name, number, self._session.everyone, remaining, arm.inject, attempt)
            answers = self._session.launch([launch], upcoming).values()
            seen |= {answer["outcome"] for answer in answers} | {"wrong" for answer in answers if answer["wrong"]}
            broken = [answer for answer in answers if answer["outcome"] != "finished"]
            if any(answer["phase"] in ("start", "import", "init") for answer in broken):
                stillborn = attempt == 0
                break
            positions = [answer["position"] for answer in broken if answer["position"] is not None]
            if not positions:
                break
            position = min(positions)
            collective = self._collectives[remaining[position]]
            streak = streak + 1 if position == 0 and collective == last_broken else 1
            last_broken, remaining = collective, remaining[position + 1 :]
            others = [case for case in remaining if self._collectives[case] != collective]
            if streak == STRIKES and others != remaining:
                self._session.journal.record("gave-up", arm=arm.name, trial=number, collective=collective, at=now())
                remaining = others
            if not remaining:
                break
        outcome = next(
            (word for word in ("wrong", "hang") if word in seen), "pass" if seen == {"finished"} else "error"
        )
        return outcome, stillborn or outcome == "hang"
