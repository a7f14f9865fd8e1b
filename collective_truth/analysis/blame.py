"""Where a fault lies, from arms that differ only in their route, their library or their kind of memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from collective_truth.analysis.effects import path_not_taken
from collective_truth.analysis.result import ArmResult, Result, chance_of_no_failure
from collective_truth.backends import backend_for
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.model import C_ROUTE, DEFAULT_MEMORY, DEFAULT_ROUTE, PER_NODE, Arm
from collective_truth.plan.multiply import library_names
from collective_truth.records.spans import from_mask

_BY_CHANCE = 0.05
_ONE_CALL = ("all_reduce", "reduce", "broadcast", "all_gather.single", "reduce_scatter.single", "batch_isend_irecv")
"""For these, torch and the c route ask the very same of the library."""
_MOST_ARMS_ALIKE = 64


class Way(NamedTuple):
    """How an arm's calls reach which library."""

    route: str
    library: str
    """Its name, which is the same for two arms exactly when the build is. Empty for one that was never named."""
    memory: str
    one_process: bool

    @staticmethod
    def of(arm: Arm, library: str) -> "Way":
        return Way(arm.route, library, arm.memory, arm.process == PER_NODE)

    def words(self, other: "Way") -> str:
        """What sets it apart."""
        route = (
            "the C API"
            if self.route == C_ROUTE
            else self.route
            if self.route == DEFAULT_ROUTE
            else f"route {self.route}"
        )
        parts = (
            f"through {route}",
            f"in {self.library or 'the library that torch loads'}",
            f"on {'ordinary' if self.memory == DEFAULT_MEMORY else self.memory} memory",
            "with the ranks in one process" if self.one_process else "with a process for each rank",
        )
        return " ".join(part for part, own, its in zip(parts, self, other, strict=True) if own != its)


class Tries(NamedTuple):
    way: Way
    wrong: int
    trials: int


@dataclass(frozen=True)
class Comparison:
    failing: Tries
    other: Tries
    cases: Sequence[Case]

    @property
    def at_fault(self) -> str | None:
        """torch, or what is beneath it; None where this comparison cannot tell."""
        here, there = self.failing.way, self.other.way
        same_calls = {here.route, there.route} == {DEFAULT_ROUTE, C_ROUTE} and here._replace(route=there.route) == there
        if not (same_calls and all(case.call in _ONE_CALL for case in self.cases)):
            return None
        if self.other.wrong:
            return "the library or the machine"
        # A race in the library may show by one route and not by another. A fault that shows every time is no race.
        every_time = self.failing.wrong == self.failing.trials and self.is_beyond_chance
        return "torch" if here.route == DEFAULT_ROUTE and every_time else None

    @property
    def is_beyond_chance(self) -> bool:
        return chance_of_no_failure(self.failing.wrong, self.failing.trials, self.other.trials) < _BY_CHANCE

    @property
    def sentence(self) -> str:
        failing, other = self.failing, self.other
        here, there = failing.way.words(other.way), other.way.words(failing.way)
        said = f"wrong {here} and {'also' if other.wrong else 'not' if there.startswith('in ') else 'right'} {there}"
        if self.at_fault:
            said += f", so {self.at_fault} is at fault"
        elif not (other.wrong or self.is_beyond_chance):
            said += ", though in too few trials to be sure"
        return f"{said} ({failing.wrong} of {failing.trials} trials wrong, against {other.wrong} of {other.trials})"


def build_names(builds: dict[str, tuple[str, str]]) -> dict[str, str]:
    """From each build's hash, its version in words and its path. The path is used only to tell like versions apart."""
    versions = Counter(version for version, _ in builds.values())
    tails = library_names([path for _, path in builds.values()])
    names = {
        key: version if versions[version] == 1 else f"{version} ({tails[path]})"
        for key, (version, path) in builds.items()
    }
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} {key[:8]}" for key, name in names.items()}


def _ways(result: Result) -> dict[str, Way]:
    def build(arm: ArmResult) -> tuple[str, str]:
        files = {pair for trial in arm.trials for record in trial.software for pair in record.libraries.items()}
        hashed = sorted((digest, path) for path, digest in files if digest)
        return "".join(digest for digest, _ in hashed), arm.arm.library or "".join(path for _, path in hashed[:1])

    keys = {arm.name: build(arm) for arm in result.arms}
    builds = {}
    for arm in sorted(result.arms, key=lambda arm: bool(arm.observed.version)):
        key, path = keys[arm.name]
        builds[key] = " ".join(filter(None, (arm.observed.library, arm.observed.version))), path
    names = build_names(builds)
    return {arm.name: Way.of(arm.arm, names[keys[arm.name][0]]) for arm in result.arms}


def _tallies(result: Result, arm: ArmResult, way: Way, cases: int) -> dict[int, Tries]:
    """A trial whose plain copies are broken says nothing of any library, nor does a pass by another path."""
    trials = [trial for trial in arm.trials if all(finding.kind != "copy-broken" for finding in trial.findings)]
    on_path = (trial for trial in trials if not path_not_taken(result, arm.arm, trial.observed))
    wrong = Counter(number for trial in trials for number in from_mask(trial.wrong & cases))
    passed = Counter(number for trial in on_path for number in from_mask(trial.passed & cases))
    return {number: Tries(way, wrong[number], trials) for number, trials in (wrong + passed).items()}


def _pairs(result: Result, arms: Sequence[ArmResult], ways: dict[str, Way]) -> Iterator[tuple[int, Tries, Tries]]:
    cases = 0
    for trial in (trial for arm in arms for trial in arm.trials):
        cases |= trial.wrong
    tallies = [_tallies(result, arm, ways[arm.name], cases) for arm in arms]
    for number in from_mask(cases):
        known = [own[number] for own in tallies if number in own]
        for at, failing in ((at, each) for at, each in enumerate(known) if each.wrong):
            # Two that both fail are told once, and only if they differ in their route.
            others = [o for n, o in enumerate(known) if not o.wrong or (n > at and o.way.route != failing.way.route)]
            distances = [sum(own != its for own, its in zip(failing.way, other.way, strict=True)) for other in others]
            nearest = min(filter(None, distances), default=None)
            yield from ((number, failing, o) for o, apart in zip(others, distances, strict=True) if apart == nearest)


def _settings(arm: Arm) -> frozenset[tuple[str, str]]:
    """The arm's variables, less those that only switch on its kind of memory."""
    implied = backend_for(arm.backend).memory_switches.get(arm.memory, {}) if arm.backend else {}
    return frozenset(arm.env.items() - implied.items())


def blame(result: Result) -> list[Comparison]:
    """Each holds for all its cases. Those that name a culprit come first."""
    alike: dict[object, list[ArmResult]] = defaultdict(list)
    for arm in result.arms:
        # A planted fault, or one in the user's own function, is neither torch's nor the library's.
        if not (arm.arm.inject or any(record.overrides for trial in arm.trials for record in trial.software)):
            alike[_settings(arm.arm), arm.arm.init, arm.arm.debug_log, arm.arm.device_order].append(arm)
    if not result.findings or not (groups := [arms[:_MOST_ARMS_ALIKE] for arms in alike.values() if arms[1:]]):
        return []
    ways, merged = _ways(result), dict[str, tuple[Comparison, dict[Case, None]]]()
    for number, failing, other in (pair for arms in groups for pair in _pairs(result, arms, ways)):
        one = Comparison(failing, other, [case := parse_case(result.plan.cases[number])])
        merged.setdefault(one.sentence, (one, {}))[1][case] = None
    found = [replace(one, cases=list(cases)) for one, cases in merged.values()]
    return sorted(found, key=lambda each: (not each.at_fault, bool(each.other.wrong), -len(each.cases)))
