"""The formats that results can be printed in."""

import html
import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial

from collective_truth.analysis.result import Result, worst_first, worst_verdict
from collective_truth.evidence.bundle import names_in
from collective_truth.plan.privacy import Secrets
from collective_truth.report.brief import as_screen, runs_brief
from collective_truth.report.data import results_json
from collective_truth.report.document import Document, as_text, printable
from collective_truth.report.junit import as_junit
from collective_truth.report.markdown import as_markdown, redacted
from collective_truth.report.run import headline, run_document

Renderer = Callable[[Sequence[Result]], str]
BRIEF = "brief"
"""What `text` is on the command line, without --verbose."""


def as_issue(results: Sequence[Result], documents: Sequence[Document], hide: Sequence[str] = ()) -> str:
    """Markdown is for posting in public, so it loses the names that a bundle loses."""
    names = names_in([result.path for result in results], [*hide, *(word for each in results for word in each.hide)])
    return as_markdown(*(redacted(document, names) for document in documents))


def _issue_on_runs(results: Sequence[Result]) -> str:
    return as_issue(results, list(map(run_document, worst_first(results))))


def as_html(results: Sequence[Result], summary: Document | None = None) -> str:
    """One self-contained page: no scripts, and nothing to fetch. A `summary` of all the runs comes before them."""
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
            "figures": {kind: (alt, b64encode(png).decode()) for kind, (alt, png) in inline_figures(result).items()},
        }
        for result in results
    ]
    first = [{"verdict": worst_verdict(results).verdict, "document": summary, "figures": {}}] if summary else []
    injected = "INJECTED. " if any(result.plan.injections for result in results) else ""
    title = injected + (summary.title if summary else headline(worst_verdict(results)))
    page = pages.get_template("page.html").render(title=title, runs=first + runs, several=len(runs) > 1 and not summary)
    return page.encode("ascii", "xmlcharrefreplace").decode()  # right whatever the encoding of standard output


def without_old_secrets(render: Renderer, results: Sequence[Result]) -> str:
    """The first release recorded values that are now withheld."""
    text = render(results)
    for result in (each for each in results if each.header.format == 1):
        inherited = ((key.rpartition(".")[2], value) for key, value in result.fingerprint.items() if key[:4] == "env.")
        for value in Secrets([*inherited, *(pair for arm in result.plan.arms for pair in arm.env.items())]).values:
            for spelling in (value, json.dumps(value)[1:-1], html.escape(value, quote=False)):
                text = text.replace(spelling, "(withheld)")
    return text


_RENDERERS: dict[str, Renderer] = {
    BRIEF: lambda results: as_screen(runs_brief(results)),
    "text": lambda results: "\n\n".join(as_text(run_document(result)) for result in results),
    "json": lambda results: json.dumps(results_json(results)),
    "markdown": _issue_on_runs,
    "html": as_html,
    "junit": as_junit,
}
FORMATS: dict[str, Renderer] = {name: partial(without_old_secrets, render) for name, render in _RENDERERS.items()}
