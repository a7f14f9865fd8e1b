"""Whole commands, timed from outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from collective_truth.analysis.verdict import load
from collective_truth.backends import BACKENDS
from collective_truth.conductor.launchers import torchrun_command
from collective_truth.evidence.folder import JOURNAL, RANKS, claim, rank_file
from collective_truth.evidence.sources import seal
from collective_truth.machine.settings import base_environment

Measured = Iterator[tuple[str, list[float]]]

_COMMAND = [sys.executable, "-m", "collective_truth"]


def _time(words: Sequence[object], codes: Sequence[int] = (0,), env: Mapping[str, str] | None = None) -> float:
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, words)), env=base_environment() | dict(env or {}), capture_output=True, text=True
    )
    if done.returncode not in codes:
        raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - started


def sweep(backend: str, out: Path) -> Measured:
    row = BACKENDS[backend]
    plain = [*torchrun_command(2), Path(__file__).with_name("plain.py"), row.torch_backend, row.device]
    yield f"sweep.{backend}.launch", [_time(plain, env=row.loopback) for _ in range(5)]
    yield (
        f"sweep.{backend}.whole",
        [_time([*_COMMAND, "run", "rccl-6565", "--backend", backend, "--nproc=2", "--out", out])],
    )
    yield f"sweep.{backend}.trials", [len(load(out).trials)]


def start_up(scratch: Path) -> Measured:
    (plan := scratch / "bad.yaml").write_text("arms:\n  - name: a\n    repeat: 3\n")
    yield "command.help", [_time([*_COMMAND, "--help"]) for _ in range(7)]
    yield "command.bad_plan", [_time([*_COMMAND, "run", plan], codes=[2]) for _ in range(7)]


def inside_ranks(what: str, nproc: int, script: str = "ranks.py") -> Any:
    words = [*torchrun_command(nproc), str(Path(__file__).with_name(script)), what]
    env = base_environment() | dict(BACKENDS["gloo"].loopback)
    return json.loads(subprocess.run(words, env=env, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def stress(backend: str) -> Measured:
    for name, samples in inside_ranks(backend, 2, "streams.py").items():
        yield f"stress.{backend}.{name}", samples


def through_c(backend: str, library: Path | None) -> Measured:
    script = [sys.executable, str(Path(__file__).with_name("streams.py")), backend]
    for nproc in (2, 4, 8):
        words = [*script, str(nproc), *([str(library.absolute())] if library else [])]
        done = subprocess.run(words, env=base_environment(), stdout=subprocess.PIPE, check=True)
        for name, samples in json.loads(done.stdout.splitlines()[-1]).items():
            yield f"c.{nproc}.{name}", samples


def watch(backend: str, scratch: Path) -> Measured:
    row = BACKENDS[backend]
    job = [*torchrun_command(2), str(Path(__file__).with_name("job.py")), row.torch_backend, str(row.device)]
    words = [*_COMMAND, "watch", f"--out={scratch / 'watched'}", "--", *job]
    done = subprocess.run(words, env=base_environment() | dict(row.loopback), stdout=subprocess.PIPE, check=True)
    for name, samples in json.loads(done.stdout.splitlines()[-1]).items():
        yield f"watch.{backend}.{name}", samples


def suites(scratch: Path) -> Measured:
    for nproc in (2, 8):
        common = ["--backend=gloo", f"--nproc={nproc}", "--out"]
        for suite in ("quick", "standard", "ordering", "layouts", "numerics") if nproc == 2 else ("quick",):
            words = [*_COMMAND, "run", "--suite", suite, "--repeats=1", *common, scratch / f"{suite}{nproc}"]
            yield f"suite.{suite}.{nproc}", [_time(words, codes=[0, 1])]
        if nproc == 2:
            yield "suite.selftest.2", [_time([*_COMMAND, "selftest", *common, scratch / "selftest"])]
        yield f"suite.doctor.{nproc}", [_time([*_COMMAND, "doctor", *common, scratch / f"doctor{nproc}"])]
        yield f"preflight.{nproc}", inside_ranks("preflight", nproc)


def _peak_memory(words: Sequence[object]) -> float:
    process = subprocess.Popen(list(map(str, words)), env=base_environment(), stdout=subprocess.DEVNULL)
    return os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def reports(usual: Path, scratch: Path) -> Measured:
    yield "report.usual", [_time([*_COMMAND, "report", usual]) for _ in range(5)]
    plan = load(usual).plan
    for name, results in (("quarter", 250_000), ("million", 1_000_000)):
        stretch(usual, scratch / name, -(-results // (len(plan.cases) * plan.nproc)))
        yield f"report.{name}", [_time([*_COMMAND, "report", scratch / name]) for _ in range(3)]
    yield "report.memory", [_peak_memory([*_COMMAND, "report", scratch / "million"])]


def bad_news(scratch: Path) -> Measured:
    """A million findings: `standard` at 4 ranks with every case wrong, and its last trial repeated."""
    real, million = scratch / "wrong", scratch / "million findings"
    words = ["run", "--backend=gloo", "--nproc=4", "--suite=standard", "--repeats=2", "--inject=bitflip@all"]
    _time([*_COMMAND, *words, "--out", real], codes=[1])
    stretch(real, million, -(-1_000_000 // len(load(real).trials[-1].findings)))
    for command, more in (("report", []), ("bundle", ["--out", scratch / "million.zip"])):
        started = time.perf_counter()
        yield f"findings.{command}.memory", [_peak_memory([*_COMMAND, command, million, *more])]
        yield f"findings.{command}.seconds", [time.perf_counter() - started]


def stretch(real: Path, folder: Path, trials: int) -> None:
    """A throwaway run that repeats a real one's last trial."""
    model = load(real)
    arm = replace(model.plan.arms[0], repeats=trials)
    claim(folder, msgspec.structs.replace(model.header, plan=replace(model.plan, arms=(arm,))))
    (folder / JOURNAL).write_bytes((real / JOURNAL).read_bytes())
    for rank in range(model.plan.nproc):
        opened, *records = map(json.loads, rank_file(real, RANKS, rank, "jsonl").read_bytes().splitlines())
        last = {r["role"]: r["launch"] for r in records if r["type"] == "start" and r["arm"] == arm.name}
        trial, control = ([r for r in records if r["launch"] == last[role]] for role in ("trial", "control"))
        with rank_file(folder, RANKS, rank, "jsonl").open("wb") as file:
            file.write(msgspec.json.Encoder().encode_lines([opened, *control]))
            for number in range(trials):
                changes = {"launch": f"1.{number}", "trial": number, "logs": {}}
                file.write(msgspec.json.Encoder().encode_lines([record | changes for record in trial]))
    seal(folder)
