"""Two machines or two runs, side by side. Only `load_side` reads anything."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from collective_truth.analysis.bounds import chance_of_no_failure
from collective_truth.analysis.conclusions import arm_verdict
from collective_truth.analysis.confounds import Confound, confounds, unknown_axes
from collective_truth.analysis.fingerprints import Comparison, compare, group_alike
from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.summaries import digests_by_case, support_matrix
from collective_truth.analysis.verdict import load
from collective_truth.evidence.probe import unknown
from collective_truth.evidence.saved_env import read_saved_env

_WORST_FIRST = ("corrupt", "inconclusive", "clean")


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


@dataclass
class Diff:
    """Pairs are (A's, B's). All but `facts` needs a run on both sides."""

    a: Side
    b: Side
    facts: Comparison
    outcomes_differ: bool | None = None
    arms: list[ArmPair] = field(default_factory=list)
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
    # A pipe can be read only once, and is never a bundle.
    if not (path.is_dir() or (path.is_file() and zipfile.is_zipfile(path))):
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
    diff.outcomes_differ = bool(differing)
    if differing:
        worse, better = "AB" if _WORST_FIRST.index(differing[0]) < _WORST_FIRST.index(differing[1]) else "BA"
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


def _run_facts(result: Result) -> dict[str, str]:
    """What a run chose, in the form of a fingerprint."""
    plan, script = result.plan, result.header.get("script")
    seen = [arm.observed for arm in result.arms if arm.observed.library]
    libraries = (" ".join(filter(None, (log.library, log.version, log.build, log.inner))) for log in seen)
    groups = group_alike({node["name"]: node["fingerprint"] for node in result.nodes})
    usual = [(key, value) for group in groups for key, pair in group.differences.items() for value in pair]
    return {
        "run.library": _listed(libraries) or unknown("no log names it"),
        "run.ranks": str(plan.nproc),
        "run.nodes": str(len(result.nodes)) if result.nodes else unknown("the journal is missing"),
        "run.other_nodes": _listed(f"{key} {value}" for key, value in usual if value != result.fingerprint.get(key))
        or "none that differ",
        "run.shared_device": "yes" if result.shared_device else "no",
        "run.cases": f"{len(plan.cases)} (list {sha256(' '.join(plan.cases).encode()).hexdigest()[:8]})",
        "run.script": f"{script.get('name')}, md5 {script.get('md5')}" if isinstance(script, dict) else "none",
        "run.settings": _listed(f"{arm.name}: {arm.asked}" for arm in plan.arms if arm.asked) or "defaults",
        "run.imports": _listed(plan.imports) or "none",
        "run.injected": _listed(plan.injections) or "none",
        "run.cold": plan.cold,
    }


def _listed(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))


def _cells(result: Result) -> Iterator[tuple[tuple[str, str, str], str]]:
    if "script" in result.header:  # which calls a script made is not recorded
        return
    for (call, op), row in support_matrix(result).items():
        yield from (((call, op, dtype), outcome) for dtype, outcome in row.items())


def _chance(runs: Iterable[Result]) -> float | None:
    tallies = ([sum(arm.counts[outcome] for arm in run.arms) for outcome in ("wrong", "pass")] for run in runs)
    (fewer, other_passed), (wrong, passed) = sorted(tallies)
    return chance_of_no_failure(wrong, wrong + passed, other_passed) if wrong and not fewer else None
