"""The rank or link at fault is named, and no other."""

from contextlib import closing

import pytest

from collective_truth.analysis.result import Finding
from collective_truth.analysis.suspects import find_suspects
from collective_truth.analysis.verdict import load
from collective_truth.conductor.choice import Stack, choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.sweep import Sweep, pair_rounds, stage_rounds
from collective_truth.evidence.folder import JOURNAL, RANKS, Appender, claim, new_header, now, rank_file
from collective_truth.plan.request import Request
from collective_truth.records.common import Node
from collective_truth.records.run import Began, End, Found, Opened, Software, Start, Tally
from collective_truth.records.spans import to_spans
from collective_truth.records.trial import Probed
from collective_truth.report.formats import FORMATS

GATHER, SUM = "all_gather.list/float32/n=64", "all_reduce/int32/n=64/op=sum"


def named(result):
    return [(suspect.sender, suspect.receiver) for suspect in result.suspects.named]


@pytest.fixture(scope="module")
def among_eight(tmp_path_factory):
    with local_cluster(8) as cluster:
        stack = choose_stack(cluster, Request(backends=("gloo",)))

        def run(fault, case):
            plan = Request(repeats=1, cases=(case,), inject=(fault,)).resolve("gloo", "cpu", 8)
            return Sweep(cluster, stack, plan, Progress()).run(tmp_path_factory.mktemp("run"))

        yield run


@pytest.mark.parametrize(
    ("fault", "case", "culprit"),
    [
        ("bad-sender@5", GATHER, (5, None)),
        ("bad-sender@0", SUM, (0, None)),  # every rank's sum is wrong, and no slot says whose share it was
        ("bad-receiver@3", GATHER, (None, 3)),
        ("bad-link@6:from=2", GATHER, (2, 6)),
    ],
)
def test_among_eight_real_ranks(among_eight, fault, case, culprit):
    result = among_eight(fault, case)
    assert (result.verdict, result.doubts) == ("corrupt", [])
    assert (named(result), result.suspects.confirmed) == ([culprit], True)
    assert result.suspects.hosts == [result.nodes[0].name]
    assert ("by sender (rows) and receiver (columns)" in FORMATS["text"]([result])) == (case == GATHER)


# A fault here says, of one rank in a group, whose slots it received wrong.


def bad_sender(culprit):
    return lambda me, group: [culprit] if culprit in group and me != culprit else []


def bad_receiver(culprit):
    return lambda me, group: [rank for rank in group if rank != me] if me == culprit else []


def bad_link(sender, receiver):
    return lambda me, group: [sender] if me == receiver and sender in group else []


def bad_link_in_ring(sender, receiver):
    """A ring goes round in an order of the library's choosing, and passes on whatever crossed the link."""

    def wrong_slots(me, group):
        if sender not in group or receiver not in group:
            return []
        ring = [receiver, *(rank for rank in group if rank not in (sender, receiver)), sender]
        return ring[ring.index(me) + 1 :]

    return wrong_slots


def bad_node(number):
    """All that leaves it is wrong."""
    return lambda me, group: [rank for rank in group if rank // 8 == number != me // 8]


def bad_software(me, group):
    return [rank for rank in group if rank != me]


def write_launches(folder, name, role, groups, fault):
    for number, group in enumerate(groups):
        launch = f"0.{name}-{number}"
        sources = {rank: fault(rank, group) for rank in group}
        total = sum(map(bool, sources.values()))
        for rank, wrong in sources.items():
            with closing(Appender(rank_file(folder, RANKS, rank, "jsonl"))) as file:
                file.record(Start(launch, role, "default", 0, 0, to_spans(group)))
                if wrong:
                    file.record(Found(launch=launch, case=GATHER, kinds=("zeroed",), summary="", sources=tuple(wrong)))
                file.record(Software(launch))
                file.record(Tally(launch=launch, sent=int(bool(wrong)), total=total, nonces_agree=True))
                cases = {"passed": [], "wrong" if wrong else "passed": [(0, 1)]}
                file.record(End(launch=launch, outcome="finished", **cases, bytes=256, seconds=1, logs={}))


def synthetic_run(folder, fault, nodes=64, staged=True):
    """Eight ranks on each node. The groups are those that a real run would choose after its trial."""
    world = 8 * nodes
    header = new_header(Request(repeats=1, cases=(GATHER,)).resolve("gloo", "cpu", world))
    claim(folder, header)
    described = [
        {
            "name": f"node{number:02d}",
            "ranks": list(range(8 * number, 8 * number + 8)),
            "devices": list(range(8)),
            "fingerprint": {"host.name": f"node{number:02d}", "library.sha256": "odd" if number == 41 else "usual"},
        }
        for number in range(nodes)
    ]
    with closing(Appender(folder / JOURNAL)) as journal:
        journal.record(Began(0, now(), False, [Node(**node) for node in described]))
    for rank in range(world):
        with closing(Appender(rank_file(folder, RANKS, rank, "jsonl"))) as file:
            file.record(Opened(header.run, rank, 0, {}))
    write_launches(folder, "trial", "trial", [range(world)], fault)
    for number, groups in enumerate(stage_rounds(load(folder)) if staged else ()):
        write_launches(folder, number, "stage", groups, fault)
    return load(folder)


@pytest.mark.parametrize(
    ("fault", "culprit", "words"),
    [
        (bad_sender(333), (333, None), "sender rank 333 (node41, device 5)"),
        (bad_receiver(0), (None, 0), "receiver rank 0 (node00, device 0)"),
        (bad_link(100, 411), (100, 411), "link rank 100 (node12, device 4) -> rank 411 (node51, device 3)"),
        (bad_link_in_ring(400, 17), (400, 17), "link rank 400 (node50, device 0) -> rank 17 (node02, device 1)"),
    ],
    ids=["sender", "receiver", "link", "link in a ring"],
)
def test_among_512_ranks(tmp_path, fault, culprit, words):
    result = synthetic_run(tmp_path, fault)
    assert (named(result), result.suspects.confirmed) == ([culprit], True)
    report = FORMATS["text"]([result])
    hosts = sorted(f"node{rank // 8:02d}" for rank in culprit if rank is not None)
    assert f"{words}, confirmed in groups of two" in report
    assert ",".join(hosts) in map(str.strip, report.splitlines())
    assert "63 nodes are alike." in report
    assert "node41 has another library.sha256 (odd, not usual)." in report


def test_with_one_visible_gpu_for_each_task_the_bus_address_names_it(cluster):
    answers = [Probed("cuda", [0], [identity], {}, []) for identity in ("a/0/59/0", "b/0/175/0", "c/None/None/None")]
    (node,) = Stack("nccl", "cuda", answers).nodes(cluster, 3)
    assert node.buses == ["0000:3b:00", "0000:af:00", ""]
    node.name = "node00"
    findings = [Finding("default", 0, rank, GATHER, ("zeroed",), "", sources=(1,)) for rank in (0, 2)]
    (suspect,) = find_suspects(findings, [], [node], 3).named
    assert suspect.description == "sender rank 1 (node00, device 0 at PCI 0000:af:00)"


def test_a_node_with_a_bad_adapter_is_the_only_host_listed(tmp_path):
    result = synthetic_run(tmp_path, bad_node(3), nodes=8)
    assert (result.suspects.hosts, result.suspects.notes) == (["node03"], ())


def test_a_node_that_is_wrong_alone_needs_no_network(tmp_path):
    result = synthetic_run(tmp_path, bad_link(9, 12), nodes=3)
    assert result.suspects.notes == ("node01 is wrong on its own, with no network.",)


def test_without_stages_a_suspect_is_unconfirmed(tmp_path):
    result = synthetic_run(tmp_path, bad_sender(4), nodes=2, staged=False)
    assert (named(result), result.suspects.confirmed) == ([(4, None)], False)


@pytest.mark.parametrize(("fault", "staged"), [(bad_software, True), (bad_link_in_ring(3, 9), False)])
def test_widespread_damage_names_nobody(tmp_path, fault, staged):
    result = synthetic_run(tmp_path, fault, nodes=4, staged=staged)
    assert (named(result), result.suspects.hosts) == ([], [])
    assert "widespread" in result.suspects.notes[-1]


@pytest.mark.parametrize("world", range(3, 13))
def test_in_a_small_run_every_pair_meets_once(world):
    rounds = list(pair_rounds(world, []))
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)
    met = sorted(pair for pairs in rounds for pair in pairs)
    assert met == [(a, b) for a in range(world) for b in range(a + 1, world)]
