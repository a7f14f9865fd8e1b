"""Which backend and devices a request gets. One that was asked for and is missing is an error, never a fallback."""

import importlib.util
import runpy
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from collective_truth.backends import BACKENDS, backend_for
from collective_truth.conductor.cluster import Cluster
from collective_truth.errors import UsageError, require_known
from collective_truth.machine.facts import unknown
from collective_truth.machine.host import host_fingerprint
from collective_truth.machine.settings import inherited_settings
from collective_truth.plan.model import DEFAULT_TIMEOUT, Plan
from collective_truth.plan.privacy import Portable
from collective_truth.plan.request import Request
from collective_truth.records.common import Node
from collective_truth.records.messages import Message, Refusal, Survey
from collective_truth.records.trial import Probed
from collective_truth.routes import route_names
from collective_truth.supervisor.pool import Pool
from collective_truth.supervisor.survey import survey
from collective_truth.supervisor.watchdog import Peers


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


def with_known_routes(request: Request) -> Request:
    """And with `all` spelt out."""
    known = route_names()
    for route in {arm.route for arm in request.arms}:
        require_known("route", route, known)
    asked = [require_known("route", route.replace("_", "-"), (*known, "all")) for route in request.routes]
    return replace(
        request, routes=tuple(dict.fromkeys(name for word in asked for name in (known if word == "all" else [word])))
    )


def plan_for(request: Request, backend: str, device: str, world: int) -> Plan:
    plan = with_known_routes(request).resolve(backend, device, world)
    return replace(plan, arms=backend_for(backend).as_they_start(plan.arms))


def _first_that_starts(request: Request, ask: Callable[[Survey], Sequence[Message]]) -> tuple[str, list[Probed]]:
    refusals = []
    for name in candidates(request):
        cold, timeout = "exec" if request.cold == "exec" else None, request.timeout or DEFAULT_TIMEOUT
        answers = ask(Survey(name, request.device, request.imports, cold, request.unset, timeout))
        refused = [(rank, answer.reason) for rank, answer in enumerate(answers) if isinstance(answer, Refusal)]
        if not refused:
            return name, [answer for answer in answers if isinstance(answer, Probed)]
        if len(refused) < len(answers):
            raise UsageError(f"rank {refused[0][0]}: {refused[0][1]}")
        refusals.append(refused[0][1])
    raise UsageError("; ".join(dict.fromkeys(refusals)))


def survey_here(request: Request, fingerprint: bool = False) -> tuple[str, Probed]:
    """The backend, and what a throwaway process says of this node, with no torchrun."""
    with closing(Pool(1)) as pool, tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch:
        name, answers = _first_that_starts(request, lambda q: [survey(q, pool, Path(scratch), Peers(), fingerprint)])
    return name, answers[0]


def local_ranks(request: Request) -> int:
    first = backend_for(candidates(request)[0], request.device)
    if request.nproc or first.device == "cpu":
        return request.nproc or request.usual_ranks()
    return request.usual_ranks(len(survey_here(request)[1].identities))


@dataclass(frozen=True)
class Stack:
    """What the ranks found."""

    backend: str
    device: str
    answers: list[Probed]
    """By rank."""

    def _position(self, cluster: Cluster, rank: int) -> int:
        """Among the devices that ranks take."""
        return cluster.members[rank].hello.place.local_rank % max(1, len(self.answers[rank].identities))

    def sharers(self, cluster: Cluster, world: int) -> list[int]:
        """For each rank, how many ranks use the same device; on the CPU, the same host."""

        def identity(rank: int) -> tuple[str, object]:
            at, known, host = (
                self._position(cluster, rank),
                self.answers[rank].identities,
                cluster.members[rank].hello.host,
            )
            # Without an identity, ranks that each see one device may well see different ones.
            return host, (known[at] or (at if len(known) > 1 else rank)) if known else None

        uses = Counter(map(identity, range(world)))
        return [uses[identity(rank)] for rank in range(world)]

    def nodes(self, cluster: Cluster, world: int) -> list[Node]:
        nodes: dict[str, Node] = {}
        for rank, member in enumerate(cluster.members[:world]):
            node = nodes.setdefault(member.node_name, Node(member.node_name, [], [], {}))
            at, answer = self._position(cluster, rank), self.answers[rank]
            node.ranks.append(rank)
            node.devices.append(answer.indexes[at] if answer.indexes else at)
            node.buses += [bus_address(answer.identities[at])] if answer.identities else []
            node.fingerprint |= answer.fingerprint
        return list(nodes.values())


def bus_address(identity: str) -> str:
    """Or empty. Where each task sees one GPU, every index is 0 and only this tells them apart."""
    numbers = identity.split("/")[-3:]
    known = len(numbers) == 3 and all(number.isdecimal() for number in numbers)
    return "{:04x}:{:02x}:{:02x}".format(*map(int, numbers)) if known else ""


def choose_stack(cluster: Cluster, request: Request) -> Stack:
    def ask(question: Survey) -> list[Message]:
        answers = dict(cluster.ask(dict.fromkeys(range(len(cluster.members)), question)))
        return [answers[rank] for rank in sorted(answers)]

    name, answers = _first_that_starts(request, ask)
    return Stack(name, answers[0].device, answers)


def local_fingerprint(request: Request) -> dict[str, str]:
    """Without a working torch it is the host's part. What was asked of a torch that lacks it is an error."""
    try:
        backend, answer = survey_here(request, fingerprint=True)
        fingerprint = {"backend": backend, **answer.fingerprint}
    except UsageError as error:
        if importlib.util.find_spec("torch") and (request.backends or request.device or request.imports):
            raise
        settings = inherited_settings(backend_for(next(iter(request.backends), "nccl")))
        fingerprint = {**host_fingerprint(), "torch.version": unknown(str(error).partition("\n")[0]), **settings}
    portable = Portable()
    return {key: portable(value) for key, value in fingerprint.items()}
