"""From a run's evidence to its verdict. Every doubt found here stands between the run and "clean"."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from collective_truth.analysis.controls import control_doubts, damaged_controls, judge_controls, real_damage
from collective_truth.analysis.effects import describe_effects, paths_not_taken
from collective_truth.analysis.follow_ups import add_other_sizes, add_stages
from collective_truth.analysis.launches import LaunchView, launch_views
from collective_truth.analysis.result import ArmResult, Result, Trial, worst_verdict
from collective_truth.analysis.script import describe_script, script_trials
from collective_truth.analysis.suspects import find_suspects
from collective_truth.analysis.trials import disbelieve_refusals, judge_trial, observe
from collective_truth.analysis.watch import judge_watch
from collective_truth.backends import Backend, backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import Evidence, read_runs
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import CALLED_BY, FORMS
from collective_truth.plan.model import C_ROUTE, DEFAULT_ROUTE
from collective_truth.records.run import Began, Cut, Finished, GaveUp, Stopped


def load(*paths: Path | str) -> Result:
    """One run, from its folder or bundle, or from all its nodes' folders. Of doctor's runs, the first of the worst."""
    return worst_verdict(load_whole([Path(path) for path in paths]))


def load_whole(paths: Sequence[Path]) -> list[Result]:
    """What one command wrote."""
    runs = load_all(paths)
    if len(runs) != 1 and not is_from_doctor(paths, runs):
        raise UsageError(f"expected the folders of one run, and got {len(runs)} runs")
    return runs


def is_from_doctor(paths: Sequence[Path], runs: Sequence[Result]) -> bool:
    return len(paths) == 1 and runs[0].path != paths[0]


def load_all(paths: Sequence[Path]) -> list[Result]:
    return [judge(evidence) for evidence in read_runs(paths)]


def judge(evidence: Evidence, read_logs: bool = True) -> Result:
    if evidence.header.watch:
        return judge_watch(evidence)
    plan, problems = evidence.plan, list(evidence.problems)
    backend = backend_for(plan.backend, plan.device)
    if evidence.header.script:
        result = assemble(evidence, script_trials(evidence, evidence.header.script, backend, problems), problems)
        describe_script(result)
        result.doubts += _unproven(result, backend)
        return result
    by_role: dict[str, list[LaunchView]] = defaultdict(list)
    for view in launch_views(evidence, problems):
        by_role[view.start.role].append(view)
    by_trial: dict[tuple[str, int], list[LaunchView]] = defaultdict(list)
    for view in by_role["trial"] + by_role["orphan"]:
        by_trial[view.start.arm, view.start.trial].append(view)
    trials = []
    for (arm, number), views in by_trial.items():
        trials.append(trial := judge_trial(plan, arm, number, views, problems))
        if read_logs:
            trial.observed = observe(backend_for(plan.backend_of(arm), plan.device), trial, views)
    disbelieve_refusals(plan, trials)
    first_findings = [finding for trial in trials for finding in trial.findings]
    controls = list(damaged_controls(by_role["control"], first_findings))
    # The stages and the other sizes repeat what had failed, so they must not weigh twice in placing the blame.
    first_findings += [finding for trial in controls for finding in trial.findings]
    add_stages(trials, by_role["stage"])
    add_other_sizes(trials, by_role["sizes"])

    result = assemble(evidence, trials + controls, problems)
    result.controls = judge_controls(by_role["control"], plan.nproc)
    result.control_damage = real_damage(by_role["control"])
    result.suspects = find_suspects(first_findings, by_role["stage"], result.nodes, plan.nproc)
    # Format 1 had no control for the kernel.
    kernel_owed = evidence.header.format > 1 and any(trial.kernel_used for trial in result.trials)
    result.doubts += control_doubts(result.controls, by_role["control"], kernel_owed)
    result.doubts += _lost_trust(result)
    result.doubts += _passed_untested(result)
    # A replay is asked for certain programs, whatever they hold.
    result.doubts += unstreamed(result, [arm for arm in result.arms if not _has_set_programs(arm)])
    result.doubts += [*_unproven(result, backend), *paths_not_taken(result)] if read_logs else []
    return result


def assemble(evidence: Evidence, trials: list[Trial], problems: list[str]) -> Result:
    """Lay judged trials against the plan."""
    plan, sessions, finished = evidence.plan, evidence.entries(Began), evidence.entries(Finished)
    result = Result(evidence.path, evidence.header, plan, _arms(evidence, trials, problems))
    result.sealed, result.variables = evidence.sealed, evidence.variables
    if sessions:
        result.nodes, result.shared_device = sessions[-1].nodes, sessions[-1].shared_device
    else:
        problems.append("the journal is missing: it lies in the folder of rank 0's node")
    if finished:
        result.seconds = finished[-1].seconds
    else:
        last = evidence.journal[-1] if evidence.journal else None
        result.stopped = last.reason if isinstance(last, Stopped) else "it was killed, or is still going"
        result.doubts.append(f"the run is incomplete ({result.stopped})")
    describe_effects(backend_for(plan.backend, plan.device), result.arms)
    result.doubts += [*(doubt for arm in result.arms for doubt in _arm_doubts(arm)), *dict.fromkeys(problems)]
    fired = {firing.fault for trial in result.trials for firing in trial.firings}
    result.doubts += [f"the injected fault {spec} never fired" for spec in plan.injections if spec not in fired]
    result.notes += _history_notes(evidence, result)
    return result


def _arms(evidence: Evidence, trials: list[Trial], problems: list[str]) -> list[ArmResult]:
    plan, finished = evidence.plan, evidence.entries(Finished)
    cuts = {entry.arm: entry.reason for entry in evidence.entries(Cut)}
    arms = {arm.name: ArmResult(arm, arm.repeats, [], cuts.get(arm.name)) for arm in plan.arms}
    if plan.duration:
        reached = dict(finished[-1].trials) if finished else {}
        for trial in trials:
            reached[trial.arm] = max(reached.get(trial.arm, 0), trial.number + 1)
        for arm in arms.values():
            arm.planned = max(1, reached.get(arm.name, 0))
    for trial in sorted(trials, key=lambda trial: trial.number):
        arm = arms.get(trial.arm) or arms[plan.arms[0].name]
        if trial.is_control:
            arm.planned += 1
        elif trial.arm != arm.name or not 0 <= trial.number - arm.arm.first_trial < (
            arm.planned if plan.duration else arm.arm.repeats
        ):
            problems.append(f"there are records of arm {trial.arm}, trial {trial.number}, which is not in the plan")
            if trial.outcome != "wrong":
                continue
            arm.planned += 1
        arm.trials.append(trial)
    return list(arms.values())


def _arm_doubts(arm: ArmResult) -> Iterator[str]:
    if arm.cut and arm.counts["missing"]:
        yield f"arm {arm.name} was cut short: {arm.cut}"
    yield from outcome_doubts(arm, _VERBS)


_VERBS = {"hang": "hung", "error": "ended in an error", "missing": "are missing", "empty": "checked nothing"}


def outcome_doubts(arm: ArmResult, outcomes: Iterable[str]) -> Iterator[str]:
    for outcome in outcomes:
        if count := arm.counts[outcome]:
            yield f"{count} of {arm.planned} trials of arm {arm.name} {_VERBS[outcome]}"


def _passed_untested(result: Result) -> Iterator[str]:
    """Ways in which trials can pass without having tested what was asked."""
    plan = result.plan
    masks = {
        name: sum(1 << n for n, case in enumerate(plan.cases) if parse_case(case).is_of(name)) for name in plan.required
    }
    passing = [trial for trial in result.trials if trial.outcome == "pass"]
    unchecked = ((trial.arm, name) for trial in passing for name, mask in masks.items() if not trial.passed & mask)
    for arm, name in dict.fromkeys(unchecked):
        yield f"arm {arm} checked no case of {name}: all were unsupported or skipped"
    software = [record for trial in passing for record in trial.software]
    idle = sorted({function for record in software for function in record.idle_overrides.values()})
    if idle and not any(record.overrides for record in software):
        yield f"no checked case called {', '.join(idle)}"
    if passing and len(passing) == len(result.trials) and any(trial.firings for trial in passing):
        yield "an injected fault fired, and changed no result"


def _has_set_programs(arm: ArmResult) -> bool:
    return bool(arm.arm.stress and (arm.arm.stress.programs is not None or arm.arm.stress.script))


def unstreamed(result: Result, arms: Sequence[ArmResult]) -> Iterator[str]:
    """What the user named or wrote, and `stress` never called. Its isolated calls are not what was asked for."""
    planned = {parse_case(case).call for case in result.plan.cases}
    named = {name: {row.id for row in FORMS.values() if name in (row.name, row.id)} for name in result.plan.required}
    own = {function: forms for name, function in result.functions.items() if (forms := planned & {*CALLED_BY[name]})}
    for arm in arms:
        if arm.arm.is_for_stress and arm.stress.calls and (arm.keeps_going or not arm.counts["wrong"]):
            for who, forms in (named | own if arm.arm.route == DEFAULT_ROUTE else named).items():
                if not any(arm.stress.covered[f"call:{form}"] for form in forms):
                    yield f"{who} was not called back to back" + (f" in arm {arm.name}" if len(arms) > 1 else "")


def _lost_trust(result: Result) -> list[str]:
    """What a kernel passed before it was caught out cannot be relied on."""
    software = [record for record in result.software if record.kernel]
    reasons = dict.fromkeys(record.kernel_distrust for record in software if record.kernel_distrust)
    reasons |= dict.fromkeys(record.stamps_distrust for record in result.software if record.stamps_distrust)
    return [f"the kernel lost our trust after it had been used: {reason}" for reason in reasons]


def _unproven(result: Result, backend: Backend) -> list[str]:
    return [
        f"arm {arm.name}: the log does not show that {backend.title} ran"
        for arm in result.arms
        if backend.must_prove_itself
        and arm.arm.route != C_ROUTE  # which loads the library itself
        and any((t.outcome == "pass" or t.passed) and t.observed.library != backend.title for t in arm.trials)
    ]


def _history_notes(evidence: Evidence, result: Result) -> Iterator[str]:
    if len(sessions := evidence.entries(Began)) > 1:
        redone = sum(trial.abandoned for trial in result.trials)
        yield f"The run was resumed {len(sessions) - 1} times; {redone} launches were cut off, and count only if wrong."
    for stop in evidence.entries(Stopped):
        if stop.lost and stop.reason != result.stopped:
            yield f"Before it was resumed, the run {stop.reason}."
    if discounted := sum(trial.discounted for trial in result.trials):
        yield f"{discounted} wrong outputs do not count as corruption, because a peer failed in the same call."
    if any(trial.is_control for trial in result.trials):
        yield "A control had real damage beside its planted bit, so its cold start counts as one more wrong trial."
    if resized := sum(len(arm.other_sizes) for arm in result.arms):
        yield f"The isolated calls that failed were made again at other sizes, in {resized:,} more cases."
    if continued := sum(trial.starts > 1 for trial in result.trials):
        yield f"After a case broke, {continued} trials went on from the next case in new processes."
    for collective in dict.fromkeys(entry.collective for entry in evidence.entries(GaveUp)):
        yield f"The rest of {collective} was skipped in some trials, after three of its cases broke in a row."
    if result.seconds is not None and not result.sealed:
        yield "The run has no checksums, so later changes to its files cannot be ruled out."
