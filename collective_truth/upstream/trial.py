"""One trial of a script: a fresh torchrun, with a keeper on each rank."""

import json
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from collective_truth.analysis.script import outcome_of
from collective_truth.backends import backend_for
from collective_truth.errors import Interrupted
from collective_truth.evidence.folder import whole_lines
from collective_truth.launch.environment import arm_variables, base_environment, harness_variables
from collective_truth.launch.lifetime import kill_tree, python_running
from collective_truth.launch.torchrun import outside_any_job, torchrun_command
from collective_truth.plan.model import Arm, Plan
from collective_truth.upstream.keeper import JOB, OUTCOME
from collective_truth.upstream.patterns import matching_lines
from collective_truth.upstream.pins import Pin
from collective_truth.worker.order import Order

_STEPS = 4
"""Start, import, init and the rest of the script: each has the timeout to itself."""
_TORCHRUN_SECONDS = 180
_LEAVING_SECONDS = 10


class ScriptTrials:
    def __init__(self, pin: Pin, plan: Plan, folder: Path, sharers: int) -> None:
        """`sharers` is the most ranks on any one GPU."""
        self._pin, self._plan, self._folder, self._sharers = pin, plan, folder, sharers
        self._backend = backend_for(plan.backend, plan.device)

    def harness(self, rank: int) -> dict[str, str]:
        return harness_variables(self._backend, rank, single_node=True, shared_device=self._sharers > 1)

    def run(self, launch: str, arm: Arm, number: int) -> str:
        """The outcome, for the progress line and for cutting an arm short. Reports work it out again."""
        world = self._plan.nproc
        start = {"launch": launch, "role": "trial", "arm": arm.name, "trial": number, "attempt": 0}
        with tempfile.TemporaryDirectory(prefix="collective-truth-") as name:
            scratch = Path(name)
            orders = [self._order(scratch, rank, arm, number) for rank in range(world)]
            job = {"folder": str(self._folder.resolve()), "start": {**start, "members": [(0, world)]}}
            (scratch / JOB).write_text(json.dumps({**job, "orders": list(map(asdict, orders))}))
            printed = self._torchrun(
                scratch, _TORCHRUN_SECONDS + _STEPS * max(orders[0].case_timeout, self._plan.timeout)
            )
            endings = {whole_lines(Path(order.folder, OUTCOME)).strip() for order in orders}
            outputs = [whole_lines(order.log("output")) for order in orders]
        if endings & {"", "interrupted"}:
            raise Interrupted(f"torchrun ended before every rank had recorded its trial\n{printed[-2000:]}".strip())
        ending = "finished" if endings == {"finished"} else "hang" if "hang" in endings else "error"
        failed, passed = (bool(matching_lines(p, outputs)) for p in (self._pin.fail_pattern, self._pin.pass_pattern))
        return outcome_of(ending, failed, passed)

    def _order(self, scratch: Path, rank: int, arm: Arm, number: int) -> Order:
        plan = self._plan
        order = Order(
            folder=str(scratch / str(rank)),
            backend=plan.backend,
            device=plan.device,
            imports=list(plan.imports),
            env=arm_variables(self._backend, arm, self.harness(rank)),
            rank=rank,
            members=list(range(plan.nproc)),
            run_size=plan.nproc,
            local_rank=rank,
            sharers=self._sharers,
            trial=number,
            inject=list(arm.inject),
            lazy=arm.init == "lazy",
            reverse_devices=arm.device_order == "reversed",
            timeout=plan.timeout,
            case_timeout=arm.case_timeout or plan.timeout,
        )
        order.env |= {name: str(order.log(stream)) for stream, name in self._backend.debug_file_variables.items()}
        return order

    def _torchrun(self, scratch: Path, patience: float) -> str:
        """What torchrun itself printed."""
        log, keeper = (
            scratch / "torchrun.log",
            ["--no-python", *python_running("collective_truth.upstream.keeper"), str(scratch)],
        )
        with log.open("wb") as output:
            torchrun = subprocess.Popen(
                [*torchrun_command(self._plan.nproc), f"--log-dir={scratch / 'torchrun'}", *keeper],
                env=outside_any_job(base_environment()),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                torchrun.wait(patience)
        finally:
            try:
                with suppress(subprocess.TimeoutExpired):
                    torchrun.communicate(timeout=_LEAVING_SECONDS)  # closes the keepers' pipe
            finally:
                if torchrun.poll() is None:
                    kill_tree(torchrun.pid)
                    torchrun.wait()
        return whole_lines(log)
