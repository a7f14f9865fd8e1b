"""A page that is filled from the top down, in inches. At README width an inch is 100 pixels."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from PIL import Image

from collective_truth.report.document import printable

LEFT, RIGHT, WIDTH = 0.2, 8.3, 8.5
INK, MUTED, RULE, PALE = "#1f2328", "#59636e", "#d1d9e0", "#eff2f5"
_DPI = 160
_MAX_LINES = 4


class Look(NamedTuple):
    """Colour never stands alone: it comes with a hatch or a sign."""

    colour: str
    hatch: str = ""
    sign: str = ""
    ink: str = "white"


class Sheet:
    def __init__(self) -> None:
        self.figure = Figure(figsize=(WIDTH, 1), dpi=_DPI, facecolor="white")
        self._canvas = FigureCanvasAgg(self.figure)
        self._renderer = self._canvas.get_renderer()
        self.page = self.figure.add_axes((0, 0, 1, 1))
        self.page.set_axis_off()
        self.y = 0.14
        """How far down the page is full."""

    def advance(self, height: float) -> float:
        """Takes a band of the page, and returns its middle."""
        self.y += height
        return self.y - height / 2

    def measure(self, text: str, size: float = 10, weight: str = "normal") -> float:
        font = FontProperties(size=size, weight=weight)
        return self._renderer.get_text_width_height_descent(printable(text[:300]), font, False)[0] / _DPI

    def text(
        self, x: float, y: float, text: str, size: float = 10, room: float = WIDTH, weight: str = "normal", **style: Any
    ) -> None:
        """One line, cut short where it needs more than `room`."""
        text = printable(text[:300])
        while len(text) > 1 and (width := self.measure(text, size, weight)) > room + 0.01:
            text = text[: min(len(text) - 2, int(len(text) * room / width))] + "…"
        self.page.text(x, y, text, size=size, weight=weight, **{"color": INK, "va": "center_baseline", **style})

    def wrap(self, text: str, size: float, room: float, weight: str = "normal") -> list[str]:
        lines = [""]
        for word in text.split(" "):
            longer = f"{lines[-1]} {word}".lstrip()
            if lines[-1] and len(lines) < _MAX_LINES and self.measure(longer, size, weight) > room:
                lines.append(word)
            else:
                lines[-1] = longer
        return lines

    def paragraph(self, text: str, size: float, weight: str = "normal", color: str = INK) -> None:
        for line in self.wrap(text, size, RIGHT - LEFT, weight):
            self.text(LEFT, self.advance(size / 52), line, size, RIGHT - LEFT, weight, color=color)

    def box(self, x: float, y: float, width: float, height: float, look: Look) -> None:
        """`y` is its middle."""
        corner = (x, y - height / 2)
        self.page.add_patch(Rectangle(corner, width, height, fc=look.colour, ec=look.ink, hatch=look.hatch, lw=0))

    def rule(self) -> None:
        self.page.plot([LEFT, RIGHT], [self.y, self.y], color=RULE, linewidth=0.8)

    def legend(self, looks: Mapping[str, Look], names: Iterable[str]) -> None:
        x, y = LEFT, self.advance(0.36) + 0.04
        for name in names:
            look, width = looks[name], 0.55 + self.measure(name, 9.5)
            if x + width > WIDTH:
                x, y = LEFT, self.advance(0.24)
            self.box(x, y, 0.28, 0.18, look)
            self.text(x + 0.14, y, look.sign, 9, color=look.ink, ha="center")
            self.text(x + 0.35, y, name, 9.5)
            x += width

    def axes(self, x: float, width: float, height: float) -> Axes:
        """Ordinary axes, whose top is where the page is full."""
        axes = self.page.inset_axes((x, self.y, width, height), transform=self.page.transData)
        axes.tick_params(labelsize=9, length=2, color=MUTED)
        axes.spines[:].set_color(RULE)
        return axes

    def image(self) -> Image.Image:
        height = self.y + 0.12
        self.figure.set_size_inches(WIDTH, height)
        self.page.set(xlim=(0, WIDTH), ylim=(height, 0))
        self._canvas.draw()
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba()))
