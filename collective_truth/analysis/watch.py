"""A watched job's records to its verdict. Each default group of the job is one trial."""

import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from collective_truth.analysis import words
from collective_truth.analysis.known_bugs import KnownBug, known_rounding_difference
from collective_truth.analysis.result import ArmResult, Finding, Result, Trial
from collective_truth.analysis.suspects import suspects_among
from collective_truth.analysis.watch_coverage import coverage_doubts, doubts_of_format_3, without_partly_checked
from collective_truth.evidence.reader import Evidence
from collective_truth.plan.dtypes import DTYPES
from collective_truth.records.run import Stopped
from collective_truth.records.spans import from_spans
from collective_truth.records.watch import Disagreement, JobEnded, Nonfinite, Watched, WatchedCall, WrongResult

ARM = "job"
_EXCUSES = {
    "knew_the_end": "the job could tell that the call had ended, and may have used its memory before it waited",
    "wrote": "the job had written to that memory before it waited for the call",
    "wrote_a_view": "the job had written to that tensor, or to another view of it, before it waited for the call",
    "shared_memory": "the job gave the call tensors that overlap in memory",
    "unlike_layouts": "the job gave the call tensors with different memory layouts",
}


def judge_watch(evidence: Evidence) -> Result:
    worlds, endings = evidence.entries(Watched), evidence.entries(JobEnded)
    is_format_3 = evidence.header.format < 4
    if is_format_3:
        worlds = list(map(without_partly_checked, worlds))
    trials = [_trial(number, world) for number, world in enumerate(worlds)]
    result = Result(
        evidence.path, evidence.header, evidence.plan, [ArmResult(evidence.plan.arms[0], len(trials), trials)]
    )
    result.watched, result.sealed = worlds, evidence.sealed
    result.job_code = next((each.code for each in endings if each.code), endings[0].code if endings else None)
    if worlds:
        number, world = max(enumerate(worlds), key=lambda each: (len(each[1].findings), each[1].calls))
        result.nodes = world.nodes
        alone = (node for node in world.nodes if node.fingerprint.get("gpu.count") == "1")
        result.shared_device = evidence.plan.device != "cpu" and any(node.ranks[1:] for node in alone)
        # A known fault of the software says nothing of the machines on which it shows.
        explained = known_bugs_in(world)
        unexplained = [finding for finding in trials[number].findings if finding.summary not in explained]
        result.suspects = suspects_among(range(world.ranks), unexplained, [], world.nodes)
    result.doubts += [disagreement_sentence(each) for world in worlds for each in world.disagreements]
    result.doubts += [f"the job failed: {ending_words(result.job_code)}"] if result.job_code else []
    result.doubts += [stop.reason for stop in evidence.entries(Stopped)]
    if not endings:
        result.stopped = "the watcher was killed, or the job is still going"
        result.doubts.append(f"the run is incomplete ({result.stopped})")
    result.doubts += dict.fromkeys(doubt for world in worlds for doubt in _doubts(world, bool(endings)))
    result.doubts += coverage_doubts(worlds)
    result.doubts += doubts_of_format_3(worlds) if is_format_3 else ()
    result.doubts += evidence.problems
    return result


def known_bugs_in(world: Watched) -> dict[str, KnownBug]:
    """Gives the known bug behind each finding that looks like one, by that finding's sentence."""
    version = next(
        (node.fingerprint["rccl.version"] for node in world.nodes if "rccl.version" in node.fingerprint), None
    )
    bugs = {}
    for wrong in world.findings:
        call = wrong.call
        dtype = DTYPES.get(call.dtype)
        # Every rank's result is within rounding, or the finding would be of another kind. float8 is held to no bound.
        has_a_bound = dtype is not None and dtype.kind == "float" and dtype.itemsize > 1
        if version and wrong.kind == "ranks-differ" and has_a_bound:
            size = call.count * DTYPES[call.dtype].itemsize
            if bug := known_rounding_difference("RCCL", version, len(from_spans(call.ranks)), call.call, size):
                bugs[finding_sentence(world, wrong)] = bug
    return bugs


def ending_words(code: int) -> str:
    with suppress(ValueError):
        return f"it was ended by {signal.Signals(-code).name}"
    return f"it exited with {code}"


def _trial(number: int, world: Watched) -> Trial:
    # A digest that has failed its control may be the very thing that is wrong.
    findings = [
        Finding(ARM, number, rank, _case(wrong.call), (wrong.kind,), said, sources=tuple(wrong.sources))
        for wrong in ([] if world.missed else world.findings)
        for said in [finding_sentence(world, wrong)]
        for rank in from_spans(wrong.ranks)
    ]
    if findings:
        outcome = "wrong"
    elif any(_doubts(world, True)):
        outcome = "error"
    else:
        outcome = "pass" if world.checked and not any(coverage_doubts([world])) else "empty"
    return Trial(ARM, number, outcome, findings)


def _case(call: WatchedCall) -> str:
    return "/".join([call.call, call.dtype, f"n={call.count}", *([f"op={call.op}"] if call.op else [])])


def _doubts(world: Watched, has_ended: bool) -> Iterator[str]:
    present = {rank for node in world.nodes for rank in node.ranks}
    if world.missed:
        yield f"the control was missed on {words.ranks(world.missed)}, so no digest can be relied on"
        yield from (f"unconfirmed: {finding_sentence(world, wrong)}" for wrong in world.findings[:1])
    if absent := set(range(world.ranks)) - present:
        yield f"{words.ranks(absent)} never reached the watcher"
    yield from (f"on rank {rank}, {what}" for rank, what in world.failures)
    if world.raised:
        yield f"{words.ranks(world.raised)} ended with an exception"
    if has_ended and (silent := present - set(from_spans(world.left))):
        yield f"{words.ranks(silent)} died or lost touch, so the last calls may be unseen"
    if world.unproven:
        owed = f" for {words.some(world.controls_owed, 3)}" if world.controls_owed else ""
        yield f"there is no control{owed} from {words.ranks(world.unproven)}"
    for wrong in world.touched[:1]:
        yield f"a call went unchecked, because {_EXCUSES.get(wrong.excuse, _EXCUSES['wrote'])}"
        yield f"the job or the library caused this: {finding_sentence(world, wrong)}"
    for what, ranks in world.bypasses.items():
        yield f"{words.ranks(from_spans(ranks))} {what}, so there may be calls that watch cannot see"
    if world.captured:
        yield f"{words.count(world.captured, 'call')} went into graphs, whose replays cannot be seen"


def _who(world: Watched, ranks: Iterable[int]) -> str:
    chosen = set(ranks)
    hosts = [node.name for node in world.nodes if chosen.intersection(node.ranks)]
    return f"{words.ranks(chosen)} on {words.some(hosts, 3)}"


def _place(call: WatchedCall) -> str:
    ranks = from_spans(call.ranks)
    group = f"group {call.group}" if call.group else "the default group"
    if call.call == "send_recv":
        return f"number {call.number:,} from rank {ranks[0]} to rank {ranks[-1]} on {group}"
    return f"number {call.number:,} on {group}" + (f" ({words.ranks(ranks)})" if call.group else "")


def _name(call: WatchedCall) -> str:
    return "message" if call.call == "send_recv" else call.call.partition(".")[0]


def call_words(call: WatchedCall) -> str:
    return f"{_name(call)} {_place(call)}, {call.count:,} {call.dtype}, called from {call.site}"


def finding_sentence(world: Watched, wrong: WrongResult) -> str:
    ranks, senders = from_spans(wrong.ranks), words.ranks(wrong.sources)
    who, is_everyone = _who(world, ranks), len(ranks) == len(from_spans(wrong.call.ranks))
    holds = f"{who} hold{'s' * (len(ranks) == 1)}"
    what = {
        "not-as-sent": f"{holds} different bits from those that {senders} sent",
        "ranks-differ": f"{holds} different bits from {'each other' if is_everyone else 'the other ranks'}",
        "wrong-sum": f"{holds} a result that the inputs cannot give",
        "nan": f"NaN or infinity appeared inside the call, on {who}"
        + f", in data from {senders}" * bool(wrong.sources),
        "input-changed": f"the call changed the data that {who} sent, which it should only read",
        "unrepeatable": f"made twice with the same inputs, it gave {who} different bits",
    }[wrong.kind]
    blocks = ", ".join(map(str, wrong.blocks[:4])) + f" and {wrong.in_blocks - 4:,} more" * (wrong.in_blocks > 4)
    return f"{call_words(wrong.call)}: {what}, in block{'s' * (wrong.in_blocks > 1)} {blocks}"


def disagreement_sentence(found: Disagreement) -> str:
    def side(call: WatchedCall) -> str:
        details = [
            call.dtype and f"{call.count:,} {call.dtype}",
            call.op,
            found.about == "root" and f"root {call.root}",
        ]
        return f"{_name(call)} ({', '.join([*filter(None, details), call.site])})"  # type: ignore[list-item]

    sides = "; ".join(f"{words.ranks(from_spans(ranks))} called {side(call)}" for ranks, call in found.sides)
    return f"the ranks disagree on the {found.about} of call {_place(found.sides[0][1])}: {sides}"


def nonfinite_sentence(world: Watched, note: Nonfinite) -> str:
    if note.what == "overflow":
        return f"{call_words(note.call)}: finite inputs were large enough to overflow, and did"
    return f"{call_words(note.call)}: the {note.what} went in on {_who(world, from_spans(note.ranks))}"


def may_follow_a_wrong_result(worlds: Sequence[Watched], restart: int, note: Nonfinite) -> bool:
    """Whether some wrong result may have come before a NaN or an infinity went into a call of that restart."""
    if any(world.wrong for world in worlds[:restart]):
        return True  # through a checkpoint
    # Only the calls of one group are known to be in order.
    return any(
        (wrong.call.group, wrong.call.ranks) != (note.call.group, note.call.ranks)
        or "send_recv" in (wrong.call.call, note.call.call)
        or wrong.call.number < note.call.number
        for wrong in worlds[restart].findings
    )
