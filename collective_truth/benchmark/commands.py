"""Whole commands, timed from outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.verdict import load
from collective_truth.backends import BACKENDS
from collective_truth.evidence.folder import JOURNAL, RANKS, Appender, claim, rank_file, to_line
from collective_truth.evidence.seal import seal
from collective_truth.launch.environment import base_environment
from collective_truth.launch.torchrun import torchrun_command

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


def inside_ranks(what: str, nproc: int) -> list[float]:
    words = [*torchrun_command(nproc), "-m", "collective_truth.benchmark.ranks", what]
    env = base_environment() | dict(BACKENDS["gloo"].loopback)
    return list(json.loads(subprocess.run(words, env=env, capture_output=True, check=True).stdout.splitlines()[-1]))


def suites(scratch: Path) -> Measured:
    for nproc in (2, 8):
        common = ["--backend=gloo", f"--nproc={nproc}", "--out"]
        for suite in ("quick", "standard", "ordering", "layouts", "numerics"):
            words = [*_COMMAND, "run", "--suite", suite, "--repeats=1", *common, scratch / f"{suite}{nproc}"]
            yield f"suite.{suite}.{nproc}", [_time(words, codes=[0, 1])]
        yield f"suite.selftest.{nproc}", [_time([*_COMMAND, "selftest", *common, scratch / f"selftest{nproc}"])]
        yield f"suite.doctor.{nproc}", [_time([*_COMMAND, "doctor", *common, scratch / f"doctor{nproc}"])]
        yield f"preflight.{nproc}", inside_ranks("preflight", nproc)


def reports(usual: Path, scratch: Path) -> Measured:
    yield "report.usual", [_time([*_COMMAND, "report", usual]) for _ in range(5)]
    for name, results in (("quarter", 250_000), ("million", 1_000_000)):
        _stretch(usual, scratch / name, results)
        yield f"report.{name}", [_time([*_COMMAND, "report", scratch / name]) for _ in range(3)]
    process = subprocess.Popen(
        [*_COMMAND, "report", scratch / "million"], env=base_environment(), stdout=subprocess.DEVNULL
    )
    yield "report.memory", [os.wait4(process.pid, 0)[2].ru_maxrss * 1024]


def _stretch(real: Path, folder: Path, results: int) -> None:
    """A throwaway run that repeats the first trial of a real one until it holds this many case results."""
    model = load(real)
    trials = -(-results // (len(model.plan.cases) * model.plan.nproc))
    plan = replace(model.plan, arms=(replace(model.plan.arms[0], repeats=trials),))
    claim(folder, {**model.header, "plan": plan.to_json()})
    (folder / JOURNAL).write_bytes((real / JOURNAL).read_bytes())
    for rank in range(plan.nproc):
        opened, *records = map(json.loads, rank_file(real, RANKS, rank, "jsonl").read_bytes().splitlines())
        first, control = ([r for r in records if r["launch"] == records[at]["launch"]] for at in (0, -1))
        repeated = ({**r, "launch": f"1.{n}", "trial": n, "logs": {}} for n in range(trials) for r in first)
        with closing(Appender(rank_file(folder, RANKS, rank, "jsonl"))) as file:
            file.write("".join(map(to_line, (opened, *repeated, *control))))
    seal(folder)
