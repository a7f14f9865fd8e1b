"""Watching from inside a rank: it begins with each default group, and ends with it or with the process."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from collective_truth.errors import UsageError
from collective_truth.watcher.link import Link, complain
from collective_truth.watcher.wire import SETTINGS, Address, Kind, Settings, as_json, frame

_PATIENCE = 20.0
_links: list[Link] = []
_is_on = False


def check_sampling(every: object, twice: object) -> None:
    for name, value in (("every", every), ("twice", 1 if twice is None else twice)):
        if type(value) is not int or not 1 <= value <= 1_000_000:
            raise UsageError(f"{name} must be a whole number from 1 to 1,000,000, not {value!r}")


def watch(out: str | Path | None = None, *, every: int = 1, twice: int | None = None) -> None:
    """What `collective-truth watch` does, from here on. Call it on every rank, at the same point of the program.

    Rank 0 starts the watcher, which writes the run folder, and prints the verdict when the job has ended.
    """
    check_sampling(every, twice)
    import torch.distributed as dist

    settings = Settings(None, every, twice)
    start(
        dist.distributed_c10d, settings, cache(partial(_start_watcher, os.path.abspath(out) if out else None, settings))
    )


def _start_watcher(out: str | None, settings: Settings) -> Address | None:
    words = [sys.executable, "-m", __package__, as_json([out, settings, sys.argv[0]]).decode()]
    # In a session of its own, so that it outlives a launcher's killing of this rank.
    process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True)

    def finish() -> None:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_PATIENCE)

    Finalize(None, finish, exitpriority=0)
    assert process.stdout
    return Settings.parse(process.stdout.readline()).address


def start_for_command(c10d: Any) -> None:
    settings = Settings.parse(os.environ[SETTINGS])
    start(c10d, settings, lambda: settings.address)


def start(c10d: Any, settings: Settings, own_watcher: Callable[[], Address | None]) -> None:
    """`c10d` is torch's module of that name, which may still be on its way in."""
    global _is_on
    if _is_on:
        return
    _is_on, update = True, c10d._update_default_pg

    def begin() -> None:
        try:
            _leave()
            if c10d.is_initialized():
                _join(c10d, settings, own_watcher)
        except Exception as error:
            complain(f"watching could not begin: {type(error).__name__}: {error}")

    @wraps(update)
    def update_and_begin(group: Any) -> None:
        update(group)
        begin()

    c10d._update_default_pg = update_and_begin
    os.register_at_fork(after_in_child=partial(_leave, forked=True))
    begin()


def _leave(forked: bool = False) -> None:
    while _links:
        from collective_truth.watcher import hooks

        hooks.recorder, link = None, _links.pop()
        if forked:
            link.disown()
        else:
            link.close(raised=hasattr(sys, "last_value"))
            # Gloo's threads need the GIL to drop a tensor that we have seen, and older releases hold it to end them.
            time.sleep(0.1)


def _join(c10d: Any, settings: Settings, own_watcher: Callable[[], Address | None]) -> None:
    from collective_truth.watcher import hooks
    from collective_truth.watcher.flights import is_receiving
    from collective_truth.watcher.recorder import Recorder

    rank, size, store = c10d.get_rank(), c10d.get_world_size(), c10d._get_default_store()
    if c10d.get_backend() == "fake":
        return
    hooks.install()
    # A launcher's store outlives the job's restarts, and its default groups.
    prefix = f"collective-truth/{size}/{store.add(f'collective-truth/{size}/rank-{rank}', 1)}"
    world = store.compare_set(f"{prefix}/world", "", secrets.token_hex(8))
    if rank == 0 and (address := own_watcher()):
        is_here = address.hosts[0] == socket.gethostname() and "MASTER_ADDR" in os.environ
        hosts = [*address.hosts, *([os.environ["MASTER_ADDR"]] if is_here else [])]
        store.set(f"{prefix}/watcher", as_json(settings._replace(address=address._replace(hosts=hosts))))

    def connect() -> socket.socket | None:
        if not store.check([f"{prefix}/watcher"]):
            return None
        judge, own = Settings.parse(store.get(f"{prefix}/watcher")).address, settings.address
        assert judge
        hello = {"key": judge.key, "world": world.decode(), "rank": rank, "size": size, "host": socket.gethostname()}
        if own and own.key != judge.key:
            with suppress(OSError), own.connect() as connection:
                connection.sendall(frame(Kind.FOLLOW, as_json({"key": own.key, "address": judge})))
                hello["follower"] = f"{own.hosts[0]}:{own.port}"
        connection = judge.connect()
        connection.sendall(frame(Kind.HELLO, as_json(hello)))
        return connection

    twice = settings.twice if settings.twice and _all_agree(store, f"{prefix}/twice/{settings.twice}", size) else None
    _links.append(link := Link(connect))
    # Unlike atexit, this also runs in a child of multiprocessing.
    Finalize(None, _leave, exitpriority=1)
    hooks.recorder = Recorder(link, world, settings.every, twice, is_receiving)
    if twice != settings.twice:
        hooks.recorder.fail("no call was made twice, since not every rank was asked to")


def _all_agree(store: Any, key: str, size: int) -> bool:
    """A call that only some ranks made twice would hang the job. The first rank to decide does so for all."""
    deadline, arrived = time.monotonic() + _PATIENCE, store.add(key, 1)
    while arrived < size and time.monotonic() < deadline:
        time.sleep(0.02)
        arrived = store.add(key, 0)
    return store.compare_set(f"{key}/agreed", "", str(arrived >= size)) == b"True"
