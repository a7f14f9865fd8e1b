"""Many nodes, as torchrun agents on this machine."""

import secrets
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TORCHRUN, command
from runs import TINY, Background, contents, finished_trials, free_port, records

from collective_truth.analysis.verdict import load
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import join, new_header

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def agent(node, port, *words, env, ranks=1, master="127.0.0.1", inside=()):
    place = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
    prefix = [*inside, *TORCHRUN, *place, f"--master-addr={master}", f"--master-port={port}", "-m", "collective_truth"]
    return Background("run", *TINY, *words, env=env, prefix=prefix)


@pytest.mark.long
def test_two_nodes_share_a_folder(tmp_path, marked):
    port, words = free_port(), ["--repeats", 3, "--out", tmp_path, "--format", "json"]
    agents = [agent(node, port, *words, env=marked.env | LOOPBACK) for node in (0, 1)]
    first, second = (each.finish() for each in agents)
    assert (first.code, second.code, second.out) == (0, 0, ""), first.err + second.err
    assert first.json["verdict"] == "clean"
    assert [node["ranks"] for node in first.json["nodes"]] == [[0], [1]]
    assert first.json["starts"] == first.json["arms"][0]["pass"] == 3
    assert load(tmp_path).sealed
    marked.assert_none_left()


def test_two_nodes_with_folders_of_their_own(tmp_path, marked):
    port, folders = free_port(), [tmp_path / "a", tmp_path / "b"]
    words = ["--repeats", 2, "--inject", "bad-sender@2"]
    agents = [agent(n, port, *words, "--out", folders[n], env=marked.env | LOOPBACK, ranks=2 - n) for n in (0, 1)]
    first, second = (each.finish() for each in agents)
    assert (first.code, second.code) == (1, 1)
    assert first.out.startswith("CORRUPT"), first.err
    assert {path.name for path in (folders[1] / "ranks").iterdir()} == {"0002.jsonl", "0002.log"}

    alone, merged = (command("report", *some, "--format", "json") for some in (folders[:1], folders[::-1]))
    assert (merged.code, merged.json["doubts"], merged.json["arms"][0]["wrong"]) == (1, [], 2)
    assert len(merged.json["findings"]) == 2 * 3
    assert alone.json == merged.json
    assert [(each["sender"], each["receiver"]) for each in merged.json["suspects"]] == [(2, None)]
    groups = [start["members"] for start in records(folders[0], 0, "start") if start["role"] == "stage"]
    assert (groups[0], groups[-1]) == ([[0, 2]], [[0, 3]])  # its node alone, and at last everyone

    assert "the journal is missing: it lies in the folder of rank 0's node" in load(folders[1]).doubts
    refused = command("run", "--resume", "--out", folders[1])
    assert refused.code == 2 and "Rank 0 needs the folder that was rank 0's" in refused.err
    marked.assert_none_left()


def by_hand(rank, port, *words, env, **options):
    """One node with one rank, with the variables that any launcher sets."""
    place = {"RANK": str(rank), "GROUP_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return Background("run", *TINY, *words, env=place | master | LOOPBACK | env, **options)


@pytest.mark.parametrize("what", ["plan", "seed", "version", "world size"])
def test_ranks_that_disagree_are_refused(what, tmp_path, marked):
    port, words = free_port(), ["--seed", 1, "--out", tmp_path / "run"]
    env, options = marked.env | {"WORLD_SIZE": "3" if what == "world size" else "2"}, {}
    if what == "version":
        shutil.copytree(ROOT / "collective_truth", tmp_path / "other" / "collective_truth")
        (tmp_path / "other/collective_truth/version.py").write_text('__version__ = "0.0.0"\n')
        options["prefix"] = ["env", "-C", tmp_path / "other", sys.executable, "-m", "collective_truth"]
    more = {"plan": ["--repeats", 7], "seed": ["--seed", 2]}.get(what, [])
    ranks = [by_hand(0, port, *words, *more, env=env, **options), by_hand(1, port, *words, env=marked.env)]
    first, second = (rank.finish() for rank in ranks)
    assert (first.code, second.code) == (2, 2), first.err + second.err
    assert f"ranks 0 and 1 disagree on the {what}" in first.err
    assert not (tmp_path / "run").exists()
    marked.assert_none_left()


@pytest.mark.long
def test_a_node_that_is_replaced_leaves_its_wrong_result_with_rank_0(tmp_path, marked):
    """Rank 1 gets wrong data and then hangs, so the finding is in a trial that is still under way."""
    port, home, lost = free_port(), tmp_path / "a", tmp_path / "b"
    words = ["--case", "all_reduce/float32/n=64/op=sum", "--repeats", 1, "--timeout", 200, "--seed", 0]
    words += ["--inject", "bitflip@1:only=all_gather", "--inject", "hang@1:only=all_reduce"]
    ranks = [by_hand(rank, port, *words, "--out", out, env=marked.env) for rank, out in enumerate((home, lost))]
    ranks[1].wait_for(lambda: len(records(lost, 1, "fired")) == 2)
    ranks[0].process.terminate()
    assert ranks[0].finish().out.startswith("CORRUPT")
    assert ranks[1].finish().code == 3

    port, folders = free_port(), (home, tmp_path / "new")
    ranks = [by_hand(rank, port, *words, "--resume", "--out", out, env=marked.env) for rank, out in enumerate(folders)]
    assert [rank.finish().code for rank in ranks] == [1, 1]
    for result in (load(home), load(*folders, lost)):
        assert ([finding.rank for finding in result.findings], result.stopped) == ([1], None)
        assert result.doubts == []
    marked.assert_none_left()


@pytest.mark.long
def test_a_copy_that_was_cut_short_is_made_good_on_resume(tmp_path, marked):
    def run(*more):
        port = free_port()
        ranks = [by_hand(n, port, "--repeats", 2, "--out", tmp_path / str(n), *more, env=marked.env) for n in (0, 1)]
        return [rank.finish().code for rank in ranks]

    assert run() == [0, 0]
    home = tmp_path / "0"
    (home / "SHA256SUMS").unlink()
    for name, marker in (("run.jsonl", b'{"type":"finished"'), ("received/0001.jsonl", b'"outcome"')):
        (home / name).write_bytes((home / name).read_bytes().partition(marker)[0])
    assert load(home).arms[0].counts["pass"] == 0
    assert run("--resume") == [0, 0]
    assert (load(home).verdict, finished_trials(home, 1)) == ("clean", [("default", 0), ("default", 1)])


def test_a_node_never_writes_into_a_folder_that_holds_something_else(tmp_path, clean_run, copy_of):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("mine")
    for folder in (tmp_path / "notes", copy_of(clean_run)):
        before = contents(folder)
        with pytest.raises(UsageError, match="never overwritten"):
            join(folder, new_header(load(clean_run).plan))
        assert contents(folder) == before


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def namespaces():
    """Two hosts with a cable between them, and no route to anything else."""
    names, made = [f"collective-truth-{secrets.token_hex(4)}" for _ in range(2)], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2 and the right to make network namespaces: {getattr(error, 'stderr', error)}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/30", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", name, "link", "set", interface, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def test_a_link_that_is_cut_is_named(namespaces, tmp_path, marked):
    folders, env = [tmp_path / "a", tmp_path / "b"], marked.env | {"GLOO_SOCKET_IFNAME": "cable"}
    # The second arm's trial waits in its first call, so the cut is sure to fall inside it.
    words = ["--arm", "sound", "--arm", "held:GLOO_HELD=1", "--inject", "hang@1:when=GLOO_HELD=1", "--timeout", 15]
    agents = [
        agent(n, 29500, *words, "--out", folders[n], env=env, master="192.0.2.1", inside=["ip", "netns", "exec", name])
        for n, name in enumerate(namespaces)
    ]
    agents[1].wait_for(lambda: records(folders[1], 1, "fired"))
    ip("-n", namespaces[1], "link", "set", "cable", "down")
    first, second = (each.finish() for each in agents)
    marked.assert_none_left()

    assert first.code and second.code
    result = load(*folders)
    link = " <-> ".join(node.name for node in result.nodes)
    assert first.out.startswith("INCONCLUSIVE") and f"the link {link}" in first.out, first.err
    assert (result.verdict, result.arms[0].counts["pass"]) == ("inconclusive", 1)
    assert finished_trials(folders[0], 1) == [("sound", 0)]
