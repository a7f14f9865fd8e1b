"""Measures what this machine can run, writes the raw timings, and prints the figures beside their targets."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import commands
from collective_truth.claims.benchmarks import TIMINGS, Machine, Timing, read_benchmark
from collective_truth.cli.failures import guarded
from collective_truth.conductor.choice import survey_here
from collective_truth.errors import require_known
from collective_truth.evidence.folder import Appender, now, require_unused
from collective_truth.evidence.sources import seal
from collective_truth.plan.request import Request
from collective_truth.records.run import to_line
from collective_truth.report.document import Document, Table, as_text

PARTS = ("sweep", "commands", "small", "buffers", "stress", "findings", "suites", "c", "watch")


def _measure(
    parts: list[str], backend: str, device: str, sweep_out: Path, scratch: Path, library: Path | None
) -> Iterator[tuple[str, list[float]]]:
    if "sweep" in parts:
        yield from commands.sweep(backend, sweep_out)
    if "commands" in parts:
        yield from commands.start_up(scratch)
        if "sweep" in parts:
            yield from commands.reports(sweep_out, scratch)
    if "small" in parts:
        yield "small", commands.inside_ranks("small", 2)
    if "stress" in parts:
        yield from commands.stress(backend)
    if "c" in parts:
        yield from commands.through_c(backend, library)
    if "watch" in parts:
        yield from commands.watch(backend, scratch)
    if "findings" in parts:
        yield from commands.bad_news(scratch)
    if "suites" in parts:
        yield from commands.suites(scratch)
    if "buffers" in parts:  # last, so that this process holds no device while the others run
        from benchmarks import buffers

        yield from buffers.on_host()
        if device != "cpu":
            yield from buffers.on_device(device)


def benchmark(
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(PARTS)}. Default: the first five.")] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the raw timings in this new folder.")] = None,
    sweep_out: Annotated[Path | None, typer.Option(help="Keep the timed sweep's run folder here.")] = None,
    library: Annotated[Path | None, typer.Option(help="For the part c, in place of torch's own.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of rows.")] = False,
) -> None:
    """Time collective-truth on this machine, with baselines measured in the same run."""
    parts = [require_known("part", part, PARTS) for part in only or PARTS[:5]]
    backend, found = survey_here(Request(), fingerprint=True)
    facts = found.fingerprint
    gpu = [facts["device.0.name"]] if "device.0.name" in facts else []
    hardware = ", ".join([*gpu, f"{os.cpu_count()} cores of {facts['cpu.model']}", f"torch {facts['torch.version']}"])
    with tempfile.TemporaryDirectory(prefix="collective-truth-") as name:
        scratch = Path(name)
        folder = out or scratch / "timings"
        require_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with closing(Appender(folder / TIMINGS)) as timings:
            timings.write(to_line(Machine(hardware, now())))
            for what, samples in _measure(
                parts, backend, found.device, sweep_out or scratch / "sweep", scratch, library
            ):
                print(f"measured {what}", file=sys.stderr)
                timings.write(to_line(Timing(what, [float(f"{sample:.5g}") for sample in samples])))
        seal(folder)
        rows = read_benchmark(folder)
    if as_json:
        fields = ("name", "what", "value", "unit", "target", "met")
        print(json.dumps([{field: getattr(row, field) for field in fields} for row in rows if row.target is not None]))
        return
    cells = [[row.what, row.shown, row.target_shown, {True: "met", False: "MISSED", None: ""}[row.met]] for row in rows]
    print(as_text(Document(hardware, [Table(["what", "measured", "target", ""], cells)], [])))


if __name__ == "__main__":
    typer.run(guarded(benchmark))
