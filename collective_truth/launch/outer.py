"""Running under the user's own torchrun or srun. Every rank supervises; rank 0 also conducts, in a thread."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from collective_truth.errors import UsageError
from collective_truth.launch.cluster import EXIT_INCOMPLETE, JOIN_SECONDS, Cluster, Hub, Member
from collective_truth.launch.stores import file_store, tcp_store
from collective_truth.launch.supervisor import Place, Supervisor
from collective_truth.plan.model import DEFAULT_TIMEOUT
from collective_truth.plan.request import Request
from collective_truth.version import __version__

if TYPE_CHECKING:
    from torch.distributed import TCPStore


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
        hello = {"token": token, "version": __version__, "seed": request.seed, "request": asked}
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
