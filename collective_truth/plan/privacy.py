"""Keeps paths and secrets out of evidence, which gets pasted in public.

Paths become placeholders. A variable's value is recorded only if its name suggests no secret and its shape is harmless.
"""

import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from collective_truth.plan.model import Arm


class Portable:
    def __init__(self, scratch: str | None = None, cwd: str | None = None) -> None:
        places = {
            "<scratch>": scratch,
            "<cwd>": cwd or os.getcwd(),
            "<home>": os.path.expanduser("~"),
            "<python>": sys.prefix,
            "<base-python>": sys.base_prefix,
            "<collective-truth>": str(Path(__file__).parent.parent),
        }
        with suppress(FileNotFoundError):  # every disk is full, which must not keep a watched job from starting
            places["<tmp>"] = tempfile.gettempdir()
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


WITHHELD = "<withheld>"

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|(?<!BY)PASS(W|PHRASE|$|_)|\w(?<!OLD)PWD|CRED|AUTH|COOKIE|PRIVATE|LICENSE|(?<!_P)KEY"
    r"|WEBHOOK|SIGNATURE|(^|_)(PAT|DSN|JWT|PW)$(?<!CCL_PAT)",
    re.IGNORECASE,
)
_MARK = re.compile(r"<withheld( \d+)?>")
_OURS = re.compile(rf"{_MARK.pattern}|<[a-z0-9-]+>|(GPU|MIG)-[0-9a-f-]+")
_ANNOUNCES_A_SECRET = re.compile(r"://|\b(bearer|basic)\s|(authorization|token|secret|passw\w*|key)\s*[:=]", re.I)
_PATH = re.compile(r"(~|\.{0,2})/[\w./+-]*")
# Numbers, words and names such as mlx5_0, between any of these marks. A longer run of characters may be a key.
_PLAIN = re.compile(r"(?:[\s,:;=^!+./*()\[\]_-]|(?:[0-9]{1,20}|[^\W_]{1,16})(?![^\W_]))*")
_IN_TEXT = re.compile(
    r"(?<=://)[^\s\"']{1,1000}(?=@)"
    r"|(?<=\w:)[^\s\"'/@:]{4,200}(?=@\w)"
    r"|(?P<name>bearer |authorization[\"']?: ?[\"']?(?:[a-z]+ )?|(?:api[-_]?key|[-_]token)[\"']?: ?[\"']?"
    r"|(?:token|key|secret|password|[?&]sig|signature)=)[^\s&,\"']{6,}",
    re.IGNORECASE,
)
_SHORTEST_SOUGHT = 6
"""A shorter value would turn up in any log by chance."""


def is_withheld(value: str) -> bool:
    return bool(_MARK.fullmatch(value))


def is_recordable(name: str, value: str) -> bool:
    if value == "" or is_withheld(value):
        return True
    if _SECRET_NAME.search(name) or _ANNOUNCES_A_SECRET.search(value):
        return False
    parts = re.split(r"[\s,:]", _OURS.sub("", value))
    return all(_PATH.fullmatch(part) or _PLAIN.fullmatch(part) for part in parts) or os.path.exists(value)


def recorded_value(name: str, value: str) -> str:
    return value if is_recordable(name, value) else WITHHELD


class Secrets:
    """Takes out of free text the values that may not be recorded, and what reads as a password or a token."""

    def __init__(self, variables: Iterable[tuple[str, str]]) -> None:
        self._withheld = {(name, value) for name, value in variables if not is_recordable(name, value)}
        values = {value for _, value in self._withheld if len(value) >= _SHORTEST_SOUGHT}
        self.values = sorted(values, key=len, reverse=True)

    @staticmethod
    def around(arms: Iterable[Arm], library_prefixes: tuple[str, ...]) -> "Secrets":
        """The arms', and those of this process's environment that a library or an exception might print."""
        inherited = (
            (name, value)
            for name, value in os.environ.items()
            if name.startswith(library_prefixes) or _SECRET_NAME.search(name) or name.upper().endswith("PROXY")
        )
        return Secrets([*inherited, *(pair for arm in arms for pair in arm.env.items())])

    def __call__(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, WITHHELD)
        return _IN_TEXT.sub(rf"\g<name>{WITHHELD}", text)

    def in_settings(self, text: str) -> str:
        """For a command or an arm's name, where a value follows its name, however short it is or however quoted."""
        text = self(text)
        for name in {name for name, _ in self._withheld}:
            text = re.sub(rf"""(?<!\w){re.escape(name)}=('[^']*'|"[^"]*"|\\.|[^\s'"])+""", f"{name}={WITHHELD}", text)
        return text


def with_public_names(arms: Sequence[Arm]) -> tuple[Arm, ...]:
    """A matrix names its arms after their values. Payloads derive from the name, so it must be the recorded one."""
    portable, taken, named = Portable(), {arm.name for arm in arms}, []
    for number, arm in enumerate(arms, 1):
        name = arm.name
        for variable, value in arm.env.items():
            if not is_recordable(variable, value) and (len(value) >= _SHORTEST_SOUGHT or name.endswith(value)):
                name = name.replace(value, WITHHELD)
        name = portable(Secrets(arm.env.items()).in_settings(name))
        if name != arm.name and name in taken:
            name += f"#{number}"
        taken.add(name)
        named.append(replace(arm, name=name))
    return tuple(named)


def without_secrets(arms: Sequence[Arm]) -> tuple[Arm, ...]:
    """As they are recorded. Where arms give one variable different values, the marks differ too."""
    seen: dict[str, dict[str, int]] = defaultdict(dict)

    def recorded(name: str, value: str) -> str:
        if is_recordable(name, value):
            return value
        number = seen[name].setdefault(value, len(seen[name]) + 1)
        return WITHHELD if number == 1 else f"<withheld {number}>"

    return tuple(replace(arm, env={name: recorded(name, value) for name, value in arm.env.items()}) for arm in arms)
