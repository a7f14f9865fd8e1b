"""Figures from runs alone. `plots` decides what is shown; `drawing` only decides how it looks."""

from collective_truth.analysis.result import Result
from collective_truth.report.figures.plots import Plot, all_plots


def render(plot: Plot) -> bytes:
    """A PNG that carries its plotted data."""
    # matplotlib is slow to import, and checking a figure does not need it.
    from collective_truth.report.figures.drawing import draw
    from collective_truth.report.figures.png import encode

    return encode(draw(plot), plot)


def inline_figures(result: Result) -> list[tuple[str, bytes]]:
    """Alt text and PNG of every figure that this one run allows."""
    return [(plot.alt, render(plot)) for plot in all_plots([result]).values()]
