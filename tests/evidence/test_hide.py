"""Whatever is written for sharing loses the same names, and the same words of the user's."""

import platform
import shlex
import zipfile

import pytest
import yaml
from conftest import ROOT, command, plugin
from markdown_it import MarkdownIt

from collective_truth import UsageError
from collective_truth.cli.output import Printer
from collective_truth.evidence.bundle import names_in

GATHER, BROADCAST = "all_gather.list/float32/n=64", "broadcast/float32/n=64/root=0"
PRIVATE = ("moonshot", "10.1.2.3", "/home/someone", f"@{platform.node()}")
RAISES = f"""
import collective_truth
def broadcast(*args, **kwargs):
    raise RuntimeError("{" and ".join(PRIVATE)} failed")
collective_truth.override("broadcast", broadcast)
"""


@pytest.fixture(scope="module")
def failed(sweep, tmp_path_factory):
    return sweep(cases=(GATHER, BROADCAST), imports=plugin(tmp_path_factory.mktemp("hide"), RAISES))


def test_the_reasons_of_a_baseline_are_redacted(failed, tmp_path):
    assert command("baseline", failed.path, "--out=plain.yaml", cwd=tmp_path).code == 0
    assert [word for word in PRIVATE if word in (tmp_path / "plain.yaml").read_text()] == ["moonshot"]
    assert command("baseline", failed.path, "--hide=moonshot", cwd=tmp_path).code == 0
    assert "name-1 and <ipv4-1>" in (tmp_path / "baseline.yaml").read_text()
    assert command("report", failed.path, "--baseline=baseline.yaml", cwd=tmp_path).code == 0


def test_a_baseline_is_not_written_with_a_word_that_it_cannot_hide(failed, tmp_path):
    ran = command("baseline", failed.path, "--hide=default", cwd=tmp_path)
    assert ran.code == 2 and "matched by the name default" in ran.err and not list(tmp_path.iterdir())


def test_markdown_hides_the_users_words(failed, tmp_path, capsys):
    Printer("markdown", False, None)([failed])
    assert "moonshot" in capsys.readouterr().out
    Printer("markdown", False, [tmp_path / "a.md"], hide=["moonshot"])([failed])
    for text in (capsys.readouterr().out, (tmp_path / "a.md").read_text()):
        assert "name-1" in text and not any(word in text for word in PRIVATE)


@pytest.mark.parametrize(("format", "files"), [("text", []), ("html", ["a.md"]), ("markdown", ["a.xml"])])
def test_hide_is_refused_where_some_output_would_show_the_word(tmp_path, format, files):
    with pytest.raises(UsageError, match="make a bundle"):
        Printer(format, False, [tmp_path / name for name in files], hide=["moonshot"])


def test_report_takes_hide(failed):
    ran = command("report", failed.path, "--format=markdown", "--hide=moonshot")
    assert ran.code == 3 and "name-1" in ran.out and "moonshot" not in ran.out


def test_a_run_does_not_record_the_words_that_it_hides(tmp_path):
    asked = ["--backend=gloo", f"--case={GATHER}", "--repeats=1", "--out=out"]
    assert command("run", *asked, "--write=a.md", "--hide", "moonshot", cwd=tmp_path).code == 0
    assert "moonshot" not in (tmp_path / "out/plan.json").read_text()


def test_diff_hides_them_too(failed):
    shown = command("diff", failed.path, failed.path, "--format=markdown").out
    hidden = command("diff", failed.path, failed.path, "--format=markdown", f"--hide={failed.path.name}").out
    assert failed.path.name in shown and failed.path.name not in hidden and "name-1" in hidden


def test_the_sample_workflow_publishes_no_name(failed, tmp_path):
    """Its first command is the run, whose place a finished one takes here."""
    tokens = MarkdownIt().parse((ROOT / "docs/ci.md").read_text())
    (workflow,) = (yaml.safe_load(token.content) for token in tokens if token.info == "yaml workflow")
    steps = workflow["jobs"]["nightly"]["steps"]
    _, *later = (step["run"] for step in steps if step.get("run", "").startswith("collective-truth"))
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/nightly").symlink_to(failed.path)
    assert command("baseline", failed.path, "--out=known.yaml", cwd=tmp_path).code == 0
    published = [command(*shlex.split(line)[1:], cwd=tmp_path).out for line in later]
    uploaded = tmp_path / steps[-1]["with"]["path"]
    assert sorted(path.suffix for path in uploaded.iterdir()) == [".xml", ".zip"]
    with zipfile.ZipFile(next(uploaded.glob("*.zip"))) as bundle:
        published += [bundle.read(name).decode() for name in bundle.namelist()]
    published.append(next(uploaded.glob("*.xml")).read_text())
    assert [word for word in (*PRIVATE[1:], f"  {platform.node()}") if word in "".join(published)] == []


def test_a_word_is_hidden_in_any_case_and_inside_longer_ones(failed):
    hidden = names_in([failed.path], ["moonshot", "ab"])
    assert "moonshot" not in hidden("libmoonshot.so MoonshotError MOONSHOT_DEBUG moonshot2").lower()
    assert hidden("ab table") == "name-2 table"
