"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from collective_truth.errors import UsageError, require_known

_EXIT_CODES = {None: 0, "clean": 0, "corrupt": 1, "inconclusive": 3}


def inspect(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="The file to read.", show_default=False)],
    format: Annotated[str, typer.Option("--format", help="text or json.")] = "text",
) -> None:
    """Read an NCCL, RCCL or FlagCX debug log, or the output of nccl-tests or rccl-tests."""
    from collective_truth.analysis.inspection import inspect_text
    from collective_truth.report.inspection import as_json, as_text

    renderers = {"text": as_text, "json": as_json}
    render = renderers[require_known("format", format, renderers)]
    try:
        text = log.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}") from error
    inspection = inspect_text(text)
    if inspection is None:
        raise UsageError(
            f"{log} holds no NCCL, RCCL or FlagCX debug lines, and no nccl-tests or rccl-tests output. "
            "It must be plain UTF-8 text; NCCL_DEBUG=INFO or FLAGCX_DEBUG=INFO makes the library write a log."
        )
    typer.echo(render(inspection))
    raise typer.Exit(_EXIT_CODES[inspection.verdict])
