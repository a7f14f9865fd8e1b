"""Redacts a run's files. Records are redacted field by field, so that what analysis reads stays as it is."""

import getpass
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from collective_truth.backends.log_text import FRAME
from collective_truth.evidence.folder import HEADER, LOG_HEADING, to_line
from collective_truth.evidence.names import HOME, Names
from collective_truth.evidence.probe import is_unknown
from collective_truth.evidence.withheld import WITHHELD, Secrets, is_recordable

# Fields that hold only the harness's own words, case ids, numbers and digests.
_VERBATIM = re.compile(
    r"type|run|version|started|time|launch|role|outcome|phase|cases?|collective|kinds|got|expected|digest|md5|sha256"
    r"|backend|device|cold|suite|init|device_order|library|flaggems|sees"
)
_KEYED_BY_TEXT = ("libraries", "unsupported", "skipped", "trials", "files")
_KEYED_BY_VARIABLE = ("env", "variables", "fingerprint")
_FINGERPRINT_TEXT = re.compile(r"host\.name|(env|conf)\..*|.*\.path")
_HOLDS = {
    "host": re.compile(r"host\.name|(.*[._])?(HOST|HOSTNAME|HOSTID|ADDR|NODENAME)"),
    "user": re.compile(r"(.*[._])?(USER|USERNAME|LOGNAME)"),
}
_HOST_IN_LOG = re.compile(rf"(?m)^([A-Za-z][\w.-]{{0,63}}){FRAME.pattern}|\b(ip(?:-\d{{1,3}}){{4}})\b")
_HEADING = re.compile("(" + LOG_HEADING.format(launch=r"\S+", stream=r"\S+") + ")")


class Redactor:
    def __init__(self, files: Sequence[tuple[str, bytes]], hide: Iterable[str] = ()) -> None:
        """Learns the names from `files`, and from the machine and account that it runs on."""
        hosts: list[str] = []
        fixed: set[str] = set()
        variables: set[tuple[str, str]] = set()
        for name, content in files:
            for record in _records(name, content):
                hosts += (node.partition("#")[0] for node in _node_names(record))
                fixed.update(_fixed_texts(record))
                variables.update(_variables(record))
        hosts = list(dict.fromkeys([*hosts, platform.node()]))
        users, short_hosts = _own_accounts(), tuple(host.partition(".")[0] for host in hosts if host)
        for _, content in files:
            text = content.decode(errors="replace")
            # One that ends in a known name is that host, run into another rank's last word.
            seen = dict.fromkeys(map("".join, _HOST_IN_LOG.findall(text)))
            hosts += (host for host in seen if not host.endswith(short_hosts))
            users += dict.fromkeys(HOME.findall(text))
        names = [*(("host", host) for host in hosts), *(("user", user) for user in users)]
        self.names = Names(
            [(kind, name) for kind, name in (*names, *(("name", word) for word in hide)) if name],
            homes={"/root", os.path.expanduser("~").rstrip("/")} - {"~"},
            vocabulary={word for text in fixed for word in (text, *re.findall(r"\w+", text))},
            without_secrets=Secrets(variables).in_settings,  # the first release recorded them
        )

    def file(self, name: str, content: bytes) -> bytes:
        """Keeps the number of lines, and leaves a damaged record damaged."""
        if name == HEADER:
            return _encoded(json.dumps(self._value(json.loads(content)), indent=1, ensure_ascii=False) + "\n")
        if name.endswith(".jsonl"):
            return b"\n".join(map(self._line, content.split(b"\n")))
        return self._text(content)

    def _text(self, content: bytes) -> bytes:
        pieces = _HEADING.split(content.decode(errors="surrogateescape"))
        pieces[::2] = map(self.names, pieces[::2])
        return "".join(pieces).encode(errors="surrogateescape")

    def _line(self, line: bytes) -> bytes:
        record = _parsed(line)
        if record is None:
            return self._text(line)
        redacted = self._value(record)
        return line if redacted == record else _encoded(to_line(redacted).removesuffix("\n"))

    def _value(self, value: Any, field: str = "", parent: str = "") -> Any:
        if isinstance(value, dict):
            rename = self.names if field in _KEYED_BY_TEXT else str
            return {rename(key): self._value(item, key, field) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, field, parent) for item in value]
        if not isinstance(value, str) or _is_verbatim(value, field, parent):
            return value
        if _is_variable(field, parent) and not is_recordable(field.rpartition(".")[2], value):
            return WITHHELD
        if (parent, field) == ("nodes", "name"):
            host, mark, node = value.partition("#")
            return self.names.exactly("host", host) + mark + self.names(node)
        kind = next((kind for kind, holds in _HOLDS.items() if holds.fullmatch(field)), None)
        return self.names.exactly(kind, value) if kind else self.names(value)


def _is_verbatim(value: str, field: str, parent: str) -> bool:
    if parent == "fingerprint" and not _FINGERPRINT_TEXT.fullmatch(field):
        return not is_unknown(value)  # the reason may quote an error
    if parent in _KEYED_BY_VARIABLE:
        return field.endswith("VERSION") and bool(re.fullmatch(r"[\d.]+", value))
    return bool(_VERBATIM.fullmatch(field))


def _is_variable(field: str, parent: str) -> bool:
    return parent in ("env", "variables") or (parent == "fingerprint" and field.startswith(("env.", "conf.")))


def _variables(value: Any, field: str = "", parent: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _variables(item, key, field)
    elif isinstance(value, list):
        for item in value:
            yield from _variables(item, field, parent)
    elif isinstance(value, str) and _is_variable(field, parent):
        yield field.rpartition(".")[2], value


def _fixed_texts(value: Any, field: str = "", parent: str = "") -> Iterator[str]:
    """The harness's own vocabulary, as this run used it."""
    if isinstance(value, dict):
        for key, item in value.items():
            if field not in (*_KEYED_BY_TEXT, *_KEYED_BY_VARIABLE):
                yield key
            if key != "fingerprint":
                yield from _fixed_texts(item, key, field)
    elif isinstance(value, list):
        for item in value:
            yield from _fixed_texts(item, field, parent)
    elif isinstance(value, str) and _is_verbatim(value, field, parent):
        yield value
    elif isinstance(value, str) and field == "inject":
        yield value.partition("@")[0]


def _records(name: str, content: bytes) -> Iterator[dict[str, Any]]:
    lines = [content] if name == HEADER else content.split(b"\n") if name.endswith(".jsonl") else []
    return filter(None, map(_parsed, lines))


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def _node_names(record: dict[str, Any]) -> list[str]:
    """The record has not been checked against the schema."""
    with suppress(KeyError, TypeError):
        return [str(node["name"]) for node in record["nodes"]]
    return []


def _own_accounts() -> list[str]:
    accounts = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")]
    with suppress(KeyError, OSError):  # a container's user may have no name
        accounts.insert(0, getpass.getuser())
    return accounts


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
