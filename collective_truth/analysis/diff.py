"""Two machines or two runs side by side, and the axes along which they differ. Only `load_side` reads anything."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from operator import gt
from pathlib import Path

from collective_truth.analysis.result import WORST_FIRST, ArmResult, Result, chance_of_no_failure
from collective_truth.analysis.summaries import arm_verdict, case_outcomes, digests_by_case, support_matrix
from collective_truth.analysis.verdict import load
from collective_truth.evidence.sources import is_source
from collective_truth.machine.compare import Comparison, compare, group_alike, is_identity
from collective_truth.machine.facts import read_saved_env, unknown


@dataclass(frozen=True)
class Axis:
    name: str
    keys: str
    """A pattern for the facts that belong to it. The first axis that matches has the fact."""
    experiment: str
    """A run that changes this axis alone, from the side that did `worse` towards the one that did `better`."""


AXES = (
    Axis("injected faults", r"run\.injected", "Repeat {worse} with the same --inject as {better}."),
    Axis(
        "library",
        r"backend|run\.library|flagcx\.version|library\..*",
        "On {worse}'s machine, with all else kept, load {better}'s library; and {worse}'s on {better}'s machine.",
    ),
    Axis(
        "torch",
        r"(torch|triton|python)\..*|flaggems",
        "On {worse}'s machine, install {better}'s Python and torch, and keep {worse}'s library if it is separate.",
    ),
    Axis("driver", r"gpu\.\d+\.(driver|firmware)", "Give {worse}'s machine {better}'s driver and firmware."),
    Axis(
        "platform",
        r"(os|platform|cpu|memory|limits|nic)\..*|gpu\.\d+\.(pcie_\w+|iommu)|device\.\d+\.peer_access|run\.other_nodes",
        "Run {worse}'s software and plan on {better}'s platform, with the same model of GPU.",
    ),
    Axis("GPU", r"(gpu|device)\..*", "Run {worse}'s software and plan on {better}'s GPUs, on the same platform."),
    Axis("settings", r"(env|conf)\..*|run\.(settings|imports)", "Repeat {worse} with {better}'s arms and variables."),
    Axis("world size", r"run\.(ranks|nodes|shared_device)", "Repeat {worse} with {better}'s ranks and nodes."),
    Axis("cases", r"run\.(cases|script)", "Run {worse}'s cases on {better}."),
    Axis("cold starts", r"run\.cold", "Repeat {worse} with {better}'s --cold."),
    Axis("other", r".*", "Repeat {worse} with {better}'s values for the other facts."),
)


@dataclass(frozen=True)
class Confound:
    axis: str
    keys: list[str]
    experiment: str


def confounds(facts: Comparison, worse: str, better: str) -> list[Confound]:
    return [
        Confound(axis.name, keys, axis.experiment.format(worse=worse, better=better))
        for axis, keys in _by_axis(key for key in facts.differs if not _is_same_file(key, facts)).items()
    ]


def unknown_axes(facts: Comparison) -> dict[str, list[str]]:
    """Axis -> the facts that may differ unseen."""
    return {axis.name: keys for axis, keys in _by_axis(facts.unknown).items()}


def _by_axis(keys: Iterable[str]) -> dict[Axis, list[str]]:
    grouped: dict[Axis, list[str]] = {axis: [] for axis in AXES}
    for key in keys:
        if not is_identity(key):
            grouped[next(axis for axis in AXES if re.fullmatch(axis.keys, key, re.DOTALL))].append(key)
    return {axis: keys for axis, keys in grouped.items() if keys}


def _is_same_file(key: str, facts: Comparison) -> bool:
    """One library, installed in two places."""
    return key.endswith(".path") and key.removesuffix("path") + "sha256" in facts.same


@dataclass(frozen=True)
class Side:
    label: str
    fingerprint: dict[str, str]
    result: Result | None = None


@dataclass(frozen=True)
class ArmPair:
    name: str
    a: ArmResult | None
    b: ArmResult | None

    @property
    def verdicts(self) -> tuple[str, ...]:
        return tuple(arm_verdict(arm) if arm else "not run" for arm in (self.a, self.b))

    @property
    def changed(self) -> bool:
        return bool(self.a and self.b) and len(set(self.verdicts)) > 1


_FAILED, _CHECKED = ("wrong", "broke"), ("pass", "wrong", "broke")


@dataclass(frozen=True)
class CaseChange:
    case: str
    arm: str | None
    """None where the runs have no arm in common."""
    outcomes: tuple[str, str]

    @property
    def change(self) -> str:
        """From A to B."""
        a, b = self.outcomes
        if b in _FAILED:
            return "broke" if a == "pass" else "failed otherwise" if a in _FAILED else "newly checked, and failed"
        if b == "pass":
            return "mended" if a in _FAILED else "newly checked"
        return "no longer checked"


@dataclass
class Diff:
    """Pairs are (A's, B's). All but `facts` needs a run on both sides."""

    a: Side
    b: Side
    facts: Comparison
    outcomes_differ: bool | None = None
    arms: list[ArmPair] = field(default_factory=list)
    cases: list[CaseChange] = field(default_factory=list)
    cases_compared: int = 0
    """Those that both planned."""
    confounded: list[Confound] = field(default_factory=list)
    not_ruled_out: dict[str, list[str]] = field(default_factory=dict)
    """Axis -> facts that are unknown on either side."""
    chance: float | None = None
    """Where only one side went wrong: how likely that is if the two are alike."""
    support: dict[tuple[str, str, str], tuple[str, str]] = field(default_factory=dict)
    """(call, op, dtype) -> its outcomes, where both planned it and they differ."""
    digests: dict[str, tuple[list[str], list[str]]] = field(default_factory=dict)
    """Case -> its digests, where they differ."""
    digests_compared: int = 0


def load_side(path: Path | str) -> Side:
    """From a run folder, a bundle, or the saved output of `env`."""
    path = Path(path)
    if not is_source(path):
        return Side(str(path), read_saved_env(path))
    result = load(path)
    return Side(str(path), {"backend": result.plan.backend, **result.fingerprint}, result)


def diff_sides(a: Side, b: Side) -> Diff:
    if not (a.result and b.result):
        return Diff(a, b, compare(a.fingerprint, b.fingerprint))
    runs = a.result, b.result
    diff = Diff(a, b, compare(a.fingerprint | _run_facts(a.result), b.fingerprint | _run_facts(b.result)))
    arms_a, arms_b = ({arm.name: arm for arm in run.arms} for run in runs)
    diff.arms = [ArmPair(name, arms_a.get(name), arms_b.get(name)) for name in arms_a | arms_b]
    verdicts = [(a.result.verdict, b.result.verdict), *(pair.verdicts for pair in diff.arms if pair.changed)]
    differing = next((pair for pair in verdicts if pair[0] != pair[1]), None)
    if all(run.has_cases for run in runs):
        diff.cases = list(_case_changes(a.result, b.result, diff.arms))
        diff.cases_compared = len({*a.result.plan.cases} & {*b.result.plan.cases})
    diff.outcomes_differ = bool(differing or diff.cases)
    if diff.outcomes_differ:
        failed = [sum(each.outcomes[side] in _FAILED for each in diff.cases) for side in (0, 1)]
        a_is_worse = WORST_FIRST.index(differing[0]) < WORST_FIRST.index(differing[1]) if differing else gt(*failed)
        worse, better = "AB" if a_is_worse else "BA"
        diff.confounded, diff.not_ruled_out = confounds(diff.facts, worse, better), unknown_axes(diff.facts)
        diff.chance = _chance(runs)
    cells_a, cells_b = (dict(_cells(run)) for run in runs)
    diff.support = {cell: (own, cells_b[cell]) for cell, own in cells_a.items() if cells_b.get(cell, own) != own}
    if a.result.plan.nproc == b.result.plan.nproc:  # another number of ranks adds up other numbers
        digests_a, digests_b = map(digests_by_case, runs)
        shared = {case: (own, digests_b[case]) for case, own in digests_a.items() if case in digests_b}
        diff.digests = {case: pair for case, pair in shared.items() if pair[0] != pair[1]}
        diff.digests_compared = len(shared)
    return diff


def _case_changes(a: Result, b: Result, arms: list[ArmPair]) -> Iterator[CaseChange]:
    for pair in [pair for pair in arms if pair.a and pair.b] or [ArmPair("", None, None)]:
        before, after = case_outcomes(a, pair.a), case_outcomes(b, pair.b)
        for case, outcome in before.items():
            if outcome != after.get(case, outcome) and (outcome in _CHECKED or after[case] in _CHECKED):
                yield CaseChange(case, pair.name or None, (outcome, after[case]))


def _run_facts(result: Result) -> dict[str, str]:
    """What a run chose, in the form of a fingerprint."""
    plan, script = result.plan, result.header.script
    seen = [arm.observed for arm in result.arms if arm.observed.library]
    libraries = (" ".join(filter(None, (log.library, log.version, log.build, log.inner))) for log in seen)
    watch = result.header.watch
    groups = group_alike({node.name: node.fingerprint for node in result.nodes})
    usual = [(key, value) for group in groups for key, pair in group.differences.items() for value in pair]
    return {
        "run.library": _listed([*libraries, *(name for world in result.watched for name in world.libraries)])
        or unknown("no log names it"),
        "run.ranks": str(plan.nproc),
        "run.nodes": str(len(result.nodes)) if result.nodes else unknown("the journal is missing"),
        "run.other_nodes": _listed(f"{key} {value}" for key, value in usual if value != result.fingerprint.get(key))
        or "none that differ",
        "run.shared_device": "yes" if result.shared_device else "no",
        "run.cases": f"{len(plan.cases)} (list {sha256(' '.join(plan.cases).encode()).hexdigest()[:8]})",
        "run.script": f"{script.name}, md5 {script.md5}" if script else f"watched {watch.program}" if watch else "none",
        "run.settings": _listed(f"{arm.name}: {arm.asked}" for arm in plan.arms if arm.asked) or "defaults",
        "run.imports": _listed(plan.imports) or "none",
        "run.injected": _listed(plan.injections) or "none",
        "run.cold": plan.cold,
    }


def _listed(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))


def _cells(result: Result) -> Iterator[tuple[tuple[str, str, str], str]]:
    if not result.has_cases:
        return
    for (call, op), row in support_matrix(result).items():
        yield from (((call, op, dtype), outcome) for dtype, outcome in row.items())


def _chance(runs: Iterable[Result]) -> float | None:
    tallies = ([sum(arm.counts[outcome] for arm in run.arms) for outcome in ("wrong", "pass")] for run in runs)
    (fewer, other_passed), (wrong, passed) = sorted(tallies)
    return chance_of_no_failure(wrong, wrong + passed, other_passed) if wrong and not fewer else None
