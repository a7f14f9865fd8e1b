"""JUnit XML: a suite for each run, with a test for each case and each arm. Many doubts belong to neither, so the
verdict has a test too."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from collective_truth.analysis.result import Break, Finding, Result
from collective_truth.analysis.summaries import arm_verdict, case_outcomes
from collective_truth.plan.cases import parse_case
from collective_truth.report import words
from collective_truth.report.document import as_text, printable
from collective_truth.report.news import news_headline
from collective_truth.report.run import headline, run_document

MAX_CASES = 1000
"""Of more, those of one call, dtype and op share a test."""
_TAGS = {"corrupt": "failure", "inconclusive": "error", "known": "skipped", "unchecked": "skipped"}
_MAX_LINES = 20


def as_junit(results: Sequence[Result]) -> str:
    root = Element("testsuites", name="collective-truth")
    root.extend([_suite(result) for result in results])
    for element in (root, *root):
        tags = Counter(inner.tag for inner in element.iter())
        element.attrib |= {"tests": str(tags["testcase"]), "failures": str(tags["failure"])}
        element.attrib |= {"errors": str(tags["error"]), "skipped": str(tags["skipped"])}
    for element in root.iter():  # XML 1.0 cannot hold most control characters, even escaped
        element.attrib = {name: printable(value) for name, value in element.attrib.items()}
        element.text = element.text and printable(element.text, keep="\n")
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="us-ascii").decode()


def _suite(result: Result) -> Element:
    plan, news = result.plan, result.news
    name = plan.name + (" (INJECTED)" if plan.injections else "")
    suite = Element("testsuite", name=name, time=f"{result.seconds or 0:.3f}")
    properties = SubElement(suite, "properties")
    facts = {"verdict": result.verdict, "stack": words.caption(result), "injected": " ".join(plan.injections)}
    for key, value in {**facts, "seed": str(plan.seed), "folder": str(result.path)}.items():
        SubElement(properties, "property", name=key, value=value)
    test = SubElement(suite, "testcase", classname=name, name="verdict", time="0")
    message = f"{headline(result)}. {news_headline(news)}" if news else headline(result)
    _mark(test, _state(result.verdict, news.verdict if news else None), message, (news or result).doubts)
    _add_arms(suite, name, result)
    if result.has_cases:
        _add_cases(suite, name, result)
    SubElement(suite, "system-out").text = as_text(run_document(result))
    return suite


def _state(verdict: str, on_what_is_new: str | None) -> str:
    if on_what_is_new is None:
        return verdict
    return "known" if on_what_is_new == "clean" != verdict else on_what_is_new


def _add_arms(suite: Element, name: str, result: Result) -> None:
    failed: dict[str, list[Finding | Break]] = defaultdict(list)
    for failure in _failures(result):
        failed[failure.arm].append(failure)
    for arm in result.arms:
        seconds = sum(trial.seconds for trial in arm.trials)
        test = SubElement(suite, "testcase", classname=name, name=f"arm {arm.name}", time=f"{seconds:.3f}")
        tally = ", ".join(f"{count} {outcome}" for outcome, count in arm.counts.items() if count)
        new = _verdict_on(failed[arm.name]) or (
            "inconclusive" if arm.counts["missing"] + arm.counts["empty"] else "clean"
        )
        state = _state(arm_verdict(arm), new if result.news else None)
        _mark(test, state, f"of {words.count(arm.planned, 'trial')}: {tally}", map(_line, failed[arm.name]))


def _add_cases(suite: Element, name: str, result: Result) -> None:
    """Names do not depend on outcomes, so that a test has a history."""
    outcomes, news = case_outcomes(result), result.news
    lost = {**news.unchecked, **news.unsupported} if news else {}
    failed: dict[str | None, list[Finding | Break]] = defaultdict(list)
    for failure in _failures(result):
        failed[failure.case].append(failure)
    groups: dict[str, list[str]] = defaultdict(list)
    for case in outcomes:
        groups[case if len(outcomes) <= MAX_CASES else _group_of(case)].append(case)
    for title, cases in groups.items():
        test = SubElement(suite, "testcase", classname=f"{name}.{title.partition('/')[0]}", name=title, time="0")
        failures = [failure for case in cases for failure in failed.get(case, ())]
        if verdict := _verdict_on(failures):
            _mark(test, verdict, _line(failures[0]), map(_line, failures))
        elif missed := [
            f"{case} is no longer checked under {words.some(lost[case])}" for case in cases if case in lost
        ]:
            _mark(test, "inconclusive", missed[0], missed)
        elif known := [f"{case}: {news.known[case]}" for case in cases if news and case in news.known]:
            _mark(test, "known", f"known failure: {known[0].partition(': ')[2]}", known)
        elif not any(outcomes[case] == "pass" for case in cases):
            _mark(test, "unchecked", outcomes[cases[0]], ())


def _group_of(text: str) -> str:
    case = parse_case(text)
    return f"{case.call}/{case.dtype}/*" + (f"/op={case.op}" if case.op else "")


def _failures(result: Result) -> Iterator[Finding | Break]:
    """Against a baseline, only the new ones."""
    return chain((result.news or result).findings, (result.news or result).breaks)


def _verdict_on(failures: Sequence[Finding | Break]) -> str | None:
    """Findings come first among them."""
    return None if not failures else "corrupt" if isinstance(failures[0], Finding) else "inconclusive"


def _line(f: Finding | Break) -> str:
    if isinstance(f, Finding):
        return f"arm {f.arm}, trial {f.trial}, rank {f.rank}, {f.case}: {f.kind}: {f.summary}"
    return f"arm {f.arm}, trial {f.trial}, {words.ranks(f.origin)}, {f.case or f.phase}: {f.outcome}: {f.message}"


def _mark(test: Element, state: str, message: str, lines: Iterable[str]) -> None:
    if state != "clean":
        shown = list(islice(rest := iter(lines), _MAX_LINES))
        more = [f"and {left} more"] if (left := sum(1 for _ in rest)) else []
        SubElement(test, _TAGS[state], type=state, message=message).text = "\n".join(shown + more)
