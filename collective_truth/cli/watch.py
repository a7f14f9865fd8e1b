"""The `watch` command."""

import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from collective_truth.cli import options
from collective_truth.cli.options import option
from collective_truth.cli.output import Printer

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def watch(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job, as you start it now.")],
    every: Annotated[int, option(help="Check one call in N. Default: all.", metavar="N")] = 1,
    twice: Annotated[
        int | None, option(help="Make one float sum in N twice, to catch errors that rounding could hide.", metavar="N")
    ] = None,
    remote: Annotated[
        bool, option("--remote", help="Rank 0 runs on another host, and not by srun, mpirun, pdsh or ssh.")
    ] = False,
    out: options.Out = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> None:
    """Check a real job's own collectives as it runs. Exits 1 if corrupt; 3 if it failed or too little was seen."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # before NumPy starts its threads, which inherit this
    from collective_truth.evidence.folder import default_folder
    from collective_truth.records.watch import Watch
    from collective_truth.watcher.command import program_of, watch_command
    from collective_truth.watcher.inside import check_sampling

    check_sampling(every, twice)
    show, out = Printer(format, verbose, write, hide=hide), out or default_folder("watch")
    result = watch_command(command, out, Watch(program_of(command), every, twice), _PASSED_ON, remote)
    # Standard output is the job's, unless a format is asked for.
    with redirect_stdout(sys.stderr if format == "text" else sys.stdout):
        raise typer.Exit(show([result]))
