"""Verdicts on nccl-tests and rccl-tests output, and the `inspect` command."""

import json

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from collective_truth.cli.evidence import inspect
from collective_truth.errors import UsageError
from collective_truth.inspect.verdict import as_json, as_text, inspect_text

HOST = "3fa9c0de"  # a container's name: it starts with a digit
DEBUG_LINE = f"{HOST}:7:9 [1] NCCL INFO Channel 00 : 1[1] -> 0[0] via SHM/direct\n"
NEW = "redop root time algbw busbw #wrong time algbw busbw #wrong"
OLD = "redop time algbw busbw error time algbw busbw error"


def row(size, out_of_place="0", in_place="0", start="sum -1", between=""):
    groups = [f"  12.50  3.20  3.20 {check:>6}" for check in (out_of_place, in_place)]
    return between.join([f"{size:12} {size // 4:12}  float {start}", *groups]) + "\n"


def output(*rows, ranks=2, validation=1, columns=NEW, footer="0 OK"):
    lines = [
        "# Collective test starting: all_reduce_perf",
        f"# nThread 1 nGpus 1 minBytes 8 maxBytes 64 step: 2(factor) iters: 20 validation: {validation}",
        *(f"#  Rank {rank:2} Group  0 Pid 7 on {HOST} device {rank} [0x01] Some GPU" for rank in range(ranks)),
        f"#   size   count   type   {columns}",
    ]
    return "\n".join(lines) + "\n" + "".join(rows) + (f"# Out of bounds values : {footer}\n" if footer else "")


def nccl_json(nwrong, ranks=2, validation=1, finished=True):
    placements = {"out_of_place": {"bus_bw": 3.2, "nwrong": nwrong}, "in_place": {"bus_bw": 3.2, "nwrong": None}}
    document = {
        "nccl_version": 22809,
        "config": {"validation": validation, "devices": [{"rank": rank, "group": 0} for rank in range(ranks)]},
        "results": [{"size": 64, **placements}],
    }
    footer = {"out_of_bounds": {"count": int(bool(nwrong)), "okay": "false" if nwrong else "true"}}
    return json.dumps(document | footer if finished else document)


def rccl_record(wrong, gpus=2):
    return json.dumps({"name": "AllReduce", "gpus": gpus, "size": 64, "busBw": 3.2, "wrong": wrong})


def old_row(size, *errors):
    return row(size, *errors, start="sum")


TIMINGS = "  11.00  14.00  14.00  5.00"
PER_ITERATION = "redop root" + " time algbw busbw #wrong i_min i_max i_p99 i_cv%" * 2 + " timestamp"

CLEAN = {
    "plain": output(row(8), row(64)),
    "two runs": output(row(8)) * 2,
    "in-place not checked": output(row(8, "0", "N/A")),
    "root 3": output(row(8, start="none 3")),
    "slow, not wrong": output(row(8)) + "# Avg bus bandwidth : 3.2 FAILED\n",
    "old rounding error": output(old_row(8, "2e-07", "0e+00"), columns=OLD),
    "old uncounted in-place error": output(old_row(8, "0e+00", "1e+00"), columns=OLD),
    "per-iteration": output(
        f"8 2 float sum -1{f' 1.0 2.0 2.0 0{TIMINGS}' * 2} 2026-01-02 03:04:05\n", columns=PER_ITERATION
    ),
    "one placement": output("8 2 half sum -1 1.0 2.0 2.0 0\n", columns="redop root time algbw busbw #wrong"),
    "algorithm columns": output(row(8).replace("\n", " RING LL 4\n"), columns=f"{NEW} algo proto nchannels"),
    "debug lines inside a row": output(row(8, between=DEBUG_LINE * 2), row(64)),
    "mpirun tags inside a row": output(row(8, between="[1,0]<stdout>:")),
    "json": nccl_json(0.0),
    "rccl json": f"[\n{rccl_record('0')}\n]",
}
CORRUPT = {
    "in-place only": output(row(8), row(64, "0", "3"), footer="1 FAILED"),
    "scientific": output(row(64, "2.5e+08"), footer="1 FAILED"),
    "despite the footer": output(row(64, "1")),
    "with one rank": output(row(64, "1"), ranks=1, footer="1 FAILED"),
    "then killed in mid-row": output("64 16 float sum -1 1.0 2.0 2.0 5", footer=""),
    "in the first of two runs": output(row(64, "1"), footer="1 FAILED") + output(row(8)),
    "excerpt": row(8) + row(64, "7"),
    "two rows on a line": output(row(8).rstrip(), row(64, "7")),
    "row after a debug line": output(DEBUG_LINE.rstrip(), row(64, "7")),
    "debug lines inside a row": output(row(8, between=DEBUG_LINE), row(64, "0", "2", between=DEBUG_LINE)),
    "old": output(old_row(8, "1e-07", "1e-07"), old_row(64, "0e+00", "4e+00"), columns=OLD, footer="1 FAILED"),
    "old, then killed": output(old_row(64, "3e-01", "0e+00"), columns=OLD, footer=""),
    "json": nccl_json(3.0),
    "json cut short": nccl_json(3.0)[:-70],
    "rccl json lines": f"{rccl_record('0')}\n{rccl_record('9')}\n",
}
INCONCLUSIVE = {
    "validation was off": output(row(8), validation=0),
    "no data rows": output(),
    "no row that holds data": output(row(0), row(8, "N/A", "N/A")),
    "reached its end": output(row(8), footer=""),
    "only one rank": output(row(8), ranks=1),
    "run 2 of 2": output(row(8)) + output(),
    "garbled": output(row(8), "64 16 float sum -1 1.0 2.0\n"),
    "Test NCCL failure": output(row(8), f"{HOST}: Test NCCL failure common.cu:1 'internal error'\n"),
    "Test CUDA failure": "node: Test CUDA failure common.cu:1 'no device'\n",
    "Segmentation fault": output(row(8)) + "Segmentation fault\n",
    "exited on signal": output("8 2 float sum -1\nrank 1 of 2 with PID 77 exited on signal 9 1 2 3\n", footer=""),
    "one rank, so": nccl_json(0.0, ranks=1),
    "was off": nccl_json(None, validation=0),
    "its end": nccl_json(0.0, finished=False),
    "cut short": nccl_json(0.0)[:-1],
    "malformed": nccl_json(-1),
    "run reached": rccl_record("0"),
    "was only one": f"[{rccl_record('0', gpus=1)}]",
}
SAVED_AS = {
    "as is": lambda text: text,
    "srun": lambda text: "".join(f" 0: {line}\r\n" for line in text.splitlines()),
    "epoch": lambda text: "".join(f"1767323045.25 {line}\n" for line in text.splitlines()),
    "colour": lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
}


def forms(samples):
    """JSON goes to a file of its own, so no launcher touches it."""
    return [
        pytest.param(name, save(text), id=f"{name}, {how}")
        for name, text in samples.items()
        for how, save in SAVED_AS.items()
        if how == "as is" or "{" not in text
    ]


@pytest.mark.parametrize(("name", "text"), forms(CLEAN))
def test_clean(name, text):
    inspection = inspect_text(text)
    assert (inspection.verdict, inspection.wrong_sizes) == ("clean", ()), inspection.reasons


@pytest.mark.parametrize(("name", "text"), forms(CORRUPT))
def test_corrupt_with_the_size_named(name, text):
    inspection = inspect_text(text)
    assert (inspection.verdict, inspection.wrong_sizes) == ("corrupt", (64,)), inspection.reasons


@pytest.mark.parametrize(("reason", "text"), forms(INCONCLUSIVE))
def test_inconclusive_with_the_reason(reason, text):
    inspection = inspect_text(text)
    assert inspection.verdict == "inconclusive"
    assert reason in inspection.reasons[0]


def test_failed_summary_is_enough():
    assert inspect_text(output(row(8), footer="2 FAILED")).verdict == "corrupt"


@pytest.mark.parametrize(
    ("text", "library"),
    [
        (nccl_json(0.0), "NCCL"),
        ("# nccl-tests version 2.19.6 nccl-headers=22707 nccl-library=22809\n" + CLEAN["plain"], "NCCL"),
        ("# rccl-tests version 2.19.6 rccl-headers=22707 rccl-library=22809\n" + CLEAN["plain"], "RCCL"),
    ],
)
def test_version_without_a_debug_log(text, library):
    inspection = inspect_text(text)
    assert (inspection.observed.library, inspection.observed.version, inspection.verdict) == (
        library,
        "2.28.9",
        "clean",
    )


def verdict_of(text):
    inspection = inspect_text(text)
    if inspection is None:
        return None
    assert json.loads(as_json(inspection))["verdict"] == inspection.verdict
    assert "\x1b" not in as_text(inspection)
    return inspection.verdict


@pytest.mark.parametrize("name", ["plain", "debug lines inside a row", "old rounding error", "json", "rccl json"])
def test_a_clean_run_cut_short_is_neither_clean_nor_corrupt(name):
    text = CLEAN[name].rstrip()
    assert {verdict_of(text[:length]) for length in range(len(text))} <= {None, "inconclusive"}


SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
LINES = sorted({line for text in (*CLEAN.values(), *INCONCLUSIVE.values()) for line in text.splitlines(keepends=True)})
NOISE = st.lists(st.one_of(st.sampled_from(LINES), st.text(max_size=12)), max_size=8).map("".join)


@SEEDED
@given(NOISE, st.sampled_from(sorted(CORRUPT.values())), NOISE)
def test_nothing_around_a_corrupt_run_makes_it_clean(before, corrupt, after):
    assert verdict_of(f"{before}\n{corrupt}\n{after}") in ("corrupt", "inconclusive")


@SEEDED
@given(st.sampled_from([CORRUPT["in-place only"], CORRUPT["old"], CORRUPT["json"]]), st.data())
def test_damage_in_one_place_never_makes_a_corrupt_run_clean(text, data):
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 20))
    assert verdict_of(text[:start] + data.draw(st.text(max_size=6)) + text[end:]) != "clean"


def invoke(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.mark.parametrize(
    ("text", "verdict", "code"),
    [
        (CLEAN["plain"], "clean", 0),
        (CORRUPT["json"], "corrupt", 1),
        (output(), "inconclusive", 3),
        (DEBUG_LINE, None, 0),
    ],
)
def test_command_exit_code_and_json(tmp_path, text, verdict, code):
    log = tmp_path / "saved.log"
    log.write_bytes(b"\xff\n" + text.encode())
    result = invoke(log, "--format", "json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["verdict"], document["channels"]) == (code, verdict, None)
    assert document["transports"] == (["SHM"] if text == DEBUG_LINE else None)


def test_command_text(tmp_path):
    log = tmp_path / "saved.log"
    used = "n:1:1 [0] NCCL INFO AllReduce: {} Bytes -> Algo RING proto LL channel{{Lo..Hi}}={{0..0}}\n"
    log.write_text(used.format(8) + used.format(64) + CORRUPT["in-place only"])
    shown = invoke(log).stdout
    assert "AllReduce RING LL on 1 channel: 8 to 64 bytes" in shown
    assert "wrong sizes  64 bytes" in shown


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", [], "cannot read"),
        (".", [], "cannot read"),
        ("notes", [], "holds no"),
        ("notes", ["--format", "xml"], "xml"),
    ],
)
def test_command_refuses_bad_input(tmp_path, name, options, message):
    (tmp_path / "notes").write_text("ALL CORRECT\n")
    error = invoke(tmp_path / name, *options).exception
    assert isinstance(error, UsageError)
    assert message in str(error)
