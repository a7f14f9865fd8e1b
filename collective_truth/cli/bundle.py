"""The `bundle` command."""

from pathlib import Path
from typing import Annotated

from collective_truth.cli import options
from collective_truth.cli.options import option
from collective_truth.errors import UsageError


def bundle(
    folders: options.Folders,
    out: Annotated[Path | None, option(help="The zip file. Default: DIR's name, here.", metavar="FILE")] = None,
    hide: Annotated[list[str] | None, option(help="Another word to replace.", metavar="WORD")] = None,
) -> None:
    """Pack one run for sharing, with host names, user names, home paths and addresses replaced."""
    from collective_truth.analysis.conclusions import conclusions
    from collective_truth.analysis.verdict import load
    from collective_truth.evidence.bundle import bundle_files, write_bundle
    from collective_truth.report.document import printable

    result = load(*folders)
    files, names = bundle_files(folders, hide or ())

    def check(written: Path) -> None:
        before, after = conclusions(result, names), conclusions(load(written))
        if changed := [what for what in before if before[what] != after[what]]:
            raise UsageError(
                f"no bundle was written, as it would differ from the run in: {', '.join(changed)}. The run may still "
                "be going, its folders may contradict each other, or a replaced name may be a word that its logs need"
            )

    out = out or Path(f"{result.path.resolve().name}.zip")
    write_bundle(files, out, check)
    print(printable(f"Wrote {out}: {len(files)} files. Read back, it gives the same verdict: {result.verdict}."))
    print("Logs are free text: read them before you publish. These names stand for:")
    for kind in ("host", "user", "name"):
        for name, alias in names.aliases[kind].items():
            partly = kind != "name" and names.is_ordinary(name)
            print(printable(f"  {alias}  {name}" + " (also an ordinary word, and kept where it reads as one)" * partly))
