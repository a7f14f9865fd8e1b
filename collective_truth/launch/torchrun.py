"""Starts torchrun on this node, once, with a supervisor on each rank."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from collective_truth.errors import UsageError
from collective_truth.launch.cluster import Cluster, Hub
from collective_truth.launch.environment import base_environment
from collective_truth.launch.lifetime import kill_tree, python_running
from collective_truth.launch.stores import file_store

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
def local_cluster(nproc: int) -> Iterator[Cluster]:
    """Any number of plans may run on it. If this process dies, the supervisors see their sockets close and leave."""
    hub = Hub("127.0.0.1")
    with tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch, tempfile.TemporaryFile() as output:
        torchrun = subprocess.Popen(
            [
                *torchrun_command(nproc, f"{scratch}/rendezvous"),
                f"--log-dir={scratch}",
                "--no-python",
                *python_running("collective_truth.launch.supervisor"),
                str(hub.port),
            ],
            env=outside_any_job(base_environment()) | {"COLLECTIVE_TRUTH_TOKEN": hub.token, **_NO_TCP_STORE},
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
