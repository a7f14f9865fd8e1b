"""The process in which a script runs. Whatever is mapped or injected is done here, outside the script's file."""

import os
import runpy
import sys
import traceback
from contextlib import ExitStack
from functools import cache

from collective_truth.machine.processes import require_loaded
from collective_truth.records.run import Software
from collective_truth.records.trial import Events, Order, Phase, Raised
from collective_truth.worker.__main__ import PRELOADS, connect, take_order


def _prepare(order: Order, events: Events, while_running: ExitStack) -> None:
    import torch
    import torch.distributed as dist

    from collective_truth.backends import backend_for
    from collective_truth.faults.injector import Injector
    from collective_truth.machine.gpus import has_unlike_amd_gpus
    from collective_truth.machine.software import import_all, loaded_libraries
    from collective_truth.memory.device import Device
    from collective_truth.upstream.injection import inject
    from collective_truth.upstream.mapping import DeviceMapping, map_start

    backend, kind, devices = backend_for(order.backend, order.device), str(order.device), None
    preloaded = require_loaded(PRELOADS)
    import_all(backend, order.imports)
    sys.path.append(os.getcwd())  # a script may import its neighbours
    events.emit(Phase("init"))

    @cache
    def note(what: str) -> None:
        events.emit(Software(mapped=(what,)))

    if kind != "cuda" or order.sharers > 1 or order.reverse_devices or has_unlike_amd_gpus():
        device = Device.select(kind, order.local_rank, order.reverse_devices)
        devices = while_running.enter_context(DeviceMapping(device, note))
        devices.redirect_cuda_functions()
    else:
        device = Device(torch.device(kind, order.local_rank))  # the script selects it

    @cache
    def started() -> None:
        seen = backend.ask_group(dist.group.WORLD, device.torch_device)
        libraries: dict[str, str | None] = dict.fromkeys([*preloaded, *loaded_libraries(backend.libraries)])
        events.emit(Software(started=True, libraries=libraries, library=seen.library, channels=seen.channels))
        events.emit(Phase("script"))

    map_start(backend.torch_backend, order.lazy, devices, note, started)
    if order.inject:
        inject(Injector.for_order(order, order.rank, device, events))


def main(descriptor: int, parent: int) -> None:
    supervisor = connect(descriptor, parent)
    order, events = take_order(supervisor)
    try:
        with ExitStack() as while_running:
            _prepare(order, events, while_running)
            sys.argv = [str(order.script)]
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        events.emit(Raised(f"{type(error).__name__}: {error}"))
        # Without source lines: the run folder may be shared where the script may not.
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames
        ]
        sys.exit("".join(["Traceback (most recent call last):\n", *places, *traceback.format_exception_only(error)]))


if __name__ == "__main__":
    main(int(sys.argv[2]), int(sys.argv[3]))
