"""Reads one fact about the machine. A fact that cannot be read is "unknown: <reason>", never zero or empty."""

import shutil
import subprocess
from pathlib import Path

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
