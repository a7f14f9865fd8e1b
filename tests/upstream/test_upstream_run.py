"""A checker with the pinned script's blind spot, under real torchrun and real Gloo."""

import json
import os
import signal
import subprocess

import gloo_history
import pytest
from conftest import COMMAND, command, wait_until

from collective_truth.analysis.verdict import load
from collective_truth.conductor.progress import Progress
from collective_truth.errors import UsageError
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.report.formats import FORMATS
from collective_truth.upstream import runner
from collective_truth.upstream.audit import audit_document, audit_json, run_audit
from collective_truth.upstream.store import identify

CHECKER = b"""
import os
import torch
import torch.distributed as dist

me = int(os.environ["RANK"])
gpu = torch.device(f"cuda:{me}")
torch.cuda.set_device(me)
dist.init_process_group("nccl", device_id=gpu)
gathered = torch.zeros(dist.get_world_size(), dtype=torch.int32, device=gpu)
mine = torch.tensor([me + 10], dtype=torch.int32).cuda(me)  # were Gloo to free it, torch 2.4 could hang at the end
dist.all_gather_into_tensor(gathered, mine)
torch.cuda.synchronize()
bad = sum(value != source + 10 for source, value in enumerate(gathered.tolist()))
if me == 0:
    print(f"{bad} FAILING CASES", "" if bad else "ALL CORRECT")
dist.destroy_process_group()
"""

# Arms are named as the audit names them. The checker has no AVG, so that fault leaves its arm undamaged.
ARMS = (
    Arm("avg-as-sum@0", 1, {"GLOO_SOCKET_IFNAME": "lo,lo"}, inject=("avg-as-sum@0",)),
    Arm("bitflip@0", 1, inject=("bitflip@0",)),
    Arm("bitflip@1", 1, inject=("bitflip@1",)),
    Arm("hang@1", 1, inject=("hang@1",), case_timeout=1.5),
)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    script = identify("mine", CHECKER, sees="rank 0 only")
    request = Request(backends=("gloo",), arms=ARMS)
    return runner.run_script(script, request, tmp_path_factory.mktemp("script"), Progress())


@pytest.fixture
def blind(ran, copy_of):
    """An unsealed copy, cut down to the trial with the fault on rank 1, which reads as clean."""
    folder = copy_of(ran.path)
    (folder / "SHA256SUMS").unlink()
    header = json.loads((folder / "plan.json").read_text())
    header["plan"]["arms"] = header["plan"]["arms"][2:3]
    (folder / "plan.json").write_text(json.dumps(header))
    for path in folder.glob("ranks/*.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if json.loads(line).get("launch", "0.2") == "0.2"))
    for path in folder.glob("ranks/*.log"):
        sections = path.read_text().split("#### ")
        path.write_text("".join(f"#### {text}" for text in sections if " launch=0.2 " in text))
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def test_the_script_sees_damage_on_rank_0_only(ran):
    assert [trial.outcome for trial in ran.trials] == ["pass", "wrong", "pass", "hang"]
    # One call, one firing: torch's renamed functions call each other, and two flips would cancel.
    assert [[firing.rank for firing in trial.firings] for trial in ran.trials] == [[], [0], [1], [1]]
    assert (ran.exit_code, ran.controls, ran.sealed) == (1, [], True)


def test_an_arms_variables_reach_the_library(ran):
    assert [trial.observed.channels for trial in ran.trials] == [2, 1, 1, 1]


def test_a_hang_leaves_every_ranks_stack(ran):
    (hang,) = ran.breaks
    assert hang.origin == (1,)
    assert ['script.py", line 12' in hang.ranks[rank].stack for rank in (0, 1)] == [True, True]


def test_reports_call_it_the_scripts_claim(ran):
    text, data = FORMATS["text"]([ran]), json.loads(FORMATS["json"]([ran]))
    for words in ("own claim", "rank 0 only", "backend nccl -> gloo", "INJECTED", "1 FAILING CASES", "MISSED"):
        assert words in text
    assert "replay" not in text and "Collectives" not in text
    assert {"cuda:1 -> cpu", "torch.cuda.synchronize -> cpu"} <= set(data["script"]["mapped"])
    assert [(finding["arm"], finding["rank"]) for finding in data["findings"]] == [("bitflip@0", 0)]


def test_the_folder_is_whole_without_the_scripts_copy(ran, copy_of):
    folder = copy_of(ran.path)
    assert (folder / "script.py").read_bytes() == CHECKER
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    assert subprocess.run(["git", "check-ignore", "-q", "script.py"], cwd=folder).returncode == 0
    (folder / "script.py").unlink()
    assert load(folder).doubts == ran.doubts


def test_the_blind_spot_exits_with_0(blind):
    assert command("report", blind).code == 0


@pytest.mark.parametrize(
    ("name", "old", "new", "verdict"),
    [
        ("ranks/0000.log", "0 FAILING", "20 FAILING", "corrupt"),
        ("ranks/0000.log", "ALL CORRECT", "done", "inconclusive"),
        ("ranks/0001.jsonl", '"exit":0', '"exit":1', "inconclusive"),
        ("ranks/0001.jsonl", '"type":"end"', '"type":"lost"', "inconclusive"),
        ("ranks/0000.jsonl", '"logs":{"output":', '"logs":{"output":9', "inconclusive"),
        ("script.py", "me == 0", "True", "inconclusive"),
        ("plan.json", "[1-9][0-9]* FAILING", "( FAILING", "inconclusive"),
        ("plan.json", "[1-9][0-9]* FAILING", "FAILING", "corrupt"),
    ],
)
def test_the_verdict_is_recomputed_from_raw_output(blind, name, old, new, verdict):
    edit(blind / name, old, new)
    assert load(blind).verdict == verdict


def test_the_audit_sets_the_script_beside_ours(ran, sweep):
    ours = sweep(cases=("all_gather.single/float32/n=64", "all_reduce/float32/n=64/op=avg"), arms=ARMS[:3])
    summary = audit_json(ran, ours)
    assert [(row["script"]["result"], row["ours"]["result"]) for row in summary["faults"]] == [
        ("did not fire", "caught" if gloo_history.HAS_AVG else "did not fire"),
        ("caught", "caught"),
        ("missed", "caught"),
        ("caught", "not run"),
    ]
    assert "mine caught 2 of the 3 faults that fired" in audit_document(ran, ours).title
    assert "our self-test failed" in summary["doubts"][0]
    with pytest.raises(UsageError, match="not a self-test"):
        run_audit(identify("mine", CHECKER), Request(), None, ours.path, Progress())


@pytest.mark.long
def test_an_arm_in_which_the_script_never_makes_a_claim_is_cut_short(tmp_path):
    script = identify("mute", b"pass")
    result = runner.run_script(script, Request(backends=("gloo",), nproc=1, repeats=5), tmp_path / "run", Progress())
    assert (result.arms[0].ran, result.arms[0].cut) == (3, "its first 3 trials all hung or ended without a claim")


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 3), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_command(tmp_path, marked, how, code):
    stuck = "import subprocess\nchild = subprocess.Popen(['sleep', '600'])\nopen('waiting', 'w')\nchild.wait()\n"
    (tmp_path / "stuck.py").write_text(stuck)
    assert command("upstream", "add", "stuck.py", "--name", "stuck", cwd=tmp_path).code == 0
    words = ["upstream", "run", "stuck", "--backend", "gloo", "--nproc", "1", "--out", "run"]
    process = subprocess.Popen([*COMMAND, *words], cwd=tmp_path, env={**os.environ, **marked.env})
    wait_until((tmp_path / "waiting").exists)
    process.send_signal(how)
    assert process.wait(60) == code
    marked.assert_none_left()
    result = load(tmp_path / "run")
    assert result.verdict == "inconclusive" and result.stopped


def test_a_failure_counts_though_its_words_are_withheld_from_the_log(tmp_path):
    script = identify("keyed", b"print('ALL CORRECT'); print('key=12345678 FAILING CASES')")
    result = runner.run_script(script, Request(backends=("gloo",), nproc=1, repeats=1), tmp_path / "run", Progress())
    assert result.verdict == "corrupt" and "withheld" in result.findings[0].summary
