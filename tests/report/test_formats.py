"""Markdown, HTML and JUnit, each read back with a parser."""

import base64
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from conftest import ROOT, command
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from collective_truth.analysis.verdict import load
from collective_truth.plan.model import Arm
from collective_truth.report.document import (
    Bullets,
    Code,
    Command,
    Document,
    Item,
    Paragraph,
    Section,
    Table,
    printable,
)
from collective_truth.report.formats import FORMATS
from collective_truth.report.markdown import as_markdown

HOSTILE = "a|b `c` <script>x</script> <img src=//e.test> @octocat #1 www.e.test ]]> \x1b[31m \ufffe \n```\n# é"
PIECES = [*"`|\\*_~<>[]()!#@&$:-+=.1a \n\t\x00", "```", "www.e.test", "http://e.test", "&lt;", "GH-1", ":x:", "<b>"]
GITHUB_WOULD_ACT_ON = re.compile(r"[@#$]|www\.|://|GH-\d|:\w+:")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def tokens(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)


def everywhere(text):
    blocks = [Paragraph(text), Bullets([Item(text, [text])]), Table([text, "b"], [[text, "d"]])]
    return as_markdown(Document(text, [Paragraph(text, strong=True)], [Section(text, [*blocks, Code(text)])]))


@pytest.fixture(scope="module")
def hostile(sweep):
    arm = Arm("odd", 1, {"GLOO_NOTE": HOSTILE})
    return sweep(name=HOSTILE, cases=("all_gather.single/float32/n=4",), arms=(arm,), inject=("bitflip@1",))


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=10).map("".join).filter(str.strip))
def test_any_text_stays_text_in_every_place_of_a_markdown_report(text):
    parsed = tokens(everywhere(text))
    assert [token.type for token in parsed] == [token.type for token in tokens(everywhere("x"))]
    for inline in (token for token in parsed if token.type == "inline" and token.content not in ("b", "d")):
        assert {child.type for child in inline.children} <= {"text", "code_inline", "strong_open", "strong_close"}
        assert "".join(child.content for child in inline.children).split() == printable(text).split()
        assert not any(GITHUB_WOULD_ACT_ON.search(child.content) for child in inline.children if child.type == "text")
    assert parsed[-1].content == printable(text, keep="\n") + "\n"


def test_a_command_stays_one_piece_of_code():
    line = Command(["x", HOSTILE])
    parsed = tokens(as_markdown(Document("t", [Bullets([Item("i", command=line)]), line], [])))
    spans = [child.content for token in parsed for child in token.children or () if child.type == "code_inline"]
    assert [*spans, parsed[-1].content.strip()] == [printable(line.text)] * 2


def test_markdown_has_what_a_maintainer_asks_for(corrupt_run):
    ran = command("report", corrupt_run, "--format", "markdown")
    assert ran.code == 1
    assert ran.out.startswith("## CORRUPT")
    for needed in ("**INJECTED", "### Arms", "/n=1`", "### Controls", "### Stack", "not tested", "truth replay"):
        assert needed in ran.out


def test_the_page_is_self_contained_and_keeps_text_as_text(hostile, clean_run):
    page = Page(FORMATS["html"]([load(clean_run), hostile]))
    assert not {"script", "iframe", "object", "base"} & {tag for tag, _ in page.tags}
    assert all(
        attributes.get(name, "data:").startswith("data:") for _, attributes in page.tags for name in ("src", "href")
    )
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert images
    assert all(image["alt"] and base64.b64decode(image["src"].split(",")[1])[1:4] == b"PNG" for image in images)
    assert printable(HOSTILE, keep="\n") in page.text
    assert "The worst of 2 runs: INJECTED. CORRUPT" in page.text


def test_the_page_leads_with_the_finding(hostile):
    page = FORMATS["html"]([hostile])
    assert page.index("On rank 1: one or two bits") < page.index("<img") < page.index("<table")
    assert page.count("<img") == 1 and "rank-0-only" not in page


def junit(*results):
    return ElementTree.fromstring(FORMATS["junit"](results))


def tally(element):
    return [int(element.get(name)) for name in ("tests", "failures", "errors")]


def test_junit_is_well_formed_whatever_the_plan_says(hostile, clean_run):
    root = junit(load(clean_run), hostile)
    assert [tally(element) for element in (root, *root)] == [[30, 3, 0], [27, 0, 0], [3, 3, 0]]
    assert root[1].get("name") == f"{printable(HOSTILE)} (INJECTED)"
    assert "rank 1, all_gather.single/float32/n=4: flipped-bits" in root.find(".//*[@name='arm odd']/failure").text


def test_junit_has_a_test_for_each_case_and_groups_too_many():
    layouts, standard = junit(load(ROOT / "logs/gloo-layouts"), load(ROOT / "logs/nccl-standard"))
    assert tally(layouts)[0] == 2 + 288 and layouts.get("skipped") == "60"
    assert layouts.find("*[@name='broadcast/float32/n=48/root=0/layout=strided/side=both']/failure") is not None
    assert tally(standard)[0] < 1000 and tally(standard)[1] == 2 + 4
    assert standard.find("*[@name='all_reduce/bfloat16/*/op=premul_sum']/failure") is not None


def test_junit_is_not_green_when_every_trial_passed_but_the_run_is_in_doubt(clean_run, copy_of):
    folder = copy_of(clean_run)
    (folder / "ranks/0000.log").write_text("added\n")
    root = junit(load(folder))
    assert tally(root) == [27, 0, 1]
    assert "has changed" in root.find(".//*[@name='verdict']/error").text


def test_junit_marks_arms_whose_trials_are_missing(clean_run, copy_of):
    folder = copy_of(clean_run)
    (folder / "ranks/0001.jsonl").unlink()
    assert tally(junit(load(folder))) == [27, 0, 3]


@pytest.mark.parametrize("format", ["text", "json", "markdown", "junit"])
def test_only_html_pays_for_heavy_imports(clean_run, format):
    traced = [sys.executable, "-X", "importtime", "-m", "collective_truth"]
    ran = command("report", clean_run, "--format", format, prefix=traced)
    assert ran.code == 0
    assert not re.findall(r"\| +(torch|pandas|matplotlib|jinja2)\n", ran.err)
