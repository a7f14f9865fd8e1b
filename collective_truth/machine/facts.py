"""Facts about a machine: reading one, and their saved form. One that cannot be read is "unknown: <reason>"."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import msgspec

from collective_truth.errors import UsageError

TOOL_TIMEOUT_S = 10
_MAX_CHARS = 1 << 16


def unknown(reason: str) -> str:
    return f"unknown: {reason}"


def is_unknown(value: str) -> bool:
    return value.startswith("unknown:")


def unreadable(name: str, error: OSError) -> str:
    return unknown(f"{name}: {(error.strerror or type(error).__name__).lower()}")


def read(path: Path, limit: int = _MAX_CHARS) -> str:
    """The start of a text file. A reason gives only the file's name, as its folder may be a bus address."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(limit).strip() or unknown(f"{path.name} is empty")
    except OSError as error:
        return unreadable(path.name, error)


def entries(folder: Path) -> list[Path] | None:
    """None, and not an empty list, if the folder cannot be read."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return None


def fields(text: str, separator: str) -> dict[str, str]:
    """Lines of `name<separator>value`. The first of each name counts."""
    found: dict[str, str] = {}
    for line in () if is_unknown(text) else text.splitlines():
        name, separated, value = line.partition(separator)
        if separated:
            found.setdefault(name.strip(), value.strip())
    return found


def size(in_bytes: int) -> str:
    """Rounded, because like machines reserve slightly different amounts of memory."""
    return f"{round(in_bytes / 2**30)} GiB" if in_bytes >= 2**32 else f"{round(in_bytes / 2**20)} MiB"


def tool_output(tool: str, *arguments: str) -> str:
    path = shutil.which(tool)
    if path is None:
        return unknown(f"{tool} is not installed")
    try:
        process = subprocess.Popen(
            [path, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        return unreadable(tool, error)
    try:
        output, _ = process.communicate(timeout=TOOL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        # subprocess.run would now wait for ever on a tool that is stuck inside a wedged driver.
        process.kill()
        return unknown(f"{tool} gave no answer in {TOOL_TIMEOUT_S} s")
    if process.returncode:
        return unknown(f"{tool} exited with {process.returncode}")
    return output.decode(errors="replace")


_MAX_BYTES = 1 << 20
_LINE = re.compile(r"(backend|flaggems|[a-z]+\.\S+)(?:\s+(.*))?")
_ALWAYS_THERE = "os.kernel"


def env_text(fingerprint: Mapping[str, str]) -> str:
    width = max(map(len, fingerprint))
    return "\n".join(f"{key:<{width}}  {_quoted(value)}" for key, value in fingerprint.items())


def _quoted(value: str) -> str:
    """As a JSON string, if a plain line would not give it back."""
    plain = value and value.isprintable() and value == value.strip() and not value.startswith('"')
    return value if plain else json.dumps(value)


def read_saved_env(path: Path) -> dict[str, str]:
    """Lines around the text form, such as a prompt or a code fence, do no harm."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        text = content.decode("utf-8-sig").strip()
        saved = json.loads(text) if text.startswith("{") else _from_text(text)
        if len(content) <= _MAX_BYTES and _ALWAYS_THERE in saved:
            return msgspec.convert(saved, dict[str, str])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError):
        pass
    raise UsageError(f"{path} is not a run folder, a bundle, or the output of `collective-truth env`")


def _from_text(text: str) -> dict[str, str]:
    lines = (line.groups("") for line in map(_LINE.fullmatch, map(str.strip, text.split("\n"))) if line)
    return {key: json.loads(value) if value.startswith('"') else value for key, value in lines}
