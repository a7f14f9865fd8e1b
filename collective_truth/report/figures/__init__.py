"""Figures from runs alone. A file carries its plotted data, so that it can be checked without drawing it again."""

import io
import json
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from PIL import Image, PngImagePlugin

from collective_truth.analysis.result import Result
from collective_truth.report.figures.plots import Plot, plants_each_fault, plot_of

DATA_KEY = "collective-truth"
_PIXELS_KEY = "collective-truth pixels"
_COLOURS = 128


def _plotted(plot: Plot) -> str:
    return json.dumps(asdict(plot), sort_keys=True)


def _pixels(image: Image.Image) -> str:
    return sha256(image.convert("RGB").tobytes()).hexdigest()


def encode(image: Image.Image, plot: Plot) -> bytes:
    small = image.convert("RGB").quantize(_COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    metadata, file = PngImagePlugin.PngInfo(), io.BytesIO()
    metadata.add_text(DATA_KEY, _plotted(plot), zip=True)
    metadata.add_text(_PIXELS_KEY, _pixels(small))
    small.save(file, "PNG", pnginfo=metadata)
    return file.getvalue()


def mismatch(path: Path, plot: Plot) -> str | None:
    """Why the file is not a picture of `plot`; None if it is."""
    try:
        with Image.open(path) as image:
            if DATA_KEY not in image.info:
                return "carries no plotted data"
            if image.info[DATA_KEY] != _plotted(plot):
                return "does not show what the logs give"
            return None if image.info.get(_PIXELS_KEY) == _pixels(image) else "was retouched after it was drawn"
    except FileNotFoundError:
        return "is missing"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return f"cannot be read ({error})"


def render(plot: Plot) -> bytes:
    """A PNG that carries its plotted data."""
    # matplotlib is slow to import, and checking a figure does not need it.
    from collective_truth.report.figures.drawing import draw

    return encode(draw(plot), plot)


def inline_figures(result: Result) -> dict[str, tuple[str, bytes]]:
    """Kind -> alt text and PNG, of the figures that tell more of this run than its tables do."""
    arms_differ = len({frozenset((+arm.counts).items()) for arm in result.arms}) > 1
    kinds = ["corruption", "links", "faults" if plants_each_fault(result) else "arms" if arms_differ else None]
    plots = (plot_of(kind, [result]) for kind in kinds if kind)
    return {plot.kind: (plot.alt, render(plot)) for plot in plots if plot}
