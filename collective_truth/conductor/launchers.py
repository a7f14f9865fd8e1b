"""How the supervisors come to be: under a torchrun of our own, or under the user's torchrun or srun."""

import json
import os
import re
import secrets
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from collective_truth.conductor.cluster import JOIN_SECONDS, Cluster, Hub, Member
from collective_truth.errors import UsageError
from collective_truth.machine.processes import kill_tree, python_running
from collective_truth.machine.settings import base_environment
from collective_truth.plan.model import DEFAULT_TIMEOUT
from collective_truth.plan.request import Request
from collective_truth.records.messages import EXIT_INCOMPLETE, Hello, Place
from collective_truth.supervisor.__main__ import Supervisor
from collective_truth.version import __version__

if TYPE_CHECKING:
    from torch.distributed import TCPStore


@contextmanager
def file_store(scratch: str) -> Iterator[str]:
    """For one node. Unlike a TCPStore client, it never stalls on a reverse name lookup."""
    path = Path(scratch, f"store-{secrets.token_hex(8)}")
    try:
        yield f"file:{path}"
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def tcp_store(host: str) -> Iterator[str]:
    from torch.distributed import TCPStore

    server = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    yield f"tcp:{host}:{server.port}"


# torchrun takes options from PET_*; the rest would make it think that it is part of the caller's job.
_OUTER_JOB = re.compile(r"PET_.*|TORCHELASTIC_.*|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)")

# Supervisors need no store, and starting one can stall for seconds on a reverse name lookup.
_NO_TCP_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def torchrun_command(nproc: int, meet_in: str | None = None) -> list[str]:
    """On a free port, so that two runs never collide; or, given a file to meet in, on none."""
    meeting = (
        [f"--rdzv-endpoint={meet_in}", "--rdzv-conf=store_type=file"] if meet_in else ["--rdzv-endpoint=127.0.0.1:0"]
    )
    options = ["--rdzv-backend=c10d", *meeting, "--local-addr=127.0.0.1", "--max-restarts=0"]
    return [*python_running("torch.distributed.run"), *options, f"--nproc-per-node={nproc}"]


def outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not _OUTER_JOB.fullmatch(name)}


@contextmanager
def local_cluster(nproc: int, with_store: bool = False) -> Iterator[Cluster]:
    """Any number of plans may run on it. If this process dies, the supervisors see their sockets close and leave.

    Only a script needs torchrun's own store.
    """
    hub = Hub("127.0.0.1")
    env = (
        outside_any_job(base_environment())
        | {"COLLECTIVE_TRUTH_TOKEN": hub.token}
        | ({} if with_store else _NO_TCP_STORE)
    )
    with tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch, tempfile.TemporaryFile() as output:
        torchrun = subprocess.Popen(
            [
                *torchrun_command(nproc, None if with_store else f"{scratch}/rendezvous"),
                f"--log-dir={scratch}",
                "--no-python",
                *python_running("collective_truth.supervisor"),
                str(hub.port),
            ],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
        cluster = Cluster([], partial(file_store, scratch))
        try:
            cluster = Cluster(hub.gather(nproc, 3600, lambda: torchrun.poll() is None), cluster.new_store)
            if len(cluster.members) < nproc:
                printed = os.pread(output.fileno(), 1 << 20, 0).decode(errors="replace")
                raise UsageError(f"torchrun could not start {nproc} ranks:\n{printed[-3000:]}")
            yield cluster
        finally:
            try:
                cluster.dismiss(0)
                cluster.await_departure(40)
            finally:
                # The supervisors have tidied up before hanging up, and torchrun's own exit is slow.
                if torchrun.poll() is None:
                    kill_tree(torchrun.pid)
                    torchrun.wait()


def outer_place() -> Place | None:
    """None where no launcher has made this process one rank of several."""
    env = os.environ
    by_torchrun = "TORCHELASTIC_RUN_ID" in env
    if not by_torchrun and _in_slurm_shell():
        return None
    if all(name in env for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")):
        # Enroot sets all of these in a plain shell, for a world of one that nobody asked for.
        return Place.under_torchrun() if by_torchrun or int(env["WORLD_SIZE"]) > 1 else None
    # A batch script has SLURM_PROCID too, but no step.
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        world, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
        rank, local_rank, node = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "NODEID"))
        return Place(rank, world, local_rank, -(-world // nodes), node)
    return None


def _in_slurm_shell() -> bool:
    """`srun --pty bash` gives the shell a step's variables, though no other task will run what is typed there."""
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        # A step started from that shell inherits the port, but has no terminal.
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, ValueError, psutil.Error):
        return True


def _name_slurm_master() -> None:
    env = os.environ
    if "MASTER_ADDR" not in env:
        try:
            command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
            env["MASTER_ADDR"] = subprocess.check_output(command, text=True, timeout=60).split()[0]
        except (OSError, subprocess.SubprocessError) as error:
            raise UsageError(f"cannot ask scontrol for the first node ({error}). Set MASTER_ADDR to it") from None
    # Below the ephemeral ports, and different for steps that run at once.
    env.setdefault("MASTER_PORT", str(15_000 + (int(env["SLURM_JOB_ID"]) * 61 + int(env["SLURM_STEP_ID"])) % 15_000))


def _reachable_address() -> str:
    """This node's address on the network that leads to the master."""
    master = os.environ["MASTER_ADDR"]
    family, *_, target = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(target)  # sends nothing
        address = str(route.getsockname()[0])
    return master if address.startswith("127.") or address == "::1" else address


def _launcher_store(place: Place) -> "TCPStore":
    """Not through `env://`, which would wait in silence for ranks that disagree on the world size."""
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    from torch.distributed import TCPStore

    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return TCPStore(host, port, is_master=serves, timeout=timedelta(seconds=JOIN_SECONDS), wait_for_workers=False)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"rank {place.rank} cannot use MASTER_ADDR:MASTER_PORT, {host}:{port}: {reason}") from None


def take_part(place: Place, request: Request, out: Path | None, conduct: Callable[[Cluster], int]) -> int:
    """Returns the exit code, the same on every rank, once all records are written and the verdict is printed."""
    if "MASTER_PORT" not in os.environ or "MASTER_ADDR" not in os.environ:
        _name_slurm_master()
    store = _launcher_store(place)
    key = f"collective-truth/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/hub"
    patience = max(10.0, request.timeout or DEFAULT_TIMEOUT)
    conductor, left = None, threading.Event()
    if place.rank == 0:
        single_node = place.local_ranks == place.world
        hub, address = Hub("127.0.0.1" if single_node else ""), "127.0.0.1" if single_node else _reachable_address()
        store.set(key, json.dumps([address, hub.port, hub.token]))
        gather = partial(hub.gather, place.world, patience, lambda: not left.is_set())
        conductor = threading.Thread(target=_conduct, args=(gather, None if single_node else address, conduct))
        conductor.start()
    try:
        address, port, token = json.loads(store.get(key))
        asked = sha256(repr(request).encode()).hexdigest()
        hello = Hello(token, place, socket.gethostname(), __version__, request.seed, asked)
        return Supervisor(place, out).serve((address, port), hello, patience)
    except OSError as error:
        raise UsageError(f"rank {place.rank} cannot reach rank 0 on {os.environ['MASTER_ADDR']}: {error}") from None
    finally:
        left.set()
        if conductor:
            conductor.join()


def _conduct(gather: Callable[[], list[Member]], address: str | None, conduct: Callable[[Cluster], int]) -> None:
    with tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch:
        stores = partial(tcp_store, address) if address else partial(file_store, scratch)
        cluster, code = Cluster(gather(), stores), EXIT_INCOMPLETE
        try:
            code = conduct(cluster)
        finally:
            cluster.dismiss(code)
            cluster.await_departure(5)
