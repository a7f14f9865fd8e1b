"""The process in which a script runs. Whatever is mapped or injected is done here, outside the script's file."""

import faulthandler
import os
import runpy
import signal
import sys
import traceback
from contextlib import ExitStack
from functools import cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from collective_truth.launch.lifetime import die_with_parent, preloads, require_loaded
from collective_truth.launch.wire import receive
from collective_truth.worker.events import Events
from collective_truth.worker.order import Order

if TYPE_CHECKING:
    from collective_truth.worker.device import Device


def _prepare(order: Order, events: Events, while_running: ExitStack) -> None:
    preloaded = require_loaded(preloads())

    import torch
    import torch.distributed as dist

    from collective_truth.backends import backend_for
    from collective_truth.evidence.gpus import has_unlike_amd_gpus
    from collective_truth.upstream.mapping import DeviceMapping, map_start
    from collective_truth.worker.device import Device
    from collective_truth.worker.probe import import_all
    from collective_truth.worker.stack import loaded_libraries

    backend, kind, devices = backend_for(order.backend, order.device), str(order.device), None
    import_all(backend, order.imports)
    sys.path.append(os.getcwd())  # a script may import its neighbours
    events.emit("phase", name="init")

    @cache
    def note(what: str) -> None:
        events.emit("mapped", what=what)

    if kind != "cuda" or order.sharers > 1 or order.reverse_devices or has_unlike_amd_gpus():
        device = Device.select(kind, order.local_rank, order.reverse_devices)
        devices = while_running.enter_context(DeviceMapping(device, note))
        devices.redirect_cuda_functions()
    else:
        device = Device(torch.device(kind, order.local_rank))  # the script selects it

    @cache
    def started() -> None:
        facts = backend.ask_group(dist.group.WORLD, device.torch_device)
        events.emit("software", started=True, libraries=[*preloaded, *loaded_libraries(backend.libraries)], **facts)
        events.emit("phase", name="script")

    map_start(backend.torch_backend, order.lazy, devices, note, started)
    if order.inject:
        _inject(order, device, events)


def _inject(order: Order, device: "Device", events: Events) -> None:
    """Only torch.distributed's public names are replaced. torch calls its private ones, so no call is hit twice."""
    import torch.distributed as dist

    from collective_truth.worker.injector import Injector
    from collective_truth.worker.signatures import FUNCTIONS, current_name

    injector = Injector.for_order(order, device, events)
    # P2POp accepts only torch's own isend and irecv, which are not among these.
    for name in FUNCTIONS:
        for spelling in {name, current_name(name)}:
            setattr(dist, spelling, injector.wrap(name, getattr(dist, spelling)))


def main(script: str, descriptor: int, parent: int) -> None:
    die_with_parent(parent, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    keeper = Connection(descriptor)
    order = Order(**receive(keeper) or sys.exit("no order came"))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, os.open(order.stacks, os.O_WRONLY | os.O_CREAT, 0o600))
    events = Events(order.events)
    events.emit("phase", name="import")
    try:
        with ExitStack() as while_running:
            _prepare(order, events, while_running)
            sys.argv = [script]
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        events.emit("raised", message=f"{type(error).__name__}: {error}")
        # Without source lines: the run folder may be shared where the script may not.
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames
        ]
        sys.exit("".join(["Traceback (most recent call last):\n", *places, *traceback.format_exception_only(error)]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
