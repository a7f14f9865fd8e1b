"""What each fault does. A row of plan/faults.py names one of these, which sees only the call's own memory."""

import os
import signal
import time

from collective_truth.faults.slots import Intercepted


def flip_last(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        slot.flip(slot.elements - 1 if call.element is None else call.element % slot.elements)


def flip_incoming(call: Intercepted) -> None:
    for slot in call.received:
        if slot.source != call.me:
            slot.flip(slot.elements - 1)


def flip_one_link(call: Intercepted) -> None:
    source = (call.me - 1) % call.run_size if call.only_source is None else call.only_source
    for slot in call.outputs:
        if slot.source == source and slot.elements:
            slot.flip(slot.elements - 1)


def flip_outgoing(call: Intercepted) -> None:
    for slot in call.inputs:
        if slot.elements:
            # A sum could round the lowest bit away.
            slot.flip(slot.elements - 1, byte=slot.itemsize - 1 if call.reduces else 0)
            if not call.reduces:
                call.afterwards(slot.restore)


def collapse_slots(call: Intercepted) -> None:
    if len(call.outputs) > 1:
        landed = call.outputs[-1].read()
        for slot in call.outputs[1:]:
            slot.restore()
        call.outputs[0].write(landed)


def drop_tail(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        slot.restore(slot.nbytes - slot.itemsize)


def leave_unwritten(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        slot.restore()


def zero(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        slot.write(bytes(slot.nbytes))


def serve_stale(call: Intercepted) -> None:
    fresh = [slot.read() for slot in call.outputs]
    last_shape, last = call.memory.get("last", (None, []))
    if last_shape == call.shape:
        for slot, content in zip(call.outputs, last, strict=True):
            slot.write(content)
    call.memory["last"] = (call.shape, fresh)


def overwrite_in_flight(call: Intercepted) -> None:
    for earlier in call.in_flight:
        if earlier.shape == call.shape:
            for slot, latest in zip(earlier.outputs, call.outputs, strict=True):
                slot.write(latest.read())


def swap_slots(call: Intercepted) -> None:
    if len(call.outputs) > 1:
        first, last = call.outputs[0].read(), call.outputs[-1].read()
        call.outputs[0].write(last)
        call.outputs[-1].write(first)


def swap_vectors(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        if slot.nbytes >= 32:
            slot.write(slot.read(16, 32) + slot.read(0, 16))


def shift(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        slot.write(slot.read(slot.itemsize) + slot.read(0, slot.itemsize))


def drop_own_share(call: Intercepted) -> None:
    if call.op == "sum" and call.received:
        call.received[0].recompute(lambda total: total - call.own_share())


def double_own_share(call: Intercepted) -> None:
    if call.op == "sum" and call.received:
        call.received[0].recompute(lambda total: total + call.own_share())


def reuse_own_share(call: Intercepted) -> None:
    if call.op == "sum" and call.received:
        shape, last = call.memory.get("last", (None, None))
        if shape == call.shape:
            call.received[0].recompute(lambda total: total - call.own_share() + last)
        call.memory["last"] = (call.shape, call.own_share())


def skip_division(call: Intercepted) -> None:
    if call.op == "avg" and call.received:
        call.received[0].recompute(lambda average: average * len(call.ranks))


def plant_nan(call: Intercepted) -> None:
    for slot in call.received[-1:]:
        if slot.floating:
            slot.write(b"\xff" * (slot.itemsize - 1) + b"\x7f", slot.nbytes - slot.itemsize)


def write_past_end(call: Intercepted) -> None:
    if call.outputs and (beyond := call.outputs[-1].next_element()):
        beyond.flip(0)


def change_input(call: Intercepted) -> None:
    for slot in call.inputs[:1]:
        if slot.elements and not slot.overlaps(call.outputs):
            slot.flip(0)


def hang(call: Intercepted) -> None:
    call.fired()
    while True:
        time.sleep(60)


def crash(call: Intercepted) -> None:
    call.fired()
    os.kill(os.getpid(), signal.SIGKILL)


def exit_silently(call: Intercepted) -> None:
    call.fired()
    os._exit(0)


class InjectedRefusal(NotImplementedError):
    """Stands for a message that the backend is known to refuse calls with."""


def refuse(call: Intercepted) -> None:
    call.fired()
    raise InjectedRefusal("injected: this rank alone refuses the call")
