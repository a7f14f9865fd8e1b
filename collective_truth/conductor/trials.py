"""The counted trials: their order, going on after a case that breaks, and not waiting twice for the same hang."""

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence

from collective_truth.analysis.result import ArmResult, Trial
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.session import Launch, Session
from collective_truth.evidence.folder import now
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm, Plan
from collective_truth.records.messages import Ran
from collective_truth.records.run import Cut, GaveUp
from collective_truth.records.spans import from_spans
from collective_truth.records.trial import STARTING
from collective_truth.supervisor.pool import MAX_AHEAD

STRIKES = 3
"""Failures in a row after which a case, a collective or an arm is given up."""


class Hangs:
    """Cases are known by their numbers. Arms share what they learn, but each gets to try for itself."""

    def __init__(self, collectives: Sequence[str]) -> None:
        self._collectives = collectives
        self._worked: set[int] = set()
        self._worked_in: dict[str, set[int]] = defaultdict(set)
        self._hung: set[str] = set()
        self._hopeless: set[str] = set()
        """Collectives of which some arm has given up cases."""
        self._strikes: Counter[tuple[str, str]] = Counter()
        self._hung_cases: Counter[int] = Counter()
        self.given_up: dict[str, set[int]] = defaultdict(set)
        """By arm."""

    def is_expected(self, arm: str, case: int) -> bool:
        if case in self._worked_in[arm]:
            return self._strikes[arm, self._collectives[case]] > 1
        return self._collectives[case] in self._hung or (bool(self._hung) and not self._worked)

    def worked(self, arm: str, cases: Iterable[int]) -> None:
        self._worked_in[arm].update(cases)
        self._worked |= self._worked_in[arm]

    def trial_ended(self, arm: str, hung: Iterable[int]) -> None:
        for collective in self._hung - {self._collectives[case] for case in hung}:
            self._strikes[arm, collective] = 0

    def hung(self, arm: str, case: int) -> None:
        collective = self._collectives[case]
        self._hung.add(collective)
        self._strikes[arm, collective] += 1
        self._hung_cases[case] += 1
        # An arm that hangs where another gave up is taken to be like it.
        alike = collective in self._hopeless and case not in self._worked_in[arm]
        if not (alike or self._strikes[arm, collective] >= STRIKES or (len(self._hung) > 1 and not self._worked)):
            return
        self._hopeless.add(collective)
        suspects = self._hopeless if alike else {collective}
        untried = (n for n, name in enumerate(self._collectives) if name in suspects and n not in self._worked)
        self.given_up[arm].update(untried, [case] if alike or self._hung_cases[case] >= STRIKES else [])


def schedule(plan: Plan) -> Iterator[tuple[Arm, int]]:
    """Arms take turns, so that drift over time is not mistaken for an arm's effect."""
    for turn in itertools.count() if plan.duration else range(max(arm.repeats for arm in plan.arms)):
        yield from ((arm, arm.first_trial + turn) for arm in plan.arms if plan.duration or turn < arm.repeats)


def _was_hopeless(trial: Trial) -> bool:
    stuck = any(broken.outcome == "hang" or broken.phase in STARTING for broken in trial.breaks)
    return stuck and not trial.passed | trial.wrong


class Trials:
    hopeless = "hung or failed at the start"

    def __init__(self, session: Session, progress: Progress, earlier: Sequence[ArmResult], until_hang: bool) -> None:
        """`earlier` is what other sessions did. With `until_hang`, an arm ends with its first trial that hangs."""
        self._session, self._plan, self._progress, self._until_hang = session, session.plan, progress, until_hang
        self._collectives = [parse_case(case).collective for case in self._plan.cases]
        # A planted hang says nothing of the arms without it.
        self._hangs: dict[object, Hangs] = defaultdict(lambda: Hangs(self._collectives))
        self._have_hung: set[str] = set()
        begun = [trial for arm in earlier for trial in arm.trials if not trial.is_control]
        done = [trial for trial in begun if trial.outcome != "missing"]
        self._begun, self._done = ({(trial.arm, trial.number) for trial in trials} for trials in (begun, done))
        self._hopeless = Counter(trial.arm for trial in done if _was_hopeless(trial))
        self._found = any(trial.outcome == "wrong" for trial in begun)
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
            if reason := self._reason_to_cut(arm):
                self._cut_short(arm, reason)
                queue = deque(turn for turn in queue if turn[0] is not arm)
                continue
            # The control that ends the run most likely uses the first arm.
            upcoming = [*(later.name for later, _ in queue), self._plan.arms[0].name]
            outcome, hopeless = self._trial(arm, number, upcoming)
            self.reached[arm.name] += 1
            self._hopeless[arm.name] += hopeless
            self._found = self._found or outcome == "wrong"
            self._progress.trial(arm.name, number, outcome)

    def _reason_to_cut(self, arm: Arm) -> str | None:
        tried, hung = self.reached[arm.name], arm.name in self._have_hung
        if self._found and arm.is_for_stress and not (arm.stress and arm.stress.keep_going):
            return "corruption had been found, and --keep-going was not given"
        if self._hopeless[arm.name] == tried >= STRIKES:
            return f"its first {tried} trials all {self.hopeless}"
        if hung and self._hopeless.total() == self.reached.total() >= STRIKES:
            return "it hung, and no trial of any arm has checked anything"
        return "it hung" if hung and self._until_hang else None

    def _cut_short(self, arm: Arm, reason: str) -> None:
        self._session.journal.record(Cut(arm.name, reason))
        self._progress.cut(arm.name, arm.repeats - self.reached[arm.name], reason)
        self._cut.add(arm.name)

    def _trial(self, arm: Arm, number: int, upcoming: Sequence[str]) -> tuple[str, bool]:
        """The outcome, for the progress line only; and whether it hung or failed to start, and checked nothing."""
        hangs, order = self._hangs[arm.inject], self._plan.order(number)
        remaining = [case for case in order if case not in hangs.given_up[arm.name]] or order[:1]
        seen: set[str] = set()
        hung: list[int] = []
        checked: set[int] = set()
        # New processes cannot tell which earlier cases were wrong, and their programs must keep off known faults.
        known_wrong = set(arm.stress.known_wrong if arm.stress else ())
        off_the_menu = {at for at, case in enumerate(self._plan.cases) if case in known_wrong}
        streak, last_broken, unstarted = 0, None, False
        stops_at_a_finding = not (arm.stress and arm.stress.keep_going)
        for attempt in itertools.count():
            launch = Launch(
                *("trial", arm.name, number, self._session.everyone, remaining, arm.inject, attempt),
                hurried=[at for at, case in enumerate(remaining) if hangs.is_expected(arm.name, case)],
                given_up=() if attempt else sorted(set(order) - set(remaining)),
                known=None if stops_at_a_finding and "wrong" in seen else sorted(checked - off_the_menu),
            )
            answers = self._session.launch([launch], upcoming).values()
            outcomes = {answer.outcome for answer in answers}
            seen |= outcomes | {"wrong" for answer in answers if answer.wrong and "error" not in outcomes}
            worked = set.intersection(*(set(from_spans(answer.checked)) for answer in answers))
            hangs.worked(arm.name, worked)
            checked |= worked
            if (position := broken_position(answers)) is None:
                unstarted = any(answer.phase in STARTING for answer in answers)
                break
            case = remaining[position]
            # A rank that was behind the one that failed has not checked the cases in between.
            reached = min(0 if a.phase in STARTING else _position(a, len(remaining)) for a in answers)
            remaining = remaining[reached:position] + remaining[position + 1 :]
            if "hang" in outcomes:
                hung.append(case)
                hangs.hung(arm.name, case)
                remaining = [other for other in remaining if other not in hangs.given_up[arm.name]]
            collective = self._collectives[case]
            streak, last_broken = streak + 1 if position == 0 and collective == last_broken else 1, collective
            others = [other for other in remaining if self._collectives[other] != collective]
            if streak == STRIKES and others != remaining:
                self._session.journal.record(GaveUp(arm.name, number, collective, now()))
                remaining = others
            if not remaining:
                break
        hangs.trial_ended(arm.name, hung)
        if "hang" in seen:
            self._have_hung.add(arm.name)
        outcome = next(
            (word for word in ("wrong", "hang") if word in seen), "pass" if seen == {"finished"} else "error"
        )
        return outcome, not checked and (unstarted or "hang" in seen)


def _position(answer: Ran, otherwise: int) -> int:
    return otherwise if answer.position is None else answer.position


def broken_position(answers: Collection[Ran]) -> int | None:
    """Of the case in which the launch broke; None if it finished, or broke outside the cases.

    A slow rank may still be starting when another fails in its first case. That is no failure to start.
    """
    if any(answer.outcome == "hang" and answer.phase in STARTING for answer in answers):
        return None
    failed = [answer for answer in answers if answer.outcome in ("hang", "error")]
    # One rank's hang stops the others, and they may have been stuck in an earlier case.
    stuck = answers if any(answer.outcome == "hang" for answer in failed) else failed
    return min((answer.position for answer in stuck if answer.position is not None), default=None)
