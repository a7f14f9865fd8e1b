"""The entry point. It imports no dependency until a failure to do so can be given its exit code."""

import signal
import sys

from collective_truth.cli.failures import Finished, exit_code_of, protect_output


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup is respected
            signal.signal(number, signal.default_int_handler)
    protect_output()
    sys.exit(exit_code_of(_dispatch))


def _dispatch() -> int:
    from collective_truth.cli.commands import app

    try:
        app(prog_name="collective-truth")
    except Finished as finished:
        return finished.code
    except SystemExit as leaving:
        # click's own: 0 after --help, 2 for bad usage, and 1 or 130 when it gives up.
        if leaving.code not in (0, 2):
            raise
        return int(leaving.code)
    return 0
