"""Runs a script over a plan's arms: an ordinary sweep, in which each trial has a torchrun of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.script import matching_lines, outcome_of
from collective_truth.conductor.choice import Stack, candidates, choose_stack, local_ranks, plan_for
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.session import Launch, Session
from collective_truth.conductor.sweep import Sweep
from collective_truth.conductor.trials import Trials
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import COPY, claim, default_folder, new_header
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.records.messages import Ran
from collective_truth.records.run import ClaimedWrong, Header, Pin
from collective_truth.upstream.store import Script

_NOMINAL_CASES = ("all_gather.list/float32/n=1",)
"""Every stored plan names a case. A script has its own, of which we know nothing, so no record refers to this."""


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not empty; it is never overwritten")


def run_script(
    script: Script, request: Request, out: Path | None, progress: Progress, command: list[str] | None = None
) -> Result:
    """The request's arms, counts and backend apply; its cases and its kind of cold start do not."""
    request = replace(request, name=request.name or script.pin.name, cases=_NOMINAL_CASES, cold=None, locate=False)
    folder = out or default_folder(f"upstream-{script.pin.name}")
    require_empty(folder)
    nproc = local_ranks(request)
    plan_for(request, candidates(request)[0], "cpu", nproc)  # bad input is refused before anything slow starts
    with local_cluster(nproc) as cluster:
        stack = choose_stack(cluster, request)
        plan = replace(plan_for(request, stack.backend, stack.device, nproc), cold="torchrun")
        if not request.backends and stack.backend == "gloo":
            progress.say("torch sees no GPU, so this tests Gloo on the CPU")
        claim(folder, header := new_header(plan, command, script.pin))
        (folder / ".gitignore").write_text(f"/{COPY}\n")
        (folder / COPY).write_bytes(script.content)
        return _ScriptSweep(cluster, stack, plan, progress).resume(folder, header)


class _ScriptSession(Session):
    pin: Pin

    def open(self, header: Header, stack: Stack) -> None:
        assert header.script
        self.pin = header.script
        super().open(header, stack)
        self.close_everywhere()

    def launch(self, launches: Sequence[Launch], upcoming: Sequence[str] = ()) -> dict[int, Ran]:
        """The script starts its group from torchrun's variables, which it inherits through the supervisors."""
        standing = self.cluster
        try:
            with local_cluster(self.plan.nproc, with_store=True) as self.cluster:
                self._open_everywhere()
                return super().launch(launches)
        finally:
            self.cluster = standing


class _ScriptTrials(Trials):
    hopeless = "hung or ended without a claim"

    def _trial(self, arm: Arm, number: int, upcoming: Sequence[str]) -> tuple[str, bool]:
        session = self._session
        assert isinstance(session, _ScriptSession)
        answers = session.launch([Launch("trial", arm.name, number, session.everyone, (), arm.inject)]).values()
        endings, outputs = {answer.outcome for answer in answers}, [answer.output for answer in answers]
        ending = "finished" if endings == {"finished"} else "hang" if "hang" in endings else "error"
        failed, passed = (
            bool(matching_lines(p, outputs)) for p in (session.pin.fail_pattern, session.pin.pass_pattern)
        )
        if failed:
            session.journal.record(ClaimedWrong(arm.name, number))
        outcome = outcome_of(ending, failed, passed)
        return outcome, outcome in ("hang", "error")


class _ScriptSweep(Sweep):
    session_type = _ScriptSession

    def trials(self, session: Session, earlier: list[ArmResult]) -> Trials:
        return _ScriptTrials(session, self.progress, earlier, until_hang=False)

    def after_trials(self, session: Session) -> None:
        """A script has no control."""
