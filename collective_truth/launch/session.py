"""One stretch of work on one run folder: opening it on every rank, and launching processes across them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import RECEIVED, Appender, Record, now, rank_file
from collective_truth.evidence.spans import to_spans
from collective_truth.launch.choice import Stack
from collective_truth.launch.cluster import Cluster
from collective_truth.launch.wire import Message
from collective_truth.plan.model import Plan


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
    cases: Sequence[str] | None = None
    """What `numbers` refers to, where that is not the plan's list."""
    hurried: Sequence[int] = ()
    """Positions in `numbers` that get a short timeout."""
    given_up: Sequence[int] = ()
    """Cases that are recorded as skipped."""


def bus_address(stack: Stack, cluster: Cluster, rank: int) -> str:
    """Of the rank's device, or empty. Where each task sees one GPU, every index is 0 and only this tells them apart."""
    identities = stack.answers[rank]["identities"]
    numbers = identities[stack.device_index(cluster, rank)].split("/")[-3:] if identities else []
    known = len(numbers) == 3 and all(number.isdecimal() for number in numbers)
    return "{:04x}:{:02x}:{:02x}".format(*map(int, numbers)) if known else ""


class Session:
    def __init__(self, cluster: Cluster, plan: Plan, folder: Path, journal: Appender, number: int) -> None:
        self.cluster, self.plan, self.folder, self.journal = cluster, plan, folder, journal
        self.everyone = range(plan.nproc)
        self._number = number
        self._launches = itertools.count()
        self._received: dict[tuple[int, str], Appender] = {}
        self._patience = 3 * max(plan.timeout, plan.start_timeout or 0) + 60

    def open(self, header: Record, stack: Stack) -> None:
        cluster, world = self.cluster, self.plan.nproc
        sharers, nodes = stack.sharers(cluster, world), stack.nodes(cluster, world)
        for node in nodes if stack.device != "cpu" else ():
            node["buses"] = [bus_address(stack, cluster, rank) for rank in node["ranks"]]
        shared = stack.device != "cpu" and max(sharers) > 1
        self.journal.record("session", session=self._number, time=now(), shared_device=shared, nodes=nodes)
        common = {"do": "open", "header": header, "folder": str(self.folder), "session": self._number}
        common |= {"plan": self.plan.to_json()}  # with the values that the header withholds
        common |= {"single_node": len(nodes) == 1, "shared_device": shared}
        home = cluster.members[0].node
        messages = {
            rank: {**common, "sharers": sharers[rank], "copied": cluster.members[rank].node != home}
            for rank in self.everyone
        }
        refusals = [f"rank {rank}: {answer['refusal']}" for rank, answer in self._ask(messages) if "refusal" in answer]
        if refusals:
            raise UsageError(refusals[0])

    def launch(self, launches: Sequence[Launch], upcoming: Sequence[str] = ()) -> dict[int, Message]:
        """Run these at once, on ranks of their own, and return when every process has gone."""
        with ExitStack() as stores:
            messages: dict[int, Message] = {}
            teams: dict[int, set[int]] = {}
            for launch in launches:
                message = self._message(launch, stores.enter_context(self.cluster.new_store()), upcoming)
                messages |= dict.fromkeys(launch.members, message)
                unfinished = set(launch.members)
                teams |= dict.fromkeys(launch.members, unfinished)
            answers = {}
            for rank, answer in self._ask(messages):
                if "outcome" in answer:
                    answers[rank] = answer
                    teams[rank].discard(rank)
                if answer.get("outcome") != "finished" and "leaving" not in answer:
                    self.cluster.tell(list(teams[rank] - {rank}), {"do": "stop"})
                    teams[rank].clear()
            return answers

    def _message(self, launch: Launch, store: str, upcoming: Sequence[str]) -> Message:
        start = {
            "launch": f"{self._number}.{next(self._launches)}",
            "role": launch.role,
            "arm": launch.arm,
            "trial": launch.trial,
            "attempt": launch.attempt,
            "members": to_spans(launch.members),
            **({"cases": launch.cases} if launch.cases else {}),
        }
        spans = to_spans(launch.numbers)
        return {
            "do": "launch",
            "launch": start,
            "spans": spans,
            "hurried": to_spans(launch.hurried),
            "given_up": to_spans(launch.given_up),
            "store": store,
            "inject": launch.inject,
            "upcoming": upcoming,
        }

    def _ask(self, messages: dict[int, Message]) -> Iterator[tuple[int, Message]]:
        for rank, answer in self.cluster.ask(messages, self._patience):
            self._keep_files(rank, answer)
            yield rank, answer

    def _keep_files(self, rank: int, answer: Message) -> None:
        for suffix, text in answer.get("files", {}).items():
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
        for _ in self._ask({rank: {"do": "close"} for rank in self.everyone}):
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
