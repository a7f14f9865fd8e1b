"""Finds the markers in a Markdown page: `<!--= QUERY -->stated<!--/-->`."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from markdown_it import MarkdownIt

BLOCKS = ("table", "figure", "pair")

_MARK = re.compile(r"<!--\s*(?:(?P<close>/\s*-->)|=(?!=)(?P<query>(?:(?!<!--).)*?)(?P<end>-->|$|(?=<!--)))", re.M)
_CODE_SPAN = re.compile(r"\\.|<!--[^\n]*?-->|(?P<code>(?<!`)(?P<ticks>`+)(?!`).*?(?<!`)(?P=ticks)(?!`))", re.S)
_LINE_START = re.compile(r"(?:[\s>]|[-*+]\s|\d+[.)]\s)*")


@dataclass(frozen=True)
class Marker:
    line: int
    words: tuple[str, ...]
    options: dict[str, str]
    start: int
    stop: int
    """What the page states lies between `start` and `stop`."""


Flaw = tuple[int, str]
"""A line, and what is wrong on it."""


def find_markers(text: str) -> tuple[list[Marker], list[Flaw]]:
    markers: list[Marker] = []
    flaws: list[Flaw] = []
    marks = list(_MARK.finditer(_without_code(text, flaws)))
    while marks:
        opening = marks.pop(0)
        line = text.count("\n", 0, opening.start()) + 1
        if opening["close"]:
            flaws.append((line, "<!--/--> closes no marker"))
            continue
        closing = marks.pop(0) if marks and marks[0]["close"] else None
        try:
            markers.append(_marker(text, line, opening, closing))
        except ValueError as error:
            flaws.append((line, f"malformed marker: {error}"))
    return markers, flaws


def _marker(text: str, line: int, opening: re.Match[str], closing: re.Match[str] | None) -> Marker:
    if not opening["end"]:
        raise ValueError("it lacks its -->")
    parts = shlex.split(opening["query"])
    words = tuple(part for part in parts if "=" not in part)
    options = dict(part.split("=", 1) for part in parts if "=" in part)
    if not words or len(words) + len(options) < len(parts):
        raise ValueError("it asks nothing, or repeats an option")
    if words[0] == "pair":
        if closing:
            raise ValueError("a pair states nothing, so it takes no <!--/-->")
        return Marker(line, words, options, opening.end(), opening.end())
    if closing is None:
        raise ValueError("it is not closed by <!--/-->")
    before, stated = text[: opening.start()].rpartition("\n")[2], text[opening.end() : closing.start()]
    if words[0] in BLOCKS:
        if before.strip() or not re.fullmatch(r"[ \t]*\n(.*\n)?[ \t]*", stated, re.S):
            raise ValueError(f"a {words[0]}'s marker and its <!--/--> each need a line of their own")
    elif "\n" in stated:
        raise ValueError("it is not closed by <!--/--> on its line")
    elif _LINE_START.fullmatch(before):
        raise ValueError("Markdown does not render a line that starts with a comment; put a word before it")
    return Marker(line, words, options, opening.end(), closing.start())


def _without_code(text: str, flaws: list[Flaw]) -> str:
    """Markers in code are examples. Code is blanked out, so that every place stays the same."""
    starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]
    visible = list(text)
    for start, stop in _code(text, starts, flaws):
        visible[start:stop] = re.sub(".", " ", text[start:stop])
    return "".join(visible)


def _code(text: str, starts: list[int], flaws: list[Flaw]) -> Iterator[tuple[int, int]]:
    for token in MarkdownIt().enable("table").parse(text):
        first, last = token.map or (0, 0)
        start, stop = starts[first], starts[last]
        if token.type == "fence" and token.markup not in text[starts[max(last - 1, first + 1)] : stop]:
            flaws.append((first + 1, "this code fence is never closed, which would hide the markers after it"))
        if token.type in ("fence", "code_block"):
            yield start, stop
        elif token.type == "inline":
            yield from (span.span() for span in _CODE_SPAN.finditer(text, start, stop) if span["code"])
