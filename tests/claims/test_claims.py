"""Every way in which a page can disagree with its logs must fail."""

import json
import shutil
import sys
from hashlib import sha256

import pytest
from conftest import ROOT, command
from PIL import Image, PngImagePlugin

from collective_truth.claims.benchmarks import read_benchmark
from collective_truth.claims.markers import find_markers
from collective_truth.cli.claims import main
from collective_truth.evidence.sources import seal

TRUE = "We saw <!--= clean pass -->4<!--/--> passes.\n"
FIGURE = "<!--= figure arms {run} -->\n![Trials](figures/arms.png)\n<!--/-->\n"


class Project:
    def __init__(self, root, capsys):
        self.root, self.logs, self.readme, self._capsys = root, root / "logs", root / "README.md", capsys

    def check(self, text=None, *words):
        if text is not None:
            self.readme.write_text(text)
        code = main(self.root, list(words))
        return code, self._capsys.readouterr().out

    def fails(self, text, why, *words):
        code, out = self.check(text, *words)
        assert code == 1 and why in out, out

    def passes(self, text=None, *words):
        code, out = self.check(text, *words)
        assert code == 0, out
        return self.readme.read_text()

    def variant(self, change):
        """A sealed copy of the clean run, with its header changed."""
        folder = shutil.copytree(self.logs / "clean", self.logs / "other")
        header = json.loads((folder / "plan.json").read_text())
        change(header)
        (folder / "plan.json").write_text(json.dumps(header))
        seal(folder)
        return folder


@pytest.fixture
def project(tmp_path, capsys, clean_run, corrupt_run):
    shutil.copytree(clean_run, tmp_path / "logs/clean")
    shutil.copytree(corrupt_run, tmp_path / "logs/injected/flip")
    return Project(tmp_path, capsys)


@pytest.mark.parametrize(
    ("query", "true"),
    [
        ("clean verdict", "clean"),
        ("clean trials", "4"),
        ("clean pass arm=two", "2"),
        ("clean hang", "0"),
        ("clean cases", "24"),
        ("clean cases-checked arm=two", "48"),
        ("clean bound", "78%"),
        ("clean bound arm=two", "78%"),
        ("clean library", "Gloo"),
        ("clean hardware", "CPU"),
        ("clean ranks", "2"),
        ("clean channels", "1, 2"),
        ("clean runners", "not logged"),
        ("injected/flip verdict", "corrupt"),
        ("injected/flip wrong", "2"),
        ("injected/flip findings rank=1 kind=flipped-bits collective=all_gather", "48"),
        ("injected/flip findings rank=0", "0"),
        ("injected/flip faults-named", "1"),
        ("injected/flip faults-missed", "0"),
    ],
)
def test_values(project, query, true):
    project.passes(f"It is <!--= {query} -->{true}<!--/-->.")
    project.fails(f"# Title\n\nIt is <!--= {query} -->7<!--/-->.", f"stated '7', true '{true}'")


def test_a_wrong_number_in_the_docs_is_named_by_file_and_line(project):
    (project.root / "docs").mkdir()
    (project.root / "docs/study.md").write_text("```\ncode\n```\n" + TRUE.replace("4", "6"))
    project.fails(TRUE, "study.md:4: clean pass: stated '6', true '4'")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("a <!--= clean pass -->4", "not closed"),
        ("a <!--= clean pass -->4\nb<!--/-->", "on its line"),
        ("a <!--= clean pass 4<!--/-->", "lacks its -->"),
        ("a <!-- clean pass -->4<!--/-->", "closes no marker"),
        ("a <!--= -->4<!--/-->", "asks nothing"),
        ("a <!--= clean -->4<!--/-->", "a folder and a value"),
        ("a <!--= clean pass arm='two -->4<!--/-->", "malformed"),
        ("<!--= clean pass -->4<!--/--> passed", "starts with a comment"),
        ("- <!--= clean pass -->4<!--/--> passed", "starts with a comment"),
        ("a <!--= claen pass -->4<!--/-->", "Did you mean 'clean'"),
        ("a <!--= clean passed -->4<!--/-->", "unknown value"),
        ("a <!--= clean pass arm=none -->0<!--/-->", "unknown arm"),
        ("a <!--= clean pass rank=1 -->4<!--/-->", "does not apply"),
        ("a <!--= clean findings kind=zerod -->0<!--/-->", "unknown kind"),
        ("a <!--= clean findings rank=2 -->0<!--/-->", "unknown rank"),
        ("a <!--= clean faults-missed -->0<!--/-->", "no arm"),
        ("<!--= table arms clean -->\nprose\n<!--/-->", "only a table"),
        ("<!--= table findings clean -->\n<!--/-->", "no rows"),
        ("<!--= figure arms clean -->\n<!--/-->", "one image"),
        ("<!--= figure corruption clean -->\n![](figures/a.png)\n<!--/-->", "cannot be drawn"),
        ("<!--= pair clean clean -->", "two different runs"),
        ("```\na <!--= clean pass -->5<!--/-->", "never closed"),
    ],
)
def test_malformed_markers_fail_and_are_left_alone(project, text, why):
    project.fails(f"{TRUE}\n{text}\n", why, "--write")
    assert project.readme.read_text() == f"{TRUE}\n{text}\n"


@pytest.mark.parametrize(
    ("template", "found"),
    [
        ("a `{}` b", 0),
        ("a `` ` {} `` b", 0),
        ("~~~\n{}\n~~~", 0),
        ("    a {}", 0),
        ("a `over\ntwo lines` {} and `more`", 1),
        ("a stray ` tick\n\nb {} `c`", 1),
        ("| a |\n|---|\n| ` |\n| {} `c` |", 1),
        ("a \\` {} `", 1),
    ],
)
def test_only_markers_in_code_are_examples(template, found):
    markers, flaws = find_markers(template.format("<!--= run pass -->1<!--/-->"))
    assert (len(markers), flaws) == (found, [])


def test_nothing_to_check_fails(project):
    project.fails(f"All passed. `{TRUE.strip()}`", "nothing to check")


def test_write_refreshes_numbers_and_tables(project):
    tables = ("arms clean", "findings injected/flip", "faults injected/flip")
    text = project.passes(
        TRUE.replace("4", "") + "".join(f"<!--= table {t} -->\n<!--/-->\n" for t in tables), "--write"
    )
    assert text.startswith(TRUE)
    assert "| all_gather.list | flipped-bits | 24 | all_gather.list/float32/n=1 |" in text
    assert "| bitflip | named |" in text
    project.passes(text.replace(" | ", "   | ").replace("| ---", "| :-----"))
    project.fails(text.replace("| two | 2 |", "| two | 6 |"), "README.md:7: table arms: stated '| two | 6 |")
    project.fails(text.replace("| bitflip | named |\n", ""), "stated 'no more rows'")


def test_text_from_logs_stays_text(project):
    project.variant(lambda header: header["plan"]["arms"][0]["env"].update(X="<b>|\n<!--/-->`"))
    text = project.passes("<!--= table arms other -->\n<!--/-->\n", "--write")
    assert text.count("<!--/-->") == 1 and "<b>" not in text


def test_a_figure_must_show_what_the_logs_give(project):
    project.fails(FIGURE.format(run="clean"), "figures/arms.png is missing")
    project.passes(None, "--write")
    assert "wrote" not in project.check(None, "--write")[1]
    project.fails(FIGURE.format(run="injected/flip"), "does not show what the logs give")

    path, metadata = project.root / "figures/arms.png", PngImagePlugin.PngInfo()
    image = Image.open(path)
    for key, value in image.text.items():
        metadata.add_text(key, value)
    image.rotate(180).save(path, pnginfo=metadata)
    project.fails(FIGURE.format(run="clean"), "retouched")
    image.save(path)
    project.fails(None, "no plotted data")
    path.write_text("no picture")
    project.fails(None, "cannot be read")


def test_a_figure_needs_a_marker(project):
    project.passes(FIGURE.format(run="clean"), "--write")
    project.fails(TRUE + "![Trials](figures/arms.png)", "arms.png: no marker accounts for this figure")


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda run: (run / "ranks/0001.log").write_text("edited"), "ranks/0001.log has changed"),
        (lambda run: (run / "ranks/0001.jsonl").unlink(), "ranks/0001.jsonl has gone missing"),
        (lambda run: (run / "notes.txt").touch(), "notes.txt was added"),
        (lambda run: shutil.copytree(run / "ranks", run / "a/b"), "a/b/0000.log was added"),
        (lambda run: (run / "script.py").touch(), "script.py was added"),
        (lambda run: (run / "link").symlink_to("ranks"), "link is not a plain file"),
        (lambda run: (run / "SHA256SUMS").unlink(), "not sealed"),
        (lambda run: (run.parent / "empty").mkdir(), "not sealed"),
        (lambda run: (run.parent / "loose.log").touch(), "no seal covers"),
    ],
)
def test_any_log_that_is_not_as_sealed_fails_and_stops_writing(project, damage, why):
    damage(project.logs / "injected/flip")
    project.fails(TRUE, why)
    project.fails(TRUE.replace("4", "5"), why, "--write")
    assert ">5<" in project.readme.read_text()


def test_a_scripts_copy_is_allowed_only_with_the_headers_hash(project):
    folder = project.variant(lambda header: header.update(script={"sha256": sha256(b"pass").hexdigest()}))
    (folder / "script.py").write_text("pass")
    project.passes(TRUE)
    (folder / "script.py").write_text("print()")
    project.fails(TRUE, "script.py was added")


@pytest.mark.parametrize(
    ("change", "why", "counts_only"),
    [
        ({"name": "three"}, "differ in arms", False),
        ({"env": {"GLOO_SOCKET_IFNAME": "lo"}}, "arm two's variables", False),
        ({"init": "lazy"}, "arm two's options", False),
        ({"inject": ["bitflip@1"]}, "arm two's injected faults", False),
        ({"repeats": 3}, "arm two's trials: 2 of 2 against 2 of 3", True),
    ],
)
def test_a_pair_must_be_alike(project, change, why, counts_only):
    project.variant(lambda header: header["plan"]["arms"][1].update(change))
    project.fails("<!--= pair clean other -->", why)
    project.fails("<!--= figure verdicts clean other -->\n![](figures/a.png)\n<!--/-->", why)
    assert project.check("<!--= pair clean other counts=any -->")[0] == (0 if counts_only else 1)


def test_a_like_pair_passes_unless_one_inherited_a_setting(project):
    folder = project.variant(lambda header: None)
    project.passes("<!--= pair clean other -->")
    journal = folder / "run.jsonl"
    journal.write_text(journal.read_text().replace('"fingerprint":{', '"fingerprint":{"env.NCCL_ALGO":"Tree",'))
    seal(folder)
    project.fails(None, "inherited env.NCCL_ALGO: unset against Tree")


@pytest.mark.long
def test_a_real_scripts_run_pairs_with_ours(project):
    (project.root / "theirs.py").write_text("print('ALL CORRECT')")
    command("upstream", "add", "theirs.py", "--name", "theirs", cwd=project.root)
    run = ["--backend", "gloo", "--repeats", 1, "--inject", "bitflip@1", "--out", "logs/script"]
    command("upstream", "run", "theirs", *run, cwd=project.root)
    page = "<!--= figure verdicts script injected/flip counts=any -->\n![](figures/a.png)\n<!--/-->\n"
    project.passes(page, "--write")
    (project.logs / "script/script.py").unlink()  # as in a fresh clone
    project.passes(page + "It passed <!--= script pass -->1<!--/--> time.")
    project.fails(page + "It checked <!--= script cases -->1<!--/--> case.", "has no cases")


def test_the_script_checks_a_users_own_pages(project):
    script = [sys.executable, ROOT / "scripts/verify_doc_figures.py"]
    project.readme.write_text(TRUE)
    ran = command("README.md", "--logs", "logs", cwd=project.root, prefix=script)
    assert (ran.code, ran.out) == (0, "Verified 1 claim in 1 page\n")
    assert command("absent.md", "--logs", "logs", cwd=project.root, prefix=script).code == 2


def test_benchmark_values_come_from_raw_timings(project):
    (folder := project.logs / "speed").mkdir()

    def measure(*seconds):
        small = {"type": "samples", "name": "small", "samples": [1e-4]}
        records = [
            {"type": "machine", "hardware": "a CPU"},
            small,
            {**small, "name": "preflight.2", "samples": seconds},
        ]
        (folder / "timings.jsonl").write_text("\n".join(map(json.dumps, records)))

    measure(1, 2, 9)
    seal(folder)
    page = "On <!--= speed hardware --><!--/-->: <!--= speed preflight.2 --><!--/-->\n\n"
    text = project.passes(page + "<!--= table benchmark speed prefix=preflight -->\n<!--/-->\n", "--write")
    assert ">a CPU<" in text and ">2 s<" in text and "| 2 s | at most 1 s | NO |" in text and "small" not in text
    measure(1, 3, 9)
    project.fails(None, "timings.jsonl has changed")
    seal(folder)
    project.fails(None, "stated '2 s', true '3 s'")


def test_a_figure_that_divides_by_an_unrecorded_timing_says_so_and_is_not_in_the_readme():
    """The README promises that all its numbers come from raw records."""
    rows = [row for name in ("speed-h100", "speed-h100-c") for row in read_benchmark(ROOT / "logs" / name)]
    against_nccl_tests = [row for row in rows if "nccl-tests" in row.what]
    assert len(against_nccl_tests) == 4
    for row in against_nccl_tests:
        assert "our earlier, unrecorded timing" in row.what
        assert row.name not in (ROOT / "README.md").read_text()
