"""The readers of NCCL, RCCL and FlagCX debug logs, on samples written for these tests."""

import subprocess
import sys
import time

import pytest

from collective_truth.backends.base import Observed, Tuning
from collective_truth.backends.flagcx import read_flagcx_log
from collective_truth.backends.log_text import MAX_WARNINGS
from collective_truth.backends.nccl_log import read_nccl_log
from collective_truth.inspect.verdict import inspect_text


def info(*messages, library="NCCL"):
    return "".join(f"node7:41:42 [0] {library} INFO {message}\n" for message in messages)


def warn(message, library="NCCL"):
    return f"\n[2026-01-02 03:04:05] node7:41:42 [0] init.cc:10 {library} WARN {message}\n"


def summary(channels):
    return f"{channels} coll channels, 0 nvls channels, 32 p2p channels, 2 p2p channels per peer"


NCCL_LOG = info(
    "NCCL version 2.30.7+cuda13.0",
    "NCCL git version main 0a1b2c3",
    "Using network IB",
    "Channel 00/06 : 0 1",
    summary(6),
    "Channel 05/1 : 0[0] -> 1[1] via P2P/CUMEM/read",
    "AllReduce: 4096 Bytes -> Algo RING proto LL channel{Lo..Hi}={2..4}",
)


def test_nccl_log():
    assert read_nccl_log(NCCL_LOG) == Observed(
        library="NCCL",
        version="2.30.7",
        build="0a1b2c3",
        channels=6,
        transports=("P2P",),
        tuning=(Tuning("AllReduce", 4096, "RING", "LL", 3),),
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda log: "".join(f" 3: {line}\r\n" for line in log.splitlines()),
        lambda log: "".join(f"2026-01-02T03:04:05Z [1,0]<stdout>:{line}\n" for line in log.splitlines()),
        lambda log: log.replace("INFO", "\x1b[1;32mINFO\x1b[0m"),
        lambda log: log.replace("\n", ""),
        lambda log: log * 3,
        lambda log: log.replace(" ", "\xa0"),
    ],
    ids=["srun", "mpirun", "colour", "one line", "three ranks", "web page"],
)
def test_the_way_a_log_was_saved_changes_nothing(saved):
    assert read_nccl_log(saved(NCCL_LOG)) == read_nccl_log(NCCL_LOG)


def test_silence_says_nothing():
    assert read_nccl_log("") == read_flagcx_log("hello\n") == Observed()


@pytest.mark.parametrize(
    ("text", "identity"),
    [
        (info("RCCL version : 2.27.7-release/rocm-rel-7.1:abc1234"), ("RCCL", "2.27.7", "abc1234")),
        ("RCCL version 2.18.6+hip6.1 HEAD:1234abc+\n", ("RCCL", "2.18.6", "1234abc+")),
        (info("RCCL version : 2.26.6-Unknown"), ("RCCL", "2.26.6", None)),
        (info("Channel 00 : 0[a3000] -> 1[c1000] via SHM/direct/direct comm 0x1f nRanks 02"), ("RCCL", None, None)),
        (info("ROCr version 1.1") + "NCCL error in: x.cpp:1, NCCL version 2.22.3\n", ("RCCL", "2.22.3", None)),
        (info("NCCL version 2.26.6+cudaCUDA_MAJOR.CUDA_MINOR"), ("NCCL", "2.26.6", None)),
    ],
)
def test_identity(text, identity):
    observed = read_nccl_log(text)
    assert (observed.library, observed.version, observed.build) == identity


@pytest.mark.parametrize(
    ("messages", "channels"),
    [
        (["comm:0x1, nRanks:2, nNodes:1, coll channels:12 collnet channels:12, nvls channels:0, p2p channels:4"], 12),
        (["Channel 01/04 :    0   1"], 4),
        (["Channel 07/1 : 0[0] -> 1[1] via P2P/IPC", "Pattern 4, crossNic 0, nChannels 1, bw 24"], None),
        # Rank 1's log comes first, and rank 1 leads a later, smaller communicator.
        ([summary(8), "Channel 00/64 : 0", summary(64), "Channel 00/08 : 0 1", summary(8)], 8),
    ],
)
def test_channels_are_those_of_the_first_communicator(messages, channels):
    observed = read_nccl_log(info(*messages))
    assert (observed.channels, observed.warnings) == (channels, ())


def test_rings_that_contradict_the_summary_are_reported():
    assert "lists 4 rings" in read_nccl_log(info("Channel 00/04 : 0 1", summary(2))).warnings[0]


def test_transports_come_from_connections_alone():
    log = info(
        "Using network IB",
        "Support Enabled via /proc/kallsyms",
        "Channel 00 : 0[0] -> 1[1] via SHM/direct",
        "Channel 00/0 : 1[c6000] -> 2[1b000] [send] via NET/AWS Libfabric/0(1)/GDRDMA",
    )
    assert read_nccl_log(log).transports == ("NET/AWS Libfabric", "SHM")


def test_tuning_in_every_format():
    log = info(
        "64 Bytes -> Algo 0 proto 2 time 7.5",
        "Broadcast: 8 Bytes -> Algo 1 proto 1 time 7.5",
        "AllGather [Symmetric]: 32 Bytes -> Kernel AllGather_LL nchannels 2 nthreads 512 nWorks 1",
        "AlltoAll [Copy Engine]: 16 Bytes -> cudaMemcpyAsync",
    )
    assert read_nccl_log(log).tuning == (
        Tuning("", 64, "TREE", "SIMPLE", 0),
        Tuning("AllGather", 32, "SYMMETRIC", "AllGather_LL", 2),
        Tuning("AlltoAll", 16, "COPY_ENGINE", "", 0),
        Tuning("Broadcast", 8, "RING", "LL128", 0),
    )


def test_ignored_settings_are_told_from_accepted_ones():
    log = info("NCCL_MAX_NCHANNELS set by environment to 99.", "Invalid value big for NCCL_BUFFSIZE, using default -2.")
    log += warn("NCCL_MIN_NCHANNELS set by environment is ignored due to less than 8 GPUs.")
    assert read_nccl_log(log).ignored == ("NCCL_BUFFSIZE", "NCCL_MIN_NCHANNELS")


def test_warnings_are_distinct_bounded_and_printable():
    log = warn("again\a") * 500 + "".join(warn(f"{number} {'x' * 5000}") for number in range(100))
    warnings = read_nccl_log(log).warnings
    assert warnings[0] == "again"
    assert len(set(warnings)) == len(warnings) == MAX_WARNINGS
    assert max(map(len, warnings)) <= 300


FLAGCX_START = ("Intra-node topology: localRank=0 localRanks=4", "cluster 0 c2cSchedule[0] sendCluster 0 recvCluster 0")
PLAN = "Found available plan with communication pattern (count) = (4)"
STAGED = "Flagcx timings - GLOO Reduce: rank 0 nranks 4 total 1ms"


@pytest.mark.parametrize(
    ("messages", "runners"),
    [
        ((), ("homo",)),
        (("Using network IB", STAGED), ("host",)),
        (("Using network IB", "rank = 0, nranks = 4, nclusters = 12, clusterId = 0", PLAN), ("hybrid",)),
        (("Using network IB", "rank = 0, nranks = 4, nclusters = 1, clusterId = 0"), ("uni",)),
        (("Using network IB", PLAN, STAGED), ("host", "hybrid")),
        (("cluster 0 c2cSchedule[1] sendCluster 1 recvCluster 1",), ()),
    ],
)
def test_flagcx_runner(messages, runners):
    observed = read_flagcx_log(info(*FLAGCX_START, *messages, library="FLAGCX") + NCCL_LOG)
    assert (observed.library, observed.version, observed.runners) == ("FlagCX", None, runners)
    assert (observed.inner, observed.channels) == ("NCCL 2.30.7", 6)


def test_a_bypassed_flagcx_is_not_credited():
    observed = read_flagcx_log(info("Bootstrap : Using lo", library="FLAGCX") + NCCL_LOG)
    assert (observed.library, observed.runners, observed.inner) == (None, (), "NCCL 2.30.7")


def test_flagcx_connection_to_itself_is_no_transport():
    log = info(
        *FLAGCX_START,
        "Using network IB",
        "P2P Send setup: rank 2 -> peer 2 channel 0 (same node)",
        "NET Recv setup: rank 2 <- peer 0 channel 0 (different node)",
        library="FLAGCX",
    )
    assert read_flagcx_log(log).transports == ("NET/IB",)


@pytest.mark.parametrize(
    "unit",
    ["1", " ", "1 ", ":1", "\x1b[", "NCCL WARN ", "Invalid value ", "] via NET/", "8 2 float ", '{"nwrong":', "[{"],
)
def test_one_huge_line_is_read_in_linear_time(unit):
    text = "FLAGCX INFO 8 2 float sum -1\n" + unit * (200_000 // len(unit))
    start = time.process_time()
    assert inspect_text(text).verdict == "inconclusive"
    assert time.process_time() - start < 3  # a quadratic reader needs minutes


def test_readers_import_nothing_heavy():
    code = "import sys, collective_truth.inspect.verdict; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip() == "set()"
