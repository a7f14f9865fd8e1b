"""A document as GitHub-flavoured Markdown.

GitHub finds mentions, issue numbers, emoji and addresses after it has undone backslash escapes. Only code is exempt,
so every word that could mean anything to it goes in a code span.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from collective_truth.report.document import (
    Block,
    Bullets,
    Code,
    Command,
    Document,
    Item,
    Paragraph,
    Table,
    edited,
    printable,
    reworded,
)

_WORD = re.compile(r"(\(?)(.*?)([,.;:)]{0,3})")
_INERT = re.compile(r"(?!.*(?:www\.|gh-\d))(?:[^\W_]|[-+,.;%'\"()?])*", re.IGNORECASE)
_STARTS_A_BLOCK = re.compile(r"[-+]|\d+[.)](?: |$)")


GITHUB_LIMIT = 65_536
"""Characters in an issue. Bytes are counted here, which is safe however GitHub counts."""
_SHORTENED = "This was shortened to fit an issue. The other formats hold the rest."


def as_markdown(*documents: Document) -> str:
    """Lists and tables keep their first entries, so what matters most must come first in each."""
    text, most = "\n\n".join(map(_whole, documents)), 256
    while len(text.encode()) >= GITHUB_LIMIT and most:
        shortened = [_whole(_shortened(document, most)) for document in documents[: 4 * most]]
        left_out = f" It leaves out {len(documents) - len(shortened):,} reports." * (len(shortened) < len(documents))
        text, most = "\n\n".join([*shortened, _SHORTENED + left_out]), most // 2
    return text


def _shortened(document: Document, most: int) -> Document:
    """No more than `most` of anything, and texts in proportion."""
    width = 40 + 40 * most

    def clipped(text: str) -> str:
        return text if len(text) <= width else f"{text[:width]} ..."

    def shortened(block: Block) -> Block:
        if isinstance(block, Bullets) and len(block.items) > most:
            block = Bullets([*block.items[:most], Item("and more")])
        elif isinstance(block, Table) and len(block.rows) > most:
            block = Table(block.headings, [*block.rows[:most], [f"and {len(block.rows) - most:,} more"]])
        # Half a command would do something else.
        return reworded(block, clipped, lambda command: command if len(command.text) <= 4 * width else None)

    sections = [replace(section, blocks=section.blocks[: most + 1]) for section in document.sections]
    return edited(Document(clipped(document.title), document.lead, sections), shortened)


def redacted(document: Document, names: Callable[[str], str]) -> Document:
    """With `names` applied to all that could come from a user or a machine."""
    edit = partial(reworded, edit=names, edit_command=lambda command: Command(list(map(names, command.words))))
    return replace(edited(document, edit), title=names(document.title))


def _whole(document: Document) -> str:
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
        case Command():
            return _block(Code(printable(block.text)))
        case Code(text):
            fence = _backticks(text, least=3)
            return "\n".join([f"{fence}text", printable(text, keep="\n"), fence])


def _item(item: Item) -> Iterator[str]:
    yield f"- {_line(item.text)}"
    yield from (f"  - {_line(detail)}" for detail in item.details if detail.strip())
    if item.link:
        yield f"  - <{item.link}>"
    if item.command:
        yield f"  - {_code(printable(item.command.text))}"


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
