"""A document as GitHub-flavoured Markdown.

GitHub finds mentions, issue numbers, emoji and addresses after it has undone backslash escapes. Only code is exempt,
so every word that could mean anything to it goes in a code span.
"""

import re
from collections.abc import Iterator, Sequence

from collective_truth.report.document import Block, Bullets, Code, Document, Item, Paragraph, Table, printable

_WORD = re.compile(r"(\(?)(.*?)([,.;:)]{0,3})")
_INERT = re.compile(r"(?!.*(?:www\.|gh-\d))(?:[^\W_]|[-+,.;%'\"()?])*", re.IGNORECASE)
_STARTS_A_BLOCK = re.compile(r"[-+]|\d+[.)](?: |$)")


def as_markdown(document: Document) -> str:
    parts = [f"## {_inline(document.title)}", *map(_block, document.lead)]
    for section in document.sections:
        if section.blocks:
            parts += [f"### {_inline(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(parts)


def _block(block: Block) -> str:
    match block:
        case Paragraph(text, strong):
            return f"> **{_inline(text)}**" if strong else _line(text)
        case Bullets(items):
            return "\n".join(line for item in items for line in _item(item))
        case Table(headings, rows):
            return "\n".join([_row(headings), "|" + "---|" * len(headings), *map(_row, rows)])
        case Code(text):
            fence = _backticks(text, least=3)
            return "\n".join([f"{fence}text", printable(text, keep="\n"), fence])


def _item(item: Item) -> Iterator[str]:
    yield f"- {_line(item.text)}"
    yield from (f"  - {_line(detail)}" for detail in item.details if detail.strip())
    if item.link:
        yield f"  - <{item.link}>"
    if item.command:
        yield f"  - {_code(printable(item.command))}"


def _row(cells: Sequence[str]) -> str:
    # A table is cut into cells before code spans are read, so a pipe needs its backslash even inside one.
    return "| " + " | ".join(_inline(cell).replace("|", "\\|") for cell in cells) + " |"


def _line(text: str) -> str:
    """Text at the start of a line, where a dash or a number would begin a list."""
    line = _inline(text)
    marker = _STARTS_A_BLOCK.match(line)
    if not marker:
        return line
    sign = len(marker[0].rstrip()) - 1
    return f"{line[:sign]}\\{line[sign:]}"


def _inline(text: str) -> str:
    return " ".join(map(_word, printable(text).split()))


def _word(word: str) -> str:
    parts = _WORD.fullmatch(word)
    assert parts
    opening, core, closing = parts.groups()
    return word if _INERT.fullmatch(core) else f"{opening}{_code(core)}{closing}"


def _code(text: str) -> str:
    ticks, pad = _backticks(text, least=1), (" " if "`" in text else "")
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _backticks(text: str, least: int) -> str:
    """More than any run in `text`, so that nothing in it can end the code."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
