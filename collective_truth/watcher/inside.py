"""Watching from inside a rank: it begins with each default group, and ends with it or with the process."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from hashlib import sha256
from itertools import count
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from collective_truth.errors import UsageError
from collective_truth.watcher.link import Link
from collective_truth.watcher.meeting import Meeting, report_unwatched
from collective_truth.watcher.wire import SETTINGS, Address, Settings, as_json

_PATIENCE = 20.0
_links: list[Link] = []
_is_on = False
_is_exiting = threading.Event()
_worlds_without_a_store = count()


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
    _is_on = True
    update = c10d._update_default_pg
    default_group = c10d._World.default_pg

    def begin() -> None:
        try:
            _leave()
            if c10d.is_initialized():
                _join(c10d, settings, own_watcher)
        except Exception as error:
            report_unwatched(settings.address, f"watching could not begin: {type(error).__name__}: {error}")

    @wraps(update)
    def update_and_begin(group: Any) -> None:
        update(group)
        begin()

    def set_and_begin(world: Any, group: Any) -> None:
        """torchcomms sets the default group directly. A job that we already watch may do so just for a while."""
        default_group.fset(world, group)
        if not _links and sys._getframe(1).f_code is not update.__code__:
            begin()

    c10d._update_default_pg = update_and_begin
    c10d._World.default_pg = default_group.setter(set_and_begin)
    os.register_at_fork(after_in_child=partial(_leave, forked=True))
    begin()


def _leave(forked: bool = False) -> None:
    while _links:
        from collective_truth.watcher import hooks, waits

        link = _links.pop()
        issuer, hooks.issuer = hooks.issuer, None
        if forked:
            link.disown()
            continue
        if issuer:
            issuer.recorder.guarded(issuer.recorder.bypasses.finish)
        link.close(raised=hasattr(sys, "last_value"))
        # Gloo's threads need the GIL to drop a tensor that we have seen, and older releases hold it to end them.
        time.sleep(0.1)
        waits.forget_calls()


def _leave_at_exit(give_up: Callable[[str], None]) -> None:
    """multiprocessing calls this when a rank's function returns, though other threads may go on making calls."""
    from collective_truth.watcher import hooks

    def others() -> list[threading.Thread]:
        ours = (threading.main_thread(), threading.current_thread())
        return [thread for thread in threading.enumerate() if not (thread.daemon or thread in ours)]

    def leave_after_the_others() -> None:
        while running := others():
            running[0].join()
        if _links:
            _leave()
            hooks.on_unwatched_call = partial(give_up, "it made calls while it was exiting")

    if not _links or _is_exiting.is_set():
        return
    _is_exiting.set()
    if others():
        threading.Thread(target=leave_after_the_others, name="collective-truth").start()
    else:
        leave_after_the_others()


def _join(c10d: Any, settings: Settings, own_watcher: Callable[[], Address | None]) -> None:
    from collective_truth.watcher import hooks
    from collective_truth.watcher.groups import has_private_store
    from collective_truth.watcher.issuing import Issuer
    from collective_truth.watcher.recorder import Recorder

    if c10d.get_backend() == "fake":
        return
    hooks.install()
    rank, size = c10d.get_rank(), c10d.get_world_size()
    own = own_watcher() if rank == 0 else settings.address
    world = _world_by_launcher(own) if has_private_store(c10d._get_default_group()) else None
    meeting = Meeting(c10d._get_default_store(), rank, size, own, world)
    _links.append(link := Link(meeting))
    # Unlike atexit, this also runs in a child of multiprocessing.
    Finalize(None, _leave_at_exit, [meeting.give_up], exitpriority=1)
    # A call that only some ranks made twice would hang the job.
    twice = settings.twice if settings.twice and meeting.all_agree(f"twice/{settings.twice}") else None
    recorder = Recorder(link, meeting.seed.encode(), settings.every, twice)
    if twice != settings.twice:
        recorder.fail("no call was made twice, since not every rank was asked to")
    hooks.issuer = Issuer(recorder)


def _world_by_launcher(own: Address | None) -> str:
    """Names a default group whose ranks share no store, by what their launcher gave them all."""
    launch = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")]
    return sha256(as_json([own and own.key, launch, next(_worlds_without_a_store)])).hexdigest()[:16]
