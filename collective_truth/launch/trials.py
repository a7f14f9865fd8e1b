"""The counted trials: their order, going on after a case that breaks, and cutting a hopeless arm short."""

import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from collective_truth.analysis.result import ArmResult, Trial
from collective_truth.evidence.folder import now
from collective_truth.launch.processes import MAX_AHEAD
from collective_truth.launch.progress import Progress
from collective_truth.launch.session import Launch, Session
from collective_truth.launch.watchdog import STARTING
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm, Plan

STRIKES = 3
"""Broken cases in a row after which a collective is skipped; and hopeless trials after which an arm is."""


def schedule(plan: Plan) -> Iterator[tuple[Arm, int]]:
    """Arms take turns, so that drift over time is not mistaken for an arm's effect."""
    for turn in itertools.count() if plan.duration else range(max(arm.repeats for arm in plan.arms)):
        yield from ((arm, arm.first_trial + turn) for arm in plan.arms if plan.duration or turn < arm.repeats)


def _was_hopeless(trial: Trial) -> bool:
    return trial.outcome == "hang" or any(broken.phase in STARTING for broken in trial.breaks[:1])


class Trials:
    def __init__(self, session: Session, progress: Progress, earlier: Sequence[ArmResult] = ()) -> None:
        """`earlier` is what other sessions did."""
        self._session, self._plan, self._progress = session, session.plan, progress
        self._collectives = [parse_case(case).collective for case in self._plan.cases]
        begun = [trial for arm in earlier for trial in arm.trials]
        done = [trial for trial in begun if trial.outcome != "missing"]
        self._begun, self._done = ({(trial.arm, trial.number) for trial in trials} for trials in (begun, done))
        self._hopeless = Counter(trial.arm for trial in done if _was_hopeless(trial))
        self._cut = {arm.name for arm in earlier if arm.cut}
        self.reached = Counter(trial.arm for trial in done)
        """Trials of each arm so far, in any session."""

    def run(self, seconds: float | None) -> None:
        """All that are not done; in a soak, until `seconds` have passed and every arm has had a turn."""
        started, pending = time.monotonic(), schedule(self._plan)
        queue: deque[tuple[Arm, int]] = deque()
        while len(self._cut) < len(self._plan.arms):
            while len(queue) <= MAX_AHEAD and (turn := next(pending, None)):
                if turn[0].name not in self._cut and (turn[0].name, turn[1]) not in self._done:
                    queue.append(turn)
            if not queue:
                return
            arm, number = queue.popleft()
            owed = not self.reached[arm.name] or (arm.name, number) in self._begun
            if seconds is not None and time.monotonic() - started > seconds and not owed:
                return
            if self._hopeless[arm.name] == self.reached[arm.name] >= STRIKES:
                self._cut_short(arm)
                queue = deque(turn for turn in queue if turn[0] is not arm)
                continue
            # The control that ends the run most likely uses the first arm.
            upcoming = [*(later.name for later, _ in queue), self._plan.arms[0].name]
            outcome, hopeless = self._trial(arm, number, upcoming)
            self.reached[arm.name] += 1
            self._hopeless[arm.name] += hopeless
            self._progress.trial(arm.name, number, outcome)

    def _cut_short(self, arm: Arm) -> None:
        reason = f"its first {self.reached[arm.name]} trials all hung or failed at the start"
        self._session.journal.record("cut", arm=arm.name, reason=reason)
        self._progress.cut(arm.name, arm.repeats - self.reached[arm.name], reason)
        self._cut.add(arm.name)

    def _trial(self, arm: Arm, number: int, upcoming: Sequence[str]) -> tuple[str, bool]:
        """The outcome, for the progress line only; and whether it hung or never got to a case."""
        remaining = self._plan.order(number)
        seen: set[str] = set()
        streak, last_broken, stillborn = 0, None, False
        for attempt in itertools.count():
            launch = Launch("trial", arm.name, number, self._session.everyone, remaining, arm.inject, attempt)
            answers = self._session.launch([launch], upcoming).values()
            seen |= {answer["outcome"] for answer in answers} | {"wrong" for answer in answers if answer["wrong"]}
            broken = [answer for answer in answers if answer["outcome"] != "finished"]
            if any(answer["phase"] in STARTING for answer in broken):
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
