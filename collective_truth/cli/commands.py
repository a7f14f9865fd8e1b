"""The list of commands."""

from typing import Annotated

import typer

from collective_truth.cli import evidence, narrow, run, upstream, watch
from collective_truth.cli.failures import guarded
from collective_truth.version import __version__

COMMANDS = (
    run.run,
    run.stress,
    watch.watch,
    run.report,
    narrow.doctor,
    narrow.replay,
    narrow.shrink,
    narrow.bisect,
    run.selftest,
    evidence.inspect,
    evidence.figures,
    evidence.baseline,
    evidence.bundle,
    evidence.env,
    evidence.diff,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in COMMANDS:
    # What follows the job's first word is the job's, with or without `--`.
    app.command(context_settings={"allow_interspersed_args": command is not watch.watch})(guarded(command))
app.add_typer(upstream.app, name="upstream")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"collective-truth {__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tells you whether RCCL, FlagCX, NCCL or Gloo silently corrupts data.

    Exit codes: 0 clean, 1 corrupt, 2 bad usage or input, 3 inconclusive.
    """
