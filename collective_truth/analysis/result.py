"""What a run's records amount to. Sets of cases are bit masks over the plan's list."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from operator import add, or_
from pathlib import Path
from typing import Any

from collective_truth.backends.base import Observed
from collective_truth.oracle.findings import Part
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import CALLED_BY
from collective_truth.plan.model import DEFAULT_ROUTE, Arm, Plan
from collective_truth.records.common import Node
from collective_truth.records.run import End, Header, InProgram, Software, Streamed
from collective_truth.records.watch import Watched


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


@lru_cache(maxsize=1024)
def upper_bound(failures: int, trials: int, confidence: float = 0.95) -> float | None:
    """The one-sided Clopper-Pearson bound on the failure rate; None without trials."""
    if not trials:
        return None
    low, high = failures / trials, 1.0
    while high - low > 1e-9:
        rate, chance = (low + high) / 2, 0.0
        for seen in range(failures, -1, -1):  # the terms only shrink from here
            term = math.exp(_log_choose(trials, seen) + seen * math.log(rate) + (trials - seen) * math.log1p(-rate))
            chance += term
            if term < 1e-13:
                break
        low, high = (rate, high) if chance > 1 - confidence else (low, rate)
    return high


def chance_of_so_many(failures: int, trials: int, other_failures: int, other_trials: int) -> float:
    """Fisher's exact test: if two arms were alike, how likely is it that at least `failures` fell in the first?"""
    total = failures + other_failures
    all_ways = _log_choose(trials + other_trials, total)
    return sum(
        math.exp(_log_choose(trials, first) + _log_choose(other_trials, total - first) - all_ways)
        for first in range(failures, min(trials, total) + 1)
    )


def chance_of_no_failure(failures: int, trials: int, other_trials: int) -> float:
    """The same test, where all the failures fell in the first arm."""
    return chance_of_so_many(failures, trials, 0, other_trials)


EXIT_CODES = {"clean": 0, "corrupt": 1, "inconclusive": 3}
OUTCOMES = ("pass", "wrong", "hang", "error")


@dataclass(frozen=True, slots=True)
class Finding:
    """One rank's wrong result in one case."""

    arm: str
    trial: int
    rank: int
    case: str
    """A case id; or `verdict` or `round trip`."""
    kinds: tuple[str, ...]
    """Every kind that explains the bytes, in the fixed order."""
    summary: str
    wrong: int = 0
    """Elements."""
    sources: tuple[int, ...] = ()
    """The ranks whose slots are wrong."""
    parts: tuple[Part, ...] = ()
    """Each damaged slot, input or guard zone: its ranges, samples and kinds. Only some findings of a sort keep them."""
    place: InProgram | None = None
    """Where it was a call of a stress program."""

    @property
    def kind(self) -> str:
        return self.kinds[0]

    @property
    def collective(self) -> str | None:
        return self.case.partition("/")[0].partition(".")[0] if "/" in self.case else None


@dataclass(frozen=True)
class Break:
    """A launch that hung or failed."""

    arm: str
    trial: int
    outcome: str
    phase: str
    case: str | None
    origin: tuple[int, ...]
    """The ranks that it started with, as far as the records tell."""
    message: str
    ranks: dict[int, End]
    """Each unfinished rank's end record, with its Python stack."""
    reason: str = ""
    """The most telling part of the message, or of what the library logged."""


@dataclass(frozen=True, slots=True)
class Firing:
    fault: str
    rank: int
    case: str


@dataclass(frozen=True)
class StressTotals:
    """Of stress programs. Each call counts once, and not once for each rank."""

    calls: int = 0
    refused: int = 0
    programs: int = 0
    seconds: float = 0
    wrong: int = 0
    """Findings: one rank's wrong result in one call."""
    planted: int = 0
    caught: int = 0
    bytes: int = 0
    largest: int = 0
    deepest: int = 0
    covered: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of_ranks(records: Sequence[Streamed], first_program: int) -> "StressTotals":
        fewest = min(records, key=lambda record: record.calls)  # a rank does not hear of refusals outside its groups
        summed: dict[str, Any] = {name: sum(getattr(record, name) for record in records) for name in _SUMMED}
        alike = {name: getattr(fewest, name) for name in ("calls", "refused", "seconds", "largest", "deepest")}
        return StressTotals(**summed | alike, programs=fewest.programs - first_program, covered=Counter(fewest.covered))

    def __add__(self, other: "StressTotals") -> "StressTotals":
        ways = {"largest": max, "deepest": max}
        return StressTotals(**{k: ways.get(k, add)(mine, getattr(other, k)) for k, mine in vars(self).items()})

    @property
    def rate(self) -> float:
        return self.calls / self.seconds if self.seconds else 0

    @property
    def bound(self) -> float | None:
        """The 95% upper bound on the rate of a fault that strikes any call alike, where none went wrong."""
        calls = self.calls - self.covered["size:empty"]
        return -math.expm1(math.log(0.05) / calls) if calls > 0 and not self.wrong else None


_SUMMED = ("wrong", "planted", "caught", "bytes")


@dataclass
class Trial:
    arm: str
    number: int
    outcome: str = "missing"
    """One of OUTCOMES; or `missing`, without whole records; or `empty`, if it ran but compared nothing."""
    findings: list[Finding] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    firings: list[Firing] = field(default_factory=list)
    passed: int = 0
    wrong: int = 0
    unsupported: dict[str, int] = field(default_factory=dict)
    """Reason -> cases."""
    skipped: dict[str, int] = field(default_factory=dict)
    digests: dict[tuple[str, int], str] = field(default_factory=dict)
    """(case, rank) -> digest of a full-range sum."""
    nbytes: int = 0
    seconds: float = 0
    starts: int = 0
    abandoned: int = 0
    """Launches cut off by the end of a session, which prove nothing."""
    observed: Observed = field(default_factory=Observed)
    software: list[Software] = field(default_factory=list)
    discounted: int = 0
    """Wrong outputs of calls in which a peer failed."""
    stress: StressTotals = field(default_factory=StressTotals)
    streamed: Streamed | None = None
    """One rank's record, which says what the programs were drawn from."""
    other_sizes: dict[str, str] = field(default_factory=dict)
    """Case -> outcome, where the arm's failing cases were tried at other sizes after this trial."""
    is_control: bool = False
    """It is a control's cold start, which counts as a trial only if it had real damage."""

    @property
    def kernel_used(self) -> bool:
        return any(record.kernel for record in self.software)


@dataclass
class ArmResult:
    arm: Arm
    planned: int
    trials: list[Trial]
    """Those of which there is any record."""
    cut: str | None = None
    observed: Observed = field(default_factory=Observed)
    """What most of its counted trials' logs say."""
    notes: list[str] = field(default_factory=list)
    zeroed_ring_order: bool | None = None
    """Whether its findings show that known bug, once anyone has asked."""

    @property
    def name(self) -> str:
        return self.arm.name

    @cached_property
    def counts(self) -> Counter[str]:
        counts = Counter(trial.outcome for trial in self.trials)
        counts["missing"] += self.planned - len(self.trials)
        return counts

    @cached_property
    def checked(self) -> int:
        """The cases that any of its trials checked."""
        return reduce(or_, (trial.passed | trial.wrong for trial in self.trials), 0)

    @cached_property
    def stress(self) -> StressTotals:
        return sum((trial.stress for trial in self.trials if trial.streamed), StressTotals())

    @cached_property
    def other_sizes(self) -> dict[str, str]:
        """Case -> outcome. These cases are not in the plan."""
        return {case: outcome for trial in self.trials for case, outcome in trial.other_sizes.items()}

    @property
    def keeps_going(self) -> bool:
        """Its programs do not end at a finding."""
        return bool(self.arm.stress and self.arm.stress.keep_going)

    @property
    def ran(self) -> int:
        return self.planned - self.counts["missing"]

    @property
    def bound(self) -> float | None:
        """The 95% upper bound on the share of cold starts that go wrong, from those that gave an answer."""
        return upper_bound(self.counts["wrong"], self.counts["wrong"] + self.counts["pass"])


@dataclass(frozen=True)
class Control:
    rank: int
    fault: str
    case: str
    fired: bool
    caught: bool
    other_damage: bool


@dataclass(frozen=True)
class Suspect:
    """A sender, a receiver, or with both a link."""

    sender: int | None
    receiver: int | None
    description: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Suspects:
    named: tuple[Suspect, ...] = ()
    confirmed: bool = False
    """By groups of two, where nobody else handles the data."""
    edges: dict[tuple[int, int], int] = field(default_factory=dict)
    """(sender, receiver) -> wrong slots in the counted trials."""
    notes: tuple[str, ...] = ()

    @property
    def hosts(self) -> list[str]:
        return sorted({host for suspect in self.named for host in suspect.hosts})


Cases = dict[str, list[str]]
"""Case -> arms."""


@dataclass
class News:
    """A run against a baseline."""

    baseline: str
    findings: list[Finding] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    unsupported: Cases = field(default_factory=dict)
    unchecked: Cases = field(default_factory=dict)
    """Skipped, or no longer in the plan."""
    doubts: list[str] = field(default_factory=list)
    """Those of the run that no known fault explains, and what else may hide something new."""
    known: dict[str, str] = field(default_factory=dict)
    """Case -> the reason that its failure is accepted."""
    fixed: Cases = field(default_factory=dict)
    void: list[str] = field(default_factory=list)
    """Why parts of the baseline did not count."""
    spread: dict[str, str] = field(default_factory=dict)
    """Case -> how its known fault now reaches further."""

    @property
    def verdict(self) -> str:
        """On what is new alone."""
        if self.findings:
            return "corrupt"
        return "inconclusive" if self.breaks or self.unsupported or self.unchecked or self.doubts else "clean"


@dataclass
class Result:
    path: Path
    header: Header
    plan: Plan
    arms: list[ArmResult]
    controls: list[Control] = field(default_factory=list)
    control_damage: list[Finding] = field(default_factory=list)
    """What was wrong in them beside the planted bit. `findings` has only that which the trials had not shown."""
    suspects: Suspects = field(default_factory=Suspects)
    nodes: list[Node] = field(default_factory=list)
    shared_device: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the harness set itself."""
    doubts: list[str] = field(default_factory=list)
    """Why the run cannot be called clean, wrong results aside."""
    notes: list[str] = field(default_factory=list)
    sealed: bool = False
    stopped: str | None = None
    """Why the run ended early."""
    seconds: float | None = None
    news: News | None = None
    """Where it was held against a baseline."""
    watched: list[Watched] = field(default_factory=list)
    """Of a watched job: each of its default groups."""
    job_code: int | None = None
    """That job's own exit code."""
    hide: tuple[str, ...] = ()
    """The user's own words to replace in a report that is meant for sharing."""

    @property
    def has_cases(self) -> bool:
        """The calls were ours, and not those of a script or a watched job."""
        return not (self.header.script or self.header.watch)

    @cached_property
    def trials(self) -> list[Trial]:
        return [trial for arm in self.arms for trial in arm.trials]

    @cached_property
    def findings(self) -> list[Finding]:
        return [finding for trial in self.trials for finding in trial.findings]

    @property
    def breaks(self) -> list[Break]:
        return [broken for trial in self.trials for broken in trial.breaks]

    @property
    def verdict(self) -> str:
        if any(trial.outcome == "wrong" for trial in self.trials):
            return "corrupt"
        return "inconclusive" if self.doubts else "clean"

    @property
    def bound(self) -> float | None:
        """The weakest of the arms' bounds. They cannot be pooled: a fault may need one arm's settings."""
        return max((arm.bound for arm in self.arms if arm.bound is not None), default=None)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[(self.news or self).verdict]

    @property
    def fingerprint(self) -> dict[str, str]:
        """Of rank 0's node."""
        return dict(self.nodes[0].fingerprint) if self.nodes else {}

    @property
    def cases_checked(self) -> int:
        return sum((trial.passed | trial.wrong).bit_count() for trial in self.trials)

    @cached_property
    def stress(self) -> StressTotals:
        return sum((arm.stress for arm in self.arms), StressTotals())

    @property
    def calls(self) -> int:
        """That were checked. A case counts as one."""
        return self.cases_checked + self.stress.calls + sum(world.checked for world in self.watched)

    @property
    def call_bound(self) -> float | None:
        """The weakest of the arms' bounds on the calls of stress programs."""
        bounds = [arm.stress.bound for arm in self.arms if arm.arm.stress]
        return None if None in bounds else max(filter(None, bounds), default=None)

    @property
    def findings_total(self) -> int:
        """With those of stress programs that have no record of their own."""
        return len(self.findings) + max(0, self.stress.wrong - sum(1 for f in self.findings if f.place))

    @property
    def bytes_checked(self) -> int:
        return sum(trial.nbytes for trial in self.trials) + self.stress.bytes

    @property
    def mapped(self) -> list[str]:
        """What was changed for a script, from outside its file."""
        return sorted({what for record in self.software for what in record.mapped})

    @cached_property
    def software(self) -> list[Software]:
        return [record for trial in self.trials for record in trial.software]

    @cached_property
    def functions(self) -> dict[str, str]:
        """A name in torch.distributed -> the user's own function that took its place."""
        pairs = (pair for record in self.software for pair in (record.overrides | record.idle_overrides).items())
        return {name: function for name, function in pairs if name in CALLED_BY}

    def function_in(self, arm: str, case: str | None) -> str | None:
        """The user's own function, if that case's call went to one."""
        if not (self.functions and case and "/" in case and self.plan.arm(arm).route == DEFAULT_ROUTE):
            return None
        own = (self.functions[name] for name in parse_case(case).row.functions if name in self.functions)
        return " and ".join(own) or None


WORST_FIRST = ("corrupt", "inconclusive", "clean")


def worst_verdict(results: Sequence[Result]) -> Result:
    return min(results, key=lambda result: WORST_FIRST.index(result.verdict))


def worst_first(results: Sequence[Result]) -> list[Result]:
    """Against a baseline, by what is new."""
    return sorted(results, key=lambda result: WORST_FIRST.index((result.news or result).verdict))


def exit_code(results: Sequence[Result]) -> int:
    return worst_first(results)[0].exit_code
