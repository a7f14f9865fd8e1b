"""Bundles of real runs, and the limits on bundles from strangers."""

import json
import os
import shutil
import zipfile

import pytest
from conftest import command

from collective_truth import load
from collective_truth.cli.evidence import bundle
from collective_truth.conductor.progress import Progress
from collective_truth.errors import UsageError
from collective_truth.evidence import sources
from collective_truth.evidence.sources import SEAL, seal
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.upstream.runner import run_script
from collective_truth.upstream.store import identify


@pytest.fixture
def packed(tmp_path):
    def pack(*folders, name="bundle.zip", hide=None):
        bundle(list(folders), tmp_path / name, hide)
        return tmp_path / name

    return pack


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def rename_host(folder, host):
    session, *rest = (folder / "run.jsonl").read_text().splitlines(keepends=True)
    record = json.loads(session)
    record["nodes"][0]["name"] = record["nodes"][0]["fingerprint"]["host.name"] = host
    (folder / "run.jsonl").write_text("".join([json.dumps(record), "\n", *rest]))
    seal(folder)


def test_a_bundle_reports_as_its_run_does(corrupt_run, tmp_path):
    assert command("bundle", corrupt_run, cwd=tmp_path).code == 0
    ran = command("report", tmp_path / f"{corrupt_run.name}.zip", "--format", "json")
    original = json.loads(json.dumps(load(corrupt_run).to_json()))
    assert ran.code == 1
    assert ran.json["arms"] == original["arms"]
    assert [{**f, "replay": ""} for f in ran.json["findings"]] == [{**f, "replay": ""} for f in original["findings"]]


def test_names_are_replaced_alike_in_the_plan_the_records_and_the_logs(sweep, packed, monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")
    text = "zeus7 alice /home/alice/x 10.1.2.3 2001:db8::7 0a:1b:2c:3d:4e:5f acme"
    folder = sweep(cases=("broadcast/float32/n=4/root=0",), arms=(Arm("on-zeus7", 1, {"GLOO_NOTE": text}),)).path
    append(folder / "ranks/0001.log", f"#### collective-truth launch=0.0 stream=output\n{text}\n")
    (folder / "notes.txt").write_text(text)
    rename_host(folder, "zeus7.corp.example")
    files = contents(path := packed(folder, hide=["acme"]))
    redacted = "host-1 user-1 <home-of-user-1>/x <ipv4-1> <ipv6-1> <mac-1> name-1"
    assert redacted in files["plan.json"] and redacted in files["ranks/0001.log"]
    assert not [word for word in [*text.split(), "corp.example"] if word in "".join(files.values())]
    result = load(path)
    assert (result.verdict, result.sealed, result.arms[0].name) == ("clean", True, "on-host-1")


@pytest.mark.parametrize("host", ["gloo", "pass", "ai", "float32", "default", "trial", "bitflip", "slot", "0", "lo"])
def test_a_host_named_like_a_word_of_the_records_changes_only_itself(corrupt_run, copy_of, packed, host):
    rename_host(folder := copy_of(corrupt_run), host)
    before, after = load(folder), load(packed(folder))
    assert after.nodes[0].name == "host-1"
    assert after.fingerprint == {**before.fingerprint, "host.name": "host-1"}
    assert (after.plan, after.findings, after.variables) == (before.plan, before.findings, before.variables)


def tear(folder):
    (folder / "ranks/0001.jsonl").write_bytes((folder / "ranks/0001.jsonl").read_bytes()[:-20])
    seal(folder)


def unfinish(folder):
    (folder / "run.jsonl").write_text((folder / "run.jsonl").read_text().partition("\n")[0] + "\n")
    (folder / SEAL).unlink()


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: append(folder / "ranks/0000.log", "more\n"),
        lambda folder: append(folder / "plan.json", " "),
        lambda folder: (folder / "ranks/0000.log").unlink(),
        lambda folder: (folder / "more.jsonl").write_text("{}\n"),
        lambda folder: (folder / SEAL).write_text(""),
        tear,
        unfinish,
    ],
    ids=["changed", "respaced", "removed", "added", "emptied seal", "torn", "unfinished"],
)
def test_a_doubtful_folder_gives_a_bundle_with_the_same_doubts(clean_run, copy_of, packed, damage):
    damage(folder := copy_of(clean_run))
    result = load(packed(folder))
    assert result.verdict == "inconclusive"
    assert result.doubts == load(folder).doubts


def test_an_unsealed_folder_is_not_given_a_seal(clean_run, copy_of, packed):
    ((folder := copy_of(clean_run)) / SEAL).unlink()
    assert not load(packed(folder)).sealed


@pytest.fixture
def nodes(clean_run, copy_of):
    """As two nodes leave it: rank 1's records are in a folder of their own."""
    first, second = copy_of(clean_run), copy_of(clean_run)
    for path in [*first.glob("ranks/0001.*"), *second.glob("ranks/0000.*"), second / "run.jsonl", second / SEAL]:
        path.unlink()
    seal(first)
    return first, second


def test_the_folders_of_all_nodes_make_one_bundle(nodes, packed):
    assert load(packed(*reversed(nodes))).verdict == "clean"
    assert load(packed(nodes[0], name="part.zip")).verdict == "inconclusive"


def test_a_file_that_two_nodes_each_wrote_part_of_is_joined(nodes, packed):
    opened, *lines = (nodes[1] / "ranks/0001.jsonl").read_text().splitlines(keepends=True)
    for folder, part in zip(nodes, (lines[:5], lines[5:]), strict=True):
        (folder / "ranks/0001.jsonl").write_text("".join([opened, *part]))
    seal(nodes[0])
    assert load(packed(*nodes)).verdict == "clean"


def test_a_doubt_that_a_bundle_cannot_keep_leaves_no_bundle(nodes, packed, tmp_path):
    header = json.loads((nodes[1] / "plan.json").read_text())
    header["plan"]["seed"] += 1
    (nodes[1] / "plan.json").write_text(json.dumps(header))
    with pytest.raises(UsageError, match="would differ from the run in: verdict"):
        packed(*nodes)
    assert not (tmp_path / "bundle.zip").exists()


def test_two_runs_are_refused_and_no_file_is_overwritten(clean_run, corrupt_run, packed, tmp_path):
    with pytest.raises(UsageError, match="one run"):
        packed(clean_run, corrupt_run)
    (tmp_path / "bundle.zip").write_text("mine")
    with pytest.raises(UsageError, match="never overwritten"):
        packed(clean_run)
    assert (tmp_path / "bundle.zip").read_text() == "mine"


def test_a_scripts_run_is_bundled_without_the_script(packed, tmp_path):
    script = identify("mine", b'print("ALL CORRECT at 10.1.2.3")\n')
    result = run_script(script, Request(backends=("gloo",), repeats=1), tmp_path / "run", Progress())
    files = contents(path := packed(result.path))
    assert "script.py" not in files
    assert "ALL CORRECT at <ipv4-1>" in files["ranks/0000.log"]
    assert (load(path).verdict, load(path).header.script) == ("clean", result.header.script)


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return path


def test_a_folder_zipped_by_hand_is_read(clean_run, tmp_path):
    assert load(shutil.make_archive(tmp_path / "hand", "zip", clean_run.parent, clean_run.name)).verdict == "clean"


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["plan.json", "../outside.jsonl"], "outside itself"),
        (["plan.json", "/outside.jsonl"], "outside itself"),
        (["plan.json", "run.jsonl", "run.jsonl"], "two files of one name"),
        (["clean/plan.json", "corrupt/plan.json"], "holds 2 run folders"),
        (["notes.txt"], "has no plan.json"),
    ],
)
def test_a_malformed_bundle_is_refused(tmp_path, names, complaint):
    with pytest.raises(UsageError, match=complaint):
        load(zipped(tmp_path / "odd.zip", [(name, "{}") for name in names]))


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("sources.MAX_BUNDLE_BYTES", 100),
        ("sources.MAX_BUNDLE_BYTES", 20_000),  # more than the zip, and less than what it holds
        ("sources.MAX_BUNDLE_FILES", 3),
        ("sources.MAX_BUNDLE_LINES", 100),
        ("sources._ArchiveFile.largest_read", 200),
    ],
)
def test_a_bundle_past_a_limit_is_refused(corrupt_run, packed, monkeypatch, limit, value):
    path = packed(corrupt_run)
    monkeypatch.setattr(f"collective_truth.evidence.{limit}", value)
    with pytest.raises(UsageError, match="too large"):
        load(path)


def test_unbounded_compression_damage_and_pipes_are_refused(clean_run, packed, tmp_path):
    with pytest.raises(UsageError, match="cannot be bounded"):
        load(zipped(tmp_path / "lzma.zip", [("plan.json", "{}")], zipfile.ZIP_LZMA))
    path = zipped(tmp_path / "stored.zip", contents(packed(clean_run)).items(), zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b'"finished"', b'"FINISHED"', 1))
    with pytest.raises(UsageError, match="Bad CRC"):
        load(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="no such run folder"):
        load(tmp_path / "pipe")


def test_links_in_a_folder_are_not_followed(clean_run, copy_of, tmp_path):
    (tmp_path / "private.log").write_text("private")
    folder = copy_of(clean_run)
    (folder / "ranks/0002.log").symlink_to(tmp_path / "private.log")
    (folder / "received").symlink_to(tmp_path)
    assert sources.open_source(folder).names == sources.open_source(clean_run).names
