"""Ways of making several calls with no wait on the host in between. Each round has an arena of its own."""

from collections.abc import Callable, Sequence
from typing import Any

from collective_truth.worker.arena import Arena
from collective_truth.worker.device import Device

ROUNDS = 4
_BALLAST = 16 << 20

Issue = Callable[..., Any]
"""Makes the call on an arena, with any further options."""


def late(device: Device, rounds: Sequence[Arena], spare: Callable[[], Arena], issue: Issue) -> None:
    """All the calls are async, and are waited on only after the last is made, in reverse.

    What is judged is a copy made just after each wait: the device's own wait, later, would hide one that is broken.
    """
    copies = [device.allocate(arena.blueprint.size) for arena in rounds]
    works = [issue(arena, async_op=True) for arena in rounds]
    for arena, work, copy in reversed(list(zip(rounds, works, copies, strict=True))):
        work.wait()
        copy.copy_(arena.memory)
    device.synchronize()
    for arena, copy in zip(rounds, copies, strict=True):
        arena.memory = copy


def _through(shared: Arena, rounds: Sequence[Arena], call: Callable[[], object]) -> None:
    """Each round is copied in just before its call, and is overwritten by the next just after."""
    for arena in rounds:
        shared.memory.copy_(arena.memory)
        call()
        arena.memory.copy_(shared.memory)


def reused(device: Device, rounds: Sequence[Arena], spare: Callable[[], Arena], issue: Issue) -> None:
    shared = spare()
    _through(shared, rounds, lambda: issue(shared))
    device.synchronize()


def side_stream(device: Device, rounds: Sequence[Arena], spare: Callable[[], Arena], issue: Issue) -> None:
    """The producer runs late on a side stream, so a library that does not wait for that stream reads too early."""
    shared, ballast = spare(), [device.allocate(_BALLAST) for _ in range(2)]
    device.synchronize()
    with device.module.stream(device.module.Stream()):
        for arena in rounds:
            for _ in range(64):
                ballast[0].copy_(ballast[1])
            _through(shared, [arena], lambda: issue(shared))
    device.synchronize()


def graph(device: Device, rounds: Sequence[Arena], spare: Callable[[], Arena], issue: Issue) -> None:
    """The first round is an ordinary call, since a library may not connect during a capture."""
    shared = spare()
    _through(shared, rounds[:1], lambda: issue(shared))
    device.synchronize()
    captured, capturing = device.new_graph()
    with capturing:
        issue(shared)
    _through(shared, rounds[1:], captured.replay)
    device.synchronize()
    captured.reset()  # NCCL cannot shut down while a graph still refers to it


MODES = {"late": late, "reused": reused, "side_stream": side_stream, "graph": graph}


def missing_feature(device: Device, mode: str | None) -> str | None:
    if mode == "side_stream" and not device.has_streams:
        return "the device has no streams"
    return "the device has no graphs" if mode == "graph" and not device.has_graphs else None
