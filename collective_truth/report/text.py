"""A document for a terminal."""

import textwrap
from collections.abc import Iterator

from collective_truth.report.document import Block, Bullets, Code, Document, Paragraph, Table, printable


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
