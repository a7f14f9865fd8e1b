"""A run against a baseline. As with "clean", "nothing is new" needs positive evidence."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from collective_truth.analysis.baseline import (
    BREAKS,
    READINGS,
    UNCHECKED,
    Baseline,
    Entry,
    Setting,
    called_functions,
    lasting_doubts,
    place_of,
    signs,
    unchecked_kind,
    ways_of,
)
from collective_truth.analysis.follow_ups import other_sizes_owed
from collective_truth.analysis.patterns import expand, matches
from collective_truth.analysis.reach import FEW_ELEMENTS, Rate, failure_rates, is_tiny
from collective_truth.analysis.result import ArmResult, Finding, News, Result
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.records.spans import from_mask

_KINDS_OF_A_WRONG_WINNER = frozenset(["never-written", "other-rank-data", "contribution-missing", "nan", "unexplained"])
"""A MIN or MAX that mishandles NaN gives the wrong rank's input, and the seed decides which rank holds the extreme."""
_KINDS_OF_A_WRONG_SHARE = READINGS - {"never-written", "zeroed", "nan", "stale", "overwritten-later"}
"""An element that is reduced from a damaged share is just another number, which fits any of these now and then."""


def against(result: Result, baseline: Baseline | None) -> Result:
    if baseline is None:
        return result
    news, setting, ways = News(baseline.name, doubts=lasting_doubts(result)), Setting.of(result), ways_of(result)
    if not (is_same_setting := setting == baseline.setting):
        news.doubts.append(f"the baseline is of {baseline.setting}, and says nothing of {setting}")
    known = list(baseline.entries)
    if baseline.injected and not result.plan.injections:
        known = [entry for entry in known if set(entry.kinds) <= {*UNCHECKED}]
        news.void.append("the faults were injected, so they excuse no real ones")
    if any(entry.reach.ranks is None and not KINDS.keys().isdisjoint(entry.kinds) for entry in known):
        news.void.append("some entries name no ranks, so their faults could spread unnoticed. Write it again")
    owed = dict.fromkeys(case for pattern in baseline.cases for case in expand(pattern))
    for arm in result.arms:
        is_covered = is_same_setting and baseline.arms.get(arm.name) == ways[arm.name]
        if is_same_setting and not is_covered:
            news.void.append(f"there is no arm {arm.name} on route {ways[arm.name]}, so nothing is known of it")
        outcomes = case_outcomes(result, arm)
        # A refusal at another size is not written to a baseline, so it cannot be news.
        outcomes |= {case: outcome for case, outcome in arm.other_sizes.items() if outcome not in UNCHECKED}
        entries = [entry for entry in known if is_covered and entry.applies_to(arm.name, arm.arm.route)]
        accepted = _Accepted(entries, outcomes)
        _sort_failures(arm, accepted, _more_frequent(result, arm, accepted), news)
        _sort_cases(arm, dict.fromkeys(owed if is_covered else (), "not run") | outcomes, accepted, news)
        news.doubts += _new_in_controls(result, arm, accepted, news)
        news.doubts += _hidden(result, arm, baseline)
        news.doubts += (
            f"the baseline's {pattern} is too wide: it also covers {case}, which does not fail so in arm {arm.name}"
            for pattern, case in accepted.too_wide.items()
        )
    news.doubts += _dropped(result, baseline)
    return replace(result, news=news)


def _dropped(result: Result, baseline: Baseline) -> Iterator[str]:
    ways, called = ways_of(result), called_functions(result)
    for name, way in baseline.arms.items():
        if ways.get(name) != way:
            why = result.plan.skipped_routes.get(way.partition(" ")[0])
            yield f"arm {name} is no longer run on route {way}" + (f": {why}" if why else "")
    yield from (f"{function} is no longer checked" for function in baseline.functions if function not in called)


class _Accepted:
    """The entries of one arm. A * that covers a healthy case would hide the day that it breaks, so it is refused."""

    def __init__(self, entries: list[Entry], outcomes: dict[str, str]) -> None:
        self._exact: dict[str, list[Entry]] = defaultdict(list)
        self._wild: list[tuple[str, Entry]] = []
        self.too_wide: dict[str, str] = {}
        """Pattern -> such a case."""
        for entry in entries:
            healthy = ("pass", "wrong", "broke") if set(entry.kinds).intersection(UNCHECKED) else ("pass",)
            for pattern in (each for text in entry.cases for each in expand(text)):
                if "*" not in pattern:
                    self._exact[pattern].append(entry)
                    continue
                covered = (case for case, word in outcomes.items() if word in healthy and matches(case, pattern))
                if not entry.in_programs and (case := next(covered, None)):
                    self.too_wide[pattern] = case
                else:
                    self._wild.append((pattern, entry))

    def entries(self, case: str, kinds: Collection[str], in_program: bool = False) -> list[Entry]:
        """Those that list one of `kinds` for that case."""
        entries = (*self._exact.get(case, ()), *(entry for pattern, entry in self._wild if matches(case, pattern)))
        return [e for e in entries if (in_program or not e.in_programs) and any(kind in e.kinds for kind in kinds)]

    def reason(self, case: str, kinds: Collection[str]) -> str | None:
        """Why one of `kinds` is accepted in that case."""
        return next((entry.reason for entry in self.entries(case, kinds)), None)

    def names(self, case: str) -> bool:
        return any(not entry.in_programs for entry in self._exact.get(case, ()))


def _owed_signs(finding: Finding) -> set[frozenset[str]]:
    alike = _alike_by_chance(finding)
    return {sign | alike if sign & alike else sign for sign in signs(finding)}


def _alike_by_chance(finding: Finding) -> frozenset[str]:
    """The kinds among which the payloads choose, for one and the same fault in this finding's case."""
    if not finding.collective:
        return frozenset()
    if not finding.place and is_tiny(finding.case):
        return READINGS
    case = parse_case(finding.case)
    if case.values in ("nan_first", "nan_last"):
        return _KINDS_OF_A_WRONG_WINNER
    in_outputs = sum(part.wrong for part in finding.parts if part.role == "output") or finding.wrong
    return _KINDS_OF_A_WRONG_SHARE if case.op and in_outputs <= FEW_ELEMENTS else frozenset()


def _more_frequent(result: Result, arm: ArmResult, accepted: _Accepted) -> dict[str, str]:
    """Case -> how much more often it fails than the baseline says."""
    rates: dict[str, tuple[Rate, Rate]] = {}
    for case, now in failure_rates(result, arm).items():
        known = [entry.reach.rate for entry in accepted.entries(case, (*KINDS, *BREAKS))]
        if known and None not in known:
            rates[case] = now, max(filter(None, known), key=lambda rate: rate.failed / rate.trials)
    return {
        case: f"is known in {before} trials, and now fails in {now}"
        for case, (now, before) in rates.items()
        if now.has_risen_from(before, len(rates))
    }


def _sort_failures(arm: ArmResult, accepted: _Accepted, more_frequent: dict[str, str], news: News) -> None:
    news.spread |= more_frequent
    for trial in arm.trials:
        for finding in trial.findings:
            reason = _why_known(finding, accepted, news)
            if reason and finding.case not in more_frequent:
                news.known.setdefault(finding.case, reason)
            else:
                news.findings.append(finding)
        for broken in trial.breaks:
            place = place_of(broken)
            if place and place not in more_frequent and (reason := accepted.reason(place, [broken.outcome])):
                news.known.setdefault(place, reason)
            else:
                news.breaks.append(broken)


def _why_known(finding: Finding, accepted: _Accepted, news: News) -> str | None:
    """None if it is new. Where it is a known fault that has spread, `news` is told how."""
    reasons = []
    for sign in _owed_signs(finding):
        entries = accepted.entries(finding.case, sign, bool(finding.place))
        excesses = [entry.reach.exceeded_by(finding) for entry in entries]
        if None not in excesses:
            if excesses:
                news.spread.setdefault(finding.case, str(excesses[0]))
            return None
        reasons.append(entries[excesses.index(None)].reason)
    return min(reasons)


def _new_in_controls(result: Result, arm: ArmResult, accepted: _Accepted, news: News) -> Iterator[str]:
    """A control's damage is no finding where a trial was wrong in the same place, but it may be of a new kind."""
    for damage in result.control_damage:
        if damage.arm == arm.name and damage not in news.findings and not _why_known(damage, accepted, news):
            yield f"the control, {damage.case}, has damage on rank {damage.rank} that is not known: {damage.kind}"


def _sort_cases(arm: ArmResult, outcomes: dict[str, str], accepted: _Accepted, news: News) -> None:
    for case, outcome in outcomes.items():
        if outcome == "pass" and accepted.names(case):
            news.fixed.setdefault(case, []).append(arm.name)
        elif outcome not in ("pass", "wrong", "broke"):
            # Once a case has hung in one arm, others may give it up untried.
            kinds = [unchecked_kind(outcome), *(BREAKS if outcome == "skipped" else ())]
            if not accepted.reason(case, kinds):
                (news.unsupported if outcome == "unsupported" else news.unchecked).setdefault(case, []).append(arm.name)


def _hidden(result: Result, arm: ArmResult, baseline: Baseline) -> Iterator[str]:
    """One wrong result makes a trial wrong, so the verdict never had to ask what else became of it."""
    # The short programs of a default run draw from the cases that passed, so an arm without any owes none.
    # Nor does a run that was given no baseline: like the baseline's own run, it stops at its first finding.
    could_make_programs = arm.keeps_going and any(trial.passed for trial in arm.trials)
    needs_programs = baseline.programs or arm.arm.is_for_stress or could_make_programs
    for trial in (trial for trial in arm.trials if trial.outcome == "wrong"):
        place, described = f"arm {arm.name}, trial {trial.number}", {finding.case for finding in trial.findings}
        if not trial.starts:
            yield f"{place} was cut off before it had checked every case"
        if not described or not described.issuperset(result.plan.cases[n] for n in from_mask(trial.wrong)):
            yield f"{place} has wrong results whose records are lost"
        if (unrecorded := trial.stress.wrong - sum(1 for finding in trial.findings if finding.place)) > 0:
            yield f"{place} has {unrecorded:,} more wrong results than its programs record, and they may be new"
        if needs_programs and arm.arm.stress_in(trial.number) and not arm.keeps_going:
            yield f"{place} stopped at its first finding. Give --baseline to the run itself, which then goes on"
    of_wrong, of_broken = other_sizes_owed(result.plan, arm)
    if untried := [case for case in of_wrong + of_broken if case not in arm.other_sizes]:
        yield f"arm {arm.name} did not try what failed at other sizes, such as {untried[0]}, so it may have spread"
    if needs_programs and not arm.stress.calls:
        yield f"arm {arm.name} checked no calls back to back"
