"""Launches outside the counted trials: the control, and the smaller groups that find who is at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from collective_truth.analysis.result import Result
from collective_truth.analysis.suspects import likeliest_link
from collective_truth.evidence.spans import from_mask
from collective_truth.launch.session import Launch, Session
from collective_truth.plan.cases import PLAIN_GATHER, controls, parse_case

MAX_PAIR_ROUNDS = 16


def run_controls(session: Session, result: Result) -> None:
    """Every rank has a bit flipped in its output at once, and must notice."""
    trials = [trial for arm in result.arms for trial in arm.trials if trial.passed | trial.wrong]
    if not trials:
        return  # nothing worked, so the run is inconclusive as it is
    # Settings and a call that are known to work here, so that a miss is the checker's and not the library's.
    model = min(trials, key=lambda trial: (trial.outcome != "pass", not trial.kernel_used))
    worked = (parse_case(session.plan.cases[number]) for number in from_mask(model.passed))
    for case, fault in controls(worked, any(trial.kernel_used for trial in trials)):
        if all(control.case != case.id for control in result.controls):
            session.launch([Launch("control", model.arm, 0, session.everyone, [0], [fault], cases=[case.id])])


def run_stages(session: Session, result: Result) -> None:
    """Each node alone, then rounds of disjoint pairs, then everyone, under the arm that failed first."""
    finding = min((f for f in result.findings if f.collective), key=lambda f: parse_case(f.case).count, default=None)
    if finding is None:
        return
    arm, failing = session.plan.arm(finding.arm), replace(parse_case(finding.case), group=None)
    failing = replace(failing, root=0) if failing.root else failing
    # In an all_gather every slot has one sender and one receiver.
    cases = list(dict.fromkeys([failing.id, replace(PLAIN_GATHER, count=max(failing.count, 1)).id]))
    for groups in stage_rounds(result):
        launches = [
            Launch("stage", arm.name, finding.trial, group, usable, arm.inject, cases=cases)
            for group in groups
            if (usable := [n for n, case in enumerate(cases) if not parse_case(case).obstacle(len(group))])
        ]
        session.launch(launches, [arm.name] * 2)


def stage_rounds(result: Result) -> Iterator[list[Sequence[int]]]:
    """The groups of one round have no rank in common, and run at once."""
    if len(result.nodes) > 1:
        yield [node["ranks"] for node in result.nodes]
    links = [(s.sender, s.receiver) for s in result.suspects.named if s.sender is not None and s.receiver is not None]
    yield from pair_rounds(result.plan.nproc, [*likeliest_link(result.suspects.edges), *links])
    yield [range(result.plan.nproc)]


def pair_rounds(world: int, first: Sequence[tuple[int, int]]) -> Iterator[list[Sequence[int]]]:
    """Every pair where that fits in the rounds allowed; else the `first` pairs, then ever more distant ranks."""
    near = ((rank, (rank + gap) % world) for gap in range(1, min(world, MAX_PAIR_ROUNDS)) for rank in range(world))
    waiting = list(dict.fromkeys(tuple(sorted(pair)) for pair in (*first, *near)))
    for _ in range(MAX_PAIR_ROUNDS):
        busy: set[int] = set()
        chosen: list[Sequence[int]] = []
        for pair in waiting:
            if busy.isdisjoint(pair):
                busy.update(pair)
                chosen.append(pair)
        if not chosen:
            return
        yield chosen
        taken = set(chosen)
        waiting = [pair for pair in waiting if pair not in taken]
