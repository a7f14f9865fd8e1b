"""A program is a sequence of calls with no wait on the host between them. A plain case is a program of one call.

Steps name operands by number. Each checked call has one, which is filled beforehand and judged afterwards. A spare is
memory of the same shape that calls pass through: a call's operand is copied into it, and the result copied back.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

ROUNDS = 4
"""Calls in a case that has a mode."""


class Step(NamedTuple):
    do: str
    """
    issue, start   make the call on `operand`, blocking or async
    wait           for the call that was started on `operand`
    produce        copy `operand` into the spare `other`, in stream order
    produce early  the same, by a kernel that releases its dependents before it has written
    consume        copy the spare `other` back into `operand`, in stream order
    stream         go on in stream number `operand`; 0 is the one that the program began in
    delay          keep the stream busy for a while
    arrive late    on rank `operand`, hold the host and the stream back for a while
    load           start compute and host copies, beside the calls
    together       make the calls of the next `other` steps as one group
    capture        record the next `other` steps as graph number `operand`, and do not run them
    replay         graph number `operand`
    sync           wait on the host for every stream
    """
    operand: int = 0
    other: int = 0


class Program(NamedTuple):
    calls: int
    """Operands below this number are checked."""
    spares: int
    steps: tuple[Step, ...]


_SPARE = ROUNDS


def _through_spare(call: int, step: Step) -> tuple[Step, ...]:
    return Step("produce", call, _SPARE), step, Step("consume", call, _SPARE)


def _late() -> Iterator[Step]:
    """All the calls are async, and are waited on only after the last is made, in reverse.

    What is judged is a copy made just after each wait: the device's own wait, later, would hide one that is broken.
    """
    yield from (Step("produce", call, _SPARE + call) for call in range(ROUNDS))
    yield from (Step("start", _SPARE + call) for call in range(ROUNDS))
    for call in reversed(range(ROUNDS)):
        yield from (Step("wait", _SPARE + call), Step("consume", call, _SPARE + call))


def _reused() -> Iterator[Step]:
    """Each call's buffer is overwritten by the next just after."""
    for call in range(ROUNDS):
        yield from _through_spare(call, Step("issue", _SPARE))


def _side_stream() -> Iterator[Step]:
    """The producer runs late on a side stream, so a library that does not wait for that stream reads too early."""
    yield from (Step("sync"), Step("stream", 1))
    for call in range(ROUNDS):
        yield from (Step("delay"), *_through_spare(call, Step("issue", _SPARE)))


def _graph() -> Iterator[Step]:
    """The first call is an ordinary one, since a library may not connect during a capture."""
    yield from (*_through_spare(0, Step("issue", _SPARE)), Step("sync"), Step("capture", 0, 1), Step("issue", _SPARE))
    for call in range(1, ROUNDS):
        yield from _through_spare(call, Step("replay"))


MODES: dict[str, Callable[[], Iterator[Step]]] = {
    "late": _late,
    "reused": _reused,
    "side_stream": _side_stream,
    "graph": _graph,
}


GROUPED, MIXED = "grouped", "mixed"
"""Modes whose calls the library is given all at once: of one kind in several sizes, or of several kinds."""


@cache
def program_for(mode: str | None) -> Program:
    if mode is None:
        return Program(1, 0, (Step("issue"),))
    if mode in (GROUPED, MIXED):
        return Program(ROUNDS, 0, (Step("together", 0, ROUNDS), *(Step("issue", call) for call in range(ROUNDS))))
    steps = tuple(MODES[mode]())
    return Program(ROUNDS, len({step.other for step in steps if step.do == "produce"}), steps)
