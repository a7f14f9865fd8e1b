"""The `figures` command."""

from pathlib import Path
from typing import Annotated

import typer

from collective_truth.errors import UsageError


def figures(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders or bundles.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the PNG files go.")],
) -> None:
    """Draw every figure that the runs allow, alone and side by side."""
    from collective_truth.analysis.verdict import load_all
    from collective_truth.report.figures import all_plots, render

    plots = all_plots(load_all(folders))
    try:
        out.mkdir(parents=True, exist_ok=True)
        for stem, plot in plots.items():
            (path := out / f"{stem}.png").write_bytes(render(plot))
            typer.echo(path)
    except OSError as error:
        raise UsageError(f"cannot write figures to {out}: {error.strerror}") from None
