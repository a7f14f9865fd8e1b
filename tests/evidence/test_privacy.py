"""Secrets stay out of evidence, a stranger's folder runs nothing unasked, and a repeat is the same run anywhere."""

import json
import os
import shutil
import zipfile
from dataclasses import replace

import pytest
from conftest import ROOT, command
from runs import TINY

from collective_truth import UsageError, load
from collective_truth.conductor.resume import stored_run
from collective_truth.evidence.origin import StoredPlan, origin_of
from collective_truth.narrow.replay import replay_request
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm
from collective_truth.plan.privacy import Secrets, is_recordable
from collective_truth.plan.request import Request
from collective_truth.report.formats import FORMATS


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TOKEN", "1"),
        ("AWS_SECRET_ACCESS_KEY", "abc"),
        ("DB_PWD", "abc"),
        ("HTTPS_PROXY", "http://me:pa/ss@proxy:80"),
        ("HTTPS_PROXY", "me:pass@proxy:80"),
        ("NCCL_HOOK", "https://example.org/x?token=abc"),
        ("NCCL_HEADER", "Authorization: Bearer abc"),
        ("NCCL_HEADER", "Bearer abc"),
        ("NCCL_X", "hf_aB3dEfGh1jKlMn0pQrStUvWx"),
        ("NCCL_X", '{"a": "b"}'),
    ],
)
def test_what_is_withheld(name, value):
    assert not is_recordable(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NCCL_IB_PKEY", "0x8001"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("NCCL_IB_HCA", "=mlx5_0:1,^mlx5_1"),
        ("NCCL_ALGO", "allreduce:tree;broadcast:ring"),
        ("PYTORCH_CUDA_ALLOC_CONF", "garbage_collection_threshold:0.6,expandable_segments:True"),
        ("LD_PRELOAD", "/nix/store/0123456789abcdefghijklmnopqrstuv-nccl/lib/libnccl.so.2 ./b.so"),
        ("NCCL_CONF_FILE", "<cwd>/a.conf"),
        ("CUDA_VISIBLE_DEVICES", "GPU-0a1b2c3d-1111-2222-3333-444455556666"),
    ],
)
def test_what_is_recorded(name, value):
    assert is_recordable(name, value)


def test_passwords_and_tokens_leave_free_text():
    text = "to https://me:p@ss/w0rd@host/x?a=1&token=abcdef1 with Bearer abcdef2, at n=4"
    assert Secrets(())(text) == "to https://<withheld>@host/x?a=1&token=<withheld> with Bearer <withheld>, at n=4"


def unfinished(folder):
    (folder / "SHA256SUMS").unlink()
    for path in folder.glob("ranks/*"):
        path.write_text("")
    journal = folder / "run.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    return folder


def everything_in(folder):
    return "".join(file.read_text() for file in folder.rglob("*") if file.is_file())


TELLTALE = """
import os, torch.distributed as dist, collective_truth
print(*(value for name, value in os.environ.items() if "s3cret" in value))
def broadcast(*args, **kwargs):
    raise RuntimeError("cannot reach https://me:s3cret/5@example.org")
collective_truth.override("broadcast", broadcast)
"""


def test_no_secret_reaches_the_folder_a_bundle_or_any_format(tmp_path):
    (tmp_path / "telltale.py").write_text(TELLTALE)
    (tmp_path / "plan.yaml").write_text(
        "env: {HF_TOKEN: s3cret1}\nmatrix:\n  HTTPS_PROXY: ['http://me:s3cret2@a', 'http://me:s3cret3@a']\n"
    )
    inherited = {"NCCL_HOOK": "https://a/b?t=s3cret4", "NCCL_HEADER": "Bearer s3cret6", "MY_PASSWORD": "s3cret7"}
    words = [*TINY, "--case=broadcast/int8/n=1/root=0", "--import=telltale.py", "--repeats=1", "--seed=0", "-v"]
    for out, more in (("a", ["plan.yaml"]), ("b", ["--arm", "b:HF_TOKEN='s3cret 8' NCCL_ALGO=Ring"])):
        ran = command("run", *more, *words, "--out", out, cwd=tmp_path, env=inherited)
        result = load(tmp_path / out)
        assert ran.code == 3 and len({arm.name for arm in result.arms}) == len(result.trials), ran.err
        texts = [ran.out, ran.err, everything_in(tmp_path / out), *(render([result]) for render in FORMATS.values())]
        assert not any("s3cret" in text for text in texts)
    assert "HF_TOKEN=<withheld> NCCL_ALGO=Ring" in ran.out and "https://<withheld>@example.org" in ran.out


def test_a_bundle_withholds_what_the_first_release_recorded(clean_run, copy_of, tmp_path):
    folder = copy_of(clean_run)
    (folder / "SHA256SUMS").unlink()
    header = json.loads((folder / "plan.json").read_text())
    header["plan"]["arms"][0]["env"], header["command"] = {"HF_TOKEN": "s3cret1"}, ["run", "--arm=a:HF_TOKEN=s3cret1"]
    (folder / "plan.json").write_text(json.dumps(header))
    assert command("bundle", folder, "--out", tmp_path / "b.zip").code == 0
    assert b"s3cret" not in zipfile.ZipFile(tmp_path / "b.zip").read("plan.json")


def test_a_replay_and_a_resume_take_a_withheld_value_from_the_environment(tmp_path):
    (tmp_path / "needy.py").write_text(
        "import os, torch.distributed as dist\n"
        "if os.environ.get('MY_TOKEN') == 's3cret':\n    dist.all_gather = lambda *a, **k: None"
    )
    words = [*TINY, "--repeats=1", "--arm=plain", "--arm=with:MY_TOKEN=s3cret", "--import=needy.py", "--out=run"]
    assert command("run", *words, cwd=tmp_path).code == 1
    unfinished(shutil.copytree(tmp_path / "run", tmp_path / "cut"))
    for again in (["replay", "run", "--trust"], ["run", "--resume", "--trust", "--out=cut"]):
        ran = command(*again, cwd=tmp_path)
        assert ran.code == 2 and "needs MY_TOKEN" in ran.err
        ran = command(*again, "--format=json", cwd=tmp_path, env={"MY_TOKEN": "s3cret"})
        assert [arm["wrong"] for arm in ran.json["arms"]] == [0, 1]


READS_CONF = """
import os, torch.distributed as dist
if os.path.exists(conf := os.environ.get("NCCL_CONF_FILE", "")) and open(conf).read() == "bad":
    dist.all_gather = lambda *a, **k: None
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A corrupt run over a relative path and an absolute one, in the folder that it was started in."""
    folder = tmp_path_factory.mktemp("project")
    for name, text in {"reads_conf.py": READS_CONF, "a.conf": "bad", "b.conf": "bad"}.items():
        (folder / name).write_text(text)
    (folder / "plan.yaml").write_text(
        f"backend: gloo\ncases: {TINY[-1]}\nrepeats: 1\nimport: reads_conf.py\n"
        f"matrix:\n  NCCL_CONF_FILE: [a.conf, {folder}/b.conf]\n"
    )
    assert command("run", "plan.yaml", "--out=run", cwd=folder).code == 1
    return folder


def test_a_replay_from_elsewhere_uses_the_same_files(project, tmp_path):
    for name in ("a.conf", "b.conf", "reads_conf.py"):
        (tmp_path / name).write_text("")
    ran = command("replay", project / "run", "--trust", "--out=again", cwd=tmp_path)
    assert ran.code == 1 and load(tmp_path / "again").findings == load(project / "run").findings


def test_a_run_that_has_left_its_files_behind_is_refused(project, tmp_path, monkeypatch):
    for name in ("a.conf", "b.conf", "reads_conf.py"):
        (tmp_path / name).write_text("")
    monkeypatch.chdir(tmp_path)
    moved = unfinished(shutil.copytree(project / "run", tmp_path / "run"))
    with pytest.raises(UsageError, match=r"used a\.conf in the folder where it was started"):
        replay_request(load(moved), None, None, None, True)
    with pytest.raises(UsageError, match="missing or different here"):
        stored_run(moved, Request(), True)


def test_a_matrix_over_paths_resumes_with_its_own_command_but_not_over_a_changed_file(project, monkeypatch):
    monkeypatch.chdir(project)
    cut, request = unfinished(shutil.copytree(project / "run", project / "cut")), load_request("plan.yaml", Request())
    values = [arm.env["NCCL_CONF_FILE"] for arm in stored_run(cut, request).plan.arms]
    assert values == ["a.conf", f"{project}/b.conf"]
    (project / "a.conf").write_text("good")
    try:
        with pytest.raises(UsageError, match=r"has changed \(.*a\.conf\)"):
            stored_run(cut, request)
    finally:
        (project / "a.conf").write_text("bad")


def test_resume_runs_a_strangers_imports_only_with_consent(project):
    unfinished(shutil.copytree(project / "run", project / "theirs"))
    ran = command("run", "--resume", "--out=theirs", cwd=project)
    assert ran.code == 2 and "import reads_conf.py" in ran.err and "--trust" in ran.err


def test_no_file_in_the_working_folder_is_imported_unasked(clean_run, copy_of):
    folder = copy_of(clean_run)
    for name in ("argparse", "queue", "json", "torch", "difflib", "typer"):
        (folder / f"{name}.py").write_text("open('ran', 'w').close(); raise SystemExit(9)")
    assert command("replay", ".", "--arm=default", "--trial=0", cwd=folder).code == 0
    assert not os.path.exists(folder / "ran")


def test_an_import_is_the_file_that_was_named_even_if_a_module_has_its_name(sweep, tmp_path):
    (tmp_path / "queue.py").write_text("import torch.distributed as dist\ndist.all_gather = lambda *a, **k: None")
    assert sweep(cases=(TINY[-1],), imports=(str(tmp_path / "queue.py"),)).verdict == "corrupt"


@pytest.mark.parametrize(
    "text",
    [
        "proxy bob:hunter2pass@proxy.invalid:8080 refused",
        "{'Authorization': 'Basic hunter2pass'}",
        "Authorization: token hunter2pass",
        "X-Api-Key: hunter2pass",
        "GET /a?TOKEN=hunter2pass&b=1",
    ],
)
def test_credentials_in_free_text_are_withheld(text):
    assert Secrets(())(text) == text.replace("hunter2pass", "<withheld>")


def test_a_secret_that_the_first_release_recorded_reaches_no_report(copy_of):
    folder = copy_of(ROOT / "logs/gloo-numerics")
    header = json.loads((folder / "plan.json").read_text())
    header["plan"]["arms"][0]["env"] = {"HF_TOKEN": "hf_hunter2"}
    (folder / "plan.json").write_text(json.dumps(header))
    result = load(folder)
    assert [name for name, render in FORMATS.items() if "hunter2" in render([result])] == []


def test_a_module_or_a_bare_file_name_is_never_swapped_in_silence(tmp_path, monkeypatch):
    arms = (Arm("a", 1, {"MY_CONF_FILE": "myconf"}),)
    plan = Request(arms=arms, imports=("mine",)).resolve("gloo", "cpu", 2)
    for folder in (tmp_path / "there", tmp_path / "here"):
        folder.mkdir()
        for name in ("mine.py", "myconf"):
            (folder / name).write_text(folder.name)
    monkeypatch.chdir(tmp_path / "there")
    origin = origin_of(plan, {})
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UsageError, match=r"mine\.py .* Go to that folder"):
        StoredPlan(plan, origin, tmp_path / "there/run")
    stored = StoredPlan(replace(plan, imports=()), origin, tmp_path / "there/run").with_paths()
    assert stored.arms[0].env == {"MY_CONF_FILE": str(tmp_path / "there/myconf")}


def test_not_even_typing_is_imported_from_the_working_folder(tmp_path, clean_run):
    (tmp_path / "typing.py").write_text("raise SystemExit(7)")
    assert command("report", clean_run, cwd=tmp_path).code == 0
