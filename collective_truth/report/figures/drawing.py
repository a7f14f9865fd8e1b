"""From the data to plot to a picture, without pyplot's global state."""

import warnings
from typing import Any

import matplotlib.style
from PIL import Image

from collective_truth.report.figures import bars, maps
from collective_truth.report.figures.plots import Plot
from collective_truth.report.figures.sheet import INK, LEFT, MUTED, PALE, RIGHT, RULE, Look, Sheet

_GOOD, _BAD = Look("#0072b2", sign="✓"), Look("#d55e00", sign="✗")
_FATES = {
    "named": _GOOD,
    "caught": Look("#56b4e9", sign="✓", ink=INK),
    "missed": _BAD,
    "did not fire": Look(PALE, ink=MUTED),
}
_SUPPORT = {
    "pass": _GOOD,
    "wrong": _BAD,
    "broke": Look("#f0e442", sign="!", ink=INK),
    "unsupported": Look(RULE, sign="—", ink=INK),
    "skipped": Look(PALE, sign="s", ink=INK),
    "not run": Look(PALE, sign="?", ink=INK),
}
_ROW = 0.23


def _grid(sheet: Sheet, data: dict[str, Any], looks: dict[str, Look], left: float, width: float, spell: bool) -> None:
    for name, cells in zip(data["rows"], data["cells"], strict=True):
        y = sheet.advance(_ROW)
        sheet.text(LEFT, y, name, 9.5, left - LEFT - 0.1)
        for place, cell in enumerate(cells):
            if look := looks.get(cell):
                x, text = left + place * width, f"{look.sign} {cell}".strip() if spell else look.sign
                sheet.box(x, y, width - 0.03, _ROW - 0.03, look)
                sheet.text(x + width / 2 - 0.015, y, text, 9, color=look.ink, ha="center")


def faults(sheet: Sheet, data: dict[str, Any]) -> None:
    left = LEFT + 0.2 + max(sheet.measure(name, 9.5) for name in data["rows"])
    width = (RIGHT - left) / len(data["columns"])
    checkers, _, ranks = zip(*(column.rpartition(", ") for column in data["columns"]), strict=True)
    upper, lower = sheet.advance(0.22), sheet.advance(0.24)
    for checker in dict.fromkeys(checkers):
        span = checkers.count(checker) * width
        sheet.text(left + checkers.index(checker) * width + span / 2, upper, checker, 10, span, "bold", ha="center")
    for place, rank in enumerate(ranks):
        sheet.text(left + (place + 0.5) * width, lower, rank, 9, color=MUTED, ha="center")
    _grid(sheet, data, _FATES, left, width, spell=True)


def support(sheet: Sheet, data: dict[str, Any]) -> None:
    left = LEFT + 0.2 + min(max(sheet.measure(name, 9.5) for name in data["rows"]), 3.4)
    width = min((RIGHT - left - 0.3) / len(data["columns"]), 1.2)
    widest = max(sheet.measure(name, 9.5) for name in data["columns"])
    slanted = widest > width - 0.05
    sheet.advance(0.15 + widest * 0.7 if slanted else 0.24)
    style: dict[str, Any] = {"rotation": 45, "rotation_mode": "anchor"} if slanted else {"ha": "center"}
    for place, name in enumerate(data["columns"]):
        sheet.text(left + (place + 0.5 - 0.15 * slanted) * width, sheet.y - 0.1, name, 9.5, **style)
    _grid(sheet, data, _SUPPORT, left, width, spell=False)
    sheet.legend(_SUPPORT, [name for name in _SUPPORT if any(name in cells for cells in data["cells"])])


def machines(sheet: Sheet, data: dict[str, Any]) -> None:
    first, second, width = 2.4, 5.4, 2.85
    y = sheet.advance(0.24)
    for x, side in ((first, "A"), (second, "B")):
        sheet.text(x, y, side, weight="bold")
    for group in data["groups"]:
        sheet.advance(0.04)
        y = sheet.advance(0.25)
        sheet.box(LEFT, y, RIGHT - LEFT, 0.23, Look(PALE))
        sheet.text(LEFT + 0.05, y, group["label"], 9.5, weight="bold")
        for key, a, b in group["rows"]:
            y = sheet.advance(0.21)
            sheet.text(LEFT + 0.05, y, key, 9, first - LEFT - 0.15, color=MUTED)
            # Long values, such as paths, are cut where they are still alike.
            alike = next((n for n, pair in enumerate(zip(a, b, strict=False)) if len(set(pair)) > 1), 0)
            for x, value in ((first, a), (second, b)):
                sheet.text(x, y, f"…{value[alike - 12 :]}" if alike > 28 else value, 9, width)


_BODIES = {
    "arms": bars.arms,
    "verdicts": bars.verdicts,
    "faults": faults,
    "corruption": maps.corruption,
    "support": support,
    "links": maps.links,
    "machines": machines,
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
