"""Paths as placeholders, so that evidence names nobody's folders and reads the same anywhere."""

import os
import re
import sys
import tempfile
from pathlib import Path


class Portable:
    def __init__(self, scratch: str | None = None, cwd: str | None = None) -> None:
        places = {
            "<scratch>": scratch,
            "<cwd>": cwd or os.getcwd(),
            "<home>": os.path.expanduser("~"),
            "<python>": sys.prefix,
            "<base-python>": sys.base_prefix,
            "<collective-truth>": str(Path(__file__).parent.parent),
            "<tmp>": tempfile.gettempdir(),
        }
        # "/" and "/usr" say nothing about anyone, and are part of too many other paths.
        self._paths = {name: path for name, path in places.items() if path and path not in ("/", "/usr", "~")}
        self._names: dict[str, str] = {}
        for name, path in self._paths.items():
            for spelling in (path, os.path.realpath(path)):
                self._names.setdefault(spelling, name)
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._pattern = re.compile(f"(?:{longest_first})(?![\\w-]|\\.\\w)")

    def __call__(self, text: str) -> str:
        def placeholder(match: re.Match[str]) -> str:
            # Checked here, since a look-behind would make the whole search slow. `\n` may be escaped JSON.
            before = text[max(0, match.start() - 2) : match.start()]
            return match[0] if before[-1:].isalnum() and before != "\\n" else self._names[match[0]]

        return self._pattern.sub(placeholder, text)

    def restore(self, text: str) -> str:
        """With this machine's paths in place of the placeholders."""
        for name, path in self._paths.items():
            text = text.replace(name, path)
        return text
