"""Results as JUnit XML: a suite for each run, with a test for each arm and one for the verdict.

Many doubts belong to no arm, such as a missed control. The verdict's own test keeps such a run from looking green.
"""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from collective_truth.analysis.conclusions import arm_verdict
from collective_truth.analysis.result import ArmResult, Result
from collective_truth.report import words
from collective_truth.report.document import printable
from collective_truth.report.run import headline, run_document
from collective_truth.report.text import as_text

_TAGS = {"corrupt": "failure", "inconclusive": "error"}
_MAX_LINES = 20


def as_junit(results: Sequence[Result]) -> str:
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
    name = plan.name + " (INJECTED)" * bool(plan.injections)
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


def _mark(test: Element, verdict: str, message: str, lines: Sequence[str]) -> None:
    if verdict != "clean":
        more = [f"and {len(lines) - _MAX_LINES} more"] * (len(lines) > _MAX_LINES)
        SubElement(test, _TAGS[verdict], type=verdict, message=message).text = "\n".join([*lines[:_MAX_LINES], *more])


def _what_went_wrong(arm: ArmResult) -> list[str]:
    findings = (finding for trial in arm.trials for finding in trial.findings)
    breaks = (broken for trial in arm.trials for broken in trial.breaks)
    return [
        *(f"trial {f.trial}, rank {f.rank}, {f.case}: {f.kind}: {f.summary}" for f in findings),
        *(f"trial {b.trial}, {words.ranks(b.origin)}, {b.case or b.phase}: {b.outcome}: {b.message}" for b in breaks),
    ]
