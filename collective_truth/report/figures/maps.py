"""Draws the figures with ranks along an axis: the corruption map and the heat map."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from collective_truth.report.figures.sheet import INK, LEFT, MUTED, PALE, RIGHT, Look, Sheet

# Six colours against five hatches: no two kinds share both.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_HATCHES = ("////", "xxxx", "....", "\\\\\\\\", "----")
_MAX_LABELLED = 16


def corruption(sheet: Sheet, data: dict[str, Any]) -> None:
    ranks, left, width, other = data["ranks"], LEFT + 0.7, 6.75, RIGHT - 0.45
    height = min(0.27 * ranks, 2.2)
    row = height / ranks
    kinds = dict.fromkeys(mark["kind"] for panel in data["panels"] for mark in panel["marks"])
    looks = {kind: Look(*look) for kind, *look in zip(kinds, cycle(_COLOURS), cycle(_HATCHES), strict=False)}
    for panel in data["panels"]:
        sheet.text(LEFT, sheet.advance(0.32), panel["label"], 9.5, RIGHT - LEFT)
        top, slots = sheet.y, panel["slots"]
        middle, slot_width = sheet.advance(height), width / slots
        sheet.box(left, middle, width, height, Look(PALE))
        sheet.box(other, middle, RIGHT - other, height, Look(PALE))
        for rank in range(0, ranks, -(-ranks // 8)):
            sheet.text(left - 0.06, top + (rank + 0.5) * row, f"rank {rank}", 9, ha="right")
        for mark in panel["marks"]:
            x, span = other, RIGHT - other
            if mark["slot"] is not None:
                span = max((mark["stop"] - mark["start"]) / mark["of"] * slot_width, 0.07)
                x = left + (mark["slot"] + mark["start"] / mark["of"]) * slot_width
                x = min(x, left + (mark["slot"] + 1) * slot_width - span)
            sheet.box(x, top + (mark["rank"] + 0.5) * row, span, max(row - 0.03, 0.05), looks[mark["kind"]])
        y = sheet.advance(0.24)
        for slot in range(0, slots + 1, -(-slots // 8)):
            x = left + slot * slot_width
            sheet.page.plot([x, x], [top, top + height + 0.03], color=MUTED, linewidth=0.6)
            sheet.text(x, y + 0.02, f"{slot * panel['count']:,}", 8.5, ha="right" if slot == slots else "center")
        sheet.text((other + RIGHT) / 2, y + 0.02, "other", 8.5, ha="center")
    sheet.text(left + width / 2, sheet.advance(0.2), "offset in the output, in elements", 9, color=MUTED, ha="center")
    sheet.legend(looks, kinds)


def links(sheet: Sheet, data: dict[str, Any]) -> None:
    ranks, step = data["ranks"], data["step"]
    cells, side = -(-ranks // step), min(1.6 + 0.3 * ranks, 5.4)
    wrong = np.full((cells, cells), np.nan)
    for sender, receiver, count in data["cells"]:
        wrong[sender, receiver] = count
    left, most, end = (RIGHT - side) / 2, np.nanmax(wrong), cells * step - 0.5
    axes = sheet.axes(left, side, side)
    # The palest shades are left out, so that one wrong slot stands clear of none.
    shades = ListedColormap(colormaps["Oranges"](np.linspace(0.4, 1, 16))).with_extremes(bad=PALE)
    image = axes.imshow(wrong, shades, vmin=0, vmax=most, extent=(-0.5, end, end, -0.5), interpolation="nearest")
    axes.set(xlabel="receiving rank", ylabel="sending rank")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_MAX_LABELLED, integer=True, steps=[1, 2, 4, 8, 10]))
    if ranks <= _MAX_LABELLED:
        for sender, receiver, count in data["cells"]:
            ink = "white" if count > most / 3 else INK
            axes.text(receiver, sender, str(count), size=9, color=ink, ha="center", va="center")
    else:
        scale = sheet.axes(left + side + 0.15, 0.14, side)
        sheet.figure.colorbar(image, scale, label="wrong slots", ticks=MaxNLocator(integer=True))
    sheet.advance(side + 0.5)
