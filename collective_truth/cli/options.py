"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


PlanName = Annotated[str | None, typer.Argument(metavar="[PLAN]", help="A YAML file, or a bundled plan's name.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or a bundle.", show_default=False)]
Folders = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders or bundles.", show_default=False)]
Nproc = Annotated[int | None, option(help="Ranks on this node. Default: one for each GPU, and at least 2.")]
BackendName = Annotated[
    str | None,
    option(
        "--backend", help="rccl, nccl, flagcx, gloo, hccl, eccl, or any torch knows. Default: your GPU's, else gloo."
    ),
]
DeviceType = Annotated[str | None, option("--device", help="A torch device type, for a third party's backend.")]
Imports = Annotated[
    list[str] | None, option("--import", help="A module or .py file to import in every trial.", metavar="MODULE")
]
Repeats = Annotated[int | None, option(help="Trials for every arm.")]
Inject = Annotated[list[str] | None, option(help="Plant a fault, such as bitflip@1.", metavar="FAULT@RANK")]
Timeout = Annotated[float | None, option(help="Seconds allowed for each step of a trial. Default: 60.")]
Out = Annotated[Path | None, option(help="The run folder. Default: a new one under runs/.")]
ReportFormat = Annotated[str, typer.Option("--format", help="text, json, markdown, html or junit.")]
Verbose = Annotated[bool, option("--verbose", "-v", help="The whole text report, in place of one screen.")]
Write = Annotated[
    list[Path] | None,
    option(
        "--write", help="Also write the report here, as its ending says: .txt .json .md .html .xml.", metavar="FILE"
    ),
]
Hide = Annotated[
    list[str] | None,
    option(
        "--hide",
        help="Another word to replace in what is written for sharing.",
        metavar="WORD",
    ),
]
BaselinePath = Annotated[
    Path | None,
    option("--baseline", help="Known failures: a run folder, or a file from `baseline`. Exit 0 if nothing is new."),
]
TextOrJson = Annotated[str, typer.Option("--format", help="text or json.")]
Trust = Annotated[bool, option("--trust", help="Allow the variables, imports and libraries that a run folder names.")]


Arms = Annotated[list[str] | None, option("--arm", help="An arm, in place of the plan's.", metavar="'NAME:K=V K=V'")]
Routes = Annotated[
    list[str] | None, option("--route", help="torch (default), c, functional, coalesced, dtensor, symm-mem, or all.")
]
Libraries = Annotated[
    list[str] | None, option("--library", help="A build of NCCL, RCCL or FlagCX. Implies --route c.", metavar="FILE")
]
Memories = Annotated[
    list[str] | None, option("--memory", help="default; or registered or symmetric, which imply --route c.")
]
Process = Annotated[
    str | None, option(help="rank or node: what one process holds, in the route c. Default: node if ranks share a GPU.")
]
Collectives = Annotated[list[str] | None, option("--collective", help="Only this collective.")]
Dtypes = Annotated[list[str] | None, option("--dtype", help="This dtype, in place of the usual ones.")]
Counts = Annotated[
    list[str] | None,
    option("--count", help="Elements per slot, such as 1000 or 4Ki, in place of the usual sizes.", metavar="N"),
]
Cases = Annotated[list[str] | None, option("--case", help="Exactly this case, by its id.")]
Cold = Annotated[str | None, option(help="fork (CPU only, and its default) or exec.")]
Seed = Annotated[int | None, option(help="Default: random, and recorded.")]
Unsafe = Annotated[bool, option("--unsafe", help="Also run arms that may corrupt data by design.")]
Resume = Annotated[bool, option("--resume", help="Finish the run in --out.")]
DryRun = Annotated[bool, option("--dry-run", help="Show what would run.")]


def one(name: str | None) -> tuple[str, ...]:
    return (name,) if name else ()
