"""What the logs of NCCL, RCCL and FlagCX have in common.

Launchers put prefixes on lines and ranks interleave on one line, so patterns search for a message and never anchor
at a line's start. Each begins with a literal and repeats a bounded number of times, which keeps reading linear.
"""

import re

MAX_WARNINGS = 20
FRAME = re.compile(r":\d{1,10}:\d{1,10} \[\d{1,4}\] ")
"""What follows the host name at the start of every message: process, thread and device."""

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_UNPARSED = re.compile(r"Invalid value [^\n]{0,80}? for (\w{1,80}), using default")
_IGNORED = re.compile(r" set by environment is ignored")
_VARIABLE = re.compile(r"(?:[NR]CCL|FLAGCX)_\w+$")
_LAST_ERROR = re.compile(r"Last error:|NCCL Last Error:")


def plain_text(text: str) -> str:
    """Without a terminal's colour codes, or the no-break spaces of a log pasted from a web page."""
    return _COLOUR.sub("", text).replace("\xa0", " ")


def printable(text: str) -> str:
    """Log text is shown on terminals, where control characters would act."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def split_last_error(message: str) -> tuple[str, str]:
    """An exception's own text, and the library's latest warning, which torch appends however old it is."""
    own, *appended = _LAST_ERROR.split(message, maxsplit=1)
    return own, "".join(appended).strip()


def warnings_in(text: str, marker: str) -> tuple[str, ...]:
    """The first distinct messages that follow `<marker> WARN`."""
    distinct: dict[str, None] = {}
    for match in re.finditer(rf"{marker} WARN (?=([^\r\n]{{1,300}}))", text):
        message = match[1]
        if frame := FRAME.search(message):
            # The last word has run into the next rank's host name.
            message = message[: frame.start()].rpartition(" ")[0]
        if message := printable(message).strip():
            distinct[message] = None
        if len(distinct) == MAX_WARNINGS:
            break
    return tuple(distinct)


def ignored_variables(text: str) -> tuple[str, ...]:
    names = set(_UNPARSED.findall(text))
    for match in _IGNORED.finditer(text):
        if name := _VARIABLE.search(text, max(0, match.start() - 80), match.start()):
            names.add(name[0])
    return tuple(sorted(names))
