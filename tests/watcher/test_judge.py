"""The judge and the journal, fed by real recorders through a link that has no socket."""

from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT

from collective_truth import load
from collective_truth.records.watch import Watch
from collective_truth.report.formats import BRIEF, FORMATS
from collective_truth.watcher import compare, meeting, pending, tally
from collective_truth.watcher import judge as judging
from collective_truth.watcher.buffers import Buffer, element_of
from collective_truth.watcher.control import Controls
from collective_truth.watcher.journal import Journal
from collective_truth.watcher.pending import PendingCall
from collective_truth.watcher.recorder import Recorder
from collective_truth.watcher.wire import RAISED, Address, Frame, Kind, Membership, Signature, as_json

CPU = torch.device("cpu")
FACTS = {"backend": "gloo"}


class DirectLink:
    is_alive = True

    def __init__(self, judge, rank):
        self.judge, self.rank = judge, rank

    def send(self, kind, payload=b"", subject=0, number=0):
        self.judge.take(self.rank, Frame(kind, subject, number, payload))

    def send_digests(self, kind, pieces, subject, number):
        self.send(kind, b"".join(pieces), subject, number)

    def flush(self):
        pass


class World:
    def __init__(self, ranks=2, facts=FACTS):
        self.judge = judging.Judge(ranks, b"seed", lambda *news: None)
        self.recorders = [Recorder(DirectLink(self.judge, rank), b"seed", 1, None) for rank in range(ranks)]
        self.controls = list(map(Controls, self.recorders))
        for rank, recorder in enumerate(self.recorders):
            self.judge.greet(rank, f"host{rank}")
            recorder.link.send(Kind.FACTS, as_json(facts))

    def sequence(self, rank):
        groups = self.recorders[rank].groups
        group = groups.join("all", "all", "gloo", Membership("", len(self.recorders), rank, False))
        return group, groups.sequence(group)

    def call(self, rank, result=None, reason=None, dtype=torch.float32, has_control=True):
        """Makes one rank's part of a sum of ones."""
        tensors = torch.ones(1, dtype=dtype), torch.tensor([result or len(self.recorders)]).to(dtype)
        inputs, outputs = ([Buffer(tensor, (1,))] for tensor in tensors)
        element, (group, sequence) = element_of(dtype), self.sequence(rank)
        signature = Signature("all_reduce", element.dtype, "sum", None, (1,), (1,), "a.py:1", "cpu", element.size)
        call = PendingCall(self.recorders[rank], group, CPU, "all_reduce")
        call.announced.append(self.recorders[rank].announce(sequence, signature, inputs, outputs))
        call.record_inputs(reason, self.controls[rank].run_if_due if has_control else lambda *_: None)
        call.finish()

    def calls(self, times=1, **how):
        for _ in range(times):
            for rank in range(len(self.recorders)):
                self.call(rank, **how)
        return self

    def end(self):
        for recorder in self.recorders:
            recorder.link.send(Kind.GOODBYE, as_json([False, []]))
        self.judge.finish()
        return self.judge


def result_of(folder, *worlds):
    """The result as it is read back from the folder."""
    journal = Journal(folder / "run", Watch("job", 1, None))
    journal.end(0)
    journal.close([world.end() for world in worlds], 0)
    return load(folder / "run")


@pytest.mark.parametrize(("unchecked", "verdict"), [(2, "clean"), (3, "inconclusive")])
def test_nine_calls_in_ten_must_be_checked(tmp_path, unchecked, verdict):
    world = World().calls(20 - unchecked).calls(unchecked, reason="of a test")
    assert result_of(tmp_path, world).verdict == verdict


def test_a_large_restart_does_not_vouch_for_a_small_one(tmp_path):
    result = result_of(tmp_path, World().calls(50), World().calls(1, reason="of a test"))
    assert result.doubts[0] == "no call was checked in full on the default group after restart 1"


def test_like_restarts_keep_their_findings(tmp_path):
    result = result_of(tmp_path, *(World().calls(result=5.0) for _ in range(4)))
    assert [trial.outcome for trial in result.trials] == ["wrong"] * 4 and result.calls == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool])
def test_the_control_is_caught_for_every_dtype(dtype):
    record = World().calls(dtype=dtype).end().record()
    assert (record.caught, record.missed, record.unproven, record.findings, record.calls) == ([0, 1], [], [], [], 1)


def test_a_control_is_owed_for_each_dtype(tmp_path):
    world = World().calls()
    for rank in (0, 1):
        world.call(rank, dtype=torch.int32, has_control=rank == 0)
    assert result_of(tmp_path, world).doubts == ["there is no control for int32 on cpu from rank 1"]


def counts_as_checked(self, counts, call):
    self._count(counts, call.signatures, None)
    return []


@pytest.mark.parametrize(
    ("owner", "name", "stub"),
    [
        (judging.Judge, "_judge", lambda *_: []),
        (tally.Tally, "judge", counts_as_checked),
        (tally, "compare", lambda *_: compare.Comparison()),
        (compare, "_moved", lambda *_: ()),
        (compare._Sum, "fault_in", lambda *_: None),
        (compare._Sum, "_differs_from_exact", lambda *_: torch.zeros(1, dtype=bool).numpy()),
        (pending.PendingCall, "_notice_writes", lambda call: setattr(call, "excuse", 2)),
    ],
)
def test_the_control_is_missed_if_any_step_of_a_real_call_is_blind(tmp_path, monkeypatch, owner, name, stub):
    monkeypatch.setattr(owner, name, stub)
    result = result_of(tmp_path, World().calls(3))
    assert result.verdict == "inconclusive" and "the control was missed on ranks 0, 1" in result.doubts[0]


def test_a_report_that_makes_no_sense_costs_no_other_call(tmp_path):
    world = World().calls()
    world.recorders[1].link.send(Kind.DONE, b"nonsense", 12345, 1)
    result = result_of(tmp_path, world.calls(result=5.0))
    assert result.verdict == "corrupt" and "could not be understood" in result.doubts[0]


def test_calls_are_not_paired_once_one_rank_alone_has_had_one_refused():
    world = World()
    for rank, reason in ((0, RAISED), (1, RAISED), (0, None), (1, None), (0, RAISED), (1, None)):
        world.call(rank, reason=reason)
    world.call(0, 5.0)
    world.call(1, 7.0)
    record = world.judge.record()
    assert (record.checked, record.findings) == (1, []) and "paired" in " ".join(record.unchecked)


def test_calls_that_no_rank_could_report_are_not_forgotten():
    world = World().calls()
    for rank in (0, 1):
        world.recorders[rank].link.send(Kind.GOODBYE, as_json([False, [[world.sequence(rank)[1].id, 51]]]))
    world.judge.finish()
    record = world.judge.record()
    assert (record.checked, record.calls, record.groups[0].calls) == (1, 51, 51)


def test_what_the_judge_keeps_is_bounded(monkeypatch):
    monkeypatch.setattr(judging, "_MOST_WAITING", 10_000)
    world = World().calls(300, result=5.0)
    for rank in (0, 1):
        for _ in range(300):
            world.call(rank)
    assert len(world.judge._waiting) < 20
    record = world.end().record()
    assert (record.calls, record.wrong, len(record.findings)) == (600, 300, tally.MOST_FINDINGS)
    assert record.checked + sum(record.unchecked.values()) == 600


@pytest.mark.parametrize(("version", "is_known"), [("2.20.5", True), ("2.27.7", False)])
def test_msccls_last_bits_name_no_machine(tmp_path, version, is_known):
    """A model: the ranks only claim to run RCCL."""
    world = World(8, {"backend": "rccl", "rccl.version": version})
    for rank in range(8):
        world.call(rank, 8.000001 if rank == 5 else 8.0)
    result = result_of(tmp_path, world)
    assert result.verdict == "corrupt" and result.suspects.hosts == ([] if is_known else ["host5"])
    assert ("RCCL_MSCCL_ENABLE=0" in FORMATS[BRIEF]([result])) == is_known


def test_two_jobs_that_began_with_one_folder_each_keep_their_own(tmp_path):
    journals = [Journal(tmp_path / "run", Watch("job", 1, None)) for _ in range(2)]
    for journal, result in zip(journals, (2.0, 5.0), strict=True):
        journal.end(0)
        journal.close([World().calls(result=result).end()], 0)
    assert [load(tmp_path / name).verdict for name in ("run", "run.2")] == ["clean", "corrupt"]


@pytest.mark.parametrize(
    ("folder", "verdict", "findings"),
    [
        ("watch-wire-ddp", "corrupt", 2),
        ("watch-wire-fsdp", "corrupt", 1),
        ("watch-nccl-12-groups", "clean", 0),
        ("watch-nccl-4", "inconclusive", 0),
    ],
)
def test_a_folder_of_format_3_keeps_its_findings_and_is_clean_only_if_all_was_checked(folder, verdict, findings):
    result = load(ROOT / "logs" / folder)
    assert (result.header.format, result.verdict, len(result.findings)) == (3, verdict, findings)
    assert all(render([result]) for render in FORMATS.values())


def test_rank_0_writes_little_to_the_store_while_a_rank_stays_away(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(meeting, "time", SimpleNamespace(monotonic=lambda: now[0]))
    store = torch.distributed.HashStore()
    rank_0 = meeting.Meeting(store, 0, 2, Address(["host"], 1, 2, "key"))
    invitations = set()
    for tick in range(5000):  # 100 seconds, an hour into the job
        now[0] = 3600 + tick / 50
        rank_0.invite()
        invitations.add(store.get("collective-truth/2/invitation"))
    assert len(invitations) == 20
