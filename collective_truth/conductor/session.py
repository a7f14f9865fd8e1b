"""One stretch of work on one run folder: opening it on every rank, and launching processes across them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from collective_truth.conductor.choice import Stack
from collective_truth.conductor.cluster import Cluster
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import RECEIVED, Appender, now, rank_file
from collective_truth.plan.model import Plan
from collective_truth.records.messages import Close, Copies, Going, Message, Open, Ran, Refusal, Run, Stalled, Stop
from collective_truth.records.run import Began, Header, Start
from collective_truth.records.spans import to_spans


@dataclass(frozen=True)
class Launch:
    """One new process on each member, sharing one new communicator."""

    role: str
    """trial, control or stage."""
    arm: str
    trial: int
    members: Sequence[int]
    numbers: Sequence[int]
    """Which cases, in order."""
    inject: Sequence[str]
    attempt: int = 0
    cases: list[str] | None = None
    """What `numbers` refers to, where that is not the plan's list."""
    hurried: Sequence[int] = ()
    """Positions in `numbers` that get a short timeout."""
    given_up: Sequence[int] = ()
    """Cases that are recorded as skipped."""
    known: Sequence[int] | None = ()
    """As in Run."""


class Session:
    def __init__(self, cluster: Cluster, plan: Plan, folder: Path, journal: Appender, number: int) -> None:
        self.cluster, self.plan, self.folder, self.journal = cluster, plan, folder, journal
        self.everyone = range(plan.nproc)
        self.on_calls: Callable[[int, float], None] = lambda calls, seconds: None
        """Is told how far a trial's stress programs have got."""
        self._number = number
        self._launches = itertools.count()
        self._received: dict[tuple[int, str], Appender] = {}
        self._patience = 3 * max(plan.timeout, plan.start_timeout or 0) + 60
        self._openings: dict[int, Open] = {}

    def open(self, header: Header, stack: Stack) -> None:
        cluster, world = self.cluster, self.plan.nproc
        sharers, nodes = stack.sharers(cluster, world), stack.nodes(cluster, world)
        shared = stack.device != "cpu" and max(sharers) > 1
        self.journal.record(Began(self._number, now(), shared, nodes))
        common = (header, self.plan, str(self.folder), self._number)
        self._openings = {
            rank: Open(*common, node.ranks, shared, sharers[rank], copied=0 not in node.ranks)
            for node in nodes
            for rank in node.ranks
        }
        self._open_everywhere()

    def _open_everywhere(self) -> None:
        answers = list(self._ask(self._openings))
        if refusals := [f"rank {rank}: {answer.reason}" for rank, answer in answers if isinstance(answer, Refusal)]:
            raise UsageError(refusals[0])
        for opening in self._openings.values():
            opening.session = None

    def launch(self, launches: Sequence[Launch], upcoming: Sequence[str] = ()) -> dict[int, Ran]:
        """Run these at once, on ranks of their own, and return when every process has gone."""
        with ExitStack() as stores:
            messages: dict[int, Run] = {}
            unfinished: dict[int, set[int]] = {}
            for launch in launches:
                message = self._message(launch, stores.enter_context(self.cluster.new_store()), upcoming)
                messages |= dict.fromkeys(launch.members, message)
                unfinished |= dict.fromkeys(launch.members, set(launch.members))  # noqa: RUF024  (one set for all)
            answers = {}
            for rank, answer in self._ask(messages):
                if isinstance(answer, Going):
                    self.on_calls(answer.calls, answer.seconds)
                if isinstance(answer, Ran):
                    answers[rank] = answer
                    unfinished[rank].discard(rank)
                if isinstance(answer, Stalled) or (isinstance(answer, Ran) and answer.outcome != "finished"):
                    self.cluster.tell(list(unfinished[rank] - {rank}), Stop())
                    unfinished[rank].clear()
            return answers

    def _message(self, launch: Launch, store: str, upcoming: Sequence[str]) -> Run:
        name, members = f"{self._number}.{next(self._launches)}", to_spans(launch.members)
        start = Start(name, launch.role, launch.arm, launch.trial, launch.attempt, members, launch.cases)
        numbers, hurried, given_up = map(to_spans, (launch.numbers, launch.hurried, launch.given_up))
        known = None if launch.known is None or launch.role != "trial" else to_spans(launch.known)
        return Run(start, numbers, store, tuple(launch.inject), list(upcoming), hurried, given_up, known)

    def _ask(self, messages: Mapping[int, Message]) -> Iterator[tuple[int, Message]]:
        for rank, answer in self.cluster.ask(messages, self._patience):
            self._keep_files(rank, answer)
            yield rank, answer

    def _keep_files(self, rank: int, answer: Message) -> None:
        for suffix, text in answer.files.items() if isinstance(answer, Copies) else ():
            self._receive(rank, suffix, text)

    def _receive(self, rank: int, suffix: str, text: str) -> None:
        if (rank, suffix) not in self._received:
            path = rank_file(self.folder, RECEIVED, rank, suffix)
            self._received[rank, suffix] = Appender(path)
            # A rank's first delivery is its whole file, of which an earlier session may have brought some.
            held = path.read_text("utf-8", "replace")
            if text.startswith(held) or suffix == "log":
                text = text.removeprefix(held)
            else:
                lines = set(held.split("\n"))
                text = "".join(f"{line}\n" for line in text.split("\n") if line not in lines)
        self._received[rank, suffix].write(text)

    def close_everywhere(self) -> None:
        for _ in self._ask(dict.fromkeys(self.everyone, Close())):
            pass

    def hang_up(self, can_write: bool) -> None:
        """The trial under way may already have a finding, which a node that never returns would take with it."""
        last_words = self.cluster.hang_up()
        with suppress(OSError):
            for rank, answer in last_words if can_write else ():
                self._keep_files(rank, answer)

    def close(self) -> None:
        for appender in self._received.values():
            appender.close()
