"""Results as one self-contained page: no scripts, and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from collective_truth.analysis.result import Result
from collective_truth.report.data import worst_verdict
from collective_truth.report.document import printable
from collective_truth.report.figures import inline_figures
from collective_truth.report.run import headline, run_document


def as_html(results: Sequence[Result]) -> str:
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
    injected = "INJECTED. " * any(result.plan.injections for result in results)
    page = pages.get_template("page.html").render(title=injected + headline(worst_verdict(results)), runs=runs)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # right whatever the encoding of standard output
