"""The control: calls on memory of our own, some with damaged results, that go the whole way of the job's calls.

A rank plays both members of a group of two. The first member's tensors are on the device under test and the second's on
the host, so an intact call also holds the device's digests to the host's. No library is called: the results are ready.
"""

import secrets
import threading
import time
from typing import NamedTuple

import numpy as np
import torch

from collective_truth.watcher.buffers import Buffer
from collective_truth.watcher.digest import BLOCK, FLOATS, INTEGER_BITS, LANES, Element, Rows
from collective_truth.watcher.pending import PendingCall
from collective_truth.watcher.recorder import Call, Recorder, Unseen
from collective_truth.watcher.waits import is_receiving
from collective_truth.watcher.wire import DAMAGED, INTACT, Membership, Signature

_SECONDS_BETWEEN = 60.0
_ELEMENTS = BLOCK + 1008
"""A whole block and a part of one."""
_HOST = torch.device("cpu")


class _Member(NamedTuple):
    """What one member sends and receives in a call."""

    input: torch.Tensor | None
    output: torch.Tensor | None


class _ControlCall(NamedTuple):
    collective: str
    op: str | None
    site: str
    members: tuple[_Member, _Member]


class Controls:
    """Runs a control before the first digest of each dtype on each device, and now and then after."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._name = secrets.token_hex(8)
        self._calls: dict[tuple[torch.device, Element], list[_ControlCall]] = {}
        self._due_at: dict[tuple[torch.device, Element], float] = {}
        self._lock = threading.RLock()

    def run_if_due(self, device: torch.device, call: Call) -> None:
        """Is called before one of the job's calls is digested."""
        buffers = call.inputs or call.outputs
        if not buffers:
            return
        key = device, buffers[0].element
        if time.monotonic() < self._due_at.get(key, 0):
            return
        with self._lock:
            if key not in self._calls:
                self._require_loadable(device)
                with torch._C._DisableTorchDispatch():
                    self._calls[key] = _control_calls(*key)
            for control in self._calls[key]:
                self._make(control, *key)
            self._due_at[key] = time.monotonic() + _SECONDS_BETWEEN
        self._recorder.bypasses.look_for_communicators()

    def _require_loadable(self, device: torch.device) -> None:
        """The first digest of a dtype on a GPU loads a kernel."""
        if device.type == "cpu":
            return
        if self._recorder.has_failed:
            raise Unseen("their digest failed")
        # Loading a kernel waits for those that run, and that one may be waiting for what we hold up.
        if is_receiving():
            raise Unseen("the kernel could not be loaded while a receive was in flight")

    def _make(self, control: _ControlCall, device: torch.device, element: Element) -> None:
        groups = self._recorder.groups
        for place, member in enumerate(control.members):
            group = groups.join(self._name, self._name, "control", Membership("control", 2, place, is_control=True))
            sequence = groups.sequence(group)
            if sequence is None:
                return
            inputs, outputs = ([] if each is None else [Buffer(each, (len(each),), element)] for each in member)
            sent, received = (tuple(buffer.slots[0] for buffer in side) for side in (inputs, outputs))
            root = 1 if control.collective == "broadcast" else None
            signature = Signature(control.collective, element.dtype, control.op, root, sent, received, control.site)
            signature = signature._replace(device=str(device), element_size=element.size)
            pending = PendingCall(self._recorder, group, _HOST if place else device, control.collective)
            pending.announced.append(self._recorder.announce(sequence, signature, inputs, outputs))
            pending.inputs_should_stay = True
            pending.record_inputs(None, lambda device, call: None)
            pending.expect_wait()
            pending.finish_for_the_job()


def _control_calls(device: torch.device, element: Element) -> list[_ControlCall]:
    """Gives an intact and a damaged call of each kind that the watcher can check for this dtype."""
    words, doubled = _words(element)
    # A lowest bit in each block. Only the digest of the bits can show these.
    flipped = words.copy()
    flipped[[secrets.randbelow(LANES), BLOCK + secrets.randbelow(_ELEMENTS - BLOCK)]] ^= 1
    # Both members get this, and its largest magnitude is right, so only the totals can show it.
    wrong_sum = doubled.copy()
    wrong_sum[-1] ^= np.iinfo(words.dtype).min

    def on_both(memory: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        on_host = torch.from_numpy(memory)
        return on_host.to(device), on_host

    inputs = on_both(words)
    calls = []
    for site, copies, sums in ((INTACT, words, doubled), (DAMAGED, flipped, wrong_sum)):
        copies_on, sums_on = on_both(copies.copy()), on_both(sums)
        calls.append(_ControlCall("broadcast", None, site, (_Member(None, copies_on[0]), _Member(inputs[1], None))))
        if element.dtype in FLOATS or element.dtype in INTEGER_BITS:
            first, second = map(_Member, inputs, sums_on)
            calls.append(_ControlCall("all_reduce", "sum", site, (first, second)))
            first, second = (_Member(inputs[place][:LANES], copies_on[place][:LANES]) for place in (0, 1))
            calls.append(_ControlCall("all_reduce", "max", site, (first, second)))
    return calls


def _words(element: Element) -> tuple[Rows, Rows]:
    """Gives random elements and their exact doubles, as integers of their size."""
    random = np.random.default_rng()
    word = f"i{element.size}"
    if element.dtype not in FLOATS:
        words = np.frombuffer(random.bytes(_ELEMENTS * element.size), word).copy()
        return words, words + words
    values = random.uniform(0.25, 0.9, _ELEMENTS) * random.choice((-1, 1), _ELEMENTS)
    values[-1] = 100.0  # so that a change of its sign is far beyond any rounding
    if element.dtype == "bfloat16":
        single, double = (each.astype(np.float32).view(word)[1::2].copy() for each in (values, 2 * values))
    else:
        single, double = (each.astype(element.dtype).view(word) for each in (values, 2 * values))
    return single, double
