"""The formats that results can be printed in."""

import html
import json
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.summaries import arm_verdict
from collective_truth.plan.privacy import Secrets
from collective_truth.report import words
from collective_truth.report.data import results_json, worst_verdict
from collective_truth.report.document import as_text, printable
from collective_truth.report.markdown import as_markdown
from collective_truth.report.run import headline, run_document

_TAGS = {"corrupt": "failure", "inconclusive": "error"}
_MAX_LINES = 20


def as_junit(results: Sequence[Result]) -> str:
    """A suite for each run, with a test for each arm. Many doubts belong to no arm, so the verdict has a test too."""
    root = Element("testsuites", name="collective-truth")
    root.extend([_suite(result) for result in results])
    for element in (root, *root):
        tags = Counter(inner.tag for inner in element.iter())
        element.attrib |= {"tests": str(tags["testcase"]), "failures": str(tags["failure"])}
        element.attrib |= {"errors": str(tags["error"]), "skipped": "0"}
    for element in root.iter():  # XML 1.0 cannot hold most control characters, even escaped
        element.attrib = {name: printable(value) for name, value in element.attrib.items()}
        element.text = element.text and printable(element.text, keep="\n")
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="us-ascii").decode()


def _suite(result: Result) -> Element:
    plan = result.plan
    name = plan.name + (" (INJECTED)" if plan.injections else "")
    suite = Element("testsuite", name=name, time=f"{result.seconds or 0:.3f}")
    properties = SubElement(suite, "properties")
    facts = {"verdict": result.verdict, "stack": words.caption(result), "injected": " ".join(plan.injections)}
    for key, value in {**facts, "seed": str(plan.seed), "folder": str(result.path)}.items():
        SubElement(properties, "property", name=key, value=value)
    test = SubElement(suite, "testcase", classname=name, name="verdict", time="0")
    _mark(test, result.verdict, headline(result), result.doubts)
    for arm in result.arms:
        seconds = sum(trial.seconds for trial in arm.trials)
        test = SubElement(suite, "testcase", classname=name, name=f"arm {arm.name}", time=f"{seconds:.3f}")
        tally = ", ".join(f"{count} {outcome}" for outcome, count in arm.counts.items() if count)
        _mark(test, arm_verdict(arm), f"of {words.count(arm.planned, 'trial')}: {tally}", _what_went_wrong(arm))
    SubElement(suite, "system-out").text = as_text(run_document(result))
    return suite


def _mark(test: Element, verdict: str, message: str, lines: Iterable[str]) -> None:
    if verdict != "clean":
        shown = list(islice(rest := iter(lines), _MAX_LINES))
        more = [f"and {left} more"] if (left := sum(1 for _ in rest)) else []
        SubElement(test, _TAGS[verdict], type=verdict, message=message).text = "\n".join(shown + more)


def _what_went_wrong(arm: ArmResult) -> Iterator[str]:
    for f in (finding for trial in arm.trials for finding in trial.findings):
        yield f"trial {f.trial}, rank {f.rank}, {f.case}: {f.kind}: {f.summary}"
    for b in (broken for trial in arm.trials for broken in trial.breaks):
        yield f"trial {b.trial}, {words.ranks(b.origin)}, {b.case or b.phase}: {b.outcome}: {b.message}"


def as_html(results: Sequence[Result]) -> str:
    """One self-contained page: no scripts, and nothing to fetch."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from collective_truth.report.figures import inline_figures  # slow to import

    pages = Environment(
        loader=PackageLoader("collective_truth.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value), keep="\n"),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["kind"] = lambda block: type(block).__name__
    runs = [
        {
            "verdict": result.verdict,
            "document": run_document(result),
            "figures": [(alt, b64encode(png).decode()) for alt, png in inline_figures(result)],
        }
        for result in results
    ]
    injected = "INJECTED. " if any(result.plan.injections for result in results) else ""
    page = pages.get_template("page.html").render(title=injected + headline(worst_verdict(results)), runs=runs)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # right whatever the encoding of standard output


def _without_old_secrets(render: Callable[[Sequence[Result]], str], results: Sequence[Result]) -> str:
    """The first release recorded values that are now withheld."""
    text = render(results)
    for result in (each for each in results if each.header.format == 1):
        inherited = ((key.rpartition(".")[2], value) for key, value in result.fingerprint.items() if key[:4] == "env.")
        for value in Secrets([*inherited, *(pair for arm in result.plan.arms for pair in arm.env.items())]).values:
            for spelling in (value, json.dumps(value)[1:-1], html.escape(value, quote=False)):
                text = text.replace(spelling, "(withheld)")
    return text


_RENDERERS: dict[str, Callable[[Sequence[Result]], str]] = {
    "text": lambda results: "\n\n".join(as_text(run_document(result)) for result in results),
    "json": lambda results: json.dumps(results_json(results)),
    "markdown": lambda results: "\n\n".join(as_markdown(run_document(result)) for result in results),
    "html": as_html,
    "junit": as_junit,
}
FORMATS = {name: partial(_without_old_secrets, render) for name, render in _RENDERERS.items()}
