"""One for each rank, for the whole run: it starts each trial's process, watches it and writes the rank's records.

It never touches a device or the library under test, and talks to the conductor over a plain socket.
"""

import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from collective_truth.backends import backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import join, whole_lines
from collective_truth.evidence.inherited import LIBRARY_PREFIXES
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.spans import from_spans
from collective_truth.evidence.withheld import Secrets
from collective_truth.launch.cluster import EXIT_INCOMPLETE, HEARTBEAT_SECONDS
from collective_truth.launch.environment import arm_variables, harness_variables, inherited_environment, needed_at_start
from collective_truth.launch.lifetime import die_with_parent
from collective_truth.launch.processes import Pool, Recipe, Unkillable
from collective_truth.launch.recorder import LaunchRecorder, RankFiles
from collective_truth.launch.survey import survey
from collective_truth.launch.watchdog import Watchdog
from collective_truth.launch.wire import Message, over_tcp, receive, send
from collective_truth.plan.model import HUNG_EARLIER, Plan, short_timeout
from collective_truth.worker.order import Order


@dataclass(frozen=True)
class Place:
    """Where this rank is, as its launcher says."""

    rank: int
    world: int
    local_rank: int
    local_ranks: int
    node: int

    @staticmethod
    def under_torchrun() -> "Place":
        rank, world, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return Place(rank, world, local_rank, local_ranks, int(os.environ.get("GROUP_RANK", rank - local_rank)))


class Supervisor:
    def __init__(self, place: Place, out: Path | None = None) -> None:
        """`out` is this node's own run folder, where the user named one."""
        self._place, self._out = place, out
        self._pool = Pool(place.local_ranks)
        self._files: RankFiles | None = None
        self._signal: int | None = None
        self._stopped = self._orphaned = False
        self._heard = 0.0

    def serve(self, address: tuple[str, int], hello: Message, patience: float) -> int:
        """Do as the conductor says until it gives an exit code."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: setattr(self, "_signal", number))
        die_with_parent(os.getppid(), signal.SIGTERM)
        self._conductor = over_tcp(socket.create_connection(address, patience), patience)
        send(self._conductor, {**hello, **vars(self._place), "host": socket.gethostname()})
        self._scratch = Path(tempfile.mkdtemp(prefix="collective-truth-"))
        try:
            return self._obey()
        except (OSError, Unkillable) as error:
            send(self._conductor, {"leaving": f"rank {self._place.rank} cannot go on: {error}"})
            return EXIT_INCOMPLETE
        finally:
            self._close({})
            self._pool.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._conductor.close()

    def _obey(self) -> int:
        steps = {"survey": self._survey, "open": self._open, "launch": self._launch, "close": self._close}
        while self._signal is None and not self._orphaned:
            if not self._conductor.poll(0.1):
                continue
            message = receive(self._conductor)
            if message is None:
                break
            if message["do"] == "exit":
                return int(message["code"])
            if message["do"] not in ("stop", "beat"):  # one may arrive after its launch has ended
                self._stopped = False
                reply = steps[message["do"]](message)
                if self._signal is None:
                    send(self._conductor, {**reply, "files": self._files.unsent() if self._files else {}})
        if self._signal is not None:
            cause = f"rank {self._place.rank} was sent {signal.Signals(self._signal).name}"
            send(self._conductor, {"leaving": cause, "files": self._files.unsent() if self._files else {}})
        return EXIT_INCOMPLETE

    # The watchdog's view of the other ranks.

    @property
    def connections(self) -> list[Connection]:
        return [self._conductor]

    def orders(self) -> str | None:
        while not self._orphaned and self._conductor.poll():
            message = receive(self._conductor)
            self._heard = time.monotonic()
            if message is None or message["do"] != "beat":
                self._stopped = True
                self._orphaned = message is None or message["do"] != "stop"
        return "interrupted" if self._orphaned or self._signal else "stopped" if self._stopped else None

    def stalled(self) -> None:
        send(self._conductor, {"stalled": True})

    def are_running(self) -> bool:
        return time.monotonic() - self._heard < 3 * HEARTBEAT_SECONDS

    # The steps.

    def _survey(self, question: Message) -> Message:
        for name in question["unset"]:
            os.environ.pop(name, None)
        return survey(question, self._pool, self._scratch, self, fingerprint=self._place.local_rank == 0)

    def _open(self, message: Message) -> Message:
        header, rank = message["header"], self._place.rank
        self._plan = Plan.from_json(message["plan"])
        self._backend = backend_for(self._plan.backend, self._plan.device)
        self._harness = harness_variables(self._backend, rank, message["single_node"], message["shared_device"])
        self._inherited, self._sharers = inherited_environment(self._backend), message["sharers"]
        self._secrets = Secrets.around(self._plan.arms, LIBRARY_PREFIXES)
        folder = self._out or Path(message["folder"])
        try:
            join(folder, header)
        except UsageError as error:
            return {"refusal": str(error)}
        self._files = RankFiles(folder, rank, Portable(str(self._scratch)), message["copied"])
        self._files.record("opened", run=header["run"], rank=rank, session=message["session"], variables=self._harness)
        return {}

    def _close(self, message: Message) -> Message:
        if self._files:
            self._files.close()
            self._files = None
        return {}

    def _variables(self, arm: str) -> dict[str, str]:
        return arm_variables(self._backend, self._plan.arm(arm), self._harness)

    def _recipe(self, arm: str) -> Recipe:
        return Recipe(self._plan.cold, self._inherited | needed_at_start(self._variables(arm), self._plan.cold))

    def _launch(self, message: Message) -> Message:
        assert self._files is not None
        launch, plan = message["launch"], self._plan
        numbers = from_spans(message["spans"])
        order = self._order(message, [launch.get("cases", plan.cases)[number] for number in numbers])
        interpreter = self._pool.take(self._recipe(launch["arm"]), [self._recipe(arm) for arm in message["upcoming"]])
        try:
            self._files.record("start", **launch)
            hashes = self._place.local_rank == 0
            recorder = LaunchRecorder(
                self._files, launch["launch"], numbers, order.cases, hashes, self._secrets, launch["role"]
            )
            ending = Watchdog(interpreter, order, self).watch(recorder.on_event)
            logs = {
                stream: whole_lines(order.log(stream)) for stream in ("output", *self._backend.debug_file_variables)
            }
            early = interpreter.startup_output()
            recorder.skip(from_spans(message["given_up"]), HUNG_EARLIER)
            recorder.finish(ending, {"startup": early and early.removesuffix("\n") + "\n", **logs})
        finally:
            self._pool.give_back(interpreter)
            shutil.rmtree(order.folder, ignore_errors=True)
        where = {"phase": ending.phase, "position": ending.position}
        return {"outcome": ending.outcome, **where, "wrong": recorder.wrong, "checked": recorder.checked}

    def _order(self, message: Message, cases: list[str]) -> Order:
        launch, plan = message["launch"], self._plan
        arm, role = plan.arm(launch["arm"]), launch["role"]
        order = Order(
            folder=str(self._scratch / launch["launch"]),
            backend=plan.backend,
            device=plan.device,
            imports=list(plan.imports),
            env=self._variables(arm.name),
            rank=self._place.rank,
            members=from_spans(launch["members"]),
            run_size=plan.nproc,
            local_rank=self._place.local_rank,
            sharers=self._sharers,
            store=message["store"],
            key=f"{plan.seed}/{arm.name}/{launch['trial']}" + ("" if role == "trial" else f"/{launch['launch']}"),
            trial=launch["trial"],
            continuing=launch["attempt"] > 0,
            cases=cases,
            inject=message["inject"],
            lazy=arm.init == "lazy",
            reverse_devices=arm.device_order == "reversed",
            timeout=plan.start_timeout or plan.timeout,
            case_timeout=arm.case_timeout or plan.timeout,
            short_timeout=short_timeout(arm.case_timeout or plan.timeout),
            hurried=from_spans(message["hurried"]),
        )
        order.env |= {name: str(order.log(stream)) for stream, name in self._backend.debug_file_variables.items()}
        return order


def main(port: str) -> None:
    """Under our own torchrun. The conductor reports; a failing exit here would only make torchrun kill the rest."""
    hello = {"token": os.environ.pop("COLLECTIVE_TRUTH_TOKEN")}
    try:
        Supervisor(Place.under_torchrun()).serve(("127.0.0.1", int(port)), hello, patience=3600)
    except ConnectionError:
        sys.exit("the launcher has gone")


if __name__ == "__main__":
    main(sys.argv[1])
