"""A report before it has a format. Every string in it is plain text, which each format must keep as text."""

import re
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Paragraph:
    text: str
    strong: bool = False


PLACEHOLDER = re.compile(r"<(home|home-of-user-\d+|scratch|withheld(?: \d+)?|(?:ipv[46]|mac|uuid|loopback)-\d+)>")
"""For what is not recorded, or not to be published."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    purpose: str = ""

    @property
    def quoted(self) -> list[str]:
        return list(map(_for_a_shell, self.words))

    @property
    def text(self) -> str:
        return " ".join(self.quoted)


def _for_a_shell(word: str) -> str:
    """A placeholder becomes a variable, which the shell asks for by name if it is not set."""
    *pieces, last = PLACEHOLDER.split(word)
    quoted = ""
    for text, mark in zip(pieces[::2], pieces[1::2], strict=True):
        own_name = re.search(r"([A-Za-z_]\w*)=$", text) if mark.startswith("withheld") else None
        variable = own_name[1] if own_name else re.sub(r"\W", "_", mark).upper()
        quoted += (text and shlex.quote(text)) + ('"$HOME"' if mark == "home" else f'"${{{variable}:?}}"')
    return quoted + (shlex.quote(last) if last or not quoted else "")


@dataclass(frozen=True)
class Item:
    text: str
    details: Sequence[str] = ()
    link: str | None = None
    """One of our own addresses, never from a plan or a log."""
    command: Command | None = None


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


Block = Paragraph | Bullets | Table | Code | Command


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    figure: str | None = None
    """The kind that belongs with it, in a format that has figures."""


@dataclass(frozen=True)
class Document:
    title: str
    lead: Sequence[Block]
    sections: Sequence[Section]


def bullets(texts: Sequence[str], most: int = 20) -> list[Block]:
    """Nothing for no texts; and the first few for very many."""
    shown = [*texts[:most], *([f"and {len(texts) - most} more"] if len(texts) > most else [])]
    return [Bullets([Item(text) for text in shown])] if texts else []


def edited(document: Document, edit: Callable[[Block], Block]) -> Document:
    sections = [replace(section, blocks=list(map(edit, section.blocks))) for section in document.sections]
    return Document(document.title, list(map(edit, document.lead)), sections)


def reworded(block: Block, edit: Callable[[str], str], edit_command: Callable[[Command], Command | None]) -> Block:
    match block:
        case Paragraph(text) | Code(text):
            return replace(block, text=edit(text))
        case Bullets(items):
            return Bullets(
                [
                    Item(edit(i.text), [*map(edit, i.details)], i.link, i.command and edit_command(i.command))
                    for i in items
                ]
            )
        case Table(headings, rows):
            return Table(headings, [list(map(edit, row)) for row in rows])
        case Command():
            return edit_command(block) or Paragraph("A command is left out.")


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
                yield from (
                    f"    {printable(line)}"
                    for line in (*item.details, item.link, item.command and item.command.text)
                    if line
                )
        case Table(headings, rows):
            cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)
        case Command():
            yield f"  {printable(block.text)}"
        case Code(text):
            yield from textwrap.indent(printable(text, keep="\n"), "  ").splitlines()
