"""A report before it has a format. Every string in it is plain text, which each format must keep as text."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Paragraph:
    text: str
    strong: bool = False


@dataclass(frozen=True)
class Item:
    text: str
    details: Sequence[str] = ()
    link: str | None = None
    """One of our own addresses, never from a plan or a log."""
    command: str | None = None


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Item]


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Code:
    text: str


Block = Paragraph | Bullets | Table | Code


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    title: str
    lead: Sequence[Block]
    sections: Sequence[Section]


def bullets(texts: Sequence[str], most: int = 20) -> list[Block]:
    """Nothing for no texts; and the first few for very many."""
    shown = [*texts[:most], *([f"and {len(texts) - most} more"] if len(texts) > most else [])]
    return [Bullets([Item(text) for text in shown])] if texts else []


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that they cannot move a cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def as_text(document: Document) -> str:
    lines = [printable(document.title), *(line for block in document.lead for line in _lines(block))]
    for section in document.sections:
        if section.blocks:
            lines += ["", printable(section.title)]
            lines += [f"  {line}".rstrip() for block in section.blocks for line in _lines(block)]
    return "\n".join(lines)


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield printable(text)
        case Bullets(items):
            for item in items:
                yield f"- {printable(item.text)}"
                yield from (f"    {printable(line)}" for line in (*item.details, item.link, item.command) if line)
        case Table(headings, rows):
            cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)
        case Code(text):
            yield from textwrap.indent(printable(text, keep="\n"), "  ").splitlines()
