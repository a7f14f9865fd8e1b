"""Conducts one plan on a cluster, from claiming the folder to sealing it."""

import time
from contextlib import closing, suppress
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.analysis.verdict import judge, load
from collective_truth.errors import Interrupted
from collective_truth.evidence.folder import JOURNAL, Appender, Record, claim, new_header, now, require_unused
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.reader import read_runs
from collective_truth.evidence.seal import SEAL, seal
from collective_truth.launch.choice import Stack
from collective_truth.launch.cluster import Cluster
from collective_truth.launch.extras import run_controls, run_stages
from collective_truth.launch.progress import Progress
from collective_truth.launch.resume import require_same_software
from collective_truth.launch.session import Session
from collective_truth.launch.trials import Trials
from collective_truth.plan.model import Plan


def sweep(
    cluster: Cluster,
    stack: Stack,
    plan: Plan,
    folder: Path,
    progress: Progress,
    resumed: Record | None = None,
    command: list[str] | None = None,
    until_hang: bool = False,
) -> Result:
    """Runs on the first `plan.nproc` ranks. If the result is `stopped`, the cluster has been dismissed."""
    header = resumed or new_header(plan, command=command)
    if not resumed:
        require_unused(folder)
        claim(folder, header)
    with closing(Appender(folder / JOURNAL, Portable(), wait=False)) as journal:
        if (folder / SEAL).exists():
            return load(folder)
        sessions = read_runs([folder])[0].entries("session") if resumed else []
        if sessions:
            require_same_software(sessions[0]["nodes"], stack.nodes(cluster, plan.nproc))
        number = max((entry["session"] + 1 for entry in sessions), default=0)
        session = Session(cluster, plan, folder, journal, number)
        try:
            session.open(header, stack)
            _work(session, progress, bool(resumed), until_hang)
            seal(folder)
        except (Interrupted, KeyboardInterrupt, OSError) as error:
            reason = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
            progress.say(f"stopping: {reason}")
            with suppress(OSError):
                journal.record("stopped", session=number, reason=reason, lost=getattr(error, "lost", []))
            session.hang_up(can_write=not isinstance(error, OSError))
        finally:
            session.close()
            progress.stop()
    return load(folder)


def _work(session: Session, progress: Progress, resumed: bool, until_hang: bool) -> None:
    plan, started = session.plan, time.monotonic()

    def so_far() -> Result:
        return judge(read_runs([session.folder])[0], read_logs=False)

    # Read only now that every rank holds its file: a killed run's supervisors may have been writing until then.
    earlier = so_far().arms if resumed else []
    trials = Trials(session, progress, earlier, until_hang)
    spent = sum(trial.seconds for arm in earlier for trial in arm.trials)
    progress.start(plan, trials.reached.total() + sum(arm.counts["missing"] for arm in earlier if arm.cut))
    trials.run(plan.duration and plan.duration - spent)
    result = so_far()
    run_controls(session, result)
    if plan.locate and plan.nproc > 2 and result.findings:
        progress.say("running smaller groups to find who is at fault")
        run_stages(session, result)
    session.close_everywhere()
    seconds = round(spent + time.monotonic() - started, 3)
    session.journal.record("finished", time=now(), seconds=seconds, trials=dict(trials.reached))
