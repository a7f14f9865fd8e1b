"""Benchmark figures and their targets, from raw timings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import msgspec

from collective_truth.errors import UsageError
from collective_truth.records.common import Tagged

TIMINGS = "timings.jsonl"

Samples = dict[str, list[float]]

# We timed nccl-tests 2.19.6 ourselves, on an H100, before these benchmarks. Those timings have no raw records, so every
# row that divides by one must say so.
_NCCL_TESTS_MS = {"move": 23.2, "sum.float32": 39.1, "sum.bfloat16": 60.5}
"""For each GiB: writing the input and the expected result, and verifying."""
_NCCL_TESTS_RATE = 800
"""Checked calls a second, with `-g 2 -c 20001` and 4 KiB, on NCCL 2.32.7."""
_EARLIER_TIMING = "our earlier, unrecorded timing of nccl-tests"


class Machine(Tagged, tag="machine"):
    hardware: str
    time: str = ""


class Timing(Tagged, tag="samples"):
    name: str
    samples: list[float]


@dataclass(frozen=True)
class Row:
    name: str
    what: str
    value: float
    unit: str
    target: float | None = None
    at_most: bool = True

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value <= self.target if self.at_most else self.value >= self.target

    def _with_unit(self, number: float) -> str:
        digits = f"{number:,.0f}" if number >= 100 else f"{number:.3g}" if number >= 1 else f"{number:.2g}"
        return f"{digits}{'' if self.unit in ('x', '%') else ' '}{self.unit}"

    @property
    def shown(self) -> str:
        return self._with_unit(self.value)

    @property
    def target_shown(self) -> str:
        return "" if self.target is None else f"at {'most' if self.at_most else 'least'} {self._with_unit(self.target)}"


def _read(folder: Path) -> list[Machine | Timing]:
    try:
        return [
            msgspec.json.decode(line, type=Machine | Timing) for line in (folder / TIMINGS).read_bytes().splitlines()
        ]
    except (OSError, msgspec.MsgspecError) as error:
        raise UsageError(f"cannot read {folder / TIMINGS}: {error}") from None


def benchmark_hardware(folder: Path) -> str:
    return next(record.hardware for record in _read(folder) if isinstance(record, Machine))


def read_benchmark(folder: Path) -> list[Row]:
    samples = {record.name: record.samples for record in _read(folder) if isinstance(record, Timing)}
    return [row for rows in (_sweeps, _stress, _through_c, _watch, _host, _device, _commands) for row in rows(samples)]


def _under(samples: Samples, prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): median(values) for name, values in samples.items() if name.startswith(prefix)}


def _sweeps(samples: Samples) -> Iterator[Row]:
    for backend, target in (("gloo", 25), ("nccl", 7), ("rccl", None)):
        if seen := _under(samples, f"sweep.{backend}."):
            name, speedup = f"sweep.{backend}", seen["trials"] * seen["launch"] / seen["whole"]
            yield Row(f"{name}.launch", "one fresh torchrun of a plain script", seen["launch"], "s")
            yield Row(f"{name}.whole", f"the {seen['trials']:.0f}-trial sweep, whole command", seen["whole"], "s")
            yield Row(name, "the sweep against fresh launches", speedup, "x", target, at_most=False)


_PROGRAMS = {"small": "small calls on separate buffers", "large": "large ones", "mix": "the default mix"}


def _stress(samples: Samples) -> Iterator[Row]:
    for backend, sizes in product(("gloo", "nccl", "rccl"), _PROGRAMS):
        if f"{(name := f'stress.{backend}.{sizes}')}.calls" in samples:
            calls, checked, unchecked = (sum(samples[f"{name}.{what}"]) for what in ("calls", "checked", "unchecked"))
            share, target = 100 * unchecked / checked, 60 if sizes == "mix" else 90
            yield Row(f"{name}.rate", f"stress, {_PROGRAMS[sizes]}", calls / checked, "calls/s")
            yield Row(name, "the same, against those programs unchecked", share, "%", target, at_most=False)


def _through_c(samples: Samples) -> Iterator[Row]:
    loops = {
        "small": "loops of small calls",
        "graph": "loops of small calls as graphs",
        "large": "loops of large calls",
    }
    for ranks, (workload, words) in product((2, 4, 8), (_PROGRAMS | loops).items()):
        if f"{(name := f'c.{ranks}.{workload}')}.calls" in samples:
            calls, checked, unchecked = (sum(samples[f"{name}.{what}"]) for what in ("calls", "checked", "unchecked"))
            is_headline, rate = (ranks, workload) == (2, "small"), calls / checked
            yield Row(
                f"{name}.rate", f"{ranks} ranks, {words}", rate, "calls/s", 30_000 if is_headline else None, False
            )
            share, target = 100 * unchecked / checked, 60 if workload == "mix" else 90
            yield Row(name, "against those programs unchecked", share, "%", target, at_most=False)
            if is_headline:
                versus = f"against {_EARLIER_TIMING}, {_NCCL_TESTS_RATE} calls/s"
                yield Row(f"{name}.versus", versus, rate / _NCCL_TESTS_RATE, "x", 35, at_most=False)


def _watch(samples: Samples) -> Iterator[Row]:
    for backend in ("gloo", "nccl", "rccl"):
        if not (seen := _under(samples, f"{(name := f'watch.{backend}')}.")):
            continue
        for kind, words in (("ddp", "DDP"), ("fsdp", "FSDP2")):
            rounds = zip(samples[f"{name}.{kind}.watched"], samples[f"{name}.{kind}.plain"], strict=True)
            added = 100 * median(watched / plain - 1 for watched, plain in rounds)
            yield Row(f"{name}.{kind}.step", f"a transformer's step under {words}", 1e3 * seen[f"{kind}.plain"], "ms")
            yield Row(f"{name}.{kind}", "added by watching every call", added, "%", 10 if backend == "gloo" else 3)
        added = seen["small.watched.host"] - seen["small.plain.host"]
        yield Row(f"{name}.small.plain", "an all_reduce of 1 KiB", 1e6 * seen["small.plain"], "us")
        yield Row(f"{name}.small", "CPU time that watching adds to the caller's", 1e6 * added, "us")
        for dtype in ("float32", "bfloat16"):
            share, target = 100 * seen["digest.copy"] / 2 / seen[f"digest.{dtype}"], None if backend == "gloo" else 85
            yield Row(f"{name}.{dtype}.rate", f"a digest of {dtype}", 2**28 / seen[f"digest.{dtype}"] / 1e9, "GB/s")
            yield Row(f"{name}.{dtype}", "against the memory's bandwidth", share, "%", target, at_most=False)


def _host(samples: Samples) -> Iterator[Row]:
    if seen := _under(samples, "host."):
        yield Row("host.copy", "plain copy of 256 MiB, one core", 2**28 / seen["copy"] / 1e9, "GB/s")
        for step in ("fill", "check"):
            yield Row(
                f"host.{step}", f"{step} of 256 MiB, against that copy", 100 * seen["copy"] / seen[step], "%", 50, False
            )
        yield Row("host.memory", "extra memory for a case of 2 GiB", seen["memory"] / 2**20, "MiB", 64)
    if "small" in samples:
        yield Row("small", "our time per small case, median", median(samples["small"]) * 1e6, "us", 150)


def _device(samples: Samples) -> Iterator[Row]:
    if not (seen := _under(samples, "device.")):
        return
    # A copy reads and writes; a fill or a check does one of the two.
    yield Row("device.copy", "plain copy of 1 GiB, bytes read and written", 2**31 / seen["copy"] / 1e9, "GB/s")
    for step in ("fill", "check"):
        for placement in ("aligned", "unaligned"):
            share = 100 * seen["copy"] / 2 / max(_under(samples, f"device.{step}.{placement}.").values())
            yield Row(
                f"device.{step}.{placement}", f"{step} of 1 GiB, {placement}, slowest dtype", share, "%", 85, False
            )
    for kind, theirs in _NCCL_TESTS_MS.items():
        ours = 1e3 * max(_under(samples, f"device.case.{kind}.").values())
        what = "move" if kind == "move" else f"{kind.removeprefix('sum.')} sum at 8 ranks"
        yield Row(
            f"device.case.{kind}", f"all our work around a 1 GiB {what}", ours, "ms", 2 if kind == "move" else 2.6
        )
        yield Row(
            f"device.versus.{kind}",
            f"the same, against {_EARLIER_TIMING}, {theirs} ms",
            theirs / ours,
            "x",
            10,
            False,
        )
    yield Row("device.staged", "check of 1 GiB through the host, without Triton", 2**30 / seen["staged"] / 1e9, "GB/s")
    yield Row("device.memory", "extra device memory for a case of 2 GiB", seen["memory"] / 2**20, "MiB", 64)


def _commands(samples: Samples) -> Iterator[Row]:
    if seen := _under(samples, "command."):
        yield Row("command.help", "--help", seen["help"], "s", 0.3)
        yield Row("command.bad_plan", "an error in a plan", seen["bad_plan"], "s", 0.3)
    if seen := _under(samples, "report."):
        yield Row("report.usual", "report on 135 trials", seen["usual"], "s", 1)
        yield Row("report.quarter", "report on 250,000 case results", seen["quarter"], "s")
        yield Row("report.million", "report on 1,000,000 case results", seen["million"], "s", 10)
        yield Row("report.memory", "its peak memory", seen["memory"] / 1e6, "MB", 1000)
    for command in ("report", "bundle"):
        if seen := _under(samples, f"findings.{command}."):
            yield Row(f"findings.{command}", f"{command} on a million findings", seen["seconds"], "s", 30)
            yield Row(f"findings.{command}.memory", "its peak memory", seen["memory"] / 1e6, "MB", 500)
    for name, seconds in _under(samples, "suite.").items():
        suite, _, nproc = name.partition(".")
        target = {"standard.2": 30, "selftest.2": 60}.get(name)
        yield Row(f"suite.{name}", f"{suite}, {nproc} ranks, whole command", seconds, "s", target)
    for nproc, seconds in _under(samples, "preflight.").items():
        yield Row(f"preflight.{nproc}", f"check(group), {nproc} ranks, first call", seconds, "s", 1)
