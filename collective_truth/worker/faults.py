"""The fault catalogue, one row each. A fault sees only what crosses the torch.distributed boundary.

Plans are checked against this table, so it imports neither torch nor NumPy.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collective_truth.worker.intercept import Intercepted


def _flip_last(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        slot.flip(slot.elements - 1 if call.element is None else call.element % slot.elements)


def _flip_incoming(call: "Intercepted") -> None:
    for slot in call.received:
        if slot.source != call.me:
            slot.flip(slot.elements - 1)


def _flip_one_link(call: "Intercepted") -> None:
    source = (call.me - 1) % call.run_size if call.only_source is None else call.only_source
    for slot in call.outputs:
        if slot.source == source and slot.elements:
            slot.flip(slot.elements - 1)


def _flip_outgoing(call: "Intercepted") -> None:
    for slot in call.inputs:
        if slot.elements:
            # A sum could round the lowest bit away.
            slot.flip(slot.elements - 1, byte=slot.itemsize - 1 if call.reduces else 0)
            if not call.reduces:
                call.afterwards(slot.restore)


def _collapse_slots(call: "Intercepted") -> None:
    if len(call.outputs) > 1:
        landed = call.outputs[-1].read()
        for slot in call.outputs[1:]:
            slot.restore()
        call.outputs[0].write(landed)


def _drop_tail(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        slot.restore(slot.nbytes - slot.itemsize)


def _leave_unwritten(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        slot.restore()


def _zero(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        slot.write(bytes(slot.nbytes))


def _serve_stale(call: "Intercepted") -> None:
    fresh = [slot.read() for slot in call.outputs]
    last_shape, last = call.memory.get("last", (None, []))
    if last_shape == call.shape:
        for slot, content in zip(call.outputs, last, strict=True):
            slot.write(content)
    call.memory["last"] = (call.shape, fresh)


def _overwrite_in_flight(call: "Intercepted") -> None:
    for earlier in call.in_flight:
        if earlier.shape == call.shape:
            for slot, latest in zip(earlier.outputs, call.outputs, strict=True):
                slot.write(latest.read())


def _swap_slots(call: "Intercepted") -> None:
    if len(call.outputs) > 1:
        first, last = call.outputs[0].read(), call.outputs[-1].read()
        call.outputs[0].write(last)
        call.outputs[-1].write(first)


def _swap_vectors(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        if slot.nbytes >= 32:
            slot.write(slot.read(16, 32) + slot.read(0, 16))


def _shift(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        slot.write(slot.read(slot.itemsize) + slot.read(0, slot.itemsize))


def _add_own_share(times: int) -> Callable[["Intercepted"], None]:
    def damage(call: "Intercepted") -> None:
        if call.op == "SUM" and call.received:
            call.received[0].recompute(lambda total: total + times * call.own_share())

    return damage


def _skip_division(call: "Intercepted") -> None:
    if call.op == "AVG" and call.received:
        call.received[0].recompute(lambda average: average * len(call.ranks))


def _plant_nan(call: "Intercepted") -> None:
    for slot in call.received[-1:]:
        if slot.floating:
            slot.write(b"\xff" * (slot.itemsize - 1) + b"\x7f", slot.nbytes - slot.itemsize)


def _write_past_end(call: "Intercepted") -> None:
    if call.outputs and (beyond := call.outputs[-1].next_element()):
        beyond.flip(0)


def _change_input(call: "Intercepted") -> None:
    for slot in call.inputs[:1]:
        if slot.elements and not slot.overlaps(call.outputs):
            slot.flip(0)


def _hang(call: "Intercepted") -> None:
    call.fired()
    while True:
        time.sleep(60)


def _crash(call: "Intercepted") -> None:
    call.fired()
    os.kill(os.getpid(), signal.SIGKILL)


def _exit_silently(call: "Intercepted") -> None:
    call.fired()
    os._exit(0)


class InjectedRefusal(NotImplementedError):
    """Stands for a message that the backend is known to refuse calls with."""


def _refuse(call: "Intercepted") -> None:
    call.fired()
    raise InjectedRefusal("injected: this rank alone refuses the call")


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    damage: Callable[["Intercepted"], None]
    shows_as: str
    """The kind of finding that it must give, or `hang` or `error`."""
    also: tuple[str, ...] = ()
    """Kinds that it must give as well."""
    stage: str = "after"
    """It acts `before` or `after` each data call, or after the `verdict`."""
    conditions: str = ""
    remembers: bool = False
    """It needs what the buffers held before the call."""
    seen_by_all: bool = False
    """The damage travels, so other ranks report it, in this rank's slot."""


# fmt: off
_ROWS = (
    Fault("bitflip", "the lowest bit of the last element is flipped", _flip_last, "flipped-bits"),
    Fault("slot-collapse", "every rank's data lands in slot 0, as in ROCm issue 6565", _collapse_slots,
          "other-rank-data", also=("never-written",), remembers=True),
    Fault("dropped-tail", "the last element is not written", _drop_tail, "never-written", remembers=True),
    Fault("unwritten", "the last slot is not written", _leave_unwritten, "never-written", remembers=True),
    Fault("zeroed", "the last slot is zeroed", _zero, "zeroed"),
    Fault("stale", "a call returns the result of the last one, if it had the same shape", _serve_stale, "stale"),
    Fault("last-write-wins", "an async call overwrites those still in flight", _overwrite_in_flight,
          "overwritten-later"),
    Fault("swapped-slots", "the first and last slots change places", _swap_slots, "other-rank-data"),
    Fault("swapped-vectors", "two 16-byte vectors change places", _swap_vectors, "permuted"),
    Fault("shifted", "the last slot is moved by one element", _shift, "permuted"),
    Fault("missing-contribution", "this rank's share is missing from its sum", _add_own_share(-1),
          "contribution-missing", remembers=True),
    Fault("doubled-contribution", "this rank's share is in its sum twice", _add_own_share(1),
          "contribution-doubled", remembers=True),
    Fault("avg-as-sum", "AVG is not divided", _skip_division, "wrong-op"),
    Fault("nan", "the last element is NaN", _plant_nan, "nan"),
    Fault("overrun", "the element after the output is written", _write_past_end, "guard-overwritten"),
    Fault("changed-input", "the input's first element is written", _change_input, "input-changed"),
    Fault("first-call", "a bit flips in a trial's first call only", _flip_last, "flipped-bits", conditions="calls=1"),
    Fault("above-threshold", "a bit flips only in large calls", _flip_last, "flipped-bits", conditions="above=262140"),
    Fault("one-in-k", "a bit flips only in some trials", _flip_last, "flipped-bits", conditions="every=3"),
    Fault("bad-sender", "a bit flips in all that this rank sends", _flip_outgoing, "flipped-bits", stage="before",
          remembers=True, seen_by_all=True),
    Fault("bad-receiver", "a bit flips in all that this rank receives", _flip_incoming, "flipped-bits"),
    Fault("bad-link", "a bit flips in what comes from one rank: the one before, or from=RANK", _flip_one_link,
          "flipped-bits"),
    Fault("lying-verdict", "the verdict's all-reduce returns zero", _zero, "verdict-mismatch", stage="verdict"),
    Fault("hang", "the call never returns", _hang, "hang", stage="before", conditions="calls=1"),
    Fault("crash", "the process is killed", _crash, "error", stage="before", conditions="calls=1"),
    Fault("silent-exit", "the process exits with 0", _exit_silently, "error", stage="before", conditions="calls=1"),
    Fault("lone-refusal", "this rank alone refuses the call", _refuse, "error", stage="before", conditions="calls=1"),
)
# fmt: on

FAULTS = {fault.name: fault for fault in _ROWS}
