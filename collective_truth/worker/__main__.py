"""A process that has imported torch, has touched no device, and waits for its turn.

`exec`: it carries out one order itself. `fork`: it runs no tensor operation, and forks a child for each order.
"""

import faulthandler
import gc
import os
import signal
import sys
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NoReturn

from collective_truth.machine.processes import die_with_parent, preloads, require_loaded
from collective_truth.records.messages import Exit, Taken, receive, send
from collective_truth.records.trial import Complete, Events, Order, Phase, Raised

PRELOADS = preloads()
_EXIT_ERROR = 70


def connect(descriptor: int, parent: int) -> Connection:
    die_with_parent(parent, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def take_order(supervisor: Connection) -> tuple[Order, Events]:
    """From here on, this process's output and stack go to the order's folder."""
    if not isinstance(order := receive(supervisor), Order):
        os._exit(0)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    send(supervisor, Taken(os.getpid()))
    output = os.open(order.log("output"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(order.env)
    faulthandler.enable()
    # Written from the signal handler itself, so it works while the library holds the interpreter lock.
    faulthandler.register(signal.SIGUSR1, os.open(order.stacks, os.O_WRONLY | os.O_CREAT, 0o600))
    events = Events(order.events)
    events.emit(Phase("import"))
    return order, events


def _carry_out(supervisor: Connection) -> NoReturn:
    code = _EXIT_ERROR
    try:
        code = _work(*take_order(supervisor))
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # exit handlers could hang, and in a fork they are the parent's


def _work(order: Order, events: Events) -> int:
    from collective_truth.backends import backend_for
    from collective_truth.errors import UsageError
    from collective_truth.machine.software import holds_gpu_driver, import_all, probe
    from collective_truth.worker.trial import run_trial, with_routes

    opened_early = holds_gpu_driver()
    try:
        backend, preloaded = backend_for(order.backend, order.device), require_loaded(PRELOADS)
        # A plugin would load a second copy of its library.
        import_all(replace(backend, imports=()) if order.library else backend, order.imports)
        if not order.probe:
            run_trial(order, backend, events, opened_early, preloaded)
        events.emit(with_routes(probe(backend, preloaded), order, backend, events))
        events.emit(Complete())
        return 0
    except Exception as error:
        traceback.print_exc()
        events.emit(Raised(str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"))
        return _EXIT_ERROR


def main(cold: str, descriptor: int, parent: int) -> None:
    supervisor = connect(descriptor, parent)
    gc.disable()  # the import makes a million objects, and none of them garbage
    import collective_truth.worker.trial  # noqa: F401

    gc.freeze()
    gc.enable()
    if cold == "exec":
        _carry_out(supervisor)
    me = os.getpid()
    while True:
        # Forked before its order comes, while the other ranks finish and the next trial is arranged.
        if (child := os.fork()) == 0:
            die_with_parent(me, signal.SIGKILL)
            _carry_out(supervisor)
        if not send(supervisor, Exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))):
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
