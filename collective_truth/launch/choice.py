"""Which backend and devices a request gets. One that was asked for and is missing is an error, never a fallback."""

import importlib.util
import runpy
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from collective_truth.backends import BACKENDS, backend_for
from collective_truth.errors import UsageError
from collective_truth.launch.cluster import Cluster
from collective_truth.launch.processes import Pool
from collective_truth.launch.survey import survey
from collective_truth.launch.wire import Message
from collective_truth.plan.model import DEFAULT_TIMEOUT, Plan
from collective_truth.plan.request import Request


def candidates(request: Request) -> list[str]:
    """Backends to try, in order. With none asked for: the GPU library that torch was built for, then Gloo."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("torch is not installed. Install the build that you want to test (2.4 or later)")
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # importing torch takes seconds
    asked = [name.lower() if name.lower() in BACKENDS else name for name in request.backends]
    if version.get("hip"):
        asked = ["rccl" if name == "nccl" else name for name in asked]  # torch's own name for it
    wanted = list(dict.fromkeys(asked or ["rccl", "nccl", "gloo"]))
    if not asked and request.device:
        wanted = [name for name, row in BACKENDS.items() if row.device == request.device] or wanted
    built = [name for name in wanted if not (build := backend_for(name).torch_build) or version.get(build)]
    if not built:
        titles = " or ".join(backend_for(name).title for name in wanted)
        raise UsageError(f"torch {version['__version__']} was not built with {titles}. For the CPU, use --backend gloo")
    return built


def plan_for(request: Request, backend: str, device: str, world: int) -> Plan:
    plan = request.resolve(backend, device, world)
    return replace(plan, arms=backend_for(backend).as_they_start(plan.arms))


def _first_that_starts(request: Request, ask: Callable[[Message], list[Message]]) -> tuple[str, list[Message]]:
    refusals = []
    for name in candidates(request):
        question = {"do": "survey", "backend": name, "device": request.device, "imports": request.imports}
        cold = "exec" if request.cold == "exec" else None
        answers = ask({**question, "cold": cold, "unset": request.unset, "timeout": request.timeout or DEFAULT_TIMEOUT})
        refused = [(rank, answer["refusal"]) for rank, answer in enumerate(answers) if "refusal" in answer]
        if not refused:
            return name, answers
        if len(refused) < len(answers):
            raise UsageError(f"rank {refused[0][0]}: {refused[0][1]}")
        refusals.append(refused[0][1])
    raise UsageError("; ".join(dict.fromkeys(refusals)))


class _Alone:
    connections: list[Any] = []  # noqa: RUF012

    def orders(self) -> None:
        return None

    def stalled(self) -> None:
        return None

    def are_running(self) -> bool:
        return True


def survey_here(request: Request, fingerprint: bool = False) -> tuple[str, Message]:
    """The backend, and what a throwaway process says of this node, with no torchrun."""
    pool = Pool(1)
    try:
        with tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch:
            name, answers = _first_that_starts(
                request, lambda q: [survey(q, pool, Path(scratch), _Alone(), fingerprint)]
            )
    finally:
        pool.close()
    return name, answers[0]


def local_ranks(request: Request) -> int:
    """As asked; else one for each device, and at least two."""
    first = backend_for(candidates(request)[0], request.device)
    if request.nproc or first.device == "cpu":
        return request.nproc or 2
    return max(2, len(survey_here(request)[1]["identities"]))


@dataclass(frozen=True)
class Stack:
    """What the ranks found."""

    backend: str
    device: str
    answers: list[Message]
    """By rank."""

    def device_index(self, cluster: Cluster, rank: int) -> int:
        """Among the devices that ranks take."""
        return int(cluster.members[rank].hello["local_rank"]) % max(1, len(self.answers[rank]["identities"]))

    def sharers(self, cluster: Cluster, world: int) -> list[int]:
        """For each rank, how many ranks use the same device; on the CPU, the same host."""

        def identity(rank: int) -> tuple[object, ...]:
            index, known = self.device_index(cluster, rank), self.answers[rank]["identities"]
            # Without an identity, ranks that each see one device may well see different ones.
            return cluster.members[rank].hello["host"], (
                known and (known[index] or (index if len(known) > 1 else rank))
            ) or 0

        uses = Counter(map(identity, range(world)))
        return [uses[identity(rank)] for rank in range(world)]

    def nodes(self, cluster: Cluster, world: int) -> list[Message]:
        nodes: dict[str, Message] = {}
        for rank, member in enumerate(cluster.members[:world]):
            blank: Message = {"name": member.node_name, "ranks": [], "devices": [], "fingerprint": {}}
            node = nodes.setdefault(member.node_name, blank)
            node["ranks"].append(rank)
            at, indexes = self.device_index(cluster, rank), self.answers[rank].get("indexes")
            node["devices"].append(indexes[at] if indexes else at)
            node["fingerprint"] |= self.answers[rank].get("fingerprint", {})
        return list(nodes.values())


def choose_stack(cluster: Cluster, request: Request) -> Stack:
    def ask(question: Message) -> list[Message]:
        answers = dict(cluster.ask(dict.fromkeys(range(len(cluster.members)), question)))
        return [answers[rank] for rank in sorted(answers)]

    name, answers = _first_that_starts(request, ask)
    return Stack(name, answers[0]["device"], answers)
