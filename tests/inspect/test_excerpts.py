"""A pasted excerpt: a fact counts from any line that states it, and no line's absence counts."""

import pytest

from collective_truth.backends.base import Tuning
from collective_truth.inspect.verdict import as_text, inspect_text

INFO = "box:40:41 [1] NCCL INFO "
COLUMNS = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
END = "# Out of bounds values : 0 OK"
TREE = " [{}] -1/-1/-1->1->0"


def read(*lines):
    return inspect_text("\r\n".join(lines) + "\r\n")


def device(rank, group=0):
    return f"#  Rank {rank:2} Group {group:2} Pid 88 on box device 3 [0x4a] Card"


def row(busbw="5.00", more=""):
    return f"2048 1024 half sum -1 8.1 5.00 {busbw} 0 8.1 5.00 {busbw} 0{more}"


@pytest.mark.parametrize(
    ("lines", "ranks", "verdict"),
    [
        ([device(23), row()], 24, "clean"),
        ([device(0), row("7.50")], 2, "clean"),
        ([device(0), f"{INFO}comm 0x1 rank 3 nranks 4 cudaDev 3 - Init COMPLETE", row()], 4, "clean"),
        ([device(0), row()], 1, "inconclusive"),
        ([device(0, 0), device(1, 1), device(2, 2), row("0.00")], 1, "inconclusive"),
        ([device(5, 5), row("0.00")], 1, "inconclusive"),
    ],
)
def test_ranks_are_at_least_what_any_line_shows(lines, ranks, verdict):
    inspection = read(*lines, END)
    assert (inspection.runs[0].ranks, inspection.verdict) == (ranks, verdict)
    assert "there was only one" not in inspection.reasons[0]


@pytest.mark.parametrize(
    ("lines", "library", "version"),
    [
        ([f"{INFO}NET/Plugin: no librccl-net.so was found"], "RCCL", None),
        ([f"{INFO}cudaDriverVersion 12040"], "NCCL", None),
        ([f"{INFO}Using network IB"], None, None),
        (["[TP0] sglang is using nccl==2.21.5"], None, "2.21.5"),
        (["Found nccl from library librccl.so.1", "vLLM is using nccl==2.22.3"], "RCCL", "2.22.3"),
        (["box:40:41 [1] 0.5 netSend:9 FLAGCX TRACE posted 8 bytes"], "FlagCX", None),
    ],
)
def test_a_library_is_named_only_by_a_line_that_tells(lines, library, version):
    inspection = read(*lines)
    assert (inspection.observed.library, inspection.observed.version, inspection.verdict) == (library, version, None)
    assert ("NCCL or RCCL" in as_text(inspection)) == (library is None)


def test_the_runner_that_writes_nothing_needs_the_log_from_its_start():
    started = "box:40:41 [1] FLAGCX INFO Intra-node topology: localRank=1 localRanks=2"
    assert read(started).observed.runners == ()
    assert read("box:40:41 [1] FLAGCX INFO Bootstrap : Using eth0", started).observed.runners == ("homo",)


@pytest.mark.parametrize(
    ("ending", "channels"), [("", 6), (" comm 0x2b nRanks 02", 6), (" [6] -1/-", None), (" ...", None)]
)
def test_a_whole_line_of_trees_counts_the_channels(ending, channels):
    assert read(f"{INFO}Trees{''.join(map(TREE.format, range(6)))}{ending}").observed.channels == channels


def test_the_settings_line_of_an_older_rccl_tests():
    inspection = read("# nThreads: 1 nGpus: 4 nRanks: 2 minBytes: 64 iters: 5 validation: 0 ", row(), END)
    assert (inspection.runs[0].ranks, inspection.runs[0].validation, inspection.verdict) == (8, False, "inconclusive")


def test_algorithm_columns_say_how_each_size_was_sent():
    lines = ["# Collective test starting: all_reduce_perf", f"{COLUMNS} algo proto nchannels"]
    inspection = read(*lines, row(more="  TREE  LL128  12"), END)
    assert inspection.observed.tuning == (Tuning("AllReduce", 2048, "TREE", "LL128", 12),)


@pytest.mark.parametrize("ranks", ["4", "4,4,1", "1,4,4,1"], ids=["gpus", "mpi", "mpi with nodes"])
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(("wrong", "verdict"), [("31", "corrupt"), ("0", "inconclusive"), ("N/A", "inconclusive")])
def test_the_csv_of_rccl_tests(ranks, quote, wrong, verdict):
    line = "0,'AllGather',{},{},'half','none',1,9.25,0.44,0.33,'{}'".replace("'", quote).format
    inspection = read(line(ranks, 512, "N/A"), line(ranks, 4096, wrong))
    assert (inspection.verdict, inspection.runs[0].ranks) == (verdict, 4)
    assert inspection.wrong_sizes == ((4096,) if verdict == "corrupt" else ())
