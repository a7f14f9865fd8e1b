"""Conducts one plan on a cluster, from claiming the folder to sealing it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.follow_ups import other_sizes_owed
from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.suspects import likeliest_link
from collective_truth.analysis.verdict import judge, load
from collective_truth.conductor.choice import Stack
from collective_truth.conductor.cluster import Cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.resume import require_same_software
from collective_truth.conductor.session import Launch, Session
from collective_truth.conductor.trials import Trials, broken_position
from collective_truth.errors import Interrupted
from collective_truth.evidence.folder import JOURNAL, Appender, claim, new_header, now, require_unused
from collective_truth.evidence.reader import read_runs
from collective_truth.evidence.sources import SEAL, seal
from collective_truth.plan.cases import PLAIN_GATHER, controls, parse_case
from collective_truth.plan.collectives import REDISTRIBUTE
from collective_truth.plan.model import Plan
from collective_truth.plan.privacy import Portable
from collective_truth.records.run import Began, Finished, Header, Stopped
from collective_truth.records.spans import from_mask, from_spans


class Sweep:
    """Runs on the first `plan.nproc` ranks. If the result is `stopped`, the cluster has been dismissed."""

    session_type = Session

    def __init__(
        self, cluster: Cluster, stack: Stack, plan: Plan, progress: Progress, until_hang: bool = False
    ) -> None:
        """With `until_hang`, an arm ends with its first trial that hangs."""
        self.cluster, self.stack, self.plan, self.progress, self._until_hang = (
            cluster,
            stack,
            plan,
            progress,
            until_hang,
        )

    def run(self, folder: Path, header: Header | None = None) -> Result:
        header = header or new_header(self.plan)
        require_unused(folder)
        claim(folder, header)
        return self.resume(folder, header)

    def resume(self, folder: Path, header: Header) -> Result:
        with closing(Appender(folder / JOURNAL, Portable(), wait=False)) as journal:
            if (folder / SEAL).exists():
                return load(folder)
            sessions = read_runs([folder])[0].entries(Began)
            if sessions:
                require_same_software(sessions[0].nodes, self.stack.nodes(self.cluster, self.plan.nproc))
            number = max((began.session + 1 for began in sessions), default=0)
            session = self.session_type(self.cluster, self.plan, folder, journal, number)
            session.on_calls = self.progress.calls
            try:
                session.open(header, self.stack)
                self._work(session, resumed=bool(sessions))
                seal(folder)
            except (Interrupted, KeyboardInterrupt, OSError) as error:
                reason = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
                self.progress.say(f"stopping: {reason}")
                with suppress(OSError):
                    journal.record(Stopped(reason, getattr(error, "lost", []), number))
                session.hang_up(can_write=not isinstance(error, OSError))
            finally:
                session.close()
                self.progress.stop()
        return load(folder)

    def _work(self, session: Session, resumed: bool) -> None:
        plan, started = self.plan, time.monotonic()
        # Read only now that every rank holds its file: a killed run's supervisors may have been writing until then.
        earlier = _so_far(session).arms if resumed else []
        spent = sum(trial.seconds for arm in earlier for trial in arm.trials)
        trials = self.trials(session, earlier)
        self.progress.start(plan, trials.reached.total() + sum(arm.counts["missing"] for arm in earlier if arm.cut))
        trials.run(plan.duration and plan.duration - spent)
        self.after_trials(session)
        session.close_everywhere()
        session.journal.record(Finished(now(), round(spent + time.monotonic() - started, 3), dict(trials.reached)))

    def trials(self, session: Session, earlier: list[ArmResult]) -> Trials:
        return Trials(session, self.progress, earlier, self._until_hang)

    def after_trials(self, session: Session) -> None:
        result = _so_far(session)
        run_controls(session, result)
        if self.plan.locate and self.plan.nproc > 2 and any(not finding.place for finding in result.findings):
            self.progress.say("running smaller groups to find who is at fault")
            run_stages(session, result)
        for arm in result.arms:
            run_other_sizes(session, arm, self.progress)


def _so_far(session: Session) -> Result:
    return judge(read_runs([session.folder])[0], read_logs=False)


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


def run_other_sizes(session: Session, arm: ArmResult, progress: Progress) -> None:
    """Makes the arm's failing cases of stress at other sizes, and goes on in new processes after any that breaks."""
    of_wrong, of_broken = other_sizes_owed(session.plan, arm)
    cases = of_wrong + of_broken
    remaining = [number for number, case in enumerate(cases) if case not in arm.other_sizes]
    if not remaining:
        return
    progress.say(f"trying what failed in arm {arm.name} at other sizes")
    failed = next(trial for trial in arm.trials if trial.wrong or trial.breaks)
    expects_hangs = False
    while remaining:
        launch = Launch(
            role="sizes",
            arm=arm.name,
            trial=failed.number,
            members=session.everyone,
            numbers=range(len(remaining)),
            inject=arm.arm.inject,
            attempt=1,  # It continues the trial, whose first calls are over.
            cases=[cases[number] for number in remaining],
            hurried=[at for at, number in enumerate(remaining) if expects_hangs or number >= len(of_wrong)],
        )
        answers = session.launch([launch], [arm.name]).values()
        position = broken_position(answers)
        if position is None:
            return
        expects_hangs = expects_hangs or any(answer.outcome == "hang" for answer in answers)
        done = set.intersection(*(set(from_spans(answer.checked)) for answer in answers)) | {position}
        remaining = [number for at, number in enumerate(remaining) if at not in done]


def run_stages(session: Session, result: Result) -> None:
    """Each node alone, then rounds of disjoint pairs, then everyone, under the arm that failed first."""
    # A change of placement is another one among fewer ranks.
    alone = (f for f in result.findings if f.collective not in (None, REDISTRIBUTE) and not f.place)
    finding = min(alone, key=lambda finding: parse_case(finding.case).count, default=None)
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
        yield [node.ranks for node in result.nodes]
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
