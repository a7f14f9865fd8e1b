"""The report on one run, ours or a script's, and on a plan that has not run."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace

from collective_truth.analysis.effects import bypasses
from collective_truth.analysis.result import OUTCOMES, WORST_FIRST, ArmResult, Finding, Result
from collective_truth.analysis.summaries import arm_verdict
from collective_truth.analysis.verdict import unstreamed
from collective_truth.machine.compare import describe_groups, group_alike
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.model import Plan
from collective_truth.plan.privacy import without_secrets
from collective_truth.records.run import Pin
from collective_truth.report import words
from collective_truth.report.coverage import (
    calls_not_made,
    digests_section,
    known_faults_section,
    matrix_section,
    stress_section,
    tuning_section,
    untested_section,
)
from collective_truth.report.document import Block, Command, Document, Paragraph, Section, Table, as_text, bullets
from collective_truth.report.news import news_headline, news_sections
from collective_truth.report.problems import breaks_section, faults_section, findings_section, suspects_section
from collective_truth.report.watch import watch_headline, watch_sections


def script_headline(result: Result, script: Pin, starts: str) -> str:
    wrong = sum(arm.counts["wrong"] for arm in result.arms)
    claim = f"failures in {wrong} of {starts}" if wrong else f"no failure in {starts}"
    said = f"{script.name} reported {claim} (sees: {script.sees})"
    return f"{result.verdict.upper()}, by the script's own claim: {said}"


def script_lines(result: Result) -> Iterator[str]:
    script = result.header.script
    assert script
    yield f"{script.name}, run unmodified: md5 {script.md5}, sha256 {script.sha256}"
    if script.origin:
        yield f"Origin: {script.origin}"
    yield f"It sees: {script.sees}."
    yield f"Wrong: any rank prints /{script.fail_pattern}/."
    yield f"Pass: none does, any prints /{script.pass_pattern}/, and all exit with 0."
    yield f"Mapped from outside the file: {'; '.join(result.mapped) or 'nothing'}."


def script_sections(result: Result) -> list[Section]:
    alike: dict[str, list[Finding]] = defaultdict(list)
    for finding in result.findings:
        alike[finding.summary].append(finding)
    claims = [
        f"On {words.ranks(f.rank for f in like)}, {words.count(len(like), 'time')}, "
        f"under {words.some(list(dict.fromkeys(f.arm for f in like)))}, {summary}"
        for summary, like in alike.items()
    ]
    unnoticed = [trial for trial in result.trials if trial.firings and trial.outcome == "pass"]
    if ranks := [firing.rank for trial in unnoticed for firing in trial.firings]:
        trials = words.count(len(unnoticed), "trial")
        claims.append(f"MISSED: it claimed a pass in {trials} in which a planted fault fired on {words.ranks(ranks)}.")
    lines = list(script_lines(result))
    if result.shared_device:
        lines.append("Ranks shared a GPU, so no transport between two GPUs was tested.")
    return [Section("The script", bullets(lines)), Section("What it claimed", bullets(claims))]


_FEW_ARMS = 24
_COLD = {
    "fork": "forked from a parent that had only imported torch",
    "exec": "each a fresh interpreter",
    "torchrun": "a fresh one for each trial",
}


def headline(result: Result) -> str:
    """The verdict in words. A fault is only ever "not observed"."""
    if result.header.watch:
        return watch_headline(result)
    wrong = sum(arm.counts["wrong"] for arm in result.arms)
    starts = words.count(sum(arm.ran for arm in result.arms), "cold start")
    if result.header.script and result.verdict != "inconclusive":
        return script_headline(result, result.header.script, starts)
    of_stress = all(arm.is_for_stress for arm in result.plan.arms) and result.stress.calls
    calls = f"{words.count(result.stress.calls, 'call')} back to back"
    if result.verdict == "clean":
        seen, share = (calls, words.one_in(result.call_bound)) if of_stress else (starts, words.percent(result.bound))
        where = " in one arm" if len(result.arms) > 1 else ""
        bound = f"which at 95% confidence still allows {share} to fail{' at random' if of_stress else ''}{where}"
        return "; ".join([f"CLEAN: corruption was not observed in {seen}, {bound}", *_thin_coverage(result)])
    if result.verdict == "inconclusive":
        return f"INCONCLUSIVE: {result.doubts[0]}"
    if result.findings and all(finding.kind == "copy-broken" for finding in result.findings):
        return f"CORRUPT: plain host-device copies are broken in {wrong} of {starts}; the collective is not to blame"
    if of_stress and result.stress.wrong:
        return f"CORRUPT: {words.count(result.findings_total, 'wrong result')} in {calls}"
    return f"CORRUPT: wrong data in {wrong} of {starts}"


def _thin_coverage(result: Result) -> Iterator[str]:
    """What would make "clean" mean much less than it seems to."""
    if result.plan.nproc == 1:
        yield "there was one rank, so nothing was communicated"
    if skipped := list(result.plan.skipped_routes):
        yield f"route {' and '.join(skipped)} {'were' if skipped[1:] else 'was'} skipped"
    if left_out := _left_out_of_traffic(result):
        yield left_out
    if result.stress.refused > result.stress.calls:
        yield f"{words.count(result.stress.refused, 'more call')} were refused"
    cases = list(map(parse_case, result.plan.cases))
    meant = {
        function: [n for n, case in enumerate(cases) if name in case.row.functions]
        for name, function in result.functions.items()
    }
    yield from unstreamed(result, result.arms)
    # The cases of stress ask for every dtype and op, many of which no library has.
    whole = {} if result.plan.arms[0].is_for_stress else {"the library": list(range(len(cases)))}
    for who, numbers in (meant | whole).items():
        shares = {arm.name: _share_checked(arm, cases, numbers) for arm in result.arms}
        arm, (fewest, owed) = min(shares.items(), key=lambda entry: entry[1][0] / max(1, entry[1][1]))
        if 2 * fewest < owed:
            where = f" in arm {arm}" if len(set(shares.values())) > 1 else ""
            yield f"{who} was checked in only {fewest:,} of {words.count(owed, 'case')}{where}"
            return


def _left_out_of_traffic(result: Result) -> str | None:
    """Of `stress --like`: the job's calls that we or the library could not make."""
    for arm in result.arms:
        if (stress := arm.arm.stress) and (reasons := calls_not_made(result, arm)):
            total = len(stress.like) + len(stress.left_out)
            commonest, _ = Counter(reasons).most_common(1)[0]
            return f"{len(reasons):,} of the job's {total:,} calls were not made ({commonest})"
    return None


def _share_checked(arm: ArmResult, cases: list[Case], numbers: list[int]) -> tuple[int, int]:
    """Cases that are in the plan for another route's sake are not owed."""
    owed = [number for number in numbers if cases[number].is_offered_by(arm.arm.route)]
    return sum(arm.checked >> number & 1 for number in owed), len(owed)


def extent(result: Result) -> str:
    checked = f"{words.count(result.cases_checked, 'case')} and {words.size(result.bytes_checked)} checked"
    if script := result.header.script:
        checked = f"every outcome is the script's own claim ({script.name}; sees: {script.sees})"
    return f"Plan {result.plan.name}: {checked}."


def injection_notice(result: Result) -> list[Block]:
    notice = f"INJECTED: {words.some(result.plan.injections)}. These faults were planted; this reproduces no bug."
    return [Paragraph(notice, strong=True)] if result.plan.injections else []


def run_document(result: Result) -> Document:
    if result.header.watch:
        opening = [Paragraph(words.caption(result)), Paragraph(f"Evidence: {result.path}")]
        parts = [*watch_sections(result), stack_section(result)]
        return Document(headline(result), opening, [part for part in parts if part.blocks])
    script = result.header.script
    lead = [
        *([Paragraph(news_headline(result.news), strong=True)] if result.news else []),
        *injection_notice(result),
        Paragraph(words.caption(result)),
        Paragraph(f"{extent(result)} Evidence: {result.path}"),
    ]
    sections = [
        *news_sections(result),
        *(script_sections(result) if script else [faults_section(result)]),
        suspects_section(result),
        Section(
            "Why this run cannot be called clean" if result.verdict != "corrupt" else "Also", bullets(result.doubts)
        ),
        Section("To repeat it", list(_repeat(result))),
        *([] if script else [findings_section(result)]),
        breaks_section(result),
        arms_section(result),
        stress_section(result),
        Section("Controls", bullets(list(control_lines(result))), figure="faults"),
        *([] if script else [matrix_section(result)]),
        tuning_section(result),
        digests_section(result),
        known_faults_section(result),
        stack_section(result),
        *([] if script else [untested_section(result)]),
    ]
    return Document(headline(result), lead, [section for section in sections if section.blocks])


def observed_words(arm: ArmResult) -> str:
    seen = arm.observed
    unit = "device" if seen.library == "Gloo" else "channel"
    facts = [
        seen.version and f"{seen.library} {seen.version}",
        seen.runners and f"{'+'.join(seen.runners)} runner",
        seen.channels is not None and words.count(seen.channels, unit),
        "+".join(seen.transports),
        *bypasses(seen),
    ]
    return ", ".join(fact for fact in facts if fact) or "not logged"


def arms_section(result: Result) -> Section:
    """Of many arms, those that failed come first."""
    worst_first = sorted(result.arms, key=lambda arm: WORST_FIRST.index(arm_verdict(arm)))
    rows = [
        [
            arm.name,
            str(arm.ran) if arm.ran == arm.planned else f"{arm.ran} of {arm.planned}",
            *(str(arm.counts[outcome]) for outcome in OUTCOMES),
            words.percent(arm.bound),
            observed_words(arm),
            " ".join([arm.arm.asked, *(f"(inject {spec})" for spec in arm.arm.inject)]).strip() or "-",
        ]
        for arm in (worst_first if len(result.arms) > _FEW_ARMS else result.arms)
    ]
    table = Table(["arm", "trials", *OUTCOMES, "rate at most", "observed", "asked"], rows)
    title = "Arms (rate: the 95% upper bound on cold starts that go wrong)"
    return Section(title, [table, *bullets(arm_notes(result), most=40)], figure="arms")


def arm_notes(result: Result) -> list[str]:
    arms_by_note: dict[str, list[str]] = defaultdict(list)
    for arm in result.arms:
        for note in arm.notes:
            arms_by_note[note].append(arm.name)
    return [f"{words.some(names, 8)}: {note}" for note, names in arms_by_note.items()]


def control_lines(result: Result) -> Iterator[str]:
    for verb, caught in (("caught", True), ("MISSED", False)):
        if ranks := [control.rank for control in result.controls if control.caught == caught]:
            yield f"A bit flipped on purpose, outside the counted trials, was {verb} on {words.ranks(ranks)}."


def stack_section(result: Result) -> Section:
    return Section("Stack", bullets([*_stack_lines(result), *result.notes], most=40))


def _stack_lines(result: Result) -> Iterator[str]:
    plan, facts = result.plan, result.fingerprint
    software = result.software
    torch = facts.get("torch.version", "unknown")
    yield f"collective-truth {result.header.version}; {words.library(result)}; torch {torch}"
    shown = ("os.name", "os.kernel", "cpu.model", "gpu.0.driver", "torch.cuda", "torch.hip", "python.version")
    yield "; ".join(f"{key} {facts[key]}" for key in shown if facts.get(key, "none") != "none") or "No fingerprint."
    loaded = {(path, digest) for record in software for path, digest in record.libraries.items() if digest}
    yield from (f"Loaded {path}, sha256 {digest[:16]}" for path, digest in sorted(loaded))
    replaced = {pair for record in software for pair in record.overrides.items()}
    yield from (f"{function} was tested in place of torch.distributed.{name}." for name, function in sorted(replaced))
    yield from {f"FlagGems: {state}." for record in software if (state := record.flaggems).startswith("enabled")}
    distrusted = {record.kernel_distrust for record in software if record.kernel_distrust}
    yield from (f"The host checked large cases in place of the kernel: {reason}" for reason in sorted(distrusted))
    if any(record.opened_early for record in software):
        yield "Importing torch had already opened the GPU driver, before the trial's turn."
    if inherited := [
        f"{key.removeprefix('env.')}={value}" for key, value in facts.items() if key.startswith(("env.", "conf."))
    ]:
        yield f"Inherited by {'the job' if result.header.watch else 'every arm'}: {' '.join(inherited)}"
    if result.variables:
        yield f"Set by the harness, unless an arm says otherwise: {' '.join(map('='.join, result.variables.items()))}"
    yield from describe_groups(group_alike({node.name: node.fingerprint for node in result.nodes}))
    seed = f" Seed {plan.seed}." if result.has_cases else ""
    if not result.header.watch:
        yield f"Cold starts: {plan.cold}, {_COLD.get(plan.cold, 'of an unknown kind')}.{seed}"


def _repeat(result: Result) -> Iterator[Command]:
    command, ours = result.header.command, not result.header.script
    if command:
        yield words.ours(*words.with_paths(command), *([f"--seed={result.plan.seed}"] if ours else []))
    if ours:
        yield words.replay(result)


def preview(plan: Plan, format: str) -> str:
    plan = replace(plan, arms=without_secrets(plan.arms))
    if format == "json":
        return json.dumps(asdict(plan))
    trials = sum(arm.repeats for arm in plan.arms)
    extent = f"trials for {plan.duration:g} s" if plan.duration else words.count(trials, "trial")
    if (stress := plan.arms[0].stress) and not stress.brief:
        limits = [stress.seconds and f"{stress.seconds:.3g} s", stress.calls and words.count(stress.calls, "call")]
        extent += f", each with {' or '.join(limit for limit in limits if limit)} back to back after a list"
    title = f"{plan.name}: {extent} of {words.count(len(plan.cases), 'case')}, in {words.count(len(plan.arms), 'arm')}"
    lead = [
        Paragraph(f"{plan.backend}, {words.count(plan.nproc, 'rank')}, cold starts by {plan.cold}. Nothing was run.")
    ]
    rows = [[arm.name, str(arm.repeats), " ".join([arm.asked, *arm.inject]).strip() or "-"] for arm in plan.arms]
    sections = [Section("Arms", [Table(["arm", "trials", "asked"], rows)]), Section("Cases", bullets(plan.cases, 24))]
    return as_text(Document(title, lead, sections))
