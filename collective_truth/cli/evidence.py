"""The commands that read what was written: `bundle`, `env`, `diff`, `figures` and `inspect`."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

import typer

from collective_truth.cli import options
from collective_truth.cli.options import option
from collective_truth.cli.output import require_hideable
from collective_truth.errors import UsageError, require_known


def bundle(
    folders: options.Folders,
    out: Annotated[Path | None, option(help="The zip file. Default: DIR's name, here.", metavar="FILE")] = None,
    hide: options.Hide = None,
    quiet: Annotated[bool, option("--quiet", help="Do not print the replaced names, as in a public CI log.")] = False,
) -> None:
    """Pack one run, or doctor's, for sharing, with host names, user names, home paths and addresses replaced."""
    from collective_truth.analysis.result import worst_verdict
    from collective_truth.analysis.summaries import conclusions
    from collective_truth.analysis.verdict import load_whole
    from collective_truth.evidence.bundle import write_bundle
    from collective_truth.report.document import printable

    results = load_whole(folders)
    before, verdict = list(map(conclusions, results)), worst_verdict(results).verdict
    out = out or Path(f"{(results[0].path if len(folders) > 1 else folders[0]).resolve().name}.zip")
    del results  # a million findings are held once at a time

    def check() -> None:
        pairs = zip_longest(before, map(conclusions, load_whole([out])), fillvalue=dict[str, object]())
        if changed := {what: None for old, new in pairs for what in old | new if old.get(what) != new.get(what)}:
            raise UsageError(
                f"no bundle was written, as it would differ from the run in: {', '.join(changed)}. The run may still "
                "be going, its folders may contradict each other, or a replaced name may be a word that its logs need"
            )

    files, names = write_bundle(folders, out, hide or (), check)
    print(printable(f"Wrote {out}: {files} files. Read back, it gives the same verdict: {verdict}."))
    if quiet:
        return
    print("Logs are free text: read them before you publish. These names stand for:")
    for kind in ("host", "user", "name"):
        for name, alias in names.aliases[kind].items():
            partly = kind != "name" and names.is_ordinary(name)
            print(
                printable(
                    f"  {alias}  {name}"
                    + (" (also an ordinary word, and kept where it reads as one)" if partly else "")
                )
            )


def baseline(
    folders: options.Folders,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The YAML file.")] = Path("baseline.yaml"),
    hide: options.Hide = None,
) -> None:
    """Write a run's failures as known, to edit and commit. Several runs of one plan catch those that come and go."""
    from collective_truth.analysis.baseline import baseline_of
    from collective_truth.analysis.baseline_file import baseline_text
    from collective_truth.analysis.verdict import load_all
    from collective_truth.evidence.folder import create
    from collective_truth.report.document import printable

    known = baseline_of(load_all(folders), str(out), hide or ())
    for word in filter(None, hide or ()):
        if kept := [name for name in (*known.arms, *known.functions) if word.lower() in name.lower()]:
            raise UsageError(f"cannot hide {word}: later runs are matched by the name {kept[0]}. Rename that")
    with create(out) as file:
        file.write(baseline_text(known).encode(errors="replace"))
    print(printable(f"Wrote {out}. Read it, since all that it lists is accepted; then give it to --baseline."))


_SIDE = "A run folder, a bundle, or the saved output of env."


def env(
    backend: options.BackendName = None,
    device: options.DeviceType = None,
    imports: options.Imports = None,
    format: options.TextOrJson = "text",
) -> None:
    """Print the fingerprint of this machine and its software. Save it for diff."""
    from collective_truth.conductor.choice import local_fingerprint
    from collective_truth.machine.facts import env_text
    from collective_truth.plan.request import Request

    require_known("format", format, ("text", "json"))
    fingerprint = local_fingerprint(Request(backends=options.one(backend), device=device, imports=tuple(imports or ())))
    print(json.dumps(fingerprint, indent=1) if format == "json" else env_text(fingerprint))


def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help=_SIDE, show_default=False)],
    b: Annotated[Path, typer.Argument(metavar="B", help=_SIDE, show_default=False)],
    format: Annotated[str, typer.Option("--format", help="text, json or markdown.")] = "text",
    hide: options.Hide = None,
) -> None:
    """Compare two machines or two runs, and name the runs that would explain different outcomes."""
    from collective_truth.analysis.diff import diff_sides, load_side
    from collective_truth.report.diff import DIFF_FORMATS, diff_as_issue

    render = DIFF_FORMATS[require_known("format", format, DIFF_FORMATS)]
    require_hideable(hide or (), {format})
    compared = diff_sides(load_side(a), load_side(b))
    print(diff_as_issue(compared, hide) if hide else render(compared))


def figures(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders or bundles.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the PNG files go.")],
) -> None:
    """Draw every figure that the runs allow, alone and side by side."""
    from collective_truth.analysis.verdict import load_all
    from collective_truth.report.figures import render
    from collective_truth.report.figures.plots import all_plots

    plots = all_plots(load_all(folders))
    try:
        out.mkdir(parents=True, exist_ok=True)
        for stem, plot in plots.items():
            (path := out / f"{stem}.png").write_bytes(render(plot))
            typer.echo(path)
    except OSError as error:
        raise UsageError(f"cannot write figures to {out}: {error.strerror}") from None


_EXIT_CODES = {None: 0, "clean": 0, "corrupt": 1, "inconclusive": 3}


def inspect(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="The file to read.", show_default=False)],
    format: Annotated[str, typer.Option("--format", help="text or json.")] = "text",
) -> None:
    """Read an NCCL, RCCL or FlagCX debug log, or the output of nccl-tests or rccl-tests."""
    from collective_truth.inspect.verdict import as_json, as_text, inspect_text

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
