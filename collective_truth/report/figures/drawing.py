"""From the data to plot to a picture, without pyplot's global state."""

import warnings

import matplotlib.style
from PIL import Image

from collective_truth.report.figures import bars, maps, tables
from collective_truth.report.figures.plots import Plot
from collective_truth.report.figures.sheet import MUTED, Sheet

_BODIES = {
    "arms": bars.arms,
    "verdicts": bars.verdicts,
    "faults": tables.faults,
    "corruption": maps.corruption,
    "support": tables.support,
    "links": maps.links,
    "machines": tables.machines,
}
# The user's matplotlibrc is set aside: it could hand their text to LaTeX.
_STYLE = ("default", {"text.parse_math": False, "hatch.linewidth": 0.6})


def draw(plot: Plot) -> Image.Image:
    with matplotlib.style.context(list(_STYLE)), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        sheet = Sheet()
        sheet.paragraph(plot.title, 12.5, "bold")
        sheet.advance(0.1)
        _BODIES[plot.kind](sheet, plot.data)
        sheet.advance(0.1)
        for note in plot.notes:
            sheet.paragraph(note, 9, color=MUTED)
        return sheet.image()
