"""`inspect` names ranks whose calls do not fit together, and accuses no healthy job."""

import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collective_truth.errors import UsageError
from collective_truth.inspect.verdict import as_json, as_text, inspect_text


def call(pid, op_count, count=8, name="AllReduce", dtype=7, op=0, root=0, comm="0xa0", ranks=3):
    return (
        f"node:{pid}:{pid} [0] NCCL INFO {name}: opCount {op_count:x} sendbuff 0x7f00 recvbuff 0x7f00 count {count} "
        f"datatype {dtype} op {op} root {root} comm {comm} [nranks={ranks}] stream 0x55\n"
    )


def joins(pid, rank, comm="0xa0", ranks=3, origin="commId 0xfeed "):
    return (
        f"node:{pid}:99 [0] NCCL INFO ncclCommInitRank comm {comm} rank {rank} nranks {ranks} cudaDev 0 nvmlDev 0 "
        f"busId 1000 {origin}- Init COMPLETE\n"
    )


START = "".join(joins(10 + rank, rank) for rank in range(3))


def mismatches(log):
    return json.loads(as_json(inspect_text(log)))["mismatches"]


def calls(pid, op_counts, counts, **options):
    return "".join(call(pid, op_count, count, **options) for op_count, count in zip(op_counts, counts, strict=True))


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"count": 9}, "all_reduce of 9 float32, sum"),
        ({"dtype": 2}, "all_reduce of 8 int32, sum"),
        ({"op": 2}, "all_reduce of 8 float32, max"),
        ({"name": "Broadcast", "root": 1}, "broadcast of 32 bytes, root 1"),
    ],
)
def test_the_rank_that_differs_is_named_first(odd, words):
    log = START + "".join(call(pid, 0, 4) for pid in (10, 11, 12)) + call(10, 1) + call(11, 1, **odd) + call(12, 1)
    (found,) = mismatches(log)
    assert found["op_count"] == "1"
    assert list(found["calls"].items()) == [
        (words, ["rank 1 (node:11)"]),
        ("all_reduce of 8 float32, sum", ["rank 0 (node:10)", "rank 2 (node:12)"]),
    ]
    assert f"rank 1 (node:11): {words}" in as_text(inspect_text(log))


def pair(first, second, **options):
    return calls(10, *first, ranks=2, **options) + calls(11, *second, ranks=2, **options)


def split(pid, rank, colour):
    return joins(pid, rank, "0xb0", 2, f"parent 0xa0 splitCount 1 color {colour} key {rank} ")


TWO = joins(10, 0, ranks=2) + joins(11, 1, ranks=2)
FOUR = "".join(joins(10 + rank, rank, ranks=4) for rank in range(4))
UNLIKE = ([0, 1], [4, 8]), ([0, 1], [4, 9])
MISMATCHED = {
    "an excerpt of one line each": pair(([0x1F], [8]), ([0x1F], [9])),
    "a skipped call": pair(([5, 6, 7], [1, 2, 3]), ([5, 6, 7], [1, 3, 4])),
    "a count that stays at 0": TWO + pair(([0, 0, 0], [1, 2, 3]), ([0, 0, 0], [1, 9, 3])),
    "a split communicator": FOUR + split(10, 0, 5) + split(11, 1, 5) + pair(*UNLIKE, comm="0xb0"),
}
HEALTHY = {
    "two colours of a split": FOUR + split(10, 0, 5) + split(11, 1, 6) + pair(*UNLIKE, comm="0xb0"),
    "two groups of one size": pair(*UNLIKE) + calls(12, *UNLIKE[0], ranks=2) + calls(13, *UNLIKE[1], ranks=2),
    "two ids": joins(10, 0, ranks=2) + joins(11, 1, ranks=2, origin="commId 0xbeef ") + pair(*UNLIKE),
    "an address used again": TWO
    + pair(([0], [4]), ([0], [4]))
    + joins(10, 0, ranks=2, origin="commId 0x2 ")
    + call(10, 0),
    "counts of unlike pace": TWO + pair(([0, 2, 4], [1, 2, 3]), ([0, 1, 2], [1, 2, 3])),
    "a count that came late": TWO + pair(([0, 1, 2, 3], [1, 2, 3, 4]), ([0, 0, 1, 2], [1, 2, 3, 4])),
    "counts that had drifted": pair(([5, 6, 7], [1, 2, 3]), ([4, 5, 6], [1, 2, 3])),
    "the end of a log that counts nothing": pair(([0, 0], [1, 2]), ([0, 0], [2, 3])),
    "messages": TWO + call(10, 0, name="Send", root=1, ranks=2) + call(11, 0, name="Recv", ranks=2),
    "a message before the first collective": START
    + call(10, 0, name="Send", root=1)
    + call(11, 0, name="Recv")
    + "".join(calls(pid, range(first, first + 3), [1, 2, 3]) for pid, first in ((10, 1), (11, 1), (12, 0))),
    "one process of each node": pair(*UNLIKE) + call(10, 0, comm="0xb0", ranks=4) + call(11, 0, comm="0xb0", ranks=4),
    "the start and the end of a log that counts nothing": TWO + pair(([0, 0, 0], [6, 7, 8]), ([0, 0, 0], [7, 8, 9])),
    "the same bytes": TWO + call(10, 0, 8, "AllGather", ranks=2) + call(11, 0, 32, "AllGather", dtype=0, ranks=2),
    "handles of an op": TWO + call(10, 0, op=77, ranks=2) + call(11, 0, op=78, ranks=2),
}


@pytest.mark.parametrize("name", [*MISMATCHED, *HEALTHY])
def test_only_true_mismatches_are_named(name):
    assert len(mismatches((MISMATCHED | HEALTHY)[name])) == (name in MISMATCHED)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=8), st.data())
def test_ranks_that_make_the_same_calls_are_never_accused_however_they_count(counts, data):
    log = START
    for pid in (10, 11, 12):
        op_count = data.draw(st.integers(0, 1))
        for count in counts[: data.draw(st.integers(0, len(counts)))]:
            log += call(pid, op_count, count)
            op_count += data.draw(st.integers(0, 2))
    assert mismatches(log) == []


@pytest.mark.parametrize("saved", [json.dumps, lambda dump: pickle.dumps(dump).decode(errors="replace")])
def test_a_flight_recorders_dump_is_sent_on(saved):
    with pytest.raises(UsageError, match="stress --like"):
        inspect_text(saved({"entries": [{"profiling_name": "nccl:all_reduce"}]}))
