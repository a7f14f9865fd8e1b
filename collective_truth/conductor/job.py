"""From a request to a result, for the command line and the Python API alike."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import candidates, choose_stack, local_ranks, plan_for
from collective_truth.conductor.cluster import Cluster
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.resume import StoredRun, request_for, stored_run
from collective_truth.conductor.routing import Routing
from collective_truth.conductor.sweep import Sweep
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import default_folder, new_header, require_unused
from collective_truth.plan.model import Plan
from collective_truth.plan.request import Request


@dataclass(frozen=True)
class Job:
    request: Request
    out: Path | None
    resume: bool
    progress: Progress
    command: list[str] | None = None
    trusted: bool = False
    """The folder to resume may name things that run code."""

    def __post_init__(self) -> None:
        if self.resume and self.out is None:
            raise UsageError("--resume needs --out, the folder of the run to finish")

    @cached_property
    def _stored(self) -> StoredRun:
        assert self.out
        return stored_run(self.out, self.request, self.trusted)

    def preview(self, world: int | None) -> Plan:
        """The plan, as far as it can be known without starting anything. The backend need not be installed."""
        request = self.request
        ranks = world or request.nproc or request.usual_ranks()
        try:
            backend = backend_for(candidates(request)[0], request.device)
        except UsageError:
            backend = backend_for((*request.backends, "gloo")[0].lower(), request.device)
        return plan_for(request, backend.name, backend.device or "its own device", ranks)

    def run_here(self) -> Result:
        """Under a torchrun of our own. Bad input is refused before that starts."""
        if self.resume and self.out:
            nproc = self._stored.plan.nproc
        else:
            if self.out:
                require_unused(self.out)
            nproc = local_ranks(self.request)
            plan_for(self.request, candidates(self.request)[0], "cpu", nproc)
        with local_cluster(nproc) as cluster:
            return self.conduct(cluster)

    def conduct(self, cluster: Cluster) -> Result:
        world = len(cluster.members)
        if self.resume and self.out:
            header, plan, unset = self._stored
            if plan.nproc != world:
                raise UsageError(f"cannot resume {self.out}: it ran on {plan.nproc} ranks, and there are now {world}")
            stack = choose_stack(cluster, request_for(plan, unset))
            return Sweep(cluster, stack, plan, self.progress).resume(self.out, header)
        stack = choose_stack(cluster, self.request)
        plan = Routing(cluster, stack, self.request, world).plan()
        if not self.request.backends and stack.backend == "gloo" and not all(arm.library for arm in plan.arms):
            self.progress.say("torch sees no GPU, so this tests Gloo on the CPU")
        folder = self.out or default_folder(plan.name)
        return Sweep(cluster, stack, plan, self.progress).run(folder, new_header(plan, self.command))
