"""How far a failure reaches. A known fault that goes beyond what its baseline saw is new."""

from collections import Counter
from dataclasses import dataclass

from collective_truth.analysis.result import ArmResult, Finding, Result, chance_of_so_many
from collective_truth.plan.cases import parse_case
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.model import HUNG_EARLIER
from collective_truth.plan.stress import size_class
from collective_truth.records.spans import from_mask

FEW_ELEMENTS = 4
"""In a slot. One fault leaves so few all NaN under one seed, zero under another, and right under a third."""
_LEAST_ELEMENTS_ALLOWED, _ROOM_FOR_CHANCE = 16, 4
"""Payloads decide how many elements a fault spoils, so a baseline allows some more than it saw."""
_FALSE_ALARM_CHANCE = 0.001
"""That a run whose faults are as frequent as ever is said to fail more often."""


@dataclass(frozen=True)
class Rate:
    failed: int
    trials: int

    def __str__(self) -> str:
        return f"{self.failed} of {self.trials}"

    def has_risen_from(self, earlier: "Rate", comparisons: int) -> bool:
        """Whether it is higher beyond chance, where a run makes so many such comparisons."""
        chance = chance_of_so_many(self.failed, self.trials, earlier.failed, earlier.trials)
        return chance < _FALSE_ALARM_CHANCE / comparisons


@dataclass(frozen=True)
class Reach:
    """The limits within which a failure is accepted. None sets no limit."""

    ranks: tuple[int, ...] | None = None
    """Those that see wrong data."""
    senders: tuple[int, ...] | None = None
    """Those whose slots are wrong."""
    elements: int | None = None
    """The most that are wrong, on one rank in one call."""
    sizes: tuple[str, ...] | None = None
    """The size classes of calls in programs."""
    rate: Rate | None = None

    def exceeded_by(self, finding: Finding) -> str | None:
        """How the finding goes beyond these limits, if it does. The rate is a matter of all trials, and is left out."""
        if self.ranks is not None and finding.rank not in self.ranks:
            return f"is known on other ranks, but not on rank {finding.rank}"
        if self.senders is not None and (others := set(finding.sources) - set(self.senders)):
            return f"is not known in data from rank {min(others)}"
        if self.elements is not None and finding.wrong > self.elements:
            return f"is known in at most {self.elements:,} elements, and now has more"
        if self.sizes is not None and finding.collective and (size := size_class_of(finding)) not in self.sizes:
            return f"is not known in {size} calls"
        return None


def size_class_of(finding: Finding) -> str:
    case = parse_case(finding.case)
    return size_class(case.count * DTYPES[case.dtype].itemsize)


def is_tiny(case: str) -> bool:
    return "/" in case and parse_case(case).count <= FEW_ELEMENTS


def elements_allowed(case: str, most_wrong: int) -> int | None:
    """The limit for a case that had at most so many wrong. Limits are round, so that like cases share an entry."""
    allowed = _LEAST_ELEMENTS_ALLOWED
    while allowed < _ROOM_FOR_CHANCE * most_wrong:
        allowed *= _ROOM_FOR_CHANCE
    return allowed if "/" in case and allowed < parse_case(case).elements else None


def failure_rates(result: Result, arm: ArmResult) -> dict[str, Rate]:
    """For each planned case that failed, and each step after the cases: in how many of the arm's trials."""
    failed: Counter[str] = Counter()
    given_up: Counter[str] = Counter()
    for trial in arm.trials:
        places = {finding.case for finding in trial.findings if not finding.place}
        places |= {broken.case or broken.phase for broken in trial.breaks}
        failed.update(places)
        # A case that is given up has hung again and again, and is taken to do so still.
        given_up.update({result.plan.cases[n] for n in from_mask(trial.skipped.get(HUNG_EARLIER, 0))} - places)
    planned = set(result.plan.cases)
    return {
        place: Rate(trials + given_up[place], len(arm.trials))
        for place, trials in failed.items()
        if place in planned or "/" not in place
    }
