"""The formats that results can be printed in."""

import json
from collections.abc import Callable, Sequence

from collective_truth.analysis.result import Result
from collective_truth.report.data import results_json
from collective_truth.report.junit import as_junit
from collective_truth.report.markdown import as_markdown
from collective_truth.report.run import run_document
from collective_truth.report.text import as_text


def _html(results: Sequence[Result]) -> str:
    from collective_truth.report.html import as_html  # it brings Jinja2, pandas and matplotlib

    return as_html(results)


FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    "text": lambda results: "\n\n".join(as_text(run_document(result)) for result in results),
    "json": lambda results: json.dumps(results_json(results)),
    "markdown": lambda results: "\n\n".join(as_markdown(run_document(result)) for result in results),
    "html": _html,
    "junit": as_junit,
}
