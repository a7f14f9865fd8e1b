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
from multiprocessing.connection import Connection
from pathlib import Path

from collective_truth.backends import Backend, backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import COPY, join, whole_lines
from collective_truth.machine.processes import die_with_parent
from collective_truth.machine.settings import (
    LIBRARY_PREFIXES,
    arm_variables,
    harness_variables,
    inherited_environment,
    needed_at_start,
)
from collective_truth.plan.model import HUNG_EARLIER, PER_NODE, short_timeout
from collective_truth.plan.privacy import Portable, Secrets
from collective_truth.records.messages import (
    EXIT_INCOMPLETE,
    HEARTBEAT_SECONDS,
    Beat,
    Close,
    Copies,
    Exit,
    Going,
    Hello,
    Leaving,
    Message,
    Open,
    Place,
    Ran,
    Ready,
    Refusal,
    Run,
    Stalled,
    Stop,
    Survey,
    over_tcp,
    receive,
    send,
)
from collective_truth.records.run import Opened, Streamed
from collective_truth.records.spans import from_spans
from collective_truth.records.trial import Event, Order
from collective_truth.supervisor.pool import Pool, Recipe, Unkillable
from collective_truth.supervisor.recorder import LaunchRecorder, RankFiles
from collective_truth.supervisor.survey import survey
from collective_truth.supervisor.watchdog import Peers, Watchdog


class Supervisor(Peers):
    def __init__(self, place: Place, out: Path | None = None) -> None:
        """`out` is this node's own run folder, where the user named one."""
        self._place, self._out = place, out
        self._pool = Pool(place.local_ranks)
        self._files: RankFiles | None = None
        self._signal: int | None = None
        self._stopped = self._orphaned = False
        self._heard = 0.0

    def serve(self, address: tuple[str, int], hello: Hello, patience: float) -> int:
        """Do as the conductor says until it gives an exit code."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: setattr(self, "_signal", number))
        die_with_parent(os.getppid(), signal.SIGTERM)
        self._conductor = over_tcp(socket.create_connection(address, patience), patience)
        send(self._conductor, hello)
        self._scratch = Path(tempfile.mkdtemp(prefix="collective-truth-"))
        try:
            return self._obey()
        except (OSError, Unkillable) as error:
            send(self._conductor, Leaving(f"rank {self._place.rank} cannot go on: {error}"))
            return EXIT_INCOMPLETE
        finally:
            self._close()
            self._pool.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._conductor.close()

    def _obey(self) -> int:
        while self._signal is None and not self._orphaned:
            if not self._conductor.poll(0.1):
                continue
            self._stopped = False
            match message := receive(self._conductor):
                case None:
                    break
                case Exit(code):
                    return code
                case Survey():
                    self._answer(self._survey(message))
                case Open():
                    self._answer(self._open(message))
                case Run():
                    self._answer(self._run(message))
                case Close():
                    self._answer(self._close())
        if self._signal is not None:
            self._answer(Leaving(f"rank {self._place.rank} was sent {signal.Signals(self._signal).name}"))
        return EXIT_INCOMPLETE

    def _answer(self, answer: Message) -> None:
        if self._files and (unsent := self._files.unsent()):
            send(self._conductor, Copies(unsent))
        if self._signal is None or isinstance(answer, Leaving):
            send(self._conductor, answer)

    # The watchdog's view of the other ranks.

    @property
    def connections(self) -> list[Connection]:
        return [self._conductor]

    def orders(self) -> str | None:
        while not self._orphaned and self._conductor.poll():
            message, self._heard = receive(self._conductor), time.monotonic()
            self._stopped = self._stopped or not isinstance(message, Beat)
            self._orphaned = not isinstance(message, Beat | Stop)
        return "interrupted" if self._orphaned or self._signal else "stopped" if self._stopped else None

    def stalled(self) -> None:
        send(self._conductor, Stalled())

    def are_running(self) -> bool:
        return time.monotonic() - self._heard < 3 * HEARTBEAT_SECONDS

    # The steps.

    def _survey(self, question: Survey) -> Message:
        for name in question.unset:
            os.environ.pop(name, None)
        return survey(question, self._pool, self._scratch, self, fingerprint=self._place.local_rank == 0)

    def _open(self, message: Open) -> Message:
        self._opened, self._plan, rank = message, message.plan, self._place.rank
        self._arms = {arm.name: arm for arm in self._plan.arms}
        self._inherited = inherited_environment(backend_for(self._plan.backend))
        self._folder = self._out or Path(message.folder)
        try:
            join(self._folder, message.header)
        except UsageError as error:
            return Refusal(str(error))
        secrets = Secrets.around(self._plan.arms, LIBRARY_PREFIXES)
        self._files = RankFiles(self._folder, rank, Portable(str(self._scratch)), secrets, message.copied)
        if message.session is not None:
            harness = {name: value for arm in self._arms for name, value in self._harness(arm).items()}
            self._files.record(Opened(message.header.run, rank, message.session, harness))
        return Ready()

    def _close(self) -> Message:
        if self._files:
            self._files.close()
            self._files = None
        return Ready()

    def _backend(self, arm: str) -> Backend:
        return backend_for(self._arms[arm].backend or self._plan.backend, self._plan.device)

    def _harness(self, arm: str) -> dict[str, str]:
        machine = (len(self._opened.node_ranks) == self._plan.nproc, self._opened.shared_device)
        return harness_variables(self._backend(arm), self._place.rank, *machine, self._arms[arm].process)

    def _variables(self, arm: str) -> dict[str, str]:
        return arm_variables(self._backend(arm), self._arms[arm], self._harness(arm))

    def _recipe(self, arm: str) -> Recipe:
        cold = "fork" if self._plan.cold == "fork" else "exec"
        recipe = Recipe(cold, self._inherited | needed_at_start(self._variables(arm), cold))
        return recipe._replace(module="collective_truth.upstream.shim") if self._opened.header.script else recipe

    def _run(self, message: Run) -> Message:
        assert self._files is not None
        numbers = from_spans(message.numbers)
        order = self._order(message, [(message.start.cases or self._plan.cases)[number] for number in numbers])
        interpreter = self._pool.take(self._recipe(message.start.arm), list(map(self._recipe, message.upcoming)))
        try:
            recorder = LaunchRecorder(self._files, message.start, order, numbers + from_spans(message.known or []))

            def on_event(event: Event) -> None:
                recorder.on_event(event)
                if isinstance(event, Streamed) and order.rank == 0:
                    send(self._conductor, Going(event.calls, event.seconds))

            ending = Watchdog(interpreter, order, self).watch(on_event)
            streams = ("output", *self._backend(message.start.arm).debug_file_variables)
            logs = {stream: whole_lines(order.log(stream)) for stream in streams}
            early = interpreter.startup_output()
            recorder.skip(from_spans(message.given_up), HUNG_EARLIER)
            recorder.finish(ending, {"startup": early and early.removesuffix("\n") + "\n", **logs})
        finally:
            self._pool.give_back(interpreter)
            shutil.rmtree(order.folder, ignore_errors=True)
        output = logs["output"] if order.script else ""
        return Ran(ending.outcome, ending.phase, ending.position, recorder.wrong, recorder.checked, output)

    def _order(self, message: Run, cases: list[str]) -> Order:
        start, plan = message.start, self._plan
        arm, backend = self._arms[start.arm], self._backend(start.arm)
        order = Order(
            folder=str(self._scratch / start.launch),
            backend=backend.name,
            device=plan.device,
            imports=plan.imports,
            env=self._variables(arm.name),
            script=str((self._folder / COPY).resolve()) if self._opened.header.script else None,
            route=arm.route,
            library=arm.library,
            memory=arm.memory,
            holds_node=arm.process == PER_NODE,
            rank=self._place.rank,
            members=from_spans(start.members),
            node_ranks=self._opened.node_ranks,
            run_size=plan.nproc,
            local_rank=self._place.local_rank,
            sharers=self._opened.sharers,
            store=message.store,
            key=plan.key(arm.name, start.trial) + ("" if start.role == "trial" else f"/{start.launch}"),
            trial=start.trial,
            continuing=start.attempt > 0,
            cases=cases,
            stress=arm.stress_in(start.trial) if message.known is not None else None,
            known=[plan.cases[number] for number in from_spans(message.known or [])],
            inject=message.inject,
            lazy=arm.init == "lazy",
            reverse_devices=arm.device_order == "reversed",
            timeout=plan.start_timeout or plan.timeout,
            case_timeout=arm.case_timeout or plan.timeout,
            short_timeout=short_timeout(arm.case_timeout or plan.timeout),
            hurried=frozenset(from_spans(message.hurried)),
        )
        order.env |= {name: str(order.log(stream)) for stream, name in backend.debug_file_variables.items()}
        return order


def main(port: str) -> None:
    """Under our own torchrun. The conductor reports; a failing exit here would only make torchrun kill the rest."""
    hello = Hello(os.environ.pop("COLLECTIVE_TRUTH_TOKEN"), Place.under_torchrun(), socket.gethostname())
    try:
        Supervisor(hello.place).serve(("127.0.0.1", int(port)), hello, patience=3600)
    except ConnectionError:
        sys.exit("the launcher has gone")


if __name__ == "__main__":
    main(sys.argv[1])
