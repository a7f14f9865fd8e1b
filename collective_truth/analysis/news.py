"""A run against a baseline. As with "clean", "nothing is new" needs positive evidence."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from collective_truth.analysis.baseline import (
    BREAKS,
    UNCHECKED,
    Baseline,
    Entry,
    lasting_doubts,
    place_of,
    signs,
    unchecked_kind,
)
from collective_truth.analysis.patterns import expand
from collective_truth.analysis.result import ArmResult, News, Result
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.records.spans import from_mask


def against(result: Result, baseline: Baseline | None) -> Result:
    if baseline is None:
        return result
    news, plan = News(baseline.name, doubts=lasting_doubts(result)), result.plan
    if not (same_stack := (plan.backend, plan.nproc) == (baseline.backend, baseline.nproc)):
        theirs, ours = (f"{each.backend} at {each.nproc} ranks" for each in (baseline, plan))
        news.doubts.append(f"the baseline is of {theirs}, and says nothing of {ours}")
    owed = dict.fromkeys(case for pattern in baseline.cases for case in expand(pattern))
    for arm in result.arms:
        is_covered = same_stack and baseline.arms.get(arm.name) == arm.arm.route
        if same_stack and not is_covered:
            news.void.append(f"there is no arm {arm.name} on route {arm.arm.route}, so nothing is known of it")
        entries = [entry for entry in baseline.entries if is_covered and _applies(entry, arm)]
        outcomes = case_outcomes(result, arm)
        accepted = _Accepted(entries, outcomes)
        _sort_failures(arm, accepted, news)
        _sort_cases(arm, dict.fromkeys(owed if is_covered else (), "not run") | outcomes, accepted, news)
        news.doubts += _hidden(result, arm, baseline)
        news.void += accepted.void
    ran, called = {arm.name: arm.route for arm in plan.arms}, {f for r in result.software for f in r.overrides.values()}
    news.doubts += (f"arm {a} is no longer run on route {r}" for a, r in baseline.arms.items() if ran.get(a) != r)
    news.doubts += (f"{function} is no longer checked" for function in baseline.functions if function not in called)
    news.void = list(dict.fromkeys(news.void))
    return replace(result, news=news)


def _applies(entry: Entry, arm: ArmResult) -> bool:
    asked = ((arm.name, entry.arms), (arm.arm.route, entry.routes))
    return all(any(_matches(name, pattern) for pattern in patterns) for name, patterns in asked)


def _matches(text: str, pattern: str) -> bool:
    """Only * is special."""
    return fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern))


class _Accepted:
    """The entries of one arm. A * that covers a healthy case would hide the day that it breaks, so it is void."""

    def __init__(self, entries: list[Entry], outcomes: dict[str, str]) -> None:
        self._exact: dict[str, list[Entry]] = defaultdict(list)
        self._wild: list[tuple[str, Entry]] = []
        self.void: list[str] = []
        for entry in entries:
            healthy = ("pass", "wrong", "broke") if set(entry.kinds).intersection(UNCHECKED) else ("pass",)
            for pattern in (each for text in entry.cases for each in expand(text)):
                if "*" not in pattern:
                    self._exact[pattern].append(entry)
                    continue
                covered = (case for case, word in outcomes.items() if word in healthy and _matches(case, pattern))
                if not entry.in_programs and (case := next(covered, None)):
                    self.void.append(f"{pattern} is too wide: it also covers {case}, which does not fail so")
                else:
                    self._wild.append((pattern, entry))

    def reason(self, case: str, kinds: Collection[str], in_program: bool = False) -> str | None:
        """Why one of `kinds` is accepted in that case."""
        entries = (*self._exact.get(case, ()), *(entry for pattern, entry in self._wild if _matches(case, pattern)))
        fitting = (e for e in entries if (in_program or not e.in_programs) and any(kind in e.kinds for kind in kinds))
        return next((entry.reason for entry in fitting), None)

    def expects_failure(self, case: str) -> bool:
        return any(not entry.in_programs and set(entry.kinds) - {*UNCHECKED} for entry in self._exact.get(case, ()))


def _sort_failures(arm: ArmResult, accepted: _Accepted, news: News) -> None:
    for trial in arm.trials:
        for finding in trial.findings:
            reasons = [accepted.reason(finding.case, sign, bool(finding.place)) for sign in signs(finding)]
            if all(reasons):
                news.known.setdefault(finding.case, min(filter(None, reasons)))
            else:
                news.findings.append(finding)
        for broken in trial.breaks:
            if (place := place_of(broken)) and (reason := accepted.reason(place, [broken.outcome])):
                news.known.setdefault(place, reason)
            else:
                news.breaks.append(broken)


def _sort_cases(arm: ArmResult, outcomes: dict[str, str], accepted: _Accepted, news: News) -> None:
    for case, outcome in outcomes.items():
        if outcome == "pass" and accepted.expects_failure(case):
            news.fixed.setdefault(case, []).append(arm.name)
        elif outcome not in ("pass", "wrong", "broke"):
            # Once a case has hung in one arm, others may give it up untried.
            kinds = [unchecked_kind(outcome), *(BREAKS if outcome == "skipped" else ())]
            if not accepted.reason(case, kinds):
                (news.unsupported if outcome == "unsupported" else news.unchecked).setdefault(case, []).append(arm.name)


def _hidden(result: Result, arm: ArmResult, baseline: Baseline) -> Iterator[str]:
    """One wrong result makes a trial wrong, so the verdict never had to ask what else became of it."""
    needs_programs = baseline.needs_programs(arm.arm.is_for_stress)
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
    if needs_programs and not arm.stress.calls:
        yield f"arm {arm.name} checked no calls back to back"
