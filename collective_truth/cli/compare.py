"""The `env` and `diff` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from collective_truth.cli import options
from collective_truth.errors import require_known

_SIDE = "A run folder, a bundle, or the saved output of env."


def env(
    backend: options.BackendName = None,
    device: options.DeviceType = None,
    imports: options.Imports = None,
    format: options.TextOrJson = "text",
) -> None:
    """Print the fingerprint of this machine and its software. Save it for diff."""
    from collective_truth.evidence.saved_env import env_text
    from collective_truth.launch.local_fingerprint import local_fingerprint
    from collective_truth.plan.request import Request

    require_known("format", format, ("text", "json"))
    fingerprint = local_fingerprint(Request(backends=options.one(backend), device=device, imports=tuple(imports or ())))
    print(json.dumps(fingerprint, indent=1) if format == "json" else env_text(fingerprint))


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help=_SIDE, show_default=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help=_SIDE, show_default=False)],
    format: Annotated[str, typer.Option("--format", help="text, json or markdown.")] = "text",
) -> None:
    """Compare two machines or two runs, and name the runs that would explain different outcomes."""
    from collective_truth.analysis.diff import diff_sides, load_side
    from collective_truth.report.diff import DIFF_FORMATS

    render = DIFF_FORMATS[require_known("format", format, DIFF_FORMATS)]
    print(render(diff_sides(load_side(a), load_side(b))))
