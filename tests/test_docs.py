"""Every example in the manual, as docs/internals.md describes; and the ways of installing."""

import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import gloo_history
import pytest
import torch
import yaml
from conftest import ROOT, command
from markdown_it import MarkdownIt

from collective_truth.analysis.baseline_file import load_baseline
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.faults import FAULTS
from collective_truth.plan.suites import SUITES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {"collective-truth": "collective_truth", "torchrun": "torch.distributed.run", "pytest": "pytest"}
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
GPU_BUILD_WITHOUT_A_GPU = torch.backends.cuda.is_built() and not torch.cuda.is_available()


def examples(page):
    return [
        (token.info, token.content)
        for token in MarkdownIt().parse(page.read_text())
        if token.type == "fence" and token.info
    ]


def commands_in(language, text, folder):
    if language == "yaml":
        (folder / "plan.yaml").write_text(text)
        return ["collective-truth run plan.yaml --dry-run"]
    if language == "yaml baseline":
        (folder / "example.yaml").write_text(text)
        assert load_baseline(folder / "example.yaml").entries
    if language == "yaml workflow":
        steps = (step.get("run", "") for job in yaml.safe_load(text)["jobs"].values() for step in job["steps"])
        return [step for step in steps if step.startswith("collective-truth")]
    if language == "console":
        line, _, shown = text.partition("\n")
        assert command(*shlex.split(line)[2:], cwd=folder).out == shown
    return {"sh": text.splitlines(), "python": [], "console": [], "yaml baseline": []}[language]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path):
    for folder in ("docs", "logs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for language, text in examples(page):
        lines = commands_in(language, text, tmp_path)
        for line in lines:
            program, *words = shlex.split(line, comments=True) + ["--dry-run"] * ("# on a GPU" in line)
            ran = command(*words, prefix=[sys.executable, "-m", MODULES[program]], cwd=tmp_path, env=ACTIVATED)
            if words == ["doctor"] and GPU_BUILD_WITHOUT_A_GPU:  # Gloo's health is no answer to a question about GPUs
                assert ran.code == 3 and "torch sees none" in ran.out, f"{ran.out}\n{ran.err}"
            elif "runs/first" in words and gloo_history.IGNORES_REDUCE_SCATTER_OP:
                found = re.findall(r"Smallest: ([^/]+)", ran.out)
                assert (ran.code, set(found)) == (1, {"reduce_scatter.single"}), f"{ran.out}\n{ran.err}"
            else:
                assert ran.code == int((re.search(r"# exits (\d)", line) or "00")[1]), f"{line}\n{ran.out}\n{ran.err}"
        if language == "python":
            ran = command(text, prefix=[sys.executable, "-c"], cwd=tmp_path)
            assert ran.code == 0, ran.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or f"#-{anchor}\n" in path.read_text().lower().replace(" ", "-"), anchor


@pytest.mark.parametrize(("page", "names"), [("faults.md", FAULTS), ("cases.md", KINDS), ("cases.md", SUITES)])
def test_the_manual_lists_them_all(page, names):
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs" / page).read_text()] == []


def test_a_wheel_runs_a_bundled_plan_outside_the_checkout(tmp_path):
    built = command("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, prefix=[sys.executable], cwd=ROOT)
    assert built.code == 0, built.err
    site = tmp_path / "site-packages"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    env = {"PYTHONPATH": str(site)}
    where = command(
        "from collective_truth.plan.files import find_plan as f; print(f('gloo'))",
        prefix=[sys.executable, "-c"],
        cwd=tmp_path,
        env=env,
    )
    assert Path(where.out.strip()).is_relative_to(site)
    assert list(site.rglob("*.jinja")) and os.path.exists(site / "collective_truth/py.typed")
    assert (
        command("run", "rccl-6565", "--backend=gloo", "--repeats=1", "--format=html", cwd=tmp_path, env=env).code == 0
    )
