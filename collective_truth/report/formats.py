"""The formats that results can be printed in."""

import json
from collections.abc import Callable, Sequence

from collective_truth.analysis.result import Result
from collective_truth.report.data import results_json
from collective_truth.report.run import run_document
from collective_truth.report.text import as_text

FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    "text": lambda results: "\n\n".join(as_text(run_document(result)) for result in results),
    "json": lambda results: json.dumps(results_json(results)),
}
